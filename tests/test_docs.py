"""The manual's examples run, its reference is complete, and its links lead somewhere."""

import ast
import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import bigcount
from bigcount_cli.main import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL, LIBRARY = ROOT / "docs/tutorial.md", ROOT / "docs/library.md"


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    found = set()
    for heading in re.findall(r"(?m)^#+ (.+)", prose(page)):
        plain = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        found.add(next(each for each in (plain, *(f"{plain}-{n}" for n in range(1, 99))) if each not in found))
    return found


def run_python(page):
    """Run a page's examples in order and return their variables. Those marked as not run are only compiled."""
    variables = {}
    for is_left_out, code in re.findall(r"(?s)(<!-- not run -->\n)?```python\n(.*?)```", page.read_text("utf-8")):
        compiled = compile(code, page.name, "exec")
        if not is_left_out:
            exec(compiled, variables)
    return variables


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "examples/make_tutorial_volume.py"))


@pytest.fixture(scope="module")
def folder(script, tmp_path_factory):
    """A working folder with the tutorial's volume. Both pages count into it, and the second reuses the blocks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path := tmp_path_factory.mktemp("tutorial"))
        script["write_volume"]()
        yield path


@pytest.mark.slow
def test_the_tutorial_can_be_followed(folder):
    for command in re.findall(r"(?m)^\$ bigcount (.+)", TUTORIAL.read_text("utf-8")):
        if "--marks" not in command:  # which takes a person's clicks
            # --quiet would set the level of this process's logger.
            run = CliRunner().invoke(cli, shlex.split(command.replace(" --quiet", "")), catch_exceptions=False)
            assert run.exit_code == 0, run.output
    result = run_python(TUTORIAL)["result"]
    assert result.count == pytest.approx(500, rel=0.1)
    assert result.summary["diameter"] == pytest.approx([6, 6, 6], rel=0.15)
    assert not result.warnings
    assert bigcount.load("wrong").warnings[0].startswith("The diameter does not fit")


@pytest.mark.slow
def test_the_examples_of_the_library_run(folder, capsys):
    variables = run_python(LIBRARY)
    assert variables["evaluation"].overall.f1 > 0.9
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("[0.5, 0.5, 0.5]", "Counting: 1 of ", "diameter="))


@pytest.mark.parametrize("name", bigcount.__all__)
def test_the_reference_has_each_public_name_with_its_parameters(name):
    entry = re.search(rf"(?ms)^#### `{name}`\n(.*?)(?=^#|\Z)", prose(LIBRARY))
    assert entry
    if inspect.isfunction(function := getattr(bigcount, name)):
        words = set(re.findall(r"\w+", entry[1].replace("…", "workers scheduler client wait progress")))
        assert set(inspect.signature(function).parameters) <= words or "**options" in entry[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda example: example.name)
def test_examples_use_only_public_names(example):
    source = example.read_text("utf-8")
    used = {
        node.attr
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "bigcount"
    }
    assert used <= set(bigcount.__all__)
    assert not re.search(r"(from|import) bigcount\.", source)
