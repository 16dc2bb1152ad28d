"""Blocks kept on a local disk, so that later epochs need not fetch them.

An entry is FINGERPRINT/BLOCK: a checksum, the block's rows, and its bytes. Whoever writes an entry writes
the same bytes, and every read is checked, so entries are written in place with no lock: one that a killed
process left unfinished is only a miss. The file `used` counts the bytes that have been promised to entries.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardkit.errors import DamageError, OptionError, ShardkitError, warn_once
from shardkit.options import parse_bytes
from shardkit.shards.format.index import BLOCK_BYTES, SAMPLE_ROW, Rows, checksum
from shardkit.shards.format.part import Allocate, FetchBuffer, Members, Part, read_rows
from shardkit.storage.cancel import CancelledError
from shardkit.storage.local import LocalFolder
from shardkit.storage.lock import locked
from shardkit.storage.urls import local_path, redact

_SPARE_SHARE, _SPARE_BYTES = 0.1, 10 << 30  # With no limit given, the lesser of these stays free.
_CHECKSUM_BYTES = 8
LOCK_SECONDS = 5.0


class Cache:
    """Fills to its limit and stops: a shuffled epoch reads each block once, so evicting gains nothing."""

    def __init__(self, path: str | os.PathLike[str], size: int | str | None) -> None:
        if not isinstance(path, str | os.PathLike) or not (local := local_path(path)):
            raise OptionError(f"cache must be a folder on this machine, not {redact(repr(path))}.")
        self.limit = None if size is None else parse_bytes("cache_size", size)
        self.folder = LocalFolder(Path(local, "shardkit-blocks"))
        self.full = False
        self._counted = False
        self._locked_out = False  # After one wait in vain, the lock is only tried, until it is free again.
        try:
            self.folder.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OptionError(f"Cannot use {local} as the cache: {error.strerror}.") from None

    def has_room(self, name: str) -> bool:
        return not self.full or (self.folder.path / name).exists()

    def store(self, name: str, head: bytes, body: memoryview) -> None:
        path = self.folder.path / name
        try:
            if self._reserve(path, len(head) + len(body)):
                with open(path, "r+b") as file:
                    file.seek(len(head))
                    file.write(body)
                    file.truncate()
                    file.seek(0)
                    file.write(head)
        except CancelledError:
            raise
        except TimeoutError as error:
            self._locked_out = True
            warn_once(f"Cannot add to the cache in {self.folder.describe()} for now: {error.strerror}.")
        except (OSError, ShardkitError) as error:
            self.full = True
            cause = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
            warn_once(f"Cannot add to the cache in {self.folder.describe()}: {cause}.")

    def _reserve(self, path: Path, size: int) -> bool:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            locked(self.folder.path / "used.lock", 0 if self._locked_out else LOCK_SECONDS),
            open(os.open(self.folder.path / "used", os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0) as ledger,
        ):
            self._locked_out = False
            if path.exists():
                return True
            text = ledger.read(20)
            used = int(text) if text.isdigit() else None
            if used is None or not (self._counted or self._fits(used, size)):
                # The user may have deleted entries.
                used, self._counted = sum(self._sizes()), True
            fits = self._fits(used, size)
            ledger.seek(0)
            ledger.write(b"%020d" % (used + size * fits))
            if fits:
                with open(path, "ab") as file:
                    file.truncate(size)
            elif not self._fits(used, min(size, BLOCK_BYTES)):
                self.full = True
            return fits

    def _fits(self, used: int, size: int) -> bool:
        if self.limit is not None:
            return used + size <= self.limit
        disk = shutil.disk_usage(self.folder.path)
        return disk.free - size >= min(disk.total * _SPARE_SHARE, _SPARE_BYTES)

    def _sizes(self) -> Iterator[int]:
        return (entry.size for entry in self.folder.entries(recursive=True) if "/" in entry.name)


class CachedPart:
    """A `Part` that reads from the cache where it can, and stores the blocks that it has to fetch."""

    def __init__(self, part: Part, cache: Cache) -> None:
        self.part, self._cache = part, cache
        self.name, self.layout, self.classes, self.fields = part.name, part.layout, part.classes, part.fields
        self.images, self.fingerprint, self.counts = part.images, part.fingerprint, part.counts
        self.checksummed, self.concurrency = part.checksummed, part.concurrency

    def describe(self, block: int, member: int) -> str:
        return self.part.describe(block, member)

    def fetch(self, block: int, members: Members, allocate: Allocate) -> Rows:
        name, count = f"{self.fingerprint}/{block}", int(self.counts[block])
        buffer = FetchBuffer(allocate)
        if (rows := self._cached(name, count, members, buffer)) is not None:
            return rows
        if buffer.view is None and not self._cache.has_room(name):
            return self.part.fetch(block, members, allocate)
        whole = FetchBuffer()
        try:
            rows = self.part.fetch(block, np.arange(count), whole)
        except DamageError:
            if buffer.view is not None:
                raise
            return self.part.fetch(block, members, allocate)  # The wanted samples may still be there.
        assert whole.view is not None
        if _checksums_match(rows, whole.view):
            # Packed end to end, an entry is the same whatever kind of storage it came from.
            packed, body = _packed(rows, whole.view)
            packed["offset"] += _CHECKSUM_BYTES + rows.nbytes
            self._cache.store(name, _entry_checksum(name, packed.tobytes()) + packed.tobytes(), body)
        rows, body = _packed(rows[members], whole.view)
        (buffer.view if buffer.view is not None else allocate(len(body)))[: len(body)] = body
        return rows

    def _cached(self, name: str, count: int, members: Members, buffer: FetchBuffer) -> Rows | None:
        head, folder = bytearray(_CHECKSUM_BYTES + count * SAMPLE_ROW.itemsize), self._cache.folder
        try:
            folder.read_into(name, 0, memoryview(head))
            if head[:_CHECKSUM_BYTES] != _entry_checksum(name, bytes(head[_CHECKSUM_BYTES:])):
                return None
            rows = read_rows(
                folder, name, np.frombuffer(head, SAMPLE_ROW, offset=_CHECKSUM_BYTES)[members], buffer
            )
            if buffer.view is not None and _checksums_match(rows, buffer.view):
                return rows
        except ShardkitError:
            if buffer.view is None:
                return None
        warn_once(f"The cache in {folder.describe()} has damaged entries. They are fetched again.")
        return None


def uncached(part: Part) -> Any:
    return part.part if isinstance(part, CachedPart) else part


def _entry_checksum(name: str, rows: bytes) -> bytes:
    """Ties the rows to the entry's name, so that an entry in the wrong place is a miss."""
    return checksum(name.encode() + rows).to_bytes(_CHECKSUM_BYTES, "little")


def _checksums_match(rows: Rows, data: memoryview) -> bool:
    return all(checksum(data[at : at + length]) == expected for at, length, expected in rows.tolist())


def _packed(rows: Rows, data: memoryview) -> tuple[Rows, memoryview]:
    """The samples end to end, without the gaps that a remote read leaves, and their rows."""
    packed = rows.copy()
    packed["offset"] = np.cumsum(rows["length"]) - rows["length"]
    if np.array_equal(packed["offset"], rows["offset"]):
        return packed, data[: int(rows["length"].sum())]
    return packed, memoryview(b"".join(data[at : at + length] for at, length, _ in rows.tolist()))
