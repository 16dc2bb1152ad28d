"""Reads every byte of a dataset, and lists all that is wrong with it."""

import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardkit.errors import DamageError
from shardkit.images.codecs import decode
from shardkit.shards.catalog import Catalog, check_sample, read_block
from shardkit.shards.foreign.index import TarIndex, open_index
from shardkit.shards.foreign.part import ForeignPart
from shardkit.shards.foreign.tar import Tar, concurrency_of
from shardkit.shards.format.columns import ORIGINS, read_column
from shardkit.shards.format.index import SAMPLE_ROW, index_name
from shardkit.shards.format.names import COLUMNS_NAME
from shardkit.shards.format.part import NativePart
from shardkit.shards.locate import Data, open_splits
from shardkit.shards.scans import optional_file
from shardkit.storage.folder import Folder, TruncatedError
from shardkit.storage.parallel import in_parallel

_LONGEST_END = 1 << 20  # of the zeros after a shard's last sample


@dataclass
class VerifyReport:
    shards: int = 0
    samples: int = 0
    sound: int = 0  # samples that were read and found right
    bytes: int = 0  # of the shards
    damage: list[str] = field(default_factory=list)


def verify(data: Data, storage_options: Mapping[str, Any] | None = None) -> VerifyReport:
    """Damage is listed. What stops the check itself, such as a refused key, is raised."""
    report, tars = VerifyReport(), list[Tar]()
    for location in [data] if isinstance(data, str | os.PathLike) else data:
        for folders, found in open_splits(location, storage_options).values():
            tars += found
            for folder in folders:
                _verify_folder(folder, report)
    if tars:
        _verify_tars(tars, report)
    report.damage = list(dict.fromkeys(report.damage))
    return report


def _verify_folder(folder: Folder, report: VerifyReport) -> None:
    try:
        part = NativePart(folder)
    except DamageError as error:
        report.damage.append(str(error))
        return
    shards = part.manifest.shards
    report.shards += len(shards)
    report.bytes += sum(shard.filesize for shard in shards)
    for damage in in_parallel(functools.partial(_check_files, part), range(len(shards)), part.concurrency):
        report.damage += damage
    _check_blocks(Catalog([part]), report)
    try:
        with optional_file():
            for name in (*part.fields, ORIGINS):
                read_column(folder, COLUMNS_NAME, part.fingerprint, name)
    except DamageError as error:
        report.damage.append(f"{error}. Delete it: its columns can be read from the shards.")


def _check_files(part: NativePart, number: int) -> list[str]:
    """What the samples' checksums do not cover: the files' sizes, and the zeros that end a tar."""
    shard, folder = part.manifest.shards[number], part.folder
    last = int(part.blocks["shard"].searchsorted(number, "right")) - 1
    end = int(part.blocks["offset"][last] + part.blocks["length"][last]) if shard.nsamples else 0
    damage = []
    for name, expected in (
        (shard.url, shard.filesize),
        (index_name(shard.url), shard.nsamples * SAMPLE_ROW.itemsize),
    ):
        try:
            if (size := folder.stat(name).size) != expected:
                state = "is truncated" if size < expected else "is too long"
                damage.append(
                    f"{folder.describe(name)} {state}: it has {size:,} bytes and needs {expected:,}."
                )
            elif name == shard.url:
                tail = bytearray(min(size - end, _LONGEST_END))
                folder.read_into(name, end, memoryview(tail))
                if any(tail):
                    damage.append(f"{folder.describe(name)} is damaged after its last sample.")
        except DamageError as error:
            damage.append(str(error))
    return damage


def _verify_tars(tars: list[Tar], report: VerifyReport) -> None:
    def index(tar: Tar) -> tuple[TarIndex | None, list[str]]:
        damage: list[str] = []
        try:
            return open_index(tar, damage.append), damage
        except DamageError as error:
            return None, [*damage, str(error)]

    indexes = []
    for found, damage in in_parallel(index, tars, concurrency_of(tars), "Indexing tars"):
        report.damage += damage
        indexes += [found] if found else []
    report.shards += len(tars)
    report.bytes += sum(found.entry.size for found in indexes)
    if not report.damage or any(found.samples for found in indexes):
        _check_blocks(Catalog([ForeignPart(indexes)]), report)


def _check_blocks(catalog: Catalog, report: VerifyReport) -> None:
    report.samples += catalog.samples
    threads = max(catalog.parts[0].concurrency, min(16, os.cpu_count() or 1))
    blocks = range(len(catalog.counts))
    for verdicts in in_parallel(lambda block: list(_verdicts(catalog, block)), blocks, threads, "Verifying"):
        report.sound += verdicts.count(None)
        report.damage += filter(None, verdicts)


def _verdicts(catalog: Catalog, block: int) -> Iterator[str | None]:
    """None for each sound sample, and a message for each fault."""
    part, first = catalog.parts[0], int(catalog.firsts[block])
    try:
        samples = read_block(part, block)
    except DamageError as error:
        if not (
            isinstance(error, TruncatedError) and isinstance(part, NativePart)
        ):  # That is listed already.
            yield str(error)
        return
    for sample, (data, expected) in enumerate(samples, first):
        try:
            check_sample(data, expected)
            record = part.layout.parse(data, part.fields)
            if not part.layout.upright:  # shardkit checked its own images as it wrote them.
                decode(record.image, None, upright=False)
            yield None
        except DamageError as error:
            yield f"{catalog.describe(sample, data)}: {str(error).rstrip('.')}."
