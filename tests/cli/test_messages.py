"""What the commands write to standard error: on a terminal, in a log file, and with ``--quiet``."""

import contextlib
import logging
import re
import sys

import click
import pytest
import tifffile
from phantoms import balls, scattered

from bigcount_cli import main, messages

IMAGE = balls((32, 32, 48), scattered((32, 32, 48), jitter=0))
QUICK = ["--method=objects", "--threshold=700", "--block=16", "--device=cpu", "--workers=1"]


def commands(group):
    for command in group.commands.values():
        yield from commands(command) if isinstance(command, click.Group) else [command]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in this process, and return its standard output and standard error."""
    for name in ("a.tif", "b.tif"):
        tifffile.imwrite(tmp_path / name, IMAGE, metadata={"axes": "ZYX"})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(messages.logger, "handlers", [])
    monkeypatch.setattr(main.gc, "set_threshold", lambda _: None)
    monkeypatch.setattr(main.atexit, "register", lambda function, *_, **__: function)
    monkeypatch.setattr(main, "stoppable", contextlib.nullcontext)

    def run(*arguments, is_terminal=False):
        monkeypatch.setattr(sys, "argv", ["bigcount", *arguments])
        monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
        with contextlib.suppress(SystemExit):
            main.main()
        return capsys.readouterr()

    yield run
    messages.logger.setLevel(logging.NOTSET)


@pytest.mark.parametrize("command", list(commands(main.cli)), ids=lambda command: command.name)
@pytest.mark.parametrize("flag", ["-q", "--quiet"])
def test_every_command_can_be_quiet(run, command, flag):
    messages.show_messages()
    assert messages.progress()
    command.make_context(command.name, [flag], resilient_parsing=True)
    assert messages.progress() is False
    assert messages.logger.level == logging.WARNING


@pytest.mark.parametrize("is_terminal", [False, True])
def test_quiet_leaves_the_result_and_the_warnings(run, is_terminal):
    out, err = run("count", "a.tif", "-o", "out", *QUICK, "--quiet", is_terminal=is_terminal)
    assert out == "12 nuclei\n"
    assert re.fullmatch(r"a.tif: --method objects counts touching nuclei as one.*\n", err)


def test_quiet_leaves_errors_which_name_the_options_of_the_command(run):
    out, err = run("count", "a.tif", "-o", "out", "--diameter=0", "-q")
    assert out == ""
    assert re.fullmatch(r"Error: --diameter must be one positive number.*\n", err)


def test_a_terminal_gets_bars(run):
    _, err = run("count", "a.tif", "-o", "out", *QUICK, is_terminal=True)
    assert re.search(r"Counting: 100%.*\d\d:\d\d<\d\d:\d\d", err)


@pytest.mark.parametrize(("sources", "line"), [("a.tif", "Counting: 50%"), ("a.tif b.tif", "Volumes: 50%")])
def test_a_log_file_gets_no_bars_but_a_line_now_and_then(run, monkeypatch, sources, line):
    monkeypatch.setattr(messages, "_SECONDS_BETWEEN_LINES", -1)
    _, err = run("count", *sources.split(), "-o", "out", *QUICK)
    assert line in err.splitlines()
    assert not set(err) & set("\r\x1b|")


def test_a_short_count_logs_no_progress(run):
    _, err = run("count", "a.tif", "-o", "out", *QUICK)
    assert "Volume    32 × 32 × 48 voxels" in err
    assert "Counting" not in err
