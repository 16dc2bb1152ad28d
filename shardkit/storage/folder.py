"""The `Folder` protocol that every kind of storage implements, and the errors that it raises."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple, Protocol

from shardkit.errors import DamageError, ShardkitError


class TruncatedError(DamageError):
    """A file ends before the range that was asked for."""


class RequestError(ShardkitError):
    """A store refused a request, or could not be reached."""

    status = 0  # of its HTTP answer, if it gave one


class ReplacedError(ShardkitError):
    """What is being read is no longer what was opened. It is not damage, so it is never skipped."""


class Entry(NamedTuple):
    name: str  # relative to the folder, with forward slashes
    size: int
    version: str  # changes when the content does: a modification time or an ETag


class Folder(Protocol):
    """A directory or a key prefix. Safe to use from many threads.

    A missing file raises `MissingFileError`, a short one `TruncatedError`, anything else `ShardkitError`.
    Where the whole place has gone, as a lost mount has, `read_into` raises `ReplacedError`.
    """

    concurrency: int  # reads worth having in flight
    gap: int  # Two ranges are read as one if no more than this many bytes lie between them.

    def describe(self, name: str = "") -> str:
        """The path or URL to show in a message. It holds no secret."""

    def child(self, name: str) -> "Folder": ...

    def parent(self) -> "Folder":
        """The folder that holds this one. That of a root is the root itself."""

    def entries(self, *, recursive: bool = False) -> Iterator[Entry]:
        """The files in the folder, in no order; none if it does not exist."""

    def folders(self) -> list[str]:
        """The names of the folders directly inside, in no order."""

    def stat(self, name: str) -> Entry: ...

    def read(self, name: str) -> bytes: ...

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        """Fill `out` from the bytes at `offset`."""

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A stream to write in order. The file takes its name only if the block ends without an error."""

    def claim(self, name: str, data: bytes) -> bool:
        """Write a small file unless it exists, in one step. Returns whether it now holds `data`.

        Who wrote it cannot be told: an object store may have taken a request whose answer was lost.
        """

    def remove(self, name: str) -> None:
        """Delete a file, if it exists."""


def write_file(folder: Folder, name: str, data: bytes) -> None:
    with folder.create(name) as file:
        file.write(data)
