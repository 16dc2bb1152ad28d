"""Index other people's tars, and save each index beside its tar."""

import argparse

from shardkit.cli.options import add_data, print_json, storage_options
from shardkit.errors import DamageError, ShardkitError, printable, some


def configure(parser: argparse.ArgumentParser) -> None:
    add_data(parser)


def run(args: argparse.Namespace) -> None:
    from shardkit.shards.foreign.index import SUFFIX, save_index
    from shardkit.shards.foreign.tar import Tar, concurrency_of
    from shardkit.shards.locate import open_splits
    from shardkit.storage.parallel import in_parallel

    def attempt(tar: Tar) -> int | str:
        try:
            return save_index(tar).samples
        except DamageError as error:
            return str(error)

    found = [split for place in args.data for split in open_splits(place, storage_options(args)).values()]
    folders, tars = [x for own, _ in found for x in own], [x for _, own in found for x in own]
    results = list(in_parallel(attempt, tars, concurrency_of(tars) or 1, "Indexing tars"))
    saved = [tar.describe() + SUFFIX for tar, result in zip(tars, results) if isinstance(result, int)]
    samples = sum(result for result in results if isinstance(result, int))
    failures = [result for result in results if isinstance(result, str)]
    if args.json:
        print_json({"samples": samples, "shards": len(saved), "indexes": saved, "failures": failures})
    else:
        for folder in folders:
            print(f"{printable(folder.describe())} was written by shardkit, and has its indexes already.")
        if saved:
            print(f"Samples: {samples:,}. Saved {printable(some(saved, 1))}.")
    if failures:
        raise ShardkitError(
            "\n".join([f"{len(failures):,} of {len(tars):,} tars were not indexed.", *failures])
        )
