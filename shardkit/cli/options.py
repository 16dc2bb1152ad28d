"""Arguments and output that several commands share."""

import argparse
import json
import re
from typing import Any


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", nargs="+", metavar="DATA", help="a dataset's folder or URL, or a pattern of tars"
    )
    add_storage(parser)


def add_storage(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--anonymous", action="store_true", help="read a public bucket with no credentials")


def storage_options(args: argparse.Namespace) -> dict[str, Any] | None:
    return {"anonymous": True} if args.anonymous else None


def size(text: str) -> int | tuple[int, int]:
    """N, the short side, or HxW."""
    if not (match := re.fullmatch(r"([1-9]\d*)(?:[xX]([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size; give the short side (256) or HxW (224x224)"
        )
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=1))


def human_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
