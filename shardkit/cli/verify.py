"""Read every byte of a dataset, and list all damage."""

import argparse

from shardkit.cli.options import add_data, human_bytes, print_json, storage_options
from shardkit.errors import ShardkitError, counted, printable


def configure(parser: argparse.ArgumentParser) -> None:
    add_data(parser)


def run(args: argparse.Namespace) -> None:
    from dataclasses import asdict

    from shardkit.shards.verify import verify

    report = verify(args.data, storage_options(args))
    if args.json:
        print_json({"ok": not report.damage, **asdict(report)})
    elif report.damage:
        print("\n".join(map(printable, report.damage)))
    else:
        size = human_bytes(report.bytes)
        print(f"No damage. Samples: {report.samples:,}. Shards: {report.shards:,} ({size}).")
    if report.damage:
        sound = f" {report.sound:,} of {report.samples:,} samples are sound." if report.samples else ""
        raise ShardkitError(
            f"found {counted(len(report.damage), 'fault')}.{sound} "
            "Where no fix is given, copy the file again or write the dataset again."
        )
