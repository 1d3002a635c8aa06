"""Print the accuracy tables of docs/accuracy.md, as Markdown.

BIGCOUNT_DATA names the third-party data. Some tables train networks first, which takes about 45 minutes on one
core in all; --work keeps those for the next run, so empty it when the training code changes.
"""

import argparse
import functools
import logging
import os
from pathlib import Path

import bigcount
from benchmarks.accuracy.tables import TABLES, Bench
from benchmarks.accuracy.trained import Work
from benchmarks.common.doc_tables import table
from bigcount.blockwise.cluster import local_client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--work", type=Path, default=Path("build/accuracy"), help="the folder for trained networks")
    parser.add_argument("--model", help="weights to score in place of the shipped ones")
    args = parser.parse_args()
    if "BIGCOUNT_DATA" not in os.environ:
        print("Skipped: BIGCOUNT_DATA does not name the folder of third-party data.")
        return
    logging.getLogger("bigcount").setLevel(logging.ERROR)
    with local_client("cpu", None) as client:
        bench = Bench(functools.partial(bigcount.count, client=client, device="cpu"), Work(args.work), args.model)
        for name in args.tables:
            heading, *rows = TABLES[name](bench)
            print(TABLES[name].__doc__, table(heading, rows), sep="\n\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
