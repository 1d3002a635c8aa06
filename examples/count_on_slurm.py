"""Count on SLURM. The scheduler runs in this process, and each job is one worker.

    pip install ".[slurm]"
    python count_on_slurm.py /shared/brain.ome.zarr out --jobs 20

If it stops, run it again: the finished blocks are in the output folder.
"""

import argparse

from dask_jobqueue import SLURMCluster
from distributed import Client

import bigcount

parser = argparse.ArgumentParser()
parser.add_argument("input", help="a path that the nodes see too, or a URL")
parser.add_argument("out")
parser.add_argument("--diameter", type=float)
parser.add_argument("--jobs", type=int, default=10, help="the most at a time")
parser.add_argument("--cores", type=int, default=8, help="of each job")
parser.add_argument("--memory", default="16GiB", help="of each job")
parser.add_argument("--interface", help="the network that this host shares with the nodes, such as ib0")
args = parser.parse_args()

with (
    SLURMCluster(
        cores=args.cores,
        memory=args.memory,
        processes=1,  # its threads share one copy of torch and of the weights
        walltime="04:00:00",  # the default is 30 minutes; add queue= and account= as your site asks
        interface=args.interface,
        security=True,  # TLS, with certificates made for this run
        shared_temp_directory=".",  # which holds them, so start in a folder that the nodes see
        scheduler_options={"dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--dashboard-address", "127.0.0.1:0"],
    ) as cluster,
    Client(cluster) as client,
):
    cluster.adapt(minimum_jobs=args.jobs, maximum_jobs=args.jobs)  # unlike scale(), this replaces jobs that end
    hours_in_queue = 12
    result = bigcount.count(
        args.input, out=args.out, diameter=args.diameter, client=client, wait=hours_in_queue * 3600, progress=True
    )
print(f"{result.count} nuclei")
for warning in result.warnings:
    print(warning)
