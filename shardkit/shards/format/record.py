"""Packs one sample's fields into tar members, and parses them again."""

import functools
import io
import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import msgpack
import numpy as np

from shardkit.errors import DamageError
from shardkit.fields.kinds import Kind
from shardkit.fields.legend import Legend
from shardkit.fields.move import MovedRuns
from shardkit.fields.pairs import Paired
from shardkit.fields.rle import checked_runs
from shardkit.images.view import View

_OWN_MEMBER = (Kind.IMAGE, Kind.CLASS, Kind.MASK, Kind.PAIR)
_OBJECT_TYPES = {Kind.OBJECT_CLASS: np.int64, Kind.OBJECT_INT: np.int64, Kind.OBJECT_FLOAT: np.float32}
_PLAIN = frozenset(kind for kind in Kind if not kind.geometric and kind not in _OBJECT_TYPES)
_PAIR_ENDINGS = (b".jpg", b".png", b".webp", b".npy")
_ARRAYS = (Kind.ARRAY, Kind.TENSOR, Kind.KEYPOINTS)
_name_and_size = struct.Struct("100s24x11s").unpack_from  # of a tar header
_TAR_BLOCK = 512
TRAILER = bytes(2 * _TAR_BLOCK)
MAX_MEMBER = 8**11 - 1
# The parts of a USTAR header that are the same for every member, in every run.
_OWNER = b"0000644\0" + b"0000000\0" * 2  # mode, user and group
_TIME = b"00000000000\0"
_REST = (b"0" + bytes(100) + b"ustar\x0000").ljust(_TAR_BLOCK - 156, b"\0")  # a regular file
_FIXED_SUM = sum(_OWNER + _TIME + b" " * 8 + _REST)


class Record(NamedTuple):
    image: memoryview  # still encoded
    seek: memoryview | bytes  # empty where there is no seek index
    values: dict[str, Any]  # by field name, in the form that fields/kinds.py gives


class Layout(Protocol):
    """Parses a sample's bytes. It is sent to workers, so it holds no storage and no secret."""

    @property
    def upright(self) -> bool:
        """Whether EXIF rotation was applied before the images were stored."""

    def parse(self, data: memoryview, wanted: Collection[str]) -> Record:
        """At least the wanted fields. Raises `DamageError` with the cause alone; callers add the place."""

    def identify(self, data: memoryview) -> tuple[str | None, str | None]:
        """The key, unless `Part.describe` gives it, and the source file's name. The bytes may be damaged."""


def sample_key(position: int) -> str:
    """The key of the sample at this position of its dataset."""
    return f"{position:09d}"


def text_field(fields: Mapping[str, Kind]) -> str | None:
    """The field that is also stored as `.txt`, where CLIP trainers look for it."""
    return next((name for name in ("text", "caption") if fields.get(name) is Kind.TEXT), None)


def pair_members(fields: Mapping[str, Kind]) -> dict[str, str]:
    """What the extensions of each pair's members start with. A field's own name might not fit in a tar header."""
    names = sorted(name for name, kind in fields.items() if kind is Kind.PAIR)
    return {name: f"pair{number}" for number, name in enumerate(names)}


def to_members(fields: Mapping[str, Kind], values: Mapping[str, Any]) -> dict[str, bytes]:
    """Every member but the images and their seek indexes, by extension. All samples get the same ones."""
    members = {}
    if "label" in fields:
        members["cls"] = b"%d" % values["label"]
    if name := text_field(fields):
        members["txt"] = (values.get(name) or "").encode(errors="replace")
    packed = {name: values.get(name) for name, kind in fields.items() if kind not in _OWN_MEMBER}
    for name, value in packed.items():
        if fields[name] in _ARRAYS and value is not None:
            packed[name] = {"dtype": value.dtype.str, "shape": value.shape, "data": value.tobytes()}
    members["mp"] = msgpack.packb(packed)
    if "mask" in fields:
        from PIL import Image

        png = io.BytesIO()
        Image.fromarray(values["mask"]).save(png, "PNG", compress_level=3)
        members["mask.png"] = png.getvalue()
    return members


def pack(key: str, members: Mapping[str, bytes]) -> bytes:
    """One sample, headers and padding included. `tarfile` is too slow for the one thread that packs."""
    parts: list[bytes] = []
    for extension, body in members.items():
        name, size = f"{key}.{extension}".encode(), b"%011o\0" % len(body)
        check = b"%06o\0 " % (_FIXED_SUM + sum(name) + sum(size))
        parts += (
            name.ljust(100, b"\0"),
            _OWNER,
            size,
            _TIME,
            check,
            _REST,
            body,
            bytes(-len(body) % _TAR_BLOCK),
        )
    return b"".join(parts)


def packed_length(members: Mapping[str, bytes]) -> int:
    return sum(_TAR_BLOCK + len(body) + -len(body) % _TAR_BLOCK for body in members.values())


def to_arrays(
    fields: Mapping[str, Kind], values: Mapping[str, Any], height: int, width: int, *, as_runs: bool = False
) -> dict[str, Any]:
    """These fields of a record, with boxes, masks and per-object numbers as NumPy arrays.

    `as_runs` leaves instance masks as `MovedRuns`, checked but not drawn.
    """
    sample = {}
    try:
        for name, kind in fields.items():
            value = values.get(name)
            if kind in _PLAIN:  # The usual case comes first, because each `Kind.NAME` lookup is slow.
                pass
            elif kind is Kind.BOXES:
                value = np.array(value, np.float32).reshape(-1, 4)
            elif kind in _OBJECT_TYPES:
                value = np.array(value, _OBJECT_TYPES[kind])
            elif kind is Kind.OBJECT_MASKS:
                runs = [checked_runs(counts, height, width) for counts in value or ()]
                value = MovedRuns(runs, (height, width), [View.whole(height, width)])
                value = value if as_runs else value.render()
            elif kind is Kind.KEYPOINTS:
                value = np.asarray(value, np.float32)
            elif kind is Kind.MASK:
                value = np.asarray(value)
                if value.shape != (height, width):
                    raise ValueError(f"a mask of shape {value.shape} on a {height}x{width} image")
                value = value if value.dtype == np.uint8 else value.astype(np.int32)
            sample[name] = value
    except (ValueError, TypeError, OverflowError) as error:
        raise DamageError(f"its annotations cannot be read ({error})") from None
    return sample


@dataclass(frozen=True)
class NativeLayout:
    """The samples that `shardkit write` packs: plain USTAR members named KEY.EXTENSION, the image first."""

    fields: Mapping[str, Kind]
    legend: Legend = Legend()  # noqa: RUF009
    upright = True

    @functools.cached_property
    def _pairs(self) -> dict[str, bytes]:
        return {name: start.encode() for name, start in pair_members(self.fields).items()}

    @functools.cached_property
    def _packed(self) -> frozenset[str]:
        return frozenset(name for name, kind in self.fields.items() if kind not in _OWN_MEMBER)

    def parse(self, data: memoryview, wanted: Collection[str]) -> Record:
        values: dict[str, Any] = {}
        try:
            members = own_members(data)
            if not self._packed.isdisjoint(wanted):
                values = self._unpack(members[b"mp"], wanted)
            if "label" in wanted:
                values["label"] = int(bytes(members[b"cls"]))
            if "mask" in wanted:
                from PIL import Image

                from shardkit.images.pillow import no_pixel_limit

                with no_pixel_limit():  # `write` has checked its size, which is the image's.
                    values["mask"] = np.array(Image.open(io.BytesIO(members[b"mask.png"]), formats=["PNG"]))
            if self._pairs:
                values |= {name: _pair(members, at) for name, at in self._pairs.items() if name in wanted}
            return Record(next(iter(members.values())), members.get(b"seek", b""), values)
        except (KeyError, StopIteration):
            raise DamageError("it lacks a field that the manifest lists") from None
        except (ValueError, TypeError, OSError, SyntaxError, struct.error, msgpack.UnpackException) as error:
            raise DamageError(f"its members cannot be read ({error})") from None

    def identify(self, data: memoryview) -> tuple[str | None, str | None]:
        try:
            return None, str(self._unpack(own_members(data)[b"mp"], ())["filename"])
        except (ValueError, TypeError, KeyError, struct.error, msgpack.UnpackException):
            return None, None

    def _unpack(self, body: memoryview, wanted: Collection[str]) -> dict[str, Any]:
        values = dict(msgpack.unpackb(body, strict_map_key=False))
        for name in self._packed.intersection(wanted):
            if (array := values[name]) is not None and self.fields[name] in _ARRAYS:
                values[name] = np.frombuffer(array["data"], array["dtype"]).reshape(array["shape"]).copy()
                if self.fields[name] is Kind.KEYPOINTS and array["shape"][1:] != [
                    len(self.legend.keypoint_names),
                    3,
                ]:
                    raise ValueError(f"keypoints of shape {array['shape']}")
        return values


def _pair(members: Mapping[bytes, memoryview], start: bytes) -> Paired:
    image = next(members[start + ending] for ending in _PAIR_ENDINGS if start + ending in members)
    return Paired(image, members.get(start + b".seek", b""))


def own_members(data: memoryview) -> dict[bytes, memoryview]:
    members, at, end = {}, 0, len(data)
    while at < end:
        name, digits = _name_and_size(data, at)
        start, size = at + 512, int(digits, 8)
        if not 0 <= size <= end - start:
            raise ValueError("a member runs past the end of its sample")
        members[name[name.find(b".") + 1 : name.find(0)]] = data[start : start + size]
        at = start + (size + 511 & -512)
    return members
