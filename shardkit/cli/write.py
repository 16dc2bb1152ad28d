"""Write images and their annotations as shuffled shards."""

import argparse
import contextlib
import warnings
from typing import Any

from shardkit.cli.options import add_storage, positive, print_json, size, storage_options
from shardkit.errors import OptionError, SkippedWarning
from shardkit.sources.formats import FORMATS
from shardkit.sources.options import BOX_FORMATS, FRAMES

_OWN = ("run", "json", "dask", "anonymous", "field", "split", "pair")  # The rest go to `write` as they are.


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder of images, or a pattern of tars")
    parser.add_argument("dest", metavar="DEST", help="an empty folder, or a URL such as s3://bucket/prefix")

    add = parser.add_argument_group("the source").add_argument
    add("--annotations", metavar="PATH", help="the annotation file or folder, if it is not found")
    add("--format", metavar="NAME", help=f"the source's format, if it is not detected: {', '.join(FORMATS)}")
    add("--classes", metavar="PATH", help="a text file of class names, or a dataset to take them from")
    add("--box-format", choices=BOX_FORMATS, help="for annotations that do not say")
    add("--annotated-on", choices=FRAMES, help="before an EXIF turn, after it, or as shards hold it")
    add("--image-column", metavar="NAME", help="the column that names the image")
    add("--label-column", metavar="NAME", help="the column that holds the class")
    add("--multi-label", action="store_true", help="several classes an image, as the vector multi_hot")
    add(
        "--field", metavar="NAME:TYPE", type=_field, action="append", help="a column's type, as in age:float?"
    )
    add("--masks", metavar="FOLDER", help="a folder of mask PNGs, or FOLDER/*ENDING.png")
    add(
        "--keypoints",
        action="store_true",
        help="read COCO's person file, or columns such as nose_x as points",
    )
    add(
        "--pair",
        metavar="NAME=WHERE",
        type=_pair,
        action="append",
        help="a further image, from a folder, column or member",
    )
    add(
        "--split",
        metavar="NAME=SHARE",
        type=_shares,
        action="extend",
        help="set a share aside, as in val=0.1",
    )
    add("--split-by", metavar="COLUMN", help="one split for each value of a column")
    add("--seed", type=int, metavar="N", help="for the order and --split (default: 0)")

    add = parser.add_argument_group("the images").add_argument
    add("--resize", type=size, metavar="N|HxW", help="shrink the short side to N, or give an exact size")
    add("--draft", action="store_true", help="let --resize decode JPEGs at a smaller scale, which is faster")
    add("--encoding", choices=("keep", "jpeg", "png", "raw"), help="how to store them (default: keep)")
    add("--quality", type=int, metavar="1-100", help="of the JPEGs that are encoded (default: 95)")
    add("--page", type=int, metavar="N", help="the page to take from TIFFs, from 0; -1 is the last")
    add("--max-pixels", type=positive, metavar="N", help="raise the limit on an image's size")

    add = parser.add_argument_group("the run").add_argument
    add("--shard-size", metavar="SIZE", type=_shard_size, help="the most that a shard holds (default: 256MB)")
    add("--on-error", choices=("raise", "skip"), help="skip leaves bad samples out and lists them")
    add("--overwrite", action="store_true", help="replace a dataset that shardkit wrote in DEST")
    add("--workers", type=int, metavar="N", help="threads (default: one a core)")
    add("--dask", metavar="ADDRESS", help="do the work on the Dask cluster with this scheduler")
    add_storage(parser)


def run(args: argparse.Namespace) -> None:
    from shardkit.executors import dask_client
    from shardkit.writer.write import write

    options = {name: value for name, value in vars(args).items() if value is not None and name not in _OWN}
    options |= {"field_types": _once("--field", args.field), "split": _once("--split", args.split)}
    options["pairs"] = _once("--pair", args.pair)
    with dask_client(args.dask) if args.dask else contextlib.nullcontext() as client:
        if not args.json:  # The summary lists them.
            warnings.simplefilter("ignore", SkippedWarning)
        summary = write(**options, executor=client, storage_options=storage_options(args))
    if args.json:
        print_json({**vars(summary), "skipped": [problem._asdict() for problem in summary.skipped]})
    else:
        print(summary)


def _field(text: str) -> tuple[str, str]:
    name, _, kind = text.rpartition(":")
    if not name or not kind:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME:TYPE, as in age:int")
    return name, kind


def _pair(text: str) -> tuple[str, str]:
    name, _, where = text.partition("=")
    if not name or not where:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=WHERE, as in depth=depth_maps/")
    return name, where


def _shard_size(text: str) -> str:
    if text.strip().isdecimal() and 0 < float(text) <= 4096:
        raise argparse.ArgumentTypeError(f"{text} bytes hold next to nothing: did you mean {text.strip()}MB?")
    return text


def _shares(text: str) -> list[tuple[str, float]]:
    try:
        return [(name.strip(), float(share)) for name, share in (part.split("=") for part in text.split(","))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SHARE, as in val=0.1,test=0.1") from None


def _once(flag: str, pairs: list[tuple[str, Any]] | None) -> dict[str, Any] | None:
    if pairs and len(dict(pairs)) < len(pairs):
        raise OptionError(f"{flag} gives one name twice. Give each name once.")
    return dict(pairs) if pairs else None
