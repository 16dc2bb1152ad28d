"""What a write is made from, so that a later run can tell whether it is the same one."""

import dataclasses
import functools
import io
import os
import pickle
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from shardkit.draws import permutation
from shardkit.shards.fields import Kind
from shardkit.sources.sample import FileRange, Sample, Source
from shardkit.writer.prepare import Item, read_image

_MISSING = -1


@dataclass
class Split:
    """One folder's samples, in the order in which they are written."""

    name: str
    fields: dict[str, Kind]
    samples: Sequence[Sample]
    lengths: Sequence[int]
    order: Any

    def __len__(self) -> int:
        return len(self.samples)


@dataclass
class Job:
    options: dict[str, Any]  # plain JSON
    source: str  # a digest of the samples, their files, the classes and the fields
    splits: list[Split]
    spool: Path

    def items(self, split: Split, start: int, *, ship: bool) -> Iterator[Item]:
        """The split's samples from `start` on.

        `ship` sends spooled images along, for workers that cannot see this machine's temporary files.
        """
        for number in map(int, split.order[start:]):
            sample, length = split.samples[number], split.lengths[number]
            if ship and _spooled(sample.image, self.spool):
                sample = dataclasses.replace(sample, image=read_image(sample.image))
            yield Item(sample, None if length == _MISSING else length)


def survey(source: Source, options: dict[str, Any], seed: int, spool: Path) -> Job:
    """Files count as unchanged while their size and both of their times are."""
    digest = xxhash.xxh3_128(repr(source.classes).encode())
    stamp = functools.lru_cache(64)(_stamp)  # Samples of one tar come together.
    splits = []
    for name, samples in source.splits.items():
        fields = source.fields_of(name)
        digest.update(repr((name, len(samples), fields)).encode())
        lengths = array("q")
        for sample in samples:
            image = sample.image
            content: Any
            if isinstance(image, bytes) or _spooled(image, spool):
                data = read_image(image)
                length, content = len(data), xxhash.xxh3_128_digest(data)
            elif isinstance(image, FileRange):
                length, content = image.length, (image.offset, stamp(image.path))
            else:
                content = _stamp(image)
                length = content[0] if content else _MISSING
            lengths.append(length)
            # A mask's maker holds the size and time of the file that it will read.
            facts = (sample.filename, sample.values, sample.stated_size, sample.relative_boxes)
            digest.update(_serial((facts, length, content)))
        if len(samples):
            order = permutation(seed, 0, "write", len(samples))
            splits.append(Split(name, fields, samples, lengths, order))
    return Job(options, digest.hexdigest(), splits, spool)


def _spooled(image: str | bytes | FileRange, spool: Path) -> bool:
    path = image.path if isinstance(image, FileRange) else image
    return isinstance(path, str) and path.startswith(f"{spool}{os.sep}")


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _serial(value: Any) -> bytes:
    """Bytes to hash, never to load."""
    out = io.BytesIO()
    pickler = pickle.Pickler(out, 4)
    pickler.fast = True  # With a memo, the bytes would depend on which equal objects are the same object.
    pickler.dump(value)
    return out.getvalue()
