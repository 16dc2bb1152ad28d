"""Opens whatever a user passes as `data` as a `Catalog`: its parts, with blocks and samples numbered."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from shardkit.errors import DamageError, OptionError, warn
from shardkit.shards.cache import Cache, CachedPart
from shardkit.shards.foreign.part import open_tars
from shardkit.shards.format.index import checksum
from shardkit.shards.format.part import REPAIR_ADVICE, FetchBuffer, Members, NativePart, Part
from shardkit.shards.format.record import Layout
from shardkit.shards.join import Join
from shardkit.shards.locate import Data, Found, Location, find
from shardkit.storage.options import warn_of_unused


class Catalog(Join):
    """Blocks and samples are numbered straight through the parts."""

    def __init__(self, parts: Sequence[Part], classes: Sequence[str] = ()) -> None:
        """`classes` get the first numbers, whatever the parts' own lists are."""
        super().__init__(parts, classes)
        holders: dict[str, Part] = {}
        for part in parts:
            if (first := holders.setdefault(part.fingerprint, part)) is not part:
                warn(f"{first.name} and {part.name} are copies of one dataset, so each sample comes twice.")
        self.parts = parts
        self.name = ", ".join(part.name for part in parts)
        self.counts = np.concatenate([part.counts for part in parts])
        self.firsts = np.cumsum(self.counts) - self.counts  # each block's first sample
        self.samples = int(self.counts.sum())
        joined = "".join(part.fingerprint for part in parts)
        self.fingerprint = joined if len(parts) == 1 else xxhash.xxh3_128_hexdigest(joined.encode())
        self._part_firsts = np.cumsum([0] + [len(part.counts) for part in parts])

    def layout_of(self, part: Part) -> Layout:
        return self.layouts[self.parts.index(part)]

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
        if key is not None:
            where += f", key {key}"
        return f"{where} (from {filename!r})" if filename else where

    def damage(self, sample: int, cause: object, data: memoryview | None = None) -> DamageError:
        return DamageError(f"{self.describe(sample, data)}: {str(cause).rstrip('.')}. {REPAIR_ADVICE}")


def check_sample(data: memoryview, expected: int) -> None:
    if checksum(data) != expected:
        raise DamageError("its checksum is wrong, so the shard is damaged or is not this dataset's")


def read_block(part: Part, block: int, members: Members | None = None) -> list[tuple[memoryview, int]]:
    """The bytes and the expected checksum of some of a block's samples, or of all."""
    buffer = FetchBuffer()
    rows = part.fetch(block, np.arange(part.counts[block]) if members is None else members, buffer)
    return [(buffer.sample(at, length), expected) for at, length, expected in rows.tolist()]


def open_catalog(
    data: Data,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache: Location | None = None,
    cache_size: int | str | None = None,
    skip: bool = False,
) -> Catalog:
    warn_of_unused(storage_options, [data])
    parts = open_parts(find(data, storage_options), skip=skip)
    return Catalog(with_cache(parts, cache, cache_size))


def with_cache(parts: Sequence[Part], cache: Location | None, cache_size: int | str | None) -> Sequence[Part]:
    if cache is None and cache_size is not None:
        raise OptionError("cache_size needs cache, the folder to keep the blocks in.")
    kept = None if cache is None else Cache(cache, cache_size)
    return parts if kept is None else [CachedPart(part, kept) for part in parts]


def open_parts(found: Found, *, skip: bool = False) -> list[Part]:
    """A part for each dataset, then one for all the foreign tars. `skip` leaves out unfinished tars."""
    folders, tars = found
    return [*map(NativePart, folders), *([open_tars(tars, skip=skip)] if tars else [])]
