import subprocess
import sys

import pytest


@pytest.mark.slow
def test_registered_sections_count_within_two_percent(root):
    command = [sys.executable, root / "examples/count_serial_sections.py"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    counts = {name: int(count) for count, name, *_ in map(str.split, lines)}
    assert counts["registered"] == pytest.approx(counts["true"], rel=0.02)
    assert counts["unregistered"] != pytest.approx(counts["true"], rel=0.1)
