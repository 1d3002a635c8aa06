"""Count an OME-Zarr image on S3-compatible storage. Each task fetches only the chunks that it needs.

    pip install ".[s3]"
    export AWS_ENDPOINT_URL=https://storage.example.org  # leave it out for Amazon's own
    export AWS_ACCESS_KEY_ID=... AWS_SECRET_ACCESS_KEY=...  # or FSSPEC_S3_ANON=true for a public bucket
    python count_from_s3.py s3://bucket/brain.ome.zarr out

On a cluster, give the workers the same variables: bigcount sends them the URL, and never a credential.
"""

import argparse

import bigcount

parser = argparse.ArgumentParser()
parser.add_argument("url")
parser.add_argument("out")
parser.add_argument("--diameter", type=float)
args = parser.parse_args()

result = bigcount.count(args.url, out=args.out, diameter=args.diameter, progress=True)
print(f"{result.count} nuclei; {result.summary['blocks_reused']} of {result.summary['blocks']} blocks were reused")
for warning in result.warnings:
    print(warning)
