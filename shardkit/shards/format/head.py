"""The start that columns.index and a foreign tar's index share.

It is 16 bytes of magic, the head's length and checksum (8 bytes each), and the head, in msgpack.
"""

import struct
from collections.abc import Callable
from typing import Any

import msgpack

from shardkit.shards.format.index import checksum

MALFORMED = (ValueError, TypeError, KeyError, AttributeError, OverflowError, msgpack.UnpackException)
_START = struct.Struct("<16sQQ")
_LARGEST = 64 << 20


def pack_head(magic: bytes, head: dict[str, Any]) -> bytes:
    packed: bytes = msgpack.packb(head)
    return _START.pack(magic, len(packed), checksum(packed)) + packed


def read_head(magic: bytes, read: Callable[[int, int], bytes | bytearray]) -> tuple[Any, int]:
    """The head, and where it ends. `read` takes an offset and a length. Raises one of `MALFORMED`."""
    found, length, expected = _START.unpack(read(0, _START.size))
    if found != magic or length > _LARGEST or checksum(packed := read(_START.size, length)) != expected:
        raise ValueError
    return msgpack.unpackb(packed), _START.size + length
