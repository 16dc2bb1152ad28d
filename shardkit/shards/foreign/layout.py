"""Decides which field each member of a foreign tar is, and parses samples by that."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from shardkit.errors import DamageError, OptionError, some
from shardkit.fields.kinds import Kind, free_name
from shardkit.fields.legend import Legend
from shardkit.fields.pairs import Paired
from shardkit.images import codecs
from shardkit.shards.foreign.contents import Choices, Contents, Labels
from shardkit.shards.foreign.keys import (
    IMAGES,
    ending,
    holds_ids,
    image_among,
    is_map,
    is_named,
    role,
    split_name,
    split_sample,
)
from shardkit.shards.foreign.members import (
    as_label,
    as_stored_ids,
    cls_value,
    decoded,
    decoded_map,
    kind_of,
    label_in,
)
from shardkit.shards.foreign.tar import Member, members_in
from shardkit.shards.format.record import Record

_TEXT = ("txt", "txt.gz")
_MAY_BE_MASKS = ("gt", "target")  # roles, where they are grey and the image is not


@dataclass
class ForeignLayout:
    images: Collection[str] = ()  # the extensions of the samples' images
    fields: dict[str, Kind] = field(default_factory=lambda: {"image": Kind.IMAGE, "filename": Kind.TEXT})
    extensions: dict[str, list[str]] = field(default_factory=dict)  # by field: a pair may be a JPEG or a PNG
    never_images: Collection[str] = ()  # the extensions that go with an image, even where it is lost
    maps: set[str] = field(default_factory=set)  # the pairs whose values are kept, and never blended
    legend: Legend = Legend()  # noqa: RUF009
    label_member: str = ""
    label_key: str = ""  # in a .json member
    classes: list[str] = field(default_factory=list)
    numbers: Mapping[str, int] = field(default_factory=dict)  # of the labels that are text
    counts: bool = True  # whether a label that is a number is its class's number
    upright = False

    @functools.cached_property
    def _known(self) -> frozenset[str]:
        further = (extension for own in self.extensions.values() for extension in own)
        return frozenset((*further, *self.images, *IMAGES, "seek", "cls"))

    def members(self, data: memoryview) -> dict[str, Member]:
        """A sample's members, by extension."""
        found = [member for member in members_in(data) if split_name(member.name)]
        return dict(zip(split_sample([member.name for member in found], self._known), found))

    def parse(self, data: memoryview, wanted: Collection[str]) -> Record:
        members = self.members(data)
        if (own := image_among([x for x in members if x not in self.never_images], self.images)) is None:
            raise DamageError("it has no image member")
        bodies = {extension: member.body(data) for extension, member in members.items()}
        image, values = _as_stored(own, bodies.pop(own)), dict[str, Any](filename=members[own].name)
        for name, extensions in self.extensions.items():
            if name not in wanted:
                continue
            kind, extension = self.fields[name], next((x for x in extensions if x in bodies), None)
            if extension is not None:
                values[name] = self._value(name, extension, bodies[extension])
            elif kind in (Kind.INT, Kind.MASK, Kind.PAIR):
                fix = ". A repack with `shardkit write` gives it a mask of no class" * (kind is Kind.MASK)
                raise DamageError(f"it has no .{extensions[0]} member, as other samples do{fix}")
            else:
                values[name] = None
        if self.label_member and "label" in wanted:
            values["label"] = self._label(bodies.get(self.label_member))
        return Record(image, b"", values)

    def identify(self, data: memoryview) -> tuple[str | None, str | None]:
        with contextlib.suppress(DamageError):  # Only the first header is read, since a later may be damaged.
            for member in members_in(data):
                if split_name(member.name):
                    (extension,) = split_sample([member.name], self._known)
                    return member.name.rsplit(".", extension.count(".") + 1)[0], None
        return None, None

    def _value(self, name: str, extension: str, body: memoryview) -> Any:
        if (kind := self.fields[name]) is Kind.MASK:
            return _ids(extension, body, "Repack the tars with `shardkit write`, which numbers the colours")
        if name in self.maps:  # A pair of 16 bits moves as a mask does.
            ids = _ids(extension, body, f"To move it as a picture, repack with --pair NAME={extension}")
            return Paired(codecs.encode_npy(as_stored_ids(extension, ids)[:, :, None]))
        return Paired(_as_stored(extension, body)) if kind is Kind.PAIR else decoded(extension, kind, body)

    def _label(self, body: memoryview | None) -> int:
        if body is None:
            raise DamageError(f"it has no .{self.label_member} member, as other samples do")
        if self.label_member == "cls":
            label = as_label(cls_value(body))
        else:
            label = label_in(decoded("json", Kind.VALUE, body), self.label_key)
        if isinstance(label, int) and (self.counts or label == -1):
            return label
        if label is None or str(label) not in self.numbers:
            raise DamageError(f"its .{self.label_member} member has no label such as other samples have")
        return self.numbers[str(label)]


def infer_layout(contents: Contents, samples: int, choices: Choices, labels: Labels) -> ForeignLayout:
    """`labels` are those of other tars, whose classes these share."""
    layout = ForeignLayout(contents.images)
    layout.never_images = {
        x
        for x, stats in contents.extensions.items()
        if x not in contents.images or 2 * stats.members >= samples
    }
    if member := contents.label_member(samples, choices):
        layout.classes, numbers = Labels.joined([contents.labels[member], labels]).classes()
        layout.numbers = {name: n for n, name in enumerate(layout.classes)} if numbers is None else numbers
        layout.label_member, layout.label_key, layout.counts = member, choices.label_key, numbers is not None
        layout.fields["label"] = Kind.CLASS
    moved = {
        x: (name, kind) for name, kind, found in _moved(layout, contents, samples, choices) for x in found
    }
    taken = {name for name, _ in moved.values()}
    for extension, stats in sorted(contents.extensions.items()):
        name, kind = moved.get(extension) or (extension, kind_of(extension, stats, samples))
        if extension == member == "cls":
            continue
        if extension in _TEXT and "text" not in layout.extensions:
            name = "text"
        elif extension not in moved:
            name = free_name(name, {*layout.fields, *taken, *["text"] * _has_text(contents)})
        layout.extensions.setdefault(name, []).append(extension)
        layout.fields[name] = kind
    return layout


def _moved(
    layout: ForeignLayout, contents: Contents, samples: int, choices: Choices
) -> Iterator[tuple[str, Kind, list[str]]]:
    """The mask and the pairs, each with its extensions. Notes in `layout` how they are read."""
    free = [x for x in sorted(contents.extensions) if is_map(x)]
    for name, member in choices.pairs:
        if not (found := [x for x in free if is_named(x, (member,))]):
            raise OptionError(
                f"--pair {name}={member}: the samples' further images are {some(free) or 'none'}."
            )
        if name == "text" and _has_text(contents):
            raise OptionError("--pair: the .txt members are the field text. Choose another name.")
        if any("palette" in contents.maps.get(x, ()) for x in found):
            layout.maps.add(name)
        free = [x for x in free if x not in found]
        yield name, Kind.PAIR, found
    by_role = defaultdict(list)
    for extension in sorted(free, key=lambda extension: role(extension) != "mask"):
        by_role[role(extension) or extension].append(extension)
    taken, all_roles = {"text", "keypoints", *dict(choices.pairs)}, any(map(role, contents.images))
    for own, found in by_role.items():
        seen = {word for extension in found for word in contents.maps.get(extension, ["unfit"])}
        count = sum(contents.extensions[extension].members for extension in found)
        ids = all(map(holds_ids, found)) or "palette" in seen
        holds_pixels = all(contents.extensions[x].regular for x in found if ending(x) not in IMAGES)
        is_like_image = ending(found[0]) in (*IMAGES, *map(ending, contents.images)) and holds_pixels
        if (own == found[0] and 2 * count < samples) or (
            "unfit" in seen and not (is_like_image and (ids or all_roles))
        ):
            continue  # a copy in another format, or something with no place on the image
        if ids and "mask" not in taken and not seen & {"other", "scaled", "unfit"}:
            taken.add("mask")
            yield "mask", Kind.MASK, found
        elif count < samples or "other" in seen or ("whole" in seen and not ids):
            layout.legend = Legend(unmoved=(*layout.legend.unmoved, *found))
        else:
            taken.add(name := free_name(own if all_roles or found[1:] else found[0], taken))
            grey = "colour" not in seen and (
                not all_roles or (own in _MAY_BE_MASKS and "by grey" not in seen)
            )
            if ids or grey:
                layout.maps.add(name)
            yield name, Kind.PAIR, found


def _has_text(contents: Contents) -> bool:
    return not contents.extensions.keys().isdisjoint(_TEXT)


def _ids(extension: str, body: memoryview, fix: str) -> NDArray[Any]:
    if (ids := decoded_map(extension, body)).ndim != 2:
        raise DamageError(f"its .{extension} member holds colours, and not class ids. {fix}")
    return ids


def _as_stored(extension: str, body: memoryview) -> memoryview:
    """An image's bytes, in a form that the decoder takes."""
    return codecs.as_stored_npy(body) if ending(extension) == "npy" else body
