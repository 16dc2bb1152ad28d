"""Write shards and take their statistics on a Dask cluster.

    python examples/dask_write.py photos/ shards/ --scheduler tcp://HOST:8786

Every worker must see the source and the shards at the same path or URL. With no scheduler, two workers
start on this machine.
"""

import argparse

from distributed import Client, LocalCluster

import shardkit as sk


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("dest", help="a folder or a URL")
    parser.add_argument("--scheduler", help="the address of a running cluster")
    args = parser.parse_args()

    local = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with Client(args.scheduler or LocalCluster(**local)) as client:
        print(sk.write(args.source, args.dest, resize=256, executor=client))
        stats = sk.compute_stats(args.dest, executor=client)
    print(f"{stats.count} images")
    print("mean", *(f"{value:.4f}" for value in stats.mean))


if __name__ == "__main__":  # Dask's local workers import this file.
    main()
