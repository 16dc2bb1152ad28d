"""Reads one field of every sample: from the file that `write` adds, or else by one scan, which is cached."""

import contextlib
import itertools
from typing import Any

import msgpack
import numpy as np
import xxhash
from numpy.typing import NDArray

from shardkit.errors import (
    DamageError,
    OptionError,
    ShardkitError,
    counted,
    printable,
    warn,
)
from shardkit.fields.kinds import Kind
from shardkit.images.codecs import image_size
from shardkit.shards.cache import uncached
from shardkit.shards.catalog import Catalog, check_sample, read_block
from shardkit.shards.foreign.index import TarIndex
from shardkit.shards.foreign.part import ForeignPart
from shardkit.shards.format.columns import (
    NUMBERS,
    SIZES,
    STORED_KINDS,
    from_cells,
    read_column,
    to_cell,
    to_file,
)
from shardkit.shards.format.names import COLUMNS_NAME
from shardkit.shards.format.part import NativePart, Part
from shardkit.shards.join import Renumbered
from shardkit.shards.scans import keep, one_at_a_time, optional_file, user_cache
from shardkit.storage.local import LocalFolder
from shardkit.storage.parallel import in_parallel

_PIXELS = (Kind.IMAGE, Kind.MASK, Kind.OBJECT_MASKS, Kind.PAIR)
_SIDES = ("height", "width")


def column(catalog: Catalog, name: str) -> Any:
    """A NumPy array of numbers, or a list of values in the form that a record has them."""
    kind = catalog.fields.get(name)
    if kind is None and name == "index":
        return np.arange(catalog.samples, dtype=np.int64)
    if kind is None and name in _SIDES:
        return np.concatenate([_sizes(part)[:, _SIDES.index(name)] for part in catalog.parts])
    catalog.require([name])
    if kind is None or kind in _PIXELS:
        others = [*(n for n, kind in catalog.fields.items() if kind not in _PIXELS), *_SIDES]
        fault = "has no field" if kind is None else "holds pixels, and no column, in"
        raise OptionError(
            f'{catalog.name} {fault} "{printable(name)}". Its columns are '
            f"{printable(', '.join(dict.fromkeys(others)))}."
        )
    pieces = []
    for part, layout in zip(catalog.parts, catalog.layouts):
        values = _values(part, name, NUMBERS.get(kind))
        if isinstance(layout, Renumbered) and name in layout.names:
            one_each = isinstance(values, np.ndarray)
            values = layout.value(name, values) if one_each else [layout.value(name, x) for x in values]
        pieces.append(values)
    return np.concatenate(pieces) if kind in NUMBERS else list(itertools.chain.from_iterable(pieces))


def _sizes(part: Part) -> NDArray[np.int64]:
    """Each upright image's height and width."""
    if part.images.smallest == part.images.largest != (0, 0):
        return np.full((int(part.counts.sum()), 2), part.images.largest, np.int64)
    sizes: NDArray[np.int64]
    if isinstance(own := uncached(part), ForeignPart) and not any(index.is_old for index in own.indexes):
        sizes = np.concatenate(list(in_parallel(TarIndex.sizes, own.indexes, own.concurrency)))
    else:
        sizes = _values(part, SIZES, np.dtype((np.int64, 2)))
    if len(unread := np.flatnonzero(sizes[:, 0] == 0)):
        warn(
            f"{counted(len(unread), 'image')} of {part.name} cannot be read, so their width and height are 0. "
            f"The first is {Catalog([part]).describe(int(unread[0]))}."
        )
    return sizes


def _values(part: Part, name: str, dtype: Any) -> Any:
    cells = stored_column(part, name) or _scanned(part, name)
    with contextlib.suppress(ValueError, TypeError, OverflowError, msgpack.UnpackException):
        found: Any = np.fromiter(from_cells(cells), dtype) if dtype else list(from_cells(cells))
        if len(found) == part.counts.sum():
            return found
    raise DamageError(
        f'The column "{printable(name)}" of {part.name} does not hold one value for each sample. If there '
        f"is a {COLUMNS_NAME}, delete it; otherwise write the dataset again."
    )


def stored_column(part: Part, name: str) -> bytearray | None:
    try:
        with optional_file():
            if isinstance(part := uncached(part), NativePart):
                return read_column(part.folder, COLUMNS_NAME, part.fingerprint, name)
    except DamageError as error:
        warn(f"{str(error).rstrip('.')}, so the column is read from the shards. Copy it again, or delete it.")
    return None


def _scanned(part: Part, name: str) -> bytearray:
    """A scan reads every byte, so it keeps all the small columns and not just the wanted one."""
    folder = user_cache("columns")
    if cached := _cached(folder, part, name):
        return cached
    with one_at_a_time(folder, _key(part, "")):
        if cached := _cached(folder, part, name):
            return cached
        names = [n for n, kind in part.fields.items() if kind in STORED_KINDS or n in (name, SIZES)]
        columns = _scan(part, names)
        for each, cells in columns.items():
            keep(folder, _key(part, each), to_file(part.fingerprint, {each: cells}))
        return columns[name]


def _scan(part: Part, names: list[str]) -> dict[str, bytearray]:
    alone = Catalog([part])

    def scan_block(block: int) -> list[bytes]:
        rows = []
        for sample, (data, expected) in enumerate(read_block(part, block), int(alone.firsts[block])):
            try:
                check_sample(data, expected)
                record = part.layout.parse(data, names)
                size = image_size(record.image, upright=part.layout.upright)
                rows.append(record.values | {SIZES: size or (0, 0)})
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
