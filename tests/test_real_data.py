import re
import subprocess
import sys

import pytest


@pytest.mark.parametrize(("options", "least"), [([], 0.94), (["--estimate"], 0.93)])
def test_mean_f1_on_third_party_volumes(data, root, options, least):
    command = [sys.executable, root / "benchmarks/accuracy.py", *options]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert float(re.search(r"mean over sources: F1 (\S+)", run.stdout)[1]) >= least
