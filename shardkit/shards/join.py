"""What the parts of a catalog have in common: their fields, and one list of classes, joined by name."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DamageError, ShardkitError, printable, some
from shardkit.fields.kinds import NO_CLASS, Kind
from shardkit.fields.legend import Legend
from shardkit.shards.format.part import Part
from shardkit.shards.format.record import Layout, Record

_LABELS = ("label", "labels", "multi_hot")
_SAME_CLASSES = "Write them again with --classes FILE, a text file that lists all the classes"


@dataclass(frozen=True)
class Renumbered:
    """A part's layout, with its classes numbered as the catalog's are."""

    stored: Layout
    numbers: NDArray[np.int64]  # the catalog's number for each of the part's classes
    classes: int  # in the catalog
    names: tuple[str, ...]  # the fields that hold class numbers

    @property
    def upright(self) -> bool:
        return self.stored.upright

    def identify(self, data: memoryview) -> tuple[str | None, str | None]:
        return self.stored.identify(data)

    def parse(self, data: memoryview, wanted: Collection[str]) -> Record:
        record = self.stored.parse(data, wanted)
        record.values.update({n: self.value(n, record.values[n]) for n in self.names if n in wanted})
        return record

    def value(self, name: str, value: Any) -> Any:
        try:
            if name == "multi_hot":
                vector = np.zeros(self.classes, value.dtype)
                vector[self.numbers] = value
                return vector
            return self._ids(value) if name == "mask" else self._labels(value)
        except (IndexError, ValueError, TypeError, AttributeError):
            raise DamageError(f'its "{name}" does not fit its {len(self.numbers)} classes') from None

    def _labels(self, labels: Any) -> Any:
        """-1 stays, since it means that there is no label."""
        return np.append(self.numbers, -1)[np.asarray(labels, np.int64)].tolist()

    def _ids(self, mask: NDArray[Any]) -> NDArray[Any]:
        """Ids past the classes stay, as 255 must, unless they would take another dataset's name."""
        own = len(self.numbers)
        if (named := mask[(mask >= own) & (mask < self.classes)]).size:
            raise DamageError(f"its mask holds the id {named[0]}, which only another dataset has a class for")
        table = np.arange(max(own, int(mask.max()) + 1), dtype=np.uint16)
        table[:own] = self.numbers
        return table.astype(mask.dtype if self.classes <= NO_CLASS else np.uint16)[mask]


class Join:
    """The first part's classes keep their numbers, after any in `classes`, and new names follow."""

    def __init__(self, parts: Sequence[Part], classes: Sequence[str] = ()) -> None:
        self.classes = list(classes)
        for part in parts:
            if part.classes[: len(self.classes)] == self.classes:  # This keeps a name that comes twice.
                self.classes = list(part.classes)
            known = set(self.classes)
            self.classes += [name for name in dict.fromkeys(part.classes) if name not in known]
        self.layouts = [self._layout(part) for part in parts]  # each part's, with these class numbers
        self._disputes: dict[str, str] = {}  # by field, why the parts cannot give it together
        for name, cause in itertools.chain(_field_disputes(parts), self._class_disputes(parts)):
            self._disputes.setdefault(name, cause)
        # These are the fields that every part has alike.
        self.fields = {name: kind for name, kind in parts[0].fields.items() if name not in self._disputes}
        self.unmoved = {name for part in parts for name in _legend_of(part).unmoved}
        self.legend = _legend_of(parts[0])._replace(category_ids=self._category_ids(parts))

    def require(self, names: Iterable[str] | None = None, otherwise: str = "") -> None:
        """Raise unless the parts agree in these fields, or in all. `otherwise` is a further fix to offer."""
        for name in self._disputes if names is None else names:
            if cause := self._disputes.get(name):
                message = (
                    f'These datasets cannot give the field "{printable(name)}" together: {cause}. {otherwise}'
                )
                raise ShardkitError(message.strip())

    def _layout(self, part: Part) -> Layout:
        names = _numbered_fields(part)
        if part.classes == self.classes or not names or (self._starts_with(part) and names[0] in _LABELS[:2]):
            return part.layout
        places = {name: number for number, name in enumerate(self.classes)}
        numbers = range(len(part.classes)) if self._starts_with(part) else map(places.get, part.classes)
        return Renumbered(part.layout, np.array(list(numbers), np.int64), len(self.classes), names)

    def _starts_with(self, part: Part) -> bool:
        return part.classes == self.classes[: len(part.classes)]

    def _class_disputes(self, parts: Sequence[Part]) -> Iterator[tuple[str, str]]:
        for part in (part for part in parts if part.classes != self.classes):
            names, moved = _numbered_fields(part), not self._starts_with(part)
            counts = Counter(self.classes) | Counter(part.classes)
            if moved and (twice := [repr(name) for name in part.classes if counts[name] > 1]):
                cause = f"the name {twice[0]} stands for several classes. {_SAME_CLASSES}"
                yield from ((name, cause) for name in names)
            if "mask" not in part.fields:
                continue
            if "mask" in names:
                if len(self.classes) > NO_CLASS >= len(part.classes):
                    yield (
                        "mask",
                        f"the id 255 means no class in {part.name}, and would be one. {_SAME_CLASSES}",
                    )
            elif moved or any("mask" in _numbered_fields(other) for other in parts):
                cause = "their classes differ, and nothing says which classes the mask ids of"
                yield "mask", f"{cause} {part.name} stand for. {_SAME_CLASSES}, and give the masks its ids"
        # Where a source named no classes, 0 may well be the other dataset's first class.
        bare = [part for part in parts if part.classes and all(map(str.isdigit, part.classes))]
        named = [part for part in parts if part.classes and not any(map(str.isdigit, part.classes))]
        if bare and named:
            cause = (
                f"the classes of {bare[0].name} are numbers, and those of {named[0].name} are names, such as "
                f"{some(map(repr, named[0].classes))}. If 0 is the first of those names, write the former again "
                f"with --classes {named[0].name}. Otherwise, {_SAME_CLASSES[0].lower()}{_SAME_CLASSES[1:]}"
            )
            yield from ((name, cause) for name in _numbered_fields(bare[0]))

    def _category_ids(self, parts: Sequence[Part]) -> tuple[int | str | None, ...]:
        """COCO's ids, if every part has them and they agree."""
        lists = [_legend_of(part).category_ids for part in parts]
        if all(part.classes == self.classes and own == lists[0] for part, own in zip(parts, lists)):
            return lists[0]
        pairs = {pair for part, own in zip(parts, lists) for pair in zip(part.classes, own)}
        known = [pair for pair in pairs if pair[1] is not None]
        agree = all(lists) and len(ids := dict(known)) == len(known) == len(set(ids.values()))
        return tuple(map(ids.get, self.classes)) if agree else ()


def _numbered_fields(part: Part) -> tuple[str, ...]:
    """The fields that hold class numbers. A dataset's classes are its masks' only if it has no labels."""
    fields: Mapping[str, Kind] = part.fields if part.classes else {}
    labels = tuple(name for name in _LABELS[:2] if name in fields)
    if not labels and fields.get("multi_hot") is Kind.TENSOR:
        return ("multi_hot",)
    return labels or ("mask",) * ("mask" in fields)


def _field_disputes(parts: Sequence[Part]) -> Iterator[tuple[str, str]]:
    first = parts[0]
    for other in parts[1:]:
        for name in {**first.fields, **other.fields}:
            ours, theirs = (part.fields.get(name, "absent") for part in (first, other))
            if ours != theirs:
                fix = "Write them with the same fields; --field NAME:TYPE sets a type"
                yield name, f"it is {ours} in {first.name} and {theirs} in {other.name}. {fix}"
            elif ours is Kind.KEYPOINTS and _legend_of(first)[:2] != _legend_of(other)[:2]:
                cause = f"those of {first.name} and {other.name} differ in their names or in how they swap"
                yield name, f"{cause}. Write them from annotations that list the same keypoints"


def _legend_of(part: Part) -> Legend:
    return getattr(part.layout, "legend", Legend())
