"""Channel statistics of a dataset in a bucket, streamed with no download.

python examples/s3_stats.py s3://bucket/shards --limit 10000
"""

import argparse

from torchvision.transforms import v2

import shardkit as sk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", help="a dataset, or a pattern of tars")
parser.add_argument("--limit", type=int, help="read only this many images")
parser.add_argument("--anonymous", action="store_true", help="for a public bucket")
args = parser.parse_args()

# Keys, profile, region and endpoint come from the environment, as they do for the AWS CLI.
stats = sk.compute_stats(
    args.url,
    transform=v2.Resize((224, 224)),
    limit=args.limit,
    storage_options={"anonymous": args.anonymous},
)
print(f"{stats.count} images")
print("mean", *(f"{value:.4f}" for value in stats.mean))
print("std", *(f"{value:.4f}" for value in stats.std))
