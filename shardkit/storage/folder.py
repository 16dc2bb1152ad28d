"""The one interface to a place that holds files."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, NamedTuple, Protocol


class Entry(NamedTuple):
    name: str  # relative to the folder, with forward slashes
    size: int
    version: str  # changes when the content does: a modification time or an ETag


class Folder(Protocol):
    """A directory or a key prefix. Safe to use from many threads.

    A missing file raises `MissingFileError`, a short one `DamageError`, anything else `ShardkitError`.
    """

    concurrency: int  # reads worth having in flight
    gap: int  # unwanted bytes between two ranges that cost less than a second read

    def describe(self, name: str = "") -> str:
        """The path or URL to show in a message. It holds no secret."""

    def child(self, name: str) -> "Folder": ...

    def entries(self, *, recursive: bool = False) -> Iterator[Entry]:
        """The files in the folder, in no order; none if it does not exist."""

    def stat(self, name: str) -> Entry: ...

    def read(self, name: str) -> bytes: ...

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        """Fill `out` from the bytes at `offset`."""

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A stream to write in order. The file takes its name only if the block ends without an error."""

    def claim(self, name: str, data: bytes) -> bool:
        """Write a small file unless it exists, in one step. Returns whether this call wrote it."""

    def remove(self, name: str) -> None:
        """Delete a file, if it exists."""


def is_url(location: object) -> bool:
    return isinstance(location, str) and "://" in location


def open_folder(location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> Folder:
    from shardkit.storage.local import LocalFolder

    return LocalFolder(location)
