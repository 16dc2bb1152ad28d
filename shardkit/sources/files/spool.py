"""The temporary file in which the rows of a Python source wait.

Shuffling needs every row, and an iterable gives each only once.
"""

from array import array
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from shardkit.sources.sample import FileRange

_ARRAY = 1  # msgpack's extension code for a NumPy array


class Spool:
    def __init__(self, folder: Path) -> None:
        self._path = str(folder / "python.spool")
        self._ranges = array("q")  # each row's offset and length
        self._size = 0
        self._file = open(self._path, "xb")  # noqa: SIM115

    def __len__(self) -> int:
        return len(self._ranges) // 2

    def store(self, data: bytes) -> FileRange:
        self._file.write(data)
        self._size += len(data)
        return FileRange(self._path, self._size - len(data), len(data))

    def append(self, row: Any) -> None:
        stored = self.store(msgpack.packb(row, default=_pack_array, unicode_errors="surrogatepass"))
        self._ranges.extend((stored.offset, stored.length))

    def close(self) -> None:
        self._file.close()

    def row(self, number: int) -> Any:
        """Read a row back, once the spool is closed. Its tuples have become lists."""
        with open(self._path, "rb", buffering=0) as file:
            file.seek(self._ranges[2 * number])
            data = file.read(self._ranges[2 * number + 1])
        return msgpack.unpackb(data, ext_hook=_unpack_array, unicode_errors="surrogatepass")


def _pack_array(value: NDArray[Any]) -> msgpack.ExtType:
    return msgpack.ExtType(_ARRAY, msgpack.packb((value.dtype.str, value.shape, value.tobytes())))


def _unpack_array(code: int, data: bytes) -> NDArray[Any]:
    dtype, shape, body = msgpack.unpackb(data)
    return np.frombuffer(body, dtype).reshape(shape)
