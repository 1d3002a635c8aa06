import re
import subprocess
import sys


def test_mean_f1_on_third_party_volumes(data, root):
    run = subprocess.run([sys.executable, root / "benchmarks/accuracy.py"], capture_output=True, text=True, check=True)
    assert float(re.search(r"mean over sources: F1 (\S+)", run.stdout)[1]) >= 0.94
