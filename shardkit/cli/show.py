"""Draw a contact sheet of samples with their labels, annotations and pairs."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardkit.cli.options import add_data, positive, print_json, size, storage_options
from shardkit.errors import OptionError, printable

_MOST = 400


def configure(parser: argparse.ArgumentParser) -> None:
    add_data(parser)
    add = parser.add_argument
    add("-o", "--output", default="sheet.png", metavar="FILE", help="a PNG or JPEG (default: sheet.png)")
    add("-n", "--count", type=positive, default=16, metavar="N", help="samples to draw (default: 16)")
    add("--crop", type=size, metavar="N|HxW", help="draw them after a RandomResizedCrop of this size")
    add("--seed", type=int, default=0, metavar="N", help="for the crops (default: 0)")


def run(args: argparse.Namespace) -> None:
    output = Path(args.output).expanduser()
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise OptionError(f"The sheet's name must end in .png or .jpg, and {output} does not.")
    if args.count > _MOST:
        raise OptionError(f"A sheet holds at most {_MOST} samples, not {args.count}. Lower --count.")

    from shardkit.cli.contact_sheet import draw_pair, draw_sheet, draw_tile, refuse_to_replace, save_sheet
    from shardkit.shards.dataset import Dataset

    refuse_to_replace(output)
    dataset = Dataset(args.data, storage_options=storage_options(args))
    count = min(args.count, len(dataset))
    samples = _cropped(args, count) if args.crop else (dataset[number] for number in range(count))
    pairs = [name for name, kind in dataset.fields.items() if kind == "pair"]
    has_keypoints = bool(dataset.keypoint_names)
    tiles = [
        [draw_tile(s, dataset.classes, has_keypoints), *(draw_pair(name, s[name]) for name in pairs)]
        for s in samples
    ]
    save_sheet(draw_sheet([tile for own in tiles for tile in own], 1 + len(pairs)), output)
    if args.json:
        print_json({"output": str(output), "samples": count})
    else:
        print(f"Drew {count} of {len(dataset):,} samples in {printable(output)}")


def _cropped(args: argparse.Namespace, count: int) -> Iterator[dict[str, Any]]:
    """The same samples, as the loader gives them to a training loop."""
    from torchvision.transforms import v2

    from shardkit.loader.webloader import WebLoader

    loader = WebLoader(
        args.data,
        1,
        seed=args.seed,
        transform=v2.RandomResizedCrop(args.crop),
        num_workers=0,
        rank=0,
        world_size=1,
        storage_options=storage_options(args),
    )
    try:
        for batch in itertools.islice(loader, count):
            yield {name: values[0] for name, values in batch.items()}
    finally:
        loader.close()
