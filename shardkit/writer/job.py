"""Lists a source's samples in writing order, with a digest by which a later run recognises the same job."""

import dataclasses
import functools
import io
import os
import pickle
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from tqdm import tqdm

from shardkit.draws import permutation
from shardkit.executors import ordered_map
from shardkit.fields.kinds import Kind
from shardkit.shards.format.record import pair_members
from shardkit.sources.sample import FileRange, Sample, Source, read_image
from shardkit.writer.prepare import Item

_MISSING = -1
_LISTING_THREADS = 4  # On a network file system, each stat is a round trip.
_LISTING_CHUNK = 128


@dataclass
class Split:
    """One folder's samples, in the order in which they are written."""

    name: str
    fields: dict[str, Kind]
    samples: Sequence[Sample]
    lengths: Sequence[int]  # of each image, in bytes
    order: Any  # indexes into `samples`

    def __len__(self) -> int:
        return len(self.samples)


@dataclass
class WriteJob:
    options: dict[str, Any]  # plain JSON
    source: str  # a digest of the samples, their files, the classes and the fields
    splits: list[Split]
    spool: Path  # the temporary folder for images that are not local files

    def items(self, split: Split, start: int, *, ship: bool) -> Iterator[Item]:
        """The split's samples from `start` on.

        `ship` sends spooled images along, for workers that cannot see this machine's temporary files.
        """
        pairs = list(pair_members(split.fields))
        for number in map(int, split.order[start:]):
            sample, length = split.samples[number], split.lengths[number]
            if ship and _spooled(sample.image, self.spool):
                sample = dataclasses.replace(sample, image=read_image(sample.image))
            if ship and pairs:
                held = {
                    n: read_image(sample.values[n]) for n in pairs if _spooled(sample.values[n], self.spool)
                }
                sample = dataclasses.replace(sample, values=sample.values | held)
            yield Item(sample, None if length == _MISSING else length)


def plan_job(source: Source, options: dict[str, Any], seed: int, spool: Path) -> WriteJob:
    digest = xxhash.xxh3_128(repr((source.classes, source.keypoint_names, source.flip)).encode())
    splits = []
    with ThreadPoolExecutor(_LISTING_THREADS, "shardkit-list") as threads:
        for name, samples in source.splits.items():
            fields, lengths = source.fields_of(name), array("q")
            digest.update(repr((name, len(samples), fields)).encode())
            chunks = (
                range(len(samples))[start : start + _LISTING_CHUNK]
                for start in range(0, len(samples), _LISTING_CHUNK)
            )
            digest_chunk = functools.partial(_digest_chunk, samples, list(pair_members(fields)), spool)
            with tqdm(total=len(samples), desc="listing", leave=False, disable=None, delay=1) as bar:
                for chunk_digest, chunk_lengths in ordered_map(
                    threads, digest_chunk, chunks, ahead=_LISTING_THREADS
                ):
                    digest.update(chunk_digest)
                    lengths.extend(chunk_lengths)
                    bar.update(len(chunk_lengths))
            if len(samples):
                order = (
                    range(len(samples)) if source.is_shuffled else permutation(seed, 0, "write", len(samples))
                )
                splits.append(Split(name, fields, samples, lengths, order))
    return WriteJob(options, digest.hexdigest(), splits, spool)


def _digest_chunk(
    samples: Sequence[Sample], pairs: list[str], spool: Path, chunk: range
) -> tuple[bytes, list[int]]:
    """A digest of some samples, and their images' lengths. A file is known by its size and times."""
    digest, lengths = xxhash.xxh3_128(), []
    stamp = functools.cache(_stamp)  # Samples of one tar come together.

    def identity(image: str | bytes | FileRange) -> tuple[int, Any]:
        if isinstance(image, bytes) or _spooled(image, spool):
            data = read_image(image)
            return len(data), xxhash.xxh3_128_digest(data)
        if isinstance(image, FileRange):
            return image.length, (image.offset, stamp(image.path))
        status = stamp(image)
        return status[0] if status else _MISSING, status

    for sample in map(samples.__getitem__, chunk):
        length, content = identity(sample.image)
        values = sample.values | {name: identity(sample.values[name]) for name in pairs}
        lengths.append(length)
        # A mask that is read later is covered too: its callable holds the file's size and time.
        facts = (sample.filename, values, sample.stated_size, sample.relative_boxes, sample.redrawn)
        digest.update(_pickled((facts, length, content)))
    return digest.digest(), lengths


def _spooled(image: str | bytes | FileRange, spool: Path) -> bool:
    path = image.path if isinstance(image, FileRange) else image
    return isinstance(path, str) and path.startswith(f"{spool}{os.sep}")


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _pickled(value: Any) -> bytes:
    """Bytes to hash, never to load."""
    out = io.BytesIO()
    pickler = pickle.Pickler(out, 4)
    pickler.fast = True  # With a memo, the bytes would depend on which equal objects are the same object.
    pickler.dump(value)
    return out.getvalue()
