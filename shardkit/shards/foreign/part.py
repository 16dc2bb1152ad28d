"""Presents a set of foreign tars, which another tool wrote, as one `Part`."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import xxhash

from shardkit.errors import DamageError, MissingFileError, ShardkitError, SkippedWarning, counted, some, warn
from shardkit.fields.kinds import Kind
from shardkit.shards.foreign.collection import labels_beside
from shardkit.shards.foreign.contents import Choices, Contents, Labels
from shardkit.shards.foreign.index import TarIndex, open_index
from shardkit.shards.foreign.keys import require_one_image
from shardkit.shards.foreign.layout import infer_layout
from shardkit.shards.foreign.tar import BrokenTarError, Tar, concurrency_of
from shardkit.shards.format.index import Rows, checksum
from shardkit.shards.format.manifest import ImageSummary
from shardkit.shards.format.part import Allocate, FetchBuffer, KeptRows, Members, read_rows
from shardkit.shards.format.record import Layout
from shardkit.storage.folder import Folder, ReplacedError
from shardkit.storage.parallel import in_parallel


class ForeignPart:
    checksummed = True  # The scan that built the index read every byte.
    images = ImageSummary()

    def __init__(
        self,
        indexes: Sequence[TarIndex],
        choices: Choices | None = None,
        others: Callable[[str], Labels] = lambda _: Labels(),
    ) -> None:
        """`others` gives the labels that the rest of the collection has in members with an extension."""
        self.indexes = indexes
        self.name = some((index.tar.describe() for index in indexes), 1)
        self.counts = np.concatenate([index.blocks["count"] for index in indexes]).astype(np.int64)
        if not len(self.counts):
            raise ShardkitError(f"There are no samples in {self.name}. A sample is a member such as KEY.jpg.")
        self.contents = Contents.joined([index.contents for index in indexes if index.samples])
        samples, choices = int(self.counts.sum()), choices or Choices()
        self.has_class_folders = self.contents.has_class_folders(samples)
        member = self.contents.label_member(samples, choices)
        labels = others(member) if member and self.contents.labels[member].has_names else Labels()
        self.members = infer_layout(self.contents, samples, choices, labels)
        self.layout: Layout = self.members
        self.classes = self.members.classes
        self.fields: Mapping[str, Kind] = self.members.fields
        self.fingerprint = xxhash.xxh3_128_hexdigest(b"".join(index.blocks.tobytes() for index in indexes))
        self.concurrency = concurrency_of([index.tar for index in indexes])
        self._firsts = np.cumsum([0] + [len(index.blocks) for index in indexes])
        self._rows = KeptRows(lambda block: self.stored(block)[2])

    def fetch(self, block: int, members: Members, allocate: Allocate) -> Rows:
        index, _ = self.locate(block)
        buffer = FetchBuffer(allocate)
        try:
            rows = read_rows(index.tar.folder, index.tar.name, self._rows(block, members)[0], buffer)
        except DamageError:
            _refuse_if_replaced(index)
            raise
        offset, length, expected = rows[-1].item()
        if checksum(buffer.sample(offset, length)) != expected:
            _refuse_if_replaced(index)
        return rows

    def describe(self, block: int, member: int) -> str:
        index, inner = self.locate(block)
        return f"{index.tar.describe()}, sample {index.firsts[inner] + member:,}"

    def stored(self, block: int) -> tuple[Folder, str, Rows]:
        index, inner = self.locate(block)
        return index.tar.folder, index.tar.name, index.rows(inner)

    def require_one_image(self) -> None:
        images = set(self.contents.images).difference(self.members.never_images) or self.contents.images
        require_one_image(images, self.contents.extensions, self.name)

    def locate(self, block: int) -> tuple[TarIndex, int]:
        """The tar that holds a block, and the block's number in it."""
        number = int(self._firsts.searchsorted(block, "right")) - 1
        return self.indexes[number], block - int(self._firsts[number])


def open_tars(tars: Sequence[Tar], *, skip: bool = False) -> ForeignPart:
    """`skip` leaves out the tars that are unfinished, if any others are whole."""

    def attempt(tar: Tar) -> TarIndex | BrokenTarError:
        try:
            return open_index(tar)
        except BrokenTarError as error:
            if not skip:
                raise
            return error

    found = list(in_parallel(attempt, tars, concurrency_of(tars), "Indexing tars"))
    indexes = [index for index in found if isinstance(index, TarIndex)]
    if broken := [error for error in found if isinstance(error, BrokenTarError)]:
        if not indexes:
            raise broken[0]
        causes = "".join(f"\n{error}" for error in broken)
        warn(f"Skipped {len(broken):,} of {counted(len(tars), 'tar')}:{causes}", SkippedWarning)
    if index := next((index for index in indexes if index.strays), None):
        names = some(map(repr, index.strays))
        warn(f"{index.tar.describe()} holds members that go with no image, and are left out: {names}.")
    part = ForeignPart(indexes, None, lambda member: labels_beside(tars, member, Choices()))
    part.require_one_image()
    if part.has_class_folders:
        warn(
            f"{part.name} holds images in several folders. For labels from those, run `shardkit write` on it."
        )
    return part


def _refuse_if_replaced(index: TarIndex) -> None:
    try:
        entry = index.tar.folder.stat(index.tar.name)
    except MissingFileError:
        return
    if entry != index.entry:
        raise ReplacedError(
            f"{index.tar.describe()} was replaced after it was opened. Start again."
        ) from None
