"""What commands tell on standard error: messages, and progress as bars on a terminal or as a few lines in a log."""

import logging
import sys
import time

import click

from bigcount.text import Progress

_SECONDS_BETWEEN_LINES = 60
logger = logging.getLogger("bigcount")
_progress_logger = logger.getChild("progress")  # a batch holds back what the parent logs about each volume


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), sys.stderr)


def show_messages() -> None:
    """Print the library's messages from now on."""
    logger.addHandler(_AboveBars() if sys.stderr.isatty() else logging.StreamHandler())
    logger.setLevel(logging.INFO)


def add_quiet(command: click.Command) -> None:
    """Give a command, or all commands of a group, the option ``--quiet``."""
    if isinstance(command, click.Group):
        for each in command.commands.values():
            add_quiet(each)
        return
    text = "Show only the result, warnings and errors."
    click.option("-q", "--quiet", is_flag=True, expose_value=False, callback=_be_quiet, help=text)(command)


def _be_quiet(_context: click.Context, _option: click.Parameter, is_quiet: bool) -> None:
    if is_quiet:
        logger.setLevel(logging.WARNING)


def progress() -> Progress:
    """Return what a command passes as ``progress=``."""
    if not logger.isEnabledFor(logging.INFO):
        return False
    if sys.stderr.isatty():
        return True
    due = time.monotonic() + _SECONDS_BETWEEN_LINES

    def log(step: str, done: float, total: float | None) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            _progress_logger.info("%s: %s", step, f"{done / total:.0%}" if total else f"{done:,.0f} done")

    return log
