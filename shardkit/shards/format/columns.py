"""columns.index: some fields of every sample, so that they can be read without the shards.

The file is a head (see head.py) and the columns. A column is
one msgpack value a sample, end to end. It is no part of the fingerprint, so it names the one that it is for.
"""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import msgpack
import numpy as np

from shardkit.errors import DamageError
from shardkit.fields.kinds import Kind
from shardkit.shards.format.head import MALFORMED, pack_head, read_head
from shardkit.shards.format.index import checksum
from shardkit.storage.folder import Folder

MAGIC = b"shardkit cols 1\n"
NUMBERS = {Kind.CLASS: np.int64, Kind.INT: np.int64, Kind.FLOAT: np.float64, Kind.BOOL: np.bool_}
STORED_KINDS = frozenset([*NUMBERS, Kind.TEXT, Kind.OBJECT_CLASS])  # the small ones, which people choose by
SIZES = "image"  # the column of each image's height and width
# The column of the height, width and EXIF orientation that each image had, or nil if it is stored as it was.
ORIGINS = "\0origin"
_ARRAY, _LONG_INT = 1, 2  # msgpack extensions, for values that only other people's tars have


def to_cell(value: Any) -> bytes:
    cell: bytes = msgpack.packb(value, default=_extension, unicode_errors="surrogatepass")
    return cell


def to_cells(
    fields: Mapping[str, Kind], values: Mapping[str, Any], size: tuple[int, int]
) -> dict[str, bytes]:
    """One sample's entry in each column that a write stores. `size` is the stored image's."""
    cells = {name: to_cell(values.get(name)) for name, kind in fields.items() if kind in STORED_KINDS}
    return cells | {SIZES: to_cell(size)}


def from_cells(column: bytes | bytearray) -> Iterator[Any]:
    options = {"strict_map_key": False, "unicode_errors": "surrogatepass", "max_buffer_size": 0}
    return iter(msgpack.Unpacker(io.BytesIO(column), ext_hook=_from_extension, **options))


def to_file(fingerprint: str, columns: Mapping[str, bytes | bytearray]) -> bytes:
    places, offset = {}, 0
    for name, column in columns.items():
        places[name] = (offset, len(column), checksum(column))
        offset += len(column)
    return b"".join([pack_head(MAGIC, {"fingerprint": fingerprint, "columns": places}), *columns.values()])


def read_column(folder: Folder, file: str, fingerprint: str, name: str) -> bytearray | None:
    """None if the file lacks the column, or was left by another dataset. Raises `DamageError` if it is unsound."""
    size = folder.stat(file).size

    def read(offset: int, length: int, expected: int | None = None) -> bytearray:
        if not 0 <= offset <= offset + length <= size:
            raise ValueError
        folder.read_into(file, offset, memoryview(data := bytearray(length)))
        if expected not in (None, checksum(data)):
            raise ValueError
        return data

    try:
        head, end = read_head(MAGIC, read)
        if head["fingerprint"] != fingerprint or name not in head["columns"]:
            return None
        offset, length, expected = head["columns"][name]
        return read(end + offset, length, expected)
    except MALFORMED:
        raise DamageError(f"{folder.describe(file)} is damaged") from None


def _extension(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, int):
        return msgpack.ExtType(_LONG_INT, b"%d" % value)
    np.save(file := io.BytesIO(), value, allow_pickle=False)
    return msgpack.ExtType(_ARRAY, file.getvalue())


def _from_extension(code: int, data: bytes) -> Any:
    if code == _ARRAY:
        return np.load(io.BytesIO(data), allow_pickle=False)
    return int(data) if code == _LONG_INT else msgpack.ExtType(code, data)
