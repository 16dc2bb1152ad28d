"""Presents a set of foreign tars, which another tool wrote, as one `Part`."""

from collections.abc import Mapping, Sequence

import numpy as np
import xxhash

from shardkit.errors import DamageError, MissingFileError, ShardkitError, some, warn
from shardkit.fields.kinds import Kind
from shardkit.shards.foreign.index import TarIndex, open_index
from shardkit.shards.foreign.members import ExtensionStats, infer_layout
from shardkit.shards.foreign.tar import Tar, concurrency_of
from shardkit.shards.format.index import Rows, checksum
from shardkit.shards.format.manifest import ImageSummary
from shardkit.shards.format.part import Allocate, FetchBuffer, Members, read_rows
from shardkit.shards.format.record import Layout
from shardkit.storage.folder import ReplacedError
from shardkit.storage.parallel import in_parallel


class ForeignPart:
    checksummed = True  # The scan that built the index read every byte.
    images = ImageSummary()

    def __init__(self, indexes: Sequence[TarIndex]) -> None:
        self.indexes = indexes
        self.name = some((index.tar.describe() for index in indexes), 1)
        self.counts = np.concatenate([index.blocks["count"] for index in indexes]).astype(np.int64)
        if not len(self.counts):
            raise ShardkitError(f"There are no samples in {self.name}. A sample is a member such as KEY.jpg.")
        extensions: dict[str, ExtensionStats] = {}
        for index in indexes:
            for extension, stats in index.extensions.items():
                extensions[extension] = stats.merged(extensions.get(extension, ExtensionStats()))
        layout, self.classes = infer_layout(extensions, int(self.counts.sum()))
        self.layout: Layout = layout
        self.fields: Mapping[str, Kind] = layout.fields
        self.fingerprint = xxhash.xxh3_128_hexdigest(b"".join(index.blocks.tobytes() for index in indexes))
        self.concurrency = concurrency_of([index.tar for index in indexes])
        self._firsts = np.cumsum([0] + [len(index.blocks) for index in indexes])

    def fetch(self, block: int, members: Members, allocate: Allocate) -> Rows:
        index, inner = self.locate(block)
        buffer = FetchBuffer(allocate)
        try:
            rows = read_rows(index.tar.folder, index.tar.name, index.rows(inner)[members], buffer)
        except DamageError:
            _refuse_if_replaced(index)
            raise
        offset, length, expected = rows[-1].item()
        if checksum(buffer.sample(offset, length)) != expected:
            _refuse_if_replaced(index)
        return rows

    def describe(self, block: int, member: int) -> str:
        index, inner = self.locate(block)
        return f"{index.tar.describe()}, sample {int(index.blocks['count'][:inner].sum()) + member:,}"

    def locate(self, block: int) -> tuple[TarIndex, int]:
        """The tar that holds a block, and the block's number in it."""
        number = int(self._firsts.searchsorted(block, "right")) - 1
        return self.indexes[number], block - int(self._firsts[number])


def open_tars(tars: Sequence[Tar]) -> ForeignPart:
    indexes = list(in_parallel(open_index, tars, concurrency_of(tars), "Indexing tars"))
    if index := next((index for index in indexes if index.strays), None):
        names = ", ".join(map(repr, index.strays[:3])) + (" and others" if len(index.strays) > 3 else "")
        warn(f"{index.tar.describe()} holds members that go with no image, and are left out: {names}.")
    return ForeignPart(indexes)


def _refuse_if_replaced(index: TarIndex) -> None:
    try:
        entry = index.tar.folder.stat(index.tar.name)
    except MissingFileError:
        return
    if entry != index.entry:
        raise ReplacedError(
            f"{index.tar.describe()} was replaced after it was opened. Start again."
        ) from None
