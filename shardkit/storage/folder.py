"""The one interface to a place that holds files."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, NamedTuple, Protocol
from urllib.parse import unquote

from shardkit.errors import DamageError, OptionError, ShardkitError
from shardkit.storage.urls import redact

_REMOTE = ("s3", "s3a", "gs", "az", "abfs", "abfss", "http", "https")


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
    """

    concurrency: int  # reads worth having in flight
    gap: int  # unwanted bytes between two ranges that cost less than a second read

    def describe(self, name: str = "") -> str:
        """The path or URL to show in a message. It holds no secret."""

    def child(self, name: str) -> "Folder": ...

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


def is_url(location: object) -> bool:
    return isinstance(location, str) and "://" in location


def open_folder(location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> Folder:
    """Nothing is read or checked yet, but a remote folder looks up its credentials."""
    from shardkit.storage.local import LocalFolder

    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise OptionError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    if (path := local_path(location)) is not None:
        return LocalFolder(path)
    url = str(location)
    if url.partition("://")[0].lower() not in _REMOTE:
        raise OptionError(
            f"Cannot open {redact(url)}: a URL starts with s3://, gs://, az://, https:// or file://."
        )
    try:
        from shardkit.storage.remote.folder import RemoteFolder

        return RemoteFolder(url, storage_options or {})
    except ModuleNotFoundError as error:
        if error.name not in ("obstore", "boto3", "botocore"):
            raise
        raise ShardkitError(f'{redact(url)} needs {error.name}. Run: pip install "shardkit[s3]"') from None


def local_path(location: str | os.PathLike[str]) -> str | None:
    """The path of a location on this machine, file:// too. None for a remote one."""
    text = os.fspath(location)
    if text.lower().startswith("file://"):
        path = unquote(text[7:])
        path = path.removeprefix("localhost") if path.startswith("localhost/") else path
        return path[1:] if os.name == "nt" and path[2:3] == ":" else path
    scheme, found, rest = text.partition(":/")
    if found and scheme in _REMOTE and not rest.startswith("/"):
        raise OptionError(f"A URL needs two slashes, as in {scheme}://. Pass it as a string: Path drops one.")
    return None if is_url(text) else text
