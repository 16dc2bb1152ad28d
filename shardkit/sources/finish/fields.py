"""From a reader's collected to a source whose samples all have the same fields."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from shardkit.errors import OptionError, counted, some
from shardkit.fields.kinds import RESERVED, Kind
from shardkit.sources.collected import Collected
from shardkit.sources.files.listing import IMAGE_ENDINGS, ending
from shardkit.sources.files.naming import common_folder, folders_of
from shardkit.sources.finish.notes import COORDINATES, floats_merge, unmoved
from shardkit.sources.sample import Sample, Source
from shardkit.sources.values.classes import are_numbers, look_alikes, order_classes, read_class_file
from shardkit.sources.values.columns import clean, is_id_name, is_missing, settle, to_number
from shardkit.sources.values.shapes import ObjectMasks

_PER_OBJECT = {Kind.INT: Kind.OBJECT_INT, Kind.FLOAT: Kind.OBJECT_FLOAT}


def assemble(collected: Collected) -> Source:
    return _Assembly(collected).source()


class _Assembly:
    def __init__(self, collected: Collected) -> None:
        self.collected, self.annotations = collected, collected.good()
        self.values: list[dict[str, Any]] = [{} for _ in self.annotations]
        self.rows: dict[str, list[int]] = defaultdict(list)  # by split
        for row, annotation in enumerate(self.annotations):
            self.rows[annotation.split or ""].append(row)
        self.fields = {"image": Kind.IMAGE, "filename": Kind.TEXT}
        self.absent: dict[str, set[str]] = defaultdict(set)
        self.unused_types = set(collected.options.field_types)

    def source(self) -> Source:
        collected = self.collected
        classes, number = self._classes()
        self._add_label(number)
        self._add_mask()
        keys = list(dict.fromkeys(chain.from_iterable(annotation.extra for annotation in self.annotations)))
        self._add_objects(number, keys)
        for key in keys:
            self._add_column(key, keys)
        if self.unused_types and self.annotations:
            raise OptionError(
                f"--field {min(self.unused_types)}: the source has no such column or key to give a type to. "
                f"Its fields are {some(self.fields, 20)}."
            )
        splits: dict[str, Sequence[Sample]] = {
            split: samples for split in sorted(self.rows) if (samples := self._samples(split))
        }
        for split, absent in sorted(self.absent.items()):
            if absent and self.annotations[self.rows[split][0]].file:
                collected.notes.append(
                    f"{split} has no values for {some(sorted(absent), 6)}, and is written without"
                )
        roots = [collected.matcher.root]
        if collected.matcher.anywhere:
            roots = sorted(
                {Path(collected.matcher.path(f)) for f in folders_of(e.image for e in self.annotations)}
            )
        return Source(
            collected.description,
            splits,
            self.fields,
            classes,
            roots,
            collected.notes,
            collected.problems,
            dict(self.absent),
        )

    def _declare(self, name: str, kind: Kind, present: Callable[[int], bool]) -> Sequence[int]:
        """Add a field, and give the rows that must have it: those of each split where any row does."""
        self.fields[name] = kind
        having = {split for split, rows in self.rows.items() if any(map(present, rows))}
        if len(having) in (0, len(self.rows)):
            return range(len(self.annotations))
        for split in self.rows.keys() - having:
            self.absent[split].add(name)
        return [row for split in sorted(having) for row in self.rows[split]]

    def _classes(self) -> tuple[list[str], dict[str, int]]:
        collected = self.collected
        used = {annotation.label for annotation in self.annotations if annotation.label is not None}
        used.update(
            chain.from_iterable(annotation.labels for annotation in self.annotations if annotation.labels)
        )
        if any(e.labels and e.label and set(e.labels) != {e.label} for e in self.annotations):
            collected.notes.append("The images' labels and the objects' labels share one class list")
        classes = collected.classes
        if (
            classes is None
            and not collected.options.has_classes
            and (used or any(e.mask for e in self.annotations))
        ):
            for path in collected.class_files():
                listed = read_class_file(path)
                if len(set(listed)) < len(listed) or any(
                    ending(n.split()[0]) in IMAGE_ENDINGS for n in listed
                ):
                    continue
                positions = {str(at): at for at in range(len(listed))}
                if listed and (used <= set(listed) or (used <= positions.keys() and not are_numbers(listed))):
                    collected.notes.append(f"Classes from {collected.matcher.relative(path)}")
                    return listed, positions | {name: at for at, name in enumerate(listed)}
        if classes is None:
            classes = order_classes(used)
            if classes and are_numbers(classes) and classes[-1] != str(len(classes) - 1):
                collected.notes.append(
                    f"The labels are renumbered from 0: {some(classes)} are now class names"
                )
            if alike := look_alikes(classes):
                collected.notes.append(
                    f"These classes look alike, and are kept apart: {some(map(repr, alike), 6)}"
                )
        elif repeated := [name for name, count in Counter(classes).items() if count > 1]:
            collected.notes.append(f"Classes that share a name are now one: {some(repeated)}")
            classes = list(dict.fromkeys(classes))
        return classes, {name: at for at, name in enumerate(classes)}

    def _add_label(self, number: dict[str, int]) -> None:
        present = [annotation.label is not None for annotation in self.annotations]
        for row in self._declare("label", Kind.CLASS, present.__getitem__) if any(present) else ():
            annotation = self.annotations[row]
            if annotation.label is None:
                self.collected.reject(
                    annotation, f"{annotation.image} has no label, and other images do. Give it one."
                )
            else:
                self.values[row]["label"] = number[annotation.label]

    def _add_mask(self) -> None:
        if not any(annotation.mask for annotation in self.annotations):
            return
        rows = self._declare(
            "mask", Kind.MASK, [bool(e.mask or e.file) for e in self.annotations].__getitem__
        )
        for row in rows:
            self.values[row]["mask"] = self.annotations[row].mask
        if bare := [self.annotations[row].image for row in rows if not self.annotations[row].mask]:
            self.collected.notes.append(f"No mask for {some(bare)}")

    def _add_objects(self, number: dict[str, int], image_keys: list[str]) -> None:
        def has_objects(row: int) -> bool:
            return self.annotations[row].boxes is not None

        if all(annotation.boxes is None for annotation in self.annotations):
            return
        rows = self._declare("boxes", Kind.BOXES, has_objects)
        self._declare("labels", Kind.OBJECT_CLASS, has_objects)
        annotations = [self.annotations[row] for row in rows]
        for row, annotation in zip(rows, annotations):
            self.values[row].update(
                boxes=annotation.boxes or [], labels=[number[n] for n in annotation.labels or ()]
            )
        if any(any(annotation.shapes or ()) for annotation in annotations):
            self._declare("masks", Kind.OBJECT_MASKS, has_objects)
            bare = 0
            for row, annotation in zip(rows, annotations):
                shapes = annotation.shapes or [()] * len(annotation.boxes or ())
                self.values[row]["masks"] = ObjectMasks(shapes, annotation.relative)
                bare += sum(not shape for shape in shapes)
            if bare:
                self.collected.notes.append(f"{counted(bare, 'object')} with only a box, given an empty mask")
        keys = list(
            dict.fromkeys(chain.from_iterable(annotation.per_object or () for annotation in annotations))
        )
        for key in keys:
            name = self._name(f"object_{key}" if key in image_keys else key, key, [*keys, *image_keys])
            self._declare(name, Kind.OBJECT_VALUE, has_objects)
            self._add_object_column(key, name, rows)

    def _add_object_column(self, key: str, name: str, rows: Sequence[int]) -> None:
        flat: list[Any] = []
        for row in rows:
            annotation = self.annotations[row]
            flat += (annotation.per_object or {}).get(key) or [None] * len(annotation.boxes or ())
        column = settle(key, flat, self._stated_type(key, name), self.collected.dialect)
        self.fields[name] = _PER_OBJECT.get(column.kind, Kind.OBJECT_VALUE)
        start = 0
        for row in rows:
            stop = start + len(self.annotations[row].boxes or ())
            self.values[row][name] = column.values[start:stop]
            for at in range(start, stop) if column.faults else ():
                if at in column.faults:
                    self.collected.reject(
                        self.annotations[row], f"in object {at - start + 1}, {column.faults[at]}"
                    )
            start = stop
        self._note_coordinates(name, column.kind)

    def _add_column(self, key: str, keys: list[str]) -> None:
        name = self._name(key, key, keys)
        stated, values = (
            self._stated_type(key, name),
            [annotation.extra.get(key) for annotation in self.annotations],
        )
        rows = self._declare(name, Kind.VALUE, lambda row: not is_missing(values[row]))
        column = settle(key, [values[row] for row in rows], stated, self.collected.dialect)
        self.fields[name] = column.kind
        for row, value in zip(rows, column.values):
            self.values[row][name] = value
        for at, cause in column.faults.items():
            self.collected.reject(self.annotations[rows[at]], cause)
        if column.kind in (Kind.TEXT, Kind.VALUE) or stated == "float?":
            # These may be missing, so a split that happens to have none keeps the fields of the others.
            for split, absent in self.absent.items():
                if name in absent and self.annotations[self.rows[split][0]].file:
                    absent.remove(name)
                    for row in self.rows[split]:
                        self.values[row][name] = math.nan if stated == "float?" else None
        self._note_coordinates(name, column.kind)
        if column.kind is Kind.FLOAT and not column.faults and floats_merge(column.values):
            self.collected.notes.append(
                f'"{key}" loads as float32, which cannot tell some of its numbers apart; to keep every '
                f"digit, pass --field {key}:text"
            )
        quoted = column.kind is Kind.TEXT and not (stated or self.collected.dialect.cells or is_id_name(key))
        if quoted and all(text and to_number(text) is not None for text in column.values):
            self.collected.notes.append(
                f'"{key}" holds numbers as text; to load numbers, pass --field {key}:float'
            )

    def _name(self, wanted: str, key: str, keys: list[str]) -> str:
        name = clean(wanted)
        while name in RESERVED or name == "target" or name in self.fields or (name != key and name in keys):
            name += "_"
        if name != key:
            self.collected.notes.append(
                f'"{key}" is stored as "{name}": its own name means something else here'
            )
        return name

    def _stated_type(self, key: str, name: str) -> str | None:
        self.unused_types -= {key, name}
        types = self.collected.options.field_types
        return types.get(name) or types.get(key)

    def _note_coordinates(self, name: str, kind: Kind) -> None:
        if kind in (Kind.VALUE, Kind.TEXT) and COORDINATES.search(name):
            self.collected.notes.append(unmoved(name))

    def _samples(self, split: str) -> list[Sample]:
        rows, path = self.rows[split], self.collected.matcher.path
        top = len(common_folder(folders_of([self.annotations[row].image for row in rows])))
        samples = []
        for row in rows:
            annotation = self.annotations[row]
            if not annotation.rejected:
                name = annotation.name or annotation.image[top:]
                if not name.isascii():
                    name = os.fsencode(name).decode(errors="backslashreplace")
                image = annotation.data or path(annotation.image)
                samples.append(Sample(name, image, self.values[row], annotation.size, annotation.relative))
        return samples
