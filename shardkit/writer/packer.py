"""Packs one split's prepared samples into shards, and keeps the counts for its manifest."""

import base64
import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from shardkit.errors import MissingFileError
from shardkit.fields.kinds import Kind
from shardkit.fields.legend import Legend
from shardkit.shards.format.columns import to_file
from shardkit.shards.format.index import BLOCKS_NAME, SAMPLE_ROW, Rows, checksum, cut_blocks, index_name
from shardkit.shards.format.manifest import ImageSummary, Manifest, Shard, fingerprint
from shardkit.shards.format.names import COLUMNS_NAME, receipt_name, shard_name
from shardkit.shards.format.record import TRAILER, pack, packed_length, sample_key
from shardkit.sources.sample import Problem
from shardkit.storage.folder import Folder, write_file
from shardkit.writer.prepare import Prepared

_COMMON = 5  # image sizes that a manifest lists


@dataclass
class Tally:
    """Counts over written samples, and their columns."""

    samples: int = 0
    brightest: int = 0
    skipped: list[Problem] = field(default_factory=list)
    classes: Counter[int] = field(default_factory=Counter)
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)
    encodings: Counter[str] = field(default_factory=Counter)
    events: Counter[str] = field(default_factory=Counter)
    columns: dict[str, bytearray] = field(default_factory=lambda: defaultdict(bytearray))

    @property
    def consumed(self) -> int:
        return self.samples + len(self.skipped)

    def add(self, sample: Prepared) -> None:
        self.samples += 1
        self.brightest = max(self.brightest, sample.brightest)
        self.sizes[sample.size] += 1
        self.encodings[next(iter(sample.members)).rpartition(".")[2]] += 1
        for number in sample.classes:
            self.classes[number] += 1
        if sample.members.get("seek"):
            self.events["indexed"] += 1
        if sample.events:
            self.events.update(sample.events)
        for name, cell in sample.cells.items():
            self.columns[name] += cell

    def merge(self, other: "Tally") -> None:
        self.samples += other.samples
        self.brightest = max(self.brightest, other.brightest)
        self.skipped += other.skipped
        self.classes.update(other.classes)
        self.sizes.update(other.sizes)
        self.encodings.update(other.encodings)
        self.events.update(other.events)
        for name, cells in other.columns.items():
            self.columns[name] += cells

    def images(self, white: int) -> ImageSummary:
        heights, widths = zip(*self.sizes)
        common = sorted(self.sizes.items(), key=lambda item: (-item[1], item[0]))[:_COMMON]
        return ImageSummary(
            smallest=(min(heights), min(widths)),
            largest=(max(heights), max(widths)),
            common=[(*size, count) for size, count in common],
            encodings=dict(sorted(self.encodings.items())),
            sixteen_bit=self.events["sixteen_bit"],
            indexed=self.events["indexed"],
            white=white if self.events["sixteen_bit"] else 0,
        )

    def to_plain(self) -> dict[str, Any]:
        return vars(self) | {
            "classes": list(self.classes.items()),
            "sizes": list(self.sizes.items()),
            "columns": {name: base64.b64encode(cells).decode() for name, cells in self.columns.items()},
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Tally":
        return cls(
            samples=int(plain["samples"]),
            brightest=int(plain["brightest"]),
            skipped=[Problem(*problem) for problem in plain["skipped"]],
            classes=Counter(dict(plain["classes"])),
            sizes=Counter({(height, width): count for (height, width), count in plain["sizes"]}),
            encodings=Counter(plain["encodings"]),
            events=Counter(plain["events"]),
            columns={
                name: bytearray(base64.b64decode(text)) for name, text in dict(plain["columns"]).items()
            },
        )


class Packer:
    """Writes one folder's shards.

    Each shard has a receipt with its size and counts, from which an interrupted write resumes. The tar takes
    its final name after its index and receipt are written, so a tar that exists is a finished shard.
    """

    def __init__(self, folder: Folder, shard_size: int, check_still_ours: Callable[[], None]) -> None:
        self.folder = folder
        self.shards: list[Shard] = []
        self.tally = Tally()
        self._blocks: list[Rows] = []
        self._shard_size = shard_size
        self._check_still_ours = check_still_ours

    def recover(self) -> None:
        """Take over the shards that an earlier run of the same job finished."""
        sizes = {entry.name: entry.size for entry in self.folder.entries()}
        while (name := shard_name(len(self.shards))) in sizes:
            try:
                receipt = json.loads(self.folder.read(receipt_name(len(self.shards))))
                index = self.folder.read(index_name(name))
                if (receipt["size"], receipt["index"]) != (sizes[name], checksum(index)):
                    return
                tally = Tally.from_plain(receipt["tally"])
            except (MissingFileError, ValueError, KeyError, TypeError):
                return
            self._count(np.frombuffer(index, SAMPLE_ROW), sizes[name], tally)

    def pack(self, results: Iterator[Prepared | Problem]) -> None:
        """Write samples to the end. A shard is flushed or uploaded while the next one fills."""
        tally = Tally()
        sample = _next_sample(results, tally)
        finishing: Future[None] | None = None
        with ThreadPoolExecutor(1, "shardkit-finish") as finisher:
            while sample is not None:
                number = len(self.shards)
                with contextlib.ExitStack() as opened:
                    file = opened.enter_context(self.folder.create(shard_name(number)))
                    rows, size, sample = self._fill(file, sample, results, tally)
                    if finishing:
                        finishing.result()
                    finishing = finisher.submit(self._finish, opened.pop_all(), number, rows, size, tally)
                self._count(rows, size, tally)
                tally = Tally()
        if finishing:
            finishing.result()
        self.tally.merge(tally)  # This holds skipped samples, if no shard was written at all.

    def make_manifest(
        self, classes: list[str], fields: dict[str, Kind], legend: Legend, white: int
    ) -> Manifest:
        """Write the block index and the columns, and return the manifest for the caller to write."""
        self._check_still_ours()
        blocks = b"".join(rows.tobytes() for rows in self._blocks)
        write_file(self.folder, BLOCKS_NAME, blocks)
        digest = fingerprint(blocks, classes, fields, legend)
        write_file(self.folder, COLUMNS_NAME, to_file(digest, self.tally.columns))
        counts = [self.tally.classes[number] for number in range(len(classes))]
        return Manifest(classes, counts, fields, self.shards, self.tally.images(white), digest, legend)

    def _fill(
        self, file: BinaryIO, first: Prepared, results: Iterator[Prepared | Problem], tally: Tally
    ) -> tuple[Rows, int, Prepared | None]:
        """Returns the shard's rows and size, and the sample that did not fit."""
        rows: list[tuple[int, int, int]] = []
        size, room = 0, self._shard_size - len(TRAILER)
        sample: Prepared | None = first
        while sample is not None and (not rows or size + packed_length(sample.members) <= room):
            data = pack(sample_key(self.tally.samples + len(rows)), sample.members)
            file.write(data)
            rows.append((size, len(data), checksum(data)))
            size += len(data)
            tally.add(sample)
            sample = _next_sample(results, tally)
        file.write(TRAILER)
        return np.array(rows, SAMPLE_ROW), size + len(TRAILER), sample

    def _finish(self, opened: contextlib.ExitStack, number: int, rows: Rows, size: int, tally: Tally) -> None:
        with opened:
            self._check_still_ours()
            write_file(self.folder, index_name(shard_name(number)), rows.tobytes())
            receipt = {"size": size, "index": checksum(rows.tobytes()), "tally": tally.to_plain()}
            write_file(self.folder, receipt_name(number), json.dumps(receipt).encode())

    def _count(self, rows: Rows, size: int, tally: Tally) -> None:
        self._blocks.append(cut_blocks(rows, len(self.shards)))
        self.shards.append(Shard(shard_name(len(self.shards)), len(rows), size))
        self.tally.merge(tally)


def _next_sample(results: Iterator[Prepared | Problem], tally: Tally) -> Prepared | None:
    for result in results:
        if isinstance(result, Prepared):
            return result
        tally.skipped.append(result)
    return None
