"""The examples for clusters, as far as they can run on one host without SLURM or a GPU."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from processes import PATIENCE
from s3 import s3, s3_endpoint  # noqa: F401

pytestmark = pytest.mark.slow

# ruff: noqa: F811


def commands(folder, **scripts):
    """Return an environment in which shell scripts stand in for commands."""
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


def test_the_s3_example_counts(site, job, s3, root):
    arguments = (root / "examples/count_from_s3.py", s3.upload(job.sample.path), "out", "--diameter", 10)
    job.is_right(site.start("forked:script", site.folder, *arguments))


def test_the_job_script_of_the_slurm_example_starts_a_worker_that_counts(site, job, root):
    slurm = commands(
        site.folder,
        sbatch='cp "$1" job.sh; set -m; bash job.sh >job.log 2>&1 & echo "Submitted batch job $!"',
        scancel='kill -KILL -- "-$1"',
    )
    options = ("--diameter", 10, "--jobs", 1, "--cores", 1, "--memory", "4GiB", "--interface", "lo")
    example = root / "examples/count_on_slurm.py"
    job.is_right(site.start("forked:script", site.folder, example, job.sample.path, "out", *options, environment=slurm))
    script = (site.folder / "job.sh").read_text()
    for part in ("#SBATCH -t 04:00:00", "#SBATCH --cpus-per-task=1", "#SBATCH --mem=4G", " tls://127.0.0.1:"):
        assert part in script


def test_the_gpu_example_starts_a_tls_scheduler_and_passes_options_that_dask_cuda_takes(tmp_path, root):
    if "BIGCOUNT_CUDA_API" not in os.environ:
        pytest.skip("BIGCOUNT_CUDA_API does not name a folder with dask-cuda; scripts/test sets it")
    (tmp_path / "parse.py").write_text(
        "import json, pathlib, sys\n"
        "from bigcount_cli.count import count\n"
        "from dask_cuda.cli import worker\n"
        "from distributed import Client\n"
        "ours = count.make_context('count', sys.argv[2:]).params\n"
        "theirs = worker.make_context('worker', pathlib.Path('cuda').read_text().splitlines()[2:]).params\n"
        "with Client(scheduler_file=ours['scheduler']) as client:\n"
        "    print(json.dumps([ours, theirs, client.scheduler.address], default=str))\n"
    )
    python = shlex.quote(sys.executable)
    stand_ins = commands(
        tmp_path,
        ssh='bash -c "$3"',
        dask=f'if [ "$1" = cuda ]; then printf "%s\\n" "$@" >cuda; else exec {python} -m dask "$@"; fi',
        bigcount="until [ -s cuda ]; do sleep 0.1; done\n"
        f'PYTHONPATH="$BIGCOUNT_CUDA_API${{PYTHONPATH:+:$PYTHONPATH}}" exec {python} -P parse.py "$@"',
    )
    command = [root / "examples/count_on_gpu_hosts.sh", "one", "a.zarr", "-o", "out"]
    environment = os.environ | stand_ins | {"INTERFACE": "lo"}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert run.returncode == 0, run.stderr
    count, worker, address = json.loads(run.stdout)
    assert address.startswith("tls://127.0.0.1:")
    assert (count["device"], count["scheduler"]) == ("cuda", worker["scheduler_file"])
    assert (worker["protocol"], worker["scheduler"]) == ("tls", None)
    assert not list(tmp_path.glob("dask.*"))
