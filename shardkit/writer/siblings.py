"""Notices when the splits of one dataset, written one at a time, would number their classes differently."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardkit.errors import ShardkitError
from shardkit.shards.format.manifest import MANIFEST_NAME, parse_manifest
from shardkit.storage import open_folder

_SPLITS = ("train", "training", "val", "valid", "validation", "test")
_SPLIT_IN_NAME = re.compile(rf"(?i)(?<![a-z])(?:{'|'.join(_SPLITS)})(?![a-z])(?=[^/\\]*[/\\]*$)")


def compare_classes(
    source: Any, dest: str, classes: list[str], storage_options: Mapping[str, Any] | None
) -> Iterator[str]:
    """Notes on the splits beside `dest` and `source`. Raises if this split contradicts a written `train`."""
    for split, location in _siblings(dest) if classes else ():
        theirs: list[str] = []
        with suppress(ShardkitError):  # Usually there is no such dataset.
            folder = open_folder(location, storage_options)
            theirs = parse_manifest(folder.read(MANIFEST_NAME), folder.describe(MANIFEST_NAME)).classes
        if shift := _shift(classes, theirs):
            found = f"The class {shift} in {folder.describe()}"
            if split.startswith("train"):
                raise ShardkitError(
                    f"{found}. Pass --classes {folder.describe()}, or write the splits with one command."
                )
            yield f"{found}: write that split again, with --classes set to this one"
    is_folder = isinstance(source, str | os.PathLike) and os.path.isdir(source)
    for split, location in _siblings(os.path.abspath(source)) if is_folder and classes else ():
        with suppress(OSError):
            theirs = sorted(path.name for path in Path(location).glob("[!.]*") if path.is_dir())
            if split.startswith("train") and (shift := _shift(classes, theirs)):
                yield f"The class {shift} in {location}: give their parent as the source, or pass --classes"


def _siblings(location: str) -> Iterator[tuple[str, str]]:
    """The other splits, and where they would be: `pets_train` for `pets_val`."""
    if match := _SPLIT_IN_NAME.search(location):
        for split in _SPLITS:
            if split[:3] != match[0][:3].lower():
                spelled = split.title() if match[0].istitle() else split
                yield split, location[: match.start()] + spelled + location[match.end() :]


def _shift(ours: list[str], theirs: list[str]) -> str | None:
    """The first number that means one class here and another there, in lists that share a class."""
    if set(ours) & set(theirs):
        for number, (here, there) in enumerate(zip(ours, theirs)):
            if here != there:
                return f"number {number} is {here!r} here and {there!r}"
    return None
