"""Maps a foreign tar's members to fields, by WebDataset's conventions. It never loads a pickle."""

import io
import json
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack
import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DamageError
from shardkit.fields.kinds import Kind, free_name
from shardkit.shards.foreign.tar import Member, members_in
from shardkit.shards.format.record import Record

# Where a sample has several, the first of these is its image.
_USUAL = ("jpg", "jpeg", "jfif", "image", "img")
IMAGES = (*_USUAL, "png", "webp", "avif", "jp2", "tif", "tiff", "bmp", "gif", "ppm", "pgm", "pbm")
_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript")
_MOST_CLASSES = 1 << 20
_MOST_UNZIPPED = 256 << 20


class ExtensionStats(NamedTuple):
    """What a scan saw of the members with one extension."""

    members: int = 0
    regular: bool = True  # all are whole numbers, or all are one-channel PNGs, as the extension suggests
    low: int = 0  # the range of the whole numbers
    high: int = 0

    def merged(self, other: "ExtensionStats") -> "ExtensionStats":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return ExtensionStats(self.members + other.members, self.regular and other.regular, low, high)


def split_name(name: str) -> tuple[str, str] | None:
    """A member's key and extension. None for one that belongs to no sample."""
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    top = name.partition("/")[0]
    if not stem or not extension or top == "__MACOSX" or (top.startswith("__") and top.endswith("__")):
        return None
    return folder + slash + stem, extension.lower()


def image_among(extensions: Collection[str]) -> str | None:
    if plain := next((extension for extension in IMAGES if extension in extensions), None):
        return plain
    found = [extension for extension in extensions if _last(extension) in IMAGES and extension != "mask.png"]
    if len(found) > 1:
        raise DamageError(
            f"it has the images .{found[0]} and .{found[1]}, and neither is plainly the main one. A key ends "
            "at the first dot of a name: name the main image KEY.jpg or KEY.png, with no other dot"
        )
    return found[0] if found else None


def stats_of(extension: str, body: memoryview) -> ExtensionStats:
    if extension == "mask.png":  # Byte 25 is the colour type: grey or palette.
        return ExtensionStats(1, bytes(body[:4]) == b"\x89PNG" and bytes(body[25:26]) in (b"\0", b"\3"))
    if _last(extension) not in _INTEGERS:
        return ExtensionStats(1)
    try:
        number = int(bytes(body)) if len(body) < 64 else None
    except ValueError:
        number = None
    return (
        ExtensionStats(1, False)
        if number is None or abs(number) >= 1 << 63
        else ExtensionStats(1, True, number, number)
    )


@dataclass(frozen=True)
class ForeignLayout:
    names: Mapping[str, str]  # the field of each extension. The image's is not here.
    fields: Mapping[str, Kind]
    upright = False

    def parse(self, data: memoryview, wanted: Collection[str]) -> Record:
        members = members_by_extension(data)
        image = self._image(members)
        values: dict[str, Any] = {"filename": image.name}
        for extension, name in self.names.items():
            if name not in wanted:
                continue
            kind = self.fields[name]
            if member := members.get(extension):
                values[name] = _decoded(extension, kind, data[member.offset : member.offset + member.size])
            elif kind in (Kind.CLASS, Kind.INT, Kind.MASK):
                raise DamageError(f"it has no .{extension} member, as other samples do")
            else:
                values[name] = None
        return Record(data[image.offset : image.offset + image.size], b"", values)

    def identify(self, data: memoryview) -> tuple[str | None, str | None]:
        try:
            first = next(members_in(data), None)
        except DamageError:
            return None, None
        split = split_name(first.name) if first else None
        return split[0] if split else None, None

    def _image(self, members: Mapping[str, Member]) -> Member:
        if (extension := image_among([name for name in members if name not in self.names])) is None:
            raise DamageError("it has no image member")
        return members[extension]


def infer_layout(extensions: Mapping[str, ExtensionStats], samples: int) -> tuple[ForeignLayout, list[str]]:
    """The layout and classes of tars with these members. Tars name no classes, so numbers stand in."""
    names, fields, classes = {}, {"image": Kind.IMAGE, "filename": Kind.TEXT}, []
    for extension, stats in sorted(extensions.items()):
        name, kind = extension, _kind(extension, stats, samples)
        if extension == "cls" and stats.regular and stats.low >= -1 and stats.high < _MOST_CLASSES:
            name, kind = "label", Kind.CLASS
            classes = [str(number) for number in range(stats.high + 1)]
        elif extension == "mask.png" and stats.regular and stats.members == samples:
            name, kind = "mask", Kind.MASK
        elif extension == "txt" or (extension == "txt.gz" and "txt" not in extensions):
            name = "text"
        else:
            name = free_name(name, fields)
            name += "_" * (name == "text" and ("txt" in extensions or "txt.gz" in extensions))
        names[extension], fields[name] = name, kind
    return ForeignLayout(names, fields), classes


def decode_mask(png: bytes) -> NDArray[Any]:
    """A picture's own numbers: a palette's indices, not its colours."""
    from PIL import Image

    image = Image.open(io.BytesIO(png), formats=["PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM"])
    pixels = np.array(image)
    return pixels.astype(np.uint8 if pixels.dtype == bool else pixels.dtype.newbyteorder("="))


def _kind(extension: str, stats: ExtensionStats, samples: int) -> Kind:
    last = _last(extension.removesuffix(".gz"))
    if _last(extension) in _INTEGERS:
        return Kind.TEXT if not stats.regular else Kind.INT if stats.members == samples else Kind.VALUE
    if last in _TEXTS:
        return Kind.TEXT
    return Kind.ARRAY if last == "npy" or last in IMAGES else Kind.VALUE


def members_by_extension(data: memoryview) -> dict[str, Member]:
    return {split[1]: member for member in members_in(data) if (split := split_name(member.name))}


def _decoded(extension: str, kind: Kind, body: memoryview) -> Any:
    try:
        data = _unzipped(body) if extension.endswith(".gz") else bytes(body)
        last = _last(extension.removesuffix(".gz"))
        if kind is Kind.TEXT:
            return data.decode()
        if last in _INTEGERS:
            return int(data)
        if last in ("json", "jsn"):
            return json.loads(data)
        if last in ("mp", "msg", "msgpack"):
            return msgpack.unpackb(data, strict_map_key=False)
        if last == "npy":
            from shardkit.images.codecs import decode_npy

            return decode_npy(data)
        return decode_mask(data) if last in IMAGES else data
    except Exception as error:  # Pillow and NumPy's header parser raise nearly every type.
        raise DamageError(f"its .{extension} member cannot be read ({error})") from None


def _unzipped(body: memoryview) -> bytes:
    data, rest = b"", bytes(body)
    while rest:
        stream = zlib.decompressobj(wbits=31)
        data += stream.decompress(rest, _MOST_UNZIPPED - len(data) + 1)
        if not stream.eof or len(data) > _MOST_UNZIPPED:
            raise ValueError(f"it is cut short, or unzips to more than {_MOST_UNZIPPED >> 20} MiB")
        rest = stream.unused_data
    return data


def _last(extension: str) -> str:
    return extension.rpartition(".")[2]
