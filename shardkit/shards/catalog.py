"""Whatever a user passes as `data`, opened as one numbered run of blocks."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from shardkit.errors import DamageError, MissingFileError, OptionError, ShardkitError
from shardkit.shards.index import checksum
from shardkit.shards.manifest import MANIFEST_NAME
from shardkit.shards.part import AGAIN, NativePart, Part
from shardkit.storage.folder import open_folder

Location = str | os.PathLike[str]
Data = Location | Sequence[Location]


class Catalog:
    """Blocks and samples are numbered straight through the parts."""

    def __init__(self, parts: Sequence[Part]) -> None:
        first = parts[0]
        for part in parts[1:]:
            for what in ("classes", "fields"):
                if getattr(part, what) != getattr(first, what):
                    raise ShardkitError(f"{first.name} and {part.name} have different {what}.")
        self.parts = parts
        self.name = ", ".join(part.name for part in parts)
        self.classes = first.classes
        self.fields = first.fields
        self.counts = np.concatenate([part.counts for part in parts])
        self.firsts = np.cumsum(self.counts) - self.counts  # each block's first sample
        self.samples = int(self.counts.sum())
        joined = "".join(part.fingerprint for part in parts)
        self.fingerprint = joined if len(parts) == 1 else xxhash.xxh3_128_hexdigest(joined.encode())
        self._part_firsts = np.cumsum([0] + [len(part.counts) for part in parts])

    def part_of(self, block: int) -> tuple[int, int]:
        """The part that holds a block, and the block's number in it."""
        part = int(self._part_firsts.searchsorted(block, "right")) - 1
        return part, block - int(self._part_firsts[part])

    def locate(self, sample: int) -> tuple[Part, int, int]:
        """A sample's part, its block in that part, and its place in that block."""
        block = int(self.firsts.searchsorted(sample, "right")) - 1
        part, inner = self.part_of(block)
        return self.parts[part], inner, sample - int(self.firsts[block])

    def describe(self, sample: int, data: memoryview | None = None) -> str:
        """A sample's shard and key and, if its bytes still tell, its source file."""
        part, block, member = self.locate(sample)
        where = part.describe(block, member)
        key, filename = part.layout.identify(data) if data is not None else (None, None)
        if key is not None and ", key " not in where:
            where += f", key {key}"
        return f"{where} (from {filename!r})" if filename else where

    def damage(self, sample: int, cause: object, data: memoryview | None = None) -> DamageError:
        return DamageError(f"{self.describe(sample, data)}: {str(cause).rstrip('.')}. {AGAIN}")


def check_sample(data: memoryview, expected: int) -> None:
    if checksum(data) != expected:
        raise DamageError("its checksum is wrong, so the shard is damaged or is not this dataset's")


def open_catalog(
    data: Data,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache: Location | None = None,
    cache_size: int | str | None = None,
) -> Catalog:
    locations = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(locations, Sequence) or not all(isinstance(x, str | os.PathLike) for x in locations):
        raise OptionError(
            f"data must be a folder, a URL, a pattern of tars or a list of those, not {type(data).__name__}. "
            "To load a torch dataset, first turn it into shards with shardkit.write."
        )
    if not locations:
        raise OptionError("data is an empty list. Give at least one folder, URL or pattern of tars.")
    return Catalog([_open_part(location, storage_options) for location in locations])


def _open_part(location: Location, storage_options: Mapping[str, Any] | None) -> Part:
    folder = open_folder(location, storage_options)
    try:
        folder.stat(MANIFEST_NAME)
    except MissingFileError:
        raise NoShardsError(f"{folder.describe()} holds no {MANIFEST_NAME}.") from None
    return NativePart(folder)


class NoShardsError(ShardkitError):
    """A place holds neither a manifest nor tars. It may still be a folder of images."""
