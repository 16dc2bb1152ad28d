"""Defines `Part`, and reads the part that is a folder of shardkit's own shards.

A part is one source of samples in a dataset. It is read in blocks: about 4 MiB of neighbouring samples.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DamageError
from shardkit.fields.kinds import Kind
from shardkit.shards.format.index import (
    BLOCK_ROW,
    BLOCKS_NAME,
    SAMPLE_ROW,
    Rows,
    checksum,
    index_name,
    rows_of,
)
from shardkit.shards.format.manifest import MANIFEST_NAME, ImageSummary, Manifest, fingerprint, parse_manifest
from shardkit.shards.format.record import Layout, NativeLayout, sample_key
from shardkit.storage.folder import Folder, ReplacedError

Allocate = Callable[[int], memoryview]
Members = NDArray[np.int64]  # samples by their place in a block, ascending
REPAIR_ADVICE = "Copy or write the dataset again; `shardkit verify` lists all damage."
_KEPT_BYTES = 128 << 20  # of index rows, which is 5 million samples


class Part(Protocol):
    """Safe to use from many threads."""

    name: str  # for messages
    layout: Layout
    classes: list[str]
    fields: Mapping[str, Kind]
    images: ImageSummary  # all zeros where nothing is known
    fingerprint: str
    counts: NDArray[np.int64]  # the samples in each block
    checksummed: bool  # whether the rows hold checksums
    concurrency: int

    def fetch(self, block: int, members: Members, allocate: Allocate) -> Rows:
        """Read some of a block's samples into one buffer from `allocate`. Returns their rows in it."""

    def describe(self, block: int, member: int) -> str:
        """Where a sample is stored, for a message."""


class FetchBuffer:
    """An `Allocate` that keeps the one buffer that a fetch may ask for. By default it is ordinary memory."""

    def __init__(self, allocate: Allocate = lambda size: np.empty(size, np.uint8).data) -> None:
        self._allocate = allocate
        self.view: memoryview | None = None

    def __call__(self, size: int) -> memoryview:
        self.view = self._allocate(size)
        return self.view

    def sample(self, offset: int, length: int) -> memoryview:
        assert self.view is not None
        return self.view[offset : offset + length]


class KeptRows:
    """The index rows of blocks that are read a few samples at a time, as by a random sampler."""

    def __init__(self, read: Callable[[int], Rows]) -> None:
        self._read, self._bytes = read, 0
        self._kept: dict[int, Rows] = {}

    def __call__(self, block: int, members: Members) -> tuple[Rows, bool]:
        """These members' rows, and whether they were read earlier, so that the files may have changed since."""
        if (rows := self._kept.get(block)) is not None:
            return rows[members], True
        rows = self._read(block)
        if 2 * len(members) < len(rows) and self._bytes < _KEPT_BYTES:
            self._kept[block], self._bytes = rows, self._bytes + rows.nbytes
        return rows[members], False


class NativePart:
    """A folder that `shardkit write` made."""

    checksummed = True

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.name = folder.describe()
        self.manifest = manifest = parse_manifest(folder.read(MANIFEST_NAME), folder.describe(MANIFEST_NAME))
        self.blocks = _read_blocks(folder, manifest)
        self.fields: Mapping[str, Kind] = manifest.fields
        self.layout: Layout = NativeLayout(manifest.fields, manifest.legend)
        self.classes = manifest.classes
        self.images = manifest.images
        self.fingerprint = manifest.fingerprint
        self.concurrency = folder.concurrency
        self.counts = self.blocks["count"].astype(np.int64)
        self._block_firsts = np.cumsum(self.counts) - self.counts
        self._shard_firsts = np.cumsum([0] + [shard.nsamples for shard in manifest.shards])
        self._rows = KeptRows(self.rows)

    def fetch(self, block: int, members: Members, allocate: Allocate) -> Rows:
        shard = self.manifest.shards[self.blocks["shard"][block]]
        buffer = FetchBuffer(allocate)
        try:
            rows, are_old = self._rows(block, members)
            rows = read_rows(self.folder, shard.url, rows, buffer)
        except DamageError:
            self._check_not_replaced()
            raise
        if are_old and checksum(buffer.sample(*(last := rows[-1].item())[:2])) != last[2]:
            self._check_not_replaced()
        return rows

    def describe(self, block: int, member: int) -> str:
        shard = self.manifest.shards[self.blocks["shard"][block]]
        return f"{self.folder.describe(shard.url)}, key {sample_key(self._block_firsts[block] + member)}"

    def stored(self, block: int) -> tuple[Folder, str, Rows]:
        """The file that holds a block, and its samples' rows."""
        return self.folder, self.manifest.shards[self.blocks["shard"][block]].url, self.rows(block)

    def rows(self, block: int) -> Rows:
        shard, count, *_ = self.blocks[block].item()
        name = index_name(self.manifest.shards[shard].url)
        first = int(self._block_firsts[block] - self._shard_firsts[shard])
        data = bytearray(count * SAMPLE_ROW.itemsize)
        self.folder.read_into(name, first * SAMPLE_ROW.itemsize, memoryview(data))
        if (rows := rows_of(self.blocks[block], data)) is None:
            raise DamageError(f"{self.folder.describe(name)} is damaged, or is not this shard's index.")
        return rows

    def _check_not_replaced(self) -> None:
        """Tell a replaced dataset from a damaged one: skipping every sample would empty the epoch."""
        with contextlib.suppress(DamageError):
            if parse_manifest(self.folder.read(MANIFEST_NAME), "").fingerprint == self.fingerprint:
                return
        raise ReplacedError(f"{self.name} was replaced or removed after it was opened. Open it again.")


def read_rows(folder: Folder, name: str, rows: Rows, allocate: Allocate) -> Rows:
    """Read ascending ranges of a file, joining near ones. Returns the rows, with offsets in the buffer."""
    if len(rows) == 1:  # A random order asks this for each sample.
        offset, length, expected = rows[0].item()
        folder.read_into(name, offset, allocate(length))
        return np.array([(0, length, expected)], rows.dtype)
    starts, moved = rows["offset"].astype(np.int64), rows.copy()
    ends = starts + rows["length"].astype(np.int64)
    skips = starts - np.concatenate([[0], ends[:-1]])  # the bytes before each row that are not read
    apart = skips > folder.gap
    apart[:1] = True
    moved["offset"] = places = starts - np.cumsum(skips * apart)
    firsts = np.flatnonzero(apart)
    bounds = [*places[firsts].tolist(), int(places[-1] + ends[-1] - starts[-1]) if len(rows) else 0]
    buffer = allocate(bounds[-1])
    for start, at, stop in zip(starts[firsts].tolist(), bounds, bounds[1:]):
        folder.read_into(name, start, buffer[at:stop])
    return moved


def _read_blocks(folder: Folder, manifest: Manifest) -> Rows:
    data = folder.read(BLOCKS_NAME)
    if fingerprint(data, manifest.classes, manifest.fields, manifest.legend) == manifest.fingerprint and not (
        len(data) % BLOCK_ROW.itemsize
    ):
        blocks = np.frombuffer(data, BLOCK_ROW)
        if _fit(blocks, manifest):
            return blocks
    raise DamageError(
        f"{folder.describe(BLOCKS_NAME)} does not match {MANIFEST_NAME}: one of them is damaged, was edited, "
        "or belongs to another dataset. Copy or write the dataset again."
    )


def _fit(blocks: Rows, manifest: Manifest) -> bool:
    """Whether the blocks lie inside the manifest's shards, and hold as many samples as it says."""
    shards = blocks["shard"].astype(np.int64)
    if (shards >= len(manifest.shards)).any() or (np.diff(shards) < 0).any() or not blocks["count"].all():
        return False
    sizes = np.array([shard.filesize for shard in manifest.shards], dtype=np.uint64)[shards]
    held = np.bincount(shards, blocks["count"], len(manifest.shards))
    return bool(
        (blocks["offset"] <= sizes).all()
        and (blocks["length"] <= sizes - blocks["offset"]).all()
        and (blocks["length"] // 512 >= blocks["count"]).all()
        and held.tolist() == [shard.nsamples for shard in manifest.shards]
    )
