"""Presents a set of foreign tars, which another tool wrote, as one `Part`."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import xxhash

from shardkit.errors import DamageError, MissingFileError, ShardkitError, SkippedWarning, counted, some, warn
from shardkit.fields.kinds import Kind
from shardkit.shards.foreign.collection import labels_beside
from shardkit.shards.foreign.contents import Choices, Contents, Labels
from shardkit.shards.foreign.index import TarIndex, open_index
from shardkit.shards.foreign.keys import INPUTS, ending, role
from shardkit.shards.foreign.layout import infer_layout
from shardkit.shards.foreign.tar import BrokenTarError, Tar, concurrency_of
from shardkit.shards.format.index import Rows, checksum
from shardkit.shards.format.manifest import ImageSummary
from shardkit.shards.format.part import Allocate, FetchBuffer, KeptRows, Members, read_rows
from shardkit.shards.format.record import Layout
from shardkit.storage.folder import ReplacedError
from shardkit.storage.parallel import in_parallel

OtherLabels = Callable[
    [str], Labels
]  # those that the rest of a collection has in members with this extension


class ForeignPart:
    checksummed = True  # The scan that built the index read every byte.
    images = ImageSummary()

    def __init__(
        self,
        indexes: Sequence[TarIndex],
        choices: Choices | None = None,
        others: OtherLabels = lambda _: Labels(),
    ) -> None:
        self.indexes = indexes
        self.name = some((index.tar.describe() for index in indexes), 1)
        self.counts = np.concatenate([index.blocks["count"] for index in indexes]).astype(np.int64)
        if not len(self.counts):
            raise ShardkitError(f"There are no samples in {self.name}. A sample is a member such as KEY.jpg.")
        self.contents = Contents.joined([index.contents for index in indexes if index.samples])
        samples, choices = int(self.counts.sum()), choices or Choices()
        member = self.contents.label_member(samples, choices)
        labels = others(member) if member and self.contents.labels[member].has_names else Labels()
        self.members = infer_layout(self.contents, samples, choices, labels)
        self.layout: Layout = self.members
        self.classes = self.members.classes
        self.fields: Mapping[str, Kind] = self.members.fields
        self.fingerprint = xxhash.xxh3_128_hexdigest(b"".join(index.blocks.tobytes() for index in indexes))
        self.concurrency = concurrency_of([index.tar for index in indexes])
        self._firsts = np.cumsum([0] + [len(index.blocks) for index in indexes])
        self._rows = KeptRows(self._read_rows)

    def _read_rows(self, block: int) -> Rows:
        index, inner = self.locate(block)
        return index.rows(inner)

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

    def doubts(self) -> Iterator[str]:
        """What a user should know of how the members were read."""
        contents, samples = self.contents, int(self.counts.sum())
        if Kind.PAIR in self.fields.values() and role(image := contents.images[0]) not in ("", *INPUTS):
            yield (
                f"Each key has several images. KEY.{image} is taken for `image`: to choose another, repack with "
                "`shardkit write --image-column`, or with --format flat if each is a sample of its own"
            )
        endings = {*contents.extensions, *contents.images}
        if rare := [
            f".{extension}"
            for extension, stats in contents.extensions.items()
            if role(extension) and ending(extension) in endings and 2 * stats.members < samples
        ]:
            yield (
                f"Few samples have the members {some(rare)}, which are read as fields of their own. If those "
                "dots belong to keys, take them out of the names"
            )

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
        names = ", ".join(map(repr, index.strays[:3])) + (" and others" if len(index.strays) > 3 else "")
        warn(f"{index.tar.describe()} holds members that go with no image, and are left out: {names}.")
    part = ForeignPart(indexes, None, lambda member: labels_beside(tars, member, Choices()))
    for doubt in part.doubts():
        warn(f"{part.name}: {doubt}.")
    if part.contents.has_class_folders(int(part.counts.sum())):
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
