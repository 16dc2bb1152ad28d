"""What every remote folder does alike: naming its files, and telling a lost file from a failing server."""

import contextlib
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from shardkit.errors import MissingFileError, OptionError
from shardkit.storage.folder import Entry, ReplacedError, RequestError, TruncatedError
from shardkit.storage.remote.retry import RETRY_SECONDS, Retrier
from shardkit.storage.reopening import Opening
from shardkit.storage.urls import without_secrets

# Pieces of this size stay in the processor's cache, and a broken read loses less than one.
CHUNK_BYTES = 512 << 10
_WITNESSES = 4


class BaseFolder(ABC):
    """A key is a file's whole path on the server. A folder shares all but its prefix with its children."""

    concurrency = 16
    gap = 1 << 20

    def __init__(self, url: str, options: Mapping[str, Any], root: str, prefix: str) -> None:
        self.opening = Opening(type(self), url, options)
        self._root, self._prefix = root, prefix.strip("/")
        self._retrier = Retrier(options.get("retry_seconds", RETRY_SECONDS))
        self._present: dict[str, bool] = {}  # by key, what the server last said of each file that matters
        self._learned: dict[object, Any] = {}  # answers that need not be asked for again

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.describe(), without_secrets(self.opening.options))

    def learned(self) -> dict[str, Any]:
        """What a copy in the coordinator takes over, through `knowing`."""
        return {name: vars(self)[name] for name in ("_prefix", "_present", "_learned")}

    def knowing(self, learned: Mapping[str, Any]) -> Self:
        """The server has answered the original, so a failure is worth the long retries."""
        self._retrier.answered = True
        return self._with(learned)

    def _with(self, changes: Mapping[str, Any]) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def describe(self, name: str = "") -> str:
        return "/".join(filter(None, (self._root, self._prefix, name)))

    def child(self, name: str) -> Self:
        return self._with({"_prefix": self._key(name)})

    def parent(self) -> Self:
        return self._with({"_prefix": self._prefix.rpartition("/")[0]})

    def stat(self, name: str) -> Entry:
        key = self._key(name)
        size, version = self._stat(key, self._present.get(key, False))
        self._present[key] = True
        return Entry(name, size, version)

    def read(self, name: str) -> bytes:
        key = self._key(name)
        data = self._read(key, self._present.get(key, False))
        self._present[key] = True
        return data

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        if not len(out):
            return
        try:
            if self._read_range_or_confirm_loss(self._key(name), offset, out) == len(out):
                return
        except RequestError as error:
            if error.status != 416:
                raise
        raise TruncatedError(
            f"{self.describe(name)} is truncated: it has {self.stat(name).size:,} bytes and needs "
            f"{offset + len(out):,}. Copy or write it again."
        )

    def _read_range_or_confirm_loss(self, key: str, offset: int, out: memoryview) -> int:
        # A range is asked only of a file that should be there. The exception is the head of a side file,
        # such as the index beside a tar, which most tars lack.
        optional = not offset and key not in self._present and posixpath.splitext(key)[0] in self._present
        try:
            count = self._read_range(key, offset, out, not optional and self._present.get(key, True))
        except MissingFileError:
            if optional:
                raise
            self._refuse_if_all_are_gone(key)
            self._present[key] = False
            count = self._read_range(key, offset, out, False)  # The server may only just have come back.
        self._present[key] = True
        return count

    def _refuse_if_all_are_gone(self, key: str) -> None:
        """A file counts as lost, which may be skipped, only while the server still has another."""
        if not self._present:
            return
        others = [other for other, there in self._present.copy().items() if there and other != key]
        for number, other in enumerate(others[:: -1 - len(others) // _WITNESSES]):
            with contextlib.suppress(MissingFileError):
                self._stat(other, not number)
                return
        raise ReplacedError(
            f"{self._where(key)} does not exist, and no other file there is found either. The dataset was "
            "removed or replaced, or the server is failing. Check it, and start again."
        ) from None

    def _where(self, key: str) -> str:
        return f"{self._root}/{key}".rstrip("/")

    def _key(self, name: str) -> str:
        key = f"{self._prefix}/{name}".strip("/")
        if key and (not key.isprintable() or {"", ".", ".."} & set(key.split("/"))):
            raise OptionError(
                f"{self.describe(name)} is not a usable path: it has an empty step, a step of dots or an "
                "unprintable character."
            )
        return key

    @abstractmethod
    def _stat(self, key: str, expected: bool) -> tuple[int, str]:
        """A file's size and version. `expected` says that the file should be there."""

    @abstractmethod
    def _read(self, key: str, expected: bool) -> bytes: ...

    @abstractmethod
    def _read_range(self, key: str, offset: int, out: memoryview, expected: bool) -> int:
        """Read into `out`, going on from where a request broke. Returns the number of bytes."""


def replaced_error(where: str) -> ReplacedError:
    return ReplacedError(f"{where} was replaced while it was being read. Start again.")
