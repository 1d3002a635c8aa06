"""Count every third-party volume with its stated diameter and no other option, then score the tables.

BIGCOUNT_DATA names the data folder. Its scorer, ../tools/score_nuclei.py, lies beside it.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import bigcount


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="weights to score in place of the shipped ones")
    parser.add_argument("--estimate", action="store_true", help="pass no option at all, not even the diameter")
    args = parser.parse_args()
    if "BIGCOUNT_DATA" not in os.environ:
        print("Skipped: BIGCOUNT_DATA does not name the folder of third-party data.")
        return
    data = Path(os.environ["BIGCOUNT_DATA"]).resolve()
    with tempfile.TemporaryDirectory() as tables, (data / "nuclei/index.csv").open(newline="") as index:
        for row in csv.DictReader(index):
            diameter = [float(across) for across in row["diameter_vox_zyx"].split("/")]
            image = data / "nuclei" / row["name"] / "image.tif"
            options = {} if args.estimate else {"spacing": 1, "diameter": diameter}
            result = bigcount.count(image, model=args.model, **options)
            result.nuclei.to_csv(f"{tables}/{row['name']}.csv", index=False)
        subprocess.run([sys.executable, data.parent / "tools/score_nuclei.py", data / "nuclei", tables], check=True)


if __name__ == "__main__":
    main()
