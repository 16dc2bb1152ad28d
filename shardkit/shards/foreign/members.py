"""Maps a foreign tar's members to fields, by WebDataset's conventions. It never loads a pickle."""

import contextlib
import functools
import gzip
import io
import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgpack
from numpy.typing import NDArray

from shardkit.errors import DamageError, OptionError, some
from shardkit.fields.kinds import Kind, free_name
from shardkit.fields.pairs import Paired
from shardkit.nested import MAX_DEPTH, is_too_deep
from shardkit.shards.foreign.keys import (
    IMAGES,
    MASK,
    ending,
    image_among,
    is_named,
    may_pair,
    role,
    split_name,
    split_sample,
)
from shardkit.shards.foreign.tar import Member, Read, members_in
from shardkit.shards.format.record import Record

Label = int | str

_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript")
_MOST_CLASSES = 1 << 20
_LONGEST_LABEL = 200
_MOST_UNZIPPED = 256 << 20
_NPY_HEAD = 4096
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, which is the limit"


class Choices(NamedTuple):
    """What the user of `write` may say of a tar's members."""

    image: str = ""  # the role or the extension of each sample's image
    label: str = "label"  # the key in a .json member that holds the class
    pairs: tuple[tuple[str, str], ...] = ()  # each paired image's name, and its role or extension


class ExtensionStats(NamedTuple):
    """What a scan saw of the members with one extension."""

    members: int = 0
    regular: bool = True  # all are what the extension suggests: whole numbers, class maps, or plain pixels
    low: int = 0  # the range of the whole numbers
    high: int = 0

    def merged(self, other: "ExtensionStats") -> "ExtensionStats":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return ExtensionStats(self.members + other.members, self.regular and other.regular, low, high)


_ORDINARY = ExtensionStats(1)


class Contents(NamedTuple):
    """What a scan saw of the samples. An index from release 0.1.0 has the extensions alone."""

    extensions: dict[str, ExtensionStats]  # of every extension but the image's
    images: Sequence[str] = ()  # the extensions of the samples' images
    pairs: Sequence[str] = ()  # those of further images, in samples whose images all have roles
    labels: Sequence[Any] | None = None  # the labels in the .json members, if every sample has one
    folders: int = 1  # the most folders of images in one tar

    @staticmethod
    def joined(tars: Sequence["Contents"]) -> "Contents":
        extensions: dict[str, ExtensionStats] = defaultdict(ExtensionStats)
        for tar in tars:
            for extension, stats in tar.extensions.items():
                extensions[extension] = stats.merged(extensions[extension])
        labelled = all(tar.labels is not None for tar in tars)
        return Contents(
            dict(extensions),
            sorted({extension for tar in tars for extension in tar.images}),
            sorted({extension for tar in tars for extension in tar.pairs}),
            list({label for tar in tars for label in tar.labels or ()}) if labelled else None,
            max(tar.folders for tar in tars),
        )

    def has_class_folders(self, samples: int) -> bool:
        """Whether there are only images, in several folders. A few may share a name, as a.jpg and a.png do."""
        rest = self.extensions.items()
        return self.folders > 1 and all(x in IMAGES and 2 * stats.members < samples for x, stats in rest)


def glance(member: Member, read: Read, label_key: str) -> tuple[ExtensionStats, Label | None]:
    """What decides a member's kind, and the label in it if it is JSON."""
    name = member.name.lower()
    last = ending(name)
    if name.endswith(f".{MASK}"):
        return ExtensionStats(1, is_class_map(read(member.offset, min(member.size, 26)))), None
    if last == "png":  # Byte 25 is the colour type, and a palette's indices may be class ids.
        return ExtensionStats(1, read(member.offset, min(member.size, 26))[25:] != b"\3"), None
    if last == "npy":
        from shardkit.images.codecs import holds_pixels

        return ExtensionStats(1, holds_pixels(bytes(read(member.offset, min(member.size, _NPY_HEAD))))), None
    if last == "json" and member.size <= _MOST_UNZIPPED:
        body = bytes(read(member.offset, member.size))
        if not label_key.isascii() or f'"{label_key}"'.encode() in body:  # Parsing all would slow the scan.
            with contextlib.suppress(ValueError, RecursionError):
                return _ORDINARY, label_in(json.loads(body), label_key)
    if last not in _INTEGERS:
        return _ORDINARY, None
    with contextlib.suppress(ValueError):
        if member.size < 64 and abs(number := int(bytes(read(member.offset, member.size)))) < 1 << 63:
            return ExtensionStats(1, True, number, number), None
    return ExtensionStats(1, False), None


def is_class_map(png: bytes | memoryview) -> bool:
    """Whether a PNG is grey or has a palette, which its byte 25 says."""
    return bytes(png[:4]) == b"\x89PNG" and bytes(png[25:26]) in (b"\0", b"\3")


def label_in(document: Any, key: str) -> Label | None:
    """The class name or number under a key of a .json member."""
    label = document.get(key) if isinstance(document, dict) else None
    if type(label) is int:
        return label if -1 <= label < _MOST_CLASSES else None
    return label if type(label) is str and 0 < len(label) <= _LONGEST_LABEL and label.isprintable() else None


@dataclass(frozen=True)
class ForeignLayout:
    names: Mapping[str, str]  # the field of each extension. The image's is not here.
    fields: Mapping[str, Kind]
    images: Sequence[str] = ()  # the images' extensions
    label_key: str = ""  # where the label lies in the .json member, if it does
    numbers: Mapping[str, int] = field(default_factory=dict)  # of the classes that are named there
    upright = False

    @functools.cached_property
    def _known(self) -> frozenset[str]:
        return frozenset((*self.names, *self.images, *IMAGES, "seek"))

    @functools.cached_property
    def _extensions(self) -> dict[str, list[str]]:
        """By field. A paired image may be a JPEG in some samples and a PNG in others."""
        extensions = defaultdict(list)
        for extension, name in self.names.items():
            extensions[name].append(extension)
        return extensions

    def members(self, data: memoryview) -> dict[str, Member]:
        """A sample's members, by extension."""
        found = [member for member in members_in(data) if split_name(member.name)]
        return dict(zip(split_sample([member.name for member in found], self._known), found))

    def parse(self, data: memoryview, wanted: Collection[str]) -> Record:
        members = self.members(data)

        def body(extension: str) -> memoryview:
            if (member := members.get(extension)) is None:
                raise DamageError(f"it has no .{extension} member, as other samples do")
            return data[member.offset : member.offset + member.size]

        own = [extension for extension in members if extension not in self.names]
        if (image := image_among(own, self.images)) is None:
            raise DamageError("it has no image member")
        values: dict[str, Any] = {"filename": members[image].name}
        for name, extensions in self._extensions.items():
            if name not in wanted:
                continue
            kind, extension = self.fields[name], next((x for x in extensions if x in members), extensions[0])
            if kind is Kind.PAIR:
                values[name] = Paired(_as_stored(extension, body(extension)))
            elif extension in members or kind in (Kind.CLASS, Kind.INT, Kind.MASK):
                values[name] = decoded(extension, kind, body(extension))
            else:
                values[name] = None
        if self.label_key and "label" in wanted:
            label = label_in(decoded("json", Kind.VALUE, body("json")), self.label_key)
            values["label"] = self.numbers.get(label) if isinstance(label, str) else label
            if values["label"] is None:
                raise DamageError(f"its .json member has no {self.label_key!r}, as other samples do")
        return Record(_as_stored(image, body(image)), b"", values)

    def identify(self, data: memoryview) -> tuple[str | None, str | None]:
        with contextlib.suppress(DamageError):
            for extension, member in self.members(data).items():
                return member.name.rsplit(".", extension.count(".") + 1)[0], None
        with contextlib.suppress(DamageError):  # A later header may be the damaged one.
            for member in members_in(data):
                return (split_name(member.name) or (None,))[0], None
        return None, None


def infer_layout(contents: Contents, samples: int, choices: Choices) -> tuple[ForeignLayout, list[str]]:
    """The layout and classes of tars with these members. Where they name no classes, numbers stand in."""
    extensions, pairs = contents.extensions, _pairs(contents, samples, choices)
    names, fields, classes = {}, {"image": Kind.IMAGE, "filename": Kind.TEXT}, []
    for extension, stats in sorted(extensions.items()):
        name, kind = extension, kind_of(extension, stats, samples)
        if extension in pairs:
            name, kind = pairs[extension], Kind.PAIR
        elif extension == "cls" and stats.regular and stats.low >= -1 and stats.high < _MOST_CLASSES:
            name, kind = "label", Kind.CLASS
            classes = [str(number) for number in range(stats.high + 1)]
        elif extension == MASK and stats.regular and stats.members == samples:
            name, kind = "mask", Kind.MASK
        elif extension == "txt" or (extension == "txt.gz" and "txt" not in extensions):
            name = "text"
        else:
            name = free_name(name, {*fields, *pairs.values()})
            name += "_" * (name == "text" and ("txt" in extensions or "txt.gz" in extensions))
        names[extension], fields[name] = name, kind
    labels, label_key, numbers = list(contents.labels or ()), "", {}
    if "cls" not in extensions and len(types := set(map(type, labels))) == 1:
        fields["label"], label_key = Kind.CLASS, choices.label
        classes = sorted(labels) if types == {str} else [str(number) for number in range(max(labels) + 1)]
        numbers = {name: number for number, name in enumerate(classes)} if types == {str} else {}
    return ForeignLayout(names, fields, contents.images, label_key, numbers), classes


def _pairs(contents: Contents, samples: int, choices: Choices) -> dict[str, str]:
    """The field of each extension that holds a pair: those that the user names, and those in every sample."""
    extensions, names = contents.extensions, dict[str, str]()
    images = [extension for extension in extensions if ending(extension) in (*IMAGES, "npy")]
    for name, member in choices.pairs:
        if not (found := [x for x in images if is_named(x, (member,)) and x not in names]):
            raise OptionError(
                f"--pair {name}={member}: the samples' further images are {some(images) or 'none'}."
            )
        if name == "text" and not extensions.keys().isdisjoint(("txt", "txt.gz")):
            raise OptionError("--pair: the .txt members are the field text. Choose another name.")
        names |= dict.fromkeys(found, name)
    by_role = defaultdict(list)
    for extension in contents.pairs:
        if extension in extensions and extension not in names:
            by_role[role(extension) or extension].append(extension)
    for own, found in by_role.items():
        plain = all(may_pair(x) and extensions[x].regular for x in found)
        if plain and sum(extensions[x].members for x in found) == samples:
            names |= dict.fromkeys(found, free_name(own, {"text", "keypoints", *names.values()}))
    return names


def decode_mask(png: bytes) -> NDArray[Any]:
    """A picture's own numbers: a palette's indices, not its colours."""
    from shardkit.images.pillow import open_image, own_values

    return own_values(open_image(png))


def kind_of(extension: str, stats: ExtensionStats, samples: int) -> Kind:
    last = ending(extension.removesuffix(".gz"))
    if ending(extension) in _INTEGERS:
        return Kind.TEXT if not stats.regular else Kind.INT if stats.members == samples else Kind.VALUE
    if last in _TEXTS:
        return Kind.TEXT
    return Kind.ARRAY if last == "npy" or last in IMAGES else Kind.VALUE


def decoded(extension: str, kind: Kind, body: bytes | memoryview) -> Any:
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
            from shardkit.images.codecs import decode_npy

            return decode_npy(data)
        return decode_mask(data) if last in IMAGES else data
    except MemoryError:
        raise
    except Exception as error:  # NumPy's header parser raises nearly every type.
        cause = _TOO_DEEP if isinstance(error, RecursionError | msgpack.StackError) else error
        raise DamageError(f"its .{extension} member cannot be read ({cause})") from None


def _shallow(value: Any) -> Any:
    if is_too_deep(value):
        raise ValueError(_TOO_DEEP)
    return value


def _as_stored(extension: str, body: memoryview) -> memoryview:
    """An image's bytes, in a form that the decoder takes."""
    if ending(extension) != "npy":
        return body
    from shardkit.images.codecs import as_stored_npy

    return as_stored_npy(body)


def _unzipped(body: bytes | memoryview) -> bytes:
    pieces, size = [], 0
    with gzip.open(io.BytesIO(body)) as file:
        while piece := file.read(1 << 16):
            pieces.append(piece)
            if (size := size + len(piece)) > _MOST_UNZIPPED:
                raise ValueError(f"it unzips to more than {_MOST_UNZIPPED >> 20} MiB")
    return b"".join(pieces)
