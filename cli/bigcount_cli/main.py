"""The ``bigcount`` command."""

import atexit
import gc
import signal
import sys

import click

import bigcount
from bigcount.errors import running_command
from bigcount_cli.adapt import adapt
from bigcount_cli.audit import audit
from bigcount_cli.convert import convert
from bigcount_cli.count import count
from bigcount_cli.demo import demo
from bigcount_cli.evaluate import evaluate
from bigcount_cli.export import export
from bigcount_cli.info import info
from bigcount_cli.messages import add_quiet, show_messages
from bigcount_cli.register import map_points, register, warp
from bigcount_cli.signals import Terminated, stoppable
from bigcount_cli.synth import synth
from bigcount_cli.train import train

_UNFINISHED = "before the result was written; to finish, run the same command again."


@click.group(
    commands=[adapt, audit, convert, count, demo, evaluate, export, info, map_points, register, synth, train, warp],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(bigcount.__version__, prog_name="bigcount")
def cli() -> None:
    """Count the nuclei in 3D fluorescence volumes of any size."""


add_quiet(cli)


def main() -> None:
    """Run the command line, and end any mistake or interruption with one sentence."""
    # Importing torch and dask makes many lasting objects. Searching them for cycles again and again,
    # and once more at exit, would take a quarter of the start-up time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    show_messages()
    with running_command():
        _run()


def _run() -> None:
    try:
        with stoppable():
            cli.main(standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (bigcount.BigcountError, OSError) as error:
        _fail(str(error), 1)
    except (click.Abort, KeyboardInterrupt):
        _fail(f"Interrupted {_UNFINISHED}", 128 + signal.SIGINT)
    except Terminated:
        _fail(f"Terminated {_UNFINISHED}", 128 + signal.SIGTERM)


def _fail(message: str, status: int) -> None:
    click.echo(f"Error: {message}", err=True)
    sys.exit(status)
