import os
import subprocess
import sys

import psutil
import pytest

from bigcount.blockwise import task
from bigcount.blockwise.task import usable_cores, usable_memory

LAYOUTS = {
    "version 2, limited above the process's own group": {
        "cgroup": "0::/slurm/job_7/step_0\n",
        "slurm/job_7/memory.max": "1073741824\n",
        "slurm/job_7/cpu.max": "50000 100000\n",
        "slurm/job_7/step_0/memory.max": "max\n",
        "slurm/job_7/step_0/memory.low": "1024\n",
        "slurm/job_7/step_0/cpu.max": "max 100000\n",
    },
    "version 1": {
        "cgroup": "4:memory:/job/task\n2:cpu,cpuacct:/job\n1:name=systemd:/\n",
        "memory/job/memory.limit_in_bytes": "1073741824\n",
        "memory/job/task/memory.limit_in_bytes": "9223372036854771712\n",
        "cpu/cpu.cfs_quota_us": "-1\n",
        "cpu/cpu.cfs_period_us": "100000\n",
        "cpu/job/cpu.cfs_quota_us": "100000\n",
        "cpu/job/cpu.cfs_period_us": "100000\n",
    },
    "a container that sees only its own group": {
        "cgroup": "0::/docker/abc\n",
        "memory.high": "1073741824\n",
        "cpu.max": "100000 100000\n",
    },
}


@pytest.fixture(autouse=True)
def _control_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(task, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(task, "_GROUPS", tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limit_on_any_level_counts(tmp_path, layout):
    for name, text in LAYOUTS[layout].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_memory() == 2**30
    assert usable_cores() == 1


def test_without_control_groups_the_host_is_the_limit():
    assert usable_memory() == psutil.virtual_memory().total


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no CPU affinity")
def test_a_job_that_is_bound_to_one_core_gets_one_thread():
    code = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from bigcount.blockwise.cluster import Cluster
with Cluster("cpu").start() as runner:
    print(runner.slots)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "1\n"
