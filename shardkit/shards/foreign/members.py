"""Looks at one member of a foreign tar, and decodes it by WebDataset's conventions. It never loads a pickle."""

import contextlib
import gzip
import io
import json
import zlib
from typing import Any, NamedTuple

import msgpack
import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DamageError
from shardkit.fields.kinds import Kind
from shardkit.images import codecs, jpeg, pillow
from shardkit.nested import MAX_DEPTH, is_too_deep
from shardkit.shards.foreign.keys import IMAGES, ending
from shardkit.shards.foreign.tar import Member, Read

Label = int | str
MOST_CLASSES = 1 << 20

_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript")
_LONGEST_LABEL = 200
_MOST_UNZIPPED = 256 << 20
_LARGEST_PICTURE = 2 << 30
_NPY_HEAD = 4096
_PNG_BANDS = {b"\0": "grey", b"\3": "palette"}  # by byte 25, the colour type
_PILLOW_BANDS = {"1": "grey", "L": "grey", "I;16": "grey", "P": "palette", "I": "whole", "F": "other"}
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, which is the limit"


class ExtensionStats(NamedTuple):
    """What a scan saw of the members with one extension."""

    members: int = 0
    regular: bool = True  # all are what the extension suggests: whole numbers, or arrays of pixels
    low: int = 0  # the range of the whole numbers
    high: int = 0

    def merged(self, other: "ExtensionStats") -> "ExtensionStats":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return ExtensionStats(self.members + other.members, self.regular and other.regular, low, high)


class Glance(NamedTuple):
    """What a scan sees of one member."""

    member: Member
    stats: ExtensionStats = ExtensionStats(1)
    label: Label | None = None
    size: tuple[int, int] | None = None  # of a picture or an array
    bands: str = "other"  # "colour", "palette", "grey" of up to 16 bits, or "whole" for other whole numbers


def glance(member: Member, read: Read, label_key: str) -> Glance:
    last = ending(member.name.lower())
    if last in IMAGES and member.size <= _LARGEST_PICTURE:
        body = read(member.offset, member.size)
        size = codecs.image_size(body, upright=False)
        return Glance(member, size=size, bands=bands_of(body) if size else "other")
    if last == "npy":
        return _glance_at_array(member, bytes(read(member.offset, min(member.size, _NPY_HEAD))))
    if member.name.lower().endswith(".npy.gz"):
        with contextlib.suppress(zlib.error):
            start = read(member.offset, min(member.size, _NPY_HEAD))
            head = zlib.decompressobj(wbits=31).decompress(start, _NPY_HEAD)
            return Glance(member, size=_glance_at_array(member, head).size)
    if last == "json" and member.size <= _MOST_UNZIPPED:
        text = bytes(read(member.offset, member.size))
        if not label_key.isascii() or f'"{label_key}"'.encode() in text:  # Parsing all would slow the scan.
            with contextlib.suppress(ValueError, RecursionError):
                return Glance(member, label=label_in(json.loads(text), label_key))
    if last not in _INTEGERS:
        return Glance(member)
    value = cls_value(read(member.offset, min(member.size, 4 * _LONGEST_LABEL + 8)))
    if isinstance(value, int) and abs(value) < 1 << 63:
        return Glance(member, ExtensionStats(1, True, value, value), as_label(value))
    return Glance(member, ExtensionStats(1, False), as_label(value))


def _glance_at_array(member: Member, head: bytes) -> Glance:
    stats = ExtensionStats(1, codecs.holds_pixels(head))
    shape, dtype = codecs.npy_layout(head) or ((), np.dtype(float))
    shape = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape  # a batch of one
    if len(shape) not in (2, 3) or not 0 < min(shape) <= max(shape) < 1 << 32:
        return Glance(member, stats)
    is_last = len(shape) == 2 or shape[2] in (1, 3) or shape[2] < shape[0]
    (height, width), bands = shape[:2] if is_last else shape[1:], "colour" if stats.regular else "other"
    if height * width == np.prod(shape, dtype=object) and dtype.kind in "bui":
        bands = "grey" if dtype.kind != "i" and dtype.itemsize <= 2 else "whole"
    return Glance(member, stats, None, (height, width), bands)


def bands_of(picture: bytes | memoryview) -> str:
    if picture[:4] == b"\x89PNG":
        return _PNG_BANDS.get(bytes(picture[25:26]), "colour")
    if header := jpeg.read_header(picture):
        return "grey" if header.colour_space == "Gray" else "colour"
    return _PILLOW_BANDS.get(pillow.open_image(picture).mode, "colour")


def cls_value(body: bytes | memoryview) -> Label | None:
    """The number in a .cls member, or else its text."""
    with contextlib.suppress(ValueError):
        return int(bytes(body))
    with contextlib.suppress(ValueError):
        return str(body, "utf-8-sig").strip()
    return None


def as_label(value: Any) -> Label | None:
    """The value, if it can be a class's name or number. -1 says that there is none."""
    if type(value) is int:
        return value if -1 <= value < MOST_CLASSES else None
    return value if type(value) is str and 0 < len(value) <= _LONGEST_LABEL and value.isprintable() else None


def label_in(document: Any, key: str) -> Label | None:
    """The class name or number under a key of a .json member."""
    return as_label(document.get(key) if isinstance(document, dict) else None)


def kind_of(extension: str, stats: ExtensionStats, samples: int) -> Kind:
    last = ending(extension.removesuffix(".gz"))
    if ending(extension) in _INTEGERS:
        return Kind.TEXT if not stats.regular else Kind.INT if stats.members == samples else Kind.VALUE
    if last in _TEXTS:
        return Kind.TEXT
    return Kind.ARRAY if last == "npy" or last in IMAGES else Kind.VALUE


def decoded(extension: str, kind: Kind, body: bytes | memoryview) -> Any:
    """A picture gives its own numbers: a palette's indices, not its colours."""
    try:
        data = _unzipped(body) if extension.endswith(".gz") else bytes(body)
        last = ending(extension.removesuffix(".gz"))
        if kind is Kind.TEXT:
            return data.decode()
        if last in _INTEGERS:
            return int(data)
        if last in ("json", "jsn"):
            value = json.loads(data)
            return value if data.count(b"[") + data.count(b"{") <= MAX_DEPTH else _shallow(value)
        if last in ("mp", "msg", "msgpack"):
            return _shallow(msgpack.unpackb(data, strict_map_key=False))
        if last == "npy":
            return codecs.decode_npy(data)
        return pillow.own_values(pillow.open_image(data)) if last in IMAGES else data
    except MemoryError:
        raise
    except Exception as error:  # NumPy's header parser raises nearly every type.
        cause = _TOO_DEEP if isinstance(error, RecursionError | msgpack.StackError) else error
        raise DamageError(f"its .{extension} member cannot be read ({cause})") from None


def decoded_map(extension: str, body: bytes | memoryview) -> NDArray[Any]:
    """A map's (H, W) values, or its (H, W, 3) colours if they are not all greys."""
    values: NDArray[Any] = decoded(extension, Kind.ARRAY, body)
    if values.ndim == 3:
        values = values if values.shape[2] <= 4 else np.moveaxis(values, 0, -1)
        values = values[:, :, : 3 if values.shape[2] >= 3 else 1]  # without alpha
        values = values[:, :, 0] if (values == values[:, :, :1]).all() else values
    return values.astype(np.uint8) if values.dtype == bool else values


def as_stored_ids(extension: str, ids: NDArray[Any]) -> NDArray[np.uint16]:
    if ids.min(initial=0) < 0 or ids.max(initial=0) > 65535:
        raise DamageError(f"its .{extension} member runs from {ids.min()} to {ids.max()}, past 0 to 65,535")
    return ids.astype(np.uint16)


def _shallow(value: Any) -> Any:
    if is_too_deep(value):
        raise ValueError(_TOO_DEEP)
    return value


def _unzipped(body: bytes | memoryview) -> bytes:
    with gzip.open(io.BytesIO(body)) as file:
        if len(data := file.read(_MOST_UNZIPPED + 1)) > _MOST_UNZIPPED:
            raise ValueError(f"it unzips to more than {_MOST_UNZIPPED >> 20} MiB")
    return data
