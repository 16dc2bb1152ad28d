"""Notices when the splits of one dataset, written one at a time, would number their classes differently."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from shardkit.errors import ShardkitError
from shardkit.shards.format.manifest import MANIFEST_NAME, parse_manifest
from shardkit.shards.splits import other_splits
from shardkit.storage.folder import Folder
from shardkit.storage.local import LocalFolder


def compare_classes(source: Any, dest: Folder, classes: list[str]) -> Iterator[str]:
    """Raises if this split contradicts a `train` beside `dest` or `source`. Gives notes on other written splits."""
    for is_train, where, shift in _shifts(dest, classes, _written_classes):
        if is_train:
            raise ShardkitError(f"{shift}. Pass --classes {where}, or write the splits with one command.")
        yield f"{shift}: write that split again, with --classes set to this one"
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        folder = LocalFolder(os.path.abspath(source))
        for is_train, _, shift in _shifts(folder, classes, _class_folders):
            if is_train and classes == _class_folders(folder):
                raise ShardkitError(f"{shift}. Give their parent as the source, or pass --classes.")


def _shifts(
    folder: Folder, ours: list[str], classes_of: Callable[[Folder], list[str]]
) -> Iterator[tuple[bool, str, str]]:
    """The other splits that share a class with this one, and give a number another meaning."""
    with suppress(ShardkitError):  # A bucket may not be listed.
        for split, other in other_splits(folder) if ours else ():
            with suppress(ShardkitError):
                theirs, where = classes_of(other), other.describe()
                for number, (here, there) in enumerate(zip(ours, theirs) if set(ours) & set(theirs) else ()):
                    if here != there:
                        shift = f"The class number {number} is {here!r} here and {there!r} in {where}"
                        yield split == "train", where, shift
                        break


def _written_classes(folder: Folder) -> list[str]:
    return parse_manifest(folder.read(MANIFEST_NAME), folder.describe(MANIFEST_NAME)).classes


def _class_folders(folder: Folder) -> list[str]:
    return sorted(name for name in folder.folders() if not name.startswith("."))
