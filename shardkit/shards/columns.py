"""Reads one field of every sample: from the file that `write` adds, or else by one scan, which is cached."""

import contextlib
import itertools
from typing import Any

import msgpack
import numpy as np
import xxhash

from shardkit.errors import DamageError, MissingFileError, OptionError, ShardkitError, printable, warn
from shardkit.fields.kinds import Kind
from shardkit.shards.cache import CachedPart
from shardkit.shards.catalog import Catalog, check_sample, read_block
from shardkit.shards.foreign.index import user_cache
from shardkit.shards.format.columns import NUMBERS, STORED_KINDS, from_cells, read_column, to_cell, to_file
from shardkit.shards.format.names import COLUMNS_NAME
from shardkit.shards.format.part import NativePart, Part
from shardkit.storage.folder import RequestError, write_file
from shardkit.storage.local import LocalFolder
from shardkit.storage.lock import locked
from shardkit.storage.parallel import in_parallel

_PIXELS = (Kind.IMAGE, Kind.MASK, Kind.OBJECT_MASKS, Kind.PAIR)


def column(catalog: Catalog, name: str) -> Any:
    """A NumPy array of numbers, or a list of values in the form that a record has them."""
    kind = catalog.fields.get(name)
    if kind is None and name == "index":
        return np.arange(catalog.samples, dtype=np.int64)
    if kind is None or kind in _PIXELS:
        others = ", ".join(printable(n) for n, kind in catalog.fields.items() if kind not in _PIXELS)
        fault = "has no field" if kind is None else "holds pixels, and no column, in"
        raise OptionError(f'{catalog.name} {fault} "{printable(name)}". Its columns are {others}.')
    cells = [_stored(part, name) or _scanned(part, name) for part in catalog.parts]
    values = itertools.chain.from_iterable(map(from_cells, cells))
    try:
        found: Any = np.fromiter(values, NUMBERS[kind]) if kind in NUMBERS else list(values)
        if len(found) == catalog.samples:
            return found
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException):
        pass
    raise DamageError(
        f'The column "{printable(name)}" of {catalog.name} does not hold one {kind} for each sample. If there '
        f"is a {COLUMNS_NAME}, delete it; otherwise write the dataset again."
    )


def _stored(part: Part, name: str) -> bytearray | None:
    part = part.part if isinstance(part, CachedPart) else part
    try:
        if isinstance(part, NativePart):
            return read_column(part.folder, COLUMNS_NAME, part.fingerprint, name)
    except MissingFileError:
        pass
    except RequestError as error:  # Without the right to list a bucket, a missing file is a refusal.
        if not 400 <= error.status < 500:
            raise
    except DamageError as error:
        warn(f"{str(error).rstrip('.')}, so the column is read from the shards. Copy it again, or delete it.")
    return None


def _scanned(part: Part, name: str) -> bytearray:
    """A scan reads every byte, so it keeps all the small columns and not just the wanted one."""
    folder = user_cache("columns")
    if cached := _cached(folder, part, name):
        return cached
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            folder.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(
                locked(folder.path / f"{_key(part, '')}.lock")
            )  # One rank scans; the rest wait.
        if cached := _cached(folder, part, name):
            return cached
        columns = _scan(part, [n for n, kind in part.fields.items() if kind in STORED_KINDS or n == name])
        try:
            for each, cells in columns.items():
                write_file(folder, _key(part, each), to_file(part.fingerprint, {each: cells}))
        except ShardkitError:
            warn(
                f"Cannot keep columns in {folder.describe()}, so {part.name} is scanned each time. Set "
                "XDG_CACHE_HOME to a folder that can be written."
            )
        return columns[name]


def _scan(part: Part, names: list[str]) -> dict[str, bytearray]:
    alone = Catalog([part])

    def scan_block(block: int) -> list[bytes]:
        rows = []
        for sample, (data, expected) in enumerate(read_block(part, block), int(alone.firsts[block])):
            try:
                check_sample(data, expected)
                rows.append(part.layout.parse(data, names).values)
            except DamageError as error:
                raise alone.damage(sample, error, data) from None
        return [b"".join(to_cell(row.get(name)) for row in rows) for name in names]

    columns = {name: bytearray() for name in names}
    for pieces in in_parallel(scan_block, range(len(part.counts)), part.concurrency, "Reading columns"):
        for cells, piece in zip(columns.values(), pieces):
            cells += piece
    return columns


def _cached(folder: LocalFolder, part: Part, name: str) -> bytearray | None:
    try:
        return read_column(folder, _key(part, name), part.fingerprint, name)
    except ShardkitError:
        return None


def _key(part: Part, name: str) -> str:
    return xxhash.xxh3_128_hexdigest(
        ascii((part.fingerprint, name, str(part.fields.get(name)), part.classes)).encode()
    )
