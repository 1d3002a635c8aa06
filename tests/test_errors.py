"""A message names an option as its reader would write it: ``diameter=`` in Python, ``--diameter`` in a command."""

import ast
import inspect
import pickle
import re

import pytest

import bigcount
from bigcount.errors import BigcountError, for_caller, running_command


@pytest.mark.parametrize(
    ("message", "for_python"),
    [
        ("--diameter must be positive; pass --diameter.", "diameter= must be positive; pass diameter=."),
        (
            "Choose with --scene or --time, and -oops with -o.",
            "Choose with scenes= or timepoints=, and -oops with out=.",
        ),
        ("Try another --seed and another -o.", "Try another seed= and another out=."),
        ("A title (see --title), in Fiji.", "A title (see title=), in Fiji."),
        ("Pass --spacing Z,Y,X in µm, or --workers 2.", "Pass spacing=(z, y, x) in µm, or workers=2."),
        ("--method affine and --axes czyx do not fit.", 'method="affine" and axes="czyx" do not fit.'),
        ("Count with --labels, or pass --single-stack.", "Count with labels=True, or pass single_stack=True."),
        ("--region-names needs --regions too.", "region_names= needs regions= too."),
        ("To count all, pass --channel Hoechst 33342.", 'To count all, pass channel="Hoechst 33342".'),
        ("To count all, pass --channel 0.", "To count all, pass channel=0."),
    ],
)
def test_options_become_keywords_unless_a_command_runs(message, for_python):
    error = pickle.loads(pickle.dumps(BigcountError(message)))  # as from a worker
    with running_command():
        assert str(error) == message
    assert str(error) == for_python == for_caller(for_python)


@pytest.mark.parametrize(
    "name",
    ["a--labels.tif", "--block.tif", "in/--model/a.tif", "brain --old copy.tif", "scan -o 2.tif", "`a --box b -o c`"],
)
def test_file_names_and_commands_stay_as_they_are(name):
    assert for_caller(f"Cannot read {name}; pass --box.") == f"Cannot read {name}; pass box=."


def test_every_option_that_the_library_names_becomes_a_keyword_of_a_public_call(root):
    public = [getattr(bigcount, name) for name in bigcount.__all__ if name != "BigcountError"]
    keywords = {name for each in public for name in inspect.signature(each).parameters}
    options = set()
    sources = [path.read_text("utf-8") for path in (root / "bigcount").rglob("*.py")]
    for source in filter(re.compile("--[a-z]").search, sources):
        nodes = list(ast.walk(ast.parse(source)))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                options.update(re.findall(r"(?<![^\s(])--[a-z][a-z-]+", re.sub("`.*?`", "", node.value)))
    assert len(options) > 30
    assert {option for option in options if for_caller(option).partition("=")[0] not in keywords} == set()
