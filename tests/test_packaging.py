import re
import shutil
import subprocess
import sys
import zipfile

import pytest


@pytest.mark.slow
def test_the_wheel_holds_every_module_and_the_weights_and_runs_the_demo(root, tmp_path):
    source = shutil.copytree(root, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        packed = {name for name in archive.namelist() if ".dist-info" not in name}
    expected = {
        path.relative_to(package.parent).as_posix()
        for package in (source / "bigcount", source / "cli/bigcount_cli")
        for path in package.rglob("*.*")
    }
    assert packed == expected
    assert "bigcount/__init__.pyi" in packed  # which lists the public names when the package is imported

    demo = "import bigcount, bigcount_cli.main as cli; print(bigcount.__file__); cli.main()"
    run = subprocess.run([sys.executable, "-c", demo, "demo"], cwd=tmp_path / "site", capture_output=True, text=True)
    assert str(tmp_path / "site") in run.stdout
    assert re.search(r"Found +\d{3} nuclei", run.stdout)


@pytest.mark.slow
def test_the_array_example_runs(root):
    command = [sys.executable, root / "examples/count_an_array.py"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.match(r"\d{3} nuclei", run.stdout)
