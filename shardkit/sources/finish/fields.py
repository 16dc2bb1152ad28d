"""Turns what a reader collected into a `Source` whose samples all have the same fields."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardkit.errors import OptionError, counted, some
from shardkit.fields.kinds import Kind, free_name
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.naming import common_folder, folders_of
from shardkit.sources.finish.labels import choose_classes
from shardkit.sources.interpret.keys import keys_in
from shardkit.sources.interpret.multi_label import MULTI_HOT, UNCERTAIN
from shardkit.sources.sample import Sample, Source
from shardkit.sources.values.columns import (
    FIELD_TYPES,
    PER_OBJECT,
    clean,
    is_id_name,
    is_missing,
    read_column,
    to_number,
)
from shardkit.sources.values.shapes import ObjectMasks

_Row = tuple[Annotation, dict[str, Any]]  # an annotation, and the values of the sample that it becomes


class Assembly:
    def __init__(self, collected: Collected) -> None:
        self.classes, self.numbers = choose_classes(collected)
        self.collected, self.annotations = collected, collected.good()
        self.rows: list[_Row] = [(annotation, {}) for annotation in self.annotations]
        self.splits: dict[str, list[_Row]] = defaultdict(list)
        for row in self.rows:
            self.splits[row[0].split or ""].append(row)
        self.fields = {"image": Kind.IMAGE, "filename": Kind.TEXT}
        self.absent: dict[str, set[str]] = defaultdict(set)  # by split, the fields that it lacks
        objects = keys_in(annotation.per_object or () for annotation in self.annotations)
        collected.spell_options(keys_in(annotation.extra for annotation in self.annotations) + objects)
        self.unused_types = set(collected.options.stated_types)

    def source(self) -> Source:
        collected = self.collected
        keys = keys_in(annotation.extra for annotation in self.annotations)
        if any(annotation.label is not None for annotation in self.annotations):
            self._add_label()
        if any(annotation.mask for annotation in self.annotations):
            self._add_mask()
        for name in collected.options.paired:
            self._add_pair(name)
        if any(map(_has_objects, self.annotations)):
            self._add_objects(keys)
        vectors = self._add_vectors(keys) if collected.options.multi_label and self.annotations else []
        for key in keys:
            if key not in vectors:
                self._add_column(key, keys)
        if self.unused_types and self.annotations:
            raise OptionError(
                f"--field {min(self.unused_types)} (field_types=): the source has no such column or key. "
                f"Its fields are {some(self.fields, 20)}."
            )
        for split, absent in sorted(self.absent.items()):
            if absent and self._is_annotated(split):
                collected.note(f"{split} has no values for {some(sorted(absent), 6)}, and is written without")
        splits = {split: samples for split in sorted(self.splits) if (samples := self._samples(split))}
        source = Source(
            collected.description, splits, self.fields, self.classes, collected.roots, collected.notes
        )
        source.problems, source.absent = collected.problems, dict(self.absent)
        source.keypoint_names, source.flip = collected.keypoint_names, collected.flip
        source.category_ids, source.names_masks = collected.category_ids, collected.names_masks
        return source

    def _is_annotated(self, split: str) -> bool:
        return bool(self.splits[split][0][0].file)

    def _declare(self, name: str, kind: Kind, has_it: Callable[[Annotation], Any]) -> list[_Row]:
        """Add a field and return the rows that must have it. A split where no row has it goes without."""
        self.fields[name] = kind
        having = {split for split, rows in self.splits.items() if any(has_it(a) for a, _ in rows)}
        if len(having) in (0, len(self.splits)):
            return self.rows
        for split in self.splits.keys() - having:
            self.absent[split].add(name)
        return [row for split in sorted(having) for row in self.splits[split]]

    def _add_label(self) -> None:
        for annotation, values in self._declare("label", Kind.CLASS, lambda a: a.label is not None):
            if annotation.label is None:
                cause = f"{_subject(annotation)} has no label, and other images do. Give it one."
                self.collected.reject(annotation, cause)
            else:
                values["label"] = self.numbers[annotation.label]

    def _add_vectors(self, keys: list[str]) -> list[str]:
        if MULTI_HOT not in keys or self.fields.keys() & {"label", "labels"}:
            raise OptionError(
                f"--multi-label does not apply to {self.collected.description}. It needs a table, a list or "
                "Python rows, with no boxes."
            )
        vectors: dict[tuple[str, ...], Any] = {}  # Samples share them, to save memory.
        names = [
            n for n in (MULTI_HOT, UNCERTAIN) if any(isinstance(a.extra.get(n), list) for a, _ in self.rows)
        ]
        for name in names:
            for annotation, values in self._declare(name, Kind.TENSOR, lambda a: MULTI_HOT in a.extra):
                if (labels := tuple(annotation.extra.get(name) or ())) not in vectors:
                    vectors[labels] = np.zeros(len(self.classes), "<f4")
                    vectors[labels][[self.numbers[label] for label in labels]] = 1
                values[name] = vectors[labels]
        return names

    def _add_mask(self) -> None:
        rows = self._declare("mask", Kind.MASK, lambda annotation: annotation.mask or annotation.file)
        for annotation, values in rows:
            values["mask"] = annotation.mask
        if bare := [annotation.image for annotation, _ in rows if not annotation.mask]:
            self.collected.note(f"No mask for {some(bare)}")

    def _add_pair(self, name: str) -> None:
        for annotation, values in self._declare(name, Kind.PAIR, lambda a: name in (a.pairs or ())):
            if annotation.pairs and name in annotation.pairs:
                values[name] = annotation.pairs[name]
            else:
                cause = f'{_subject(annotation)} has no pair "{name}", and other images do. Give it one.'
                self.collected.reject(annotation, cause)

    def _add_objects(self, image_keys: list[str]) -> None:
        rows = self._declare("boxes", Kind.BOXES, _has_objects)
        for annotation, values in self._declare("labels", Kind.OBJECT_CLASS, _has_objects):
            values["boxes"] = annotation.boxes or []
            values["labels"] = [self.numbers[label] for label in annotation.labels or ()]
        if any(any(annotation.shapes or ()) for annotation, _ in rows):
            for annotation, values in self._declare("masks", Kind.OBJECT_MASKS, _has_objects):
                shapes = annotation.shapes or [()] * len(values["boxes"])
                values["masks"] = ObjectMasks(shapes, annotation.relative)
            if bare := sum(values["masks"].shapes.count(()) for _, values in rows):
                self.collected.note(f"{counted(bare, 'object')} with only a box, given an empty mask")
        keys = keys_in(annotation.per_object or () for annotation, _ in rows)
        for key in keys:
            name, stated = self._name(f"object_{key}" if key in image_keys else key, key, keys + image_keys)
            flat: list[Any] = []
            for annotation, values in self._declare(name, Kind.OBJECT_VALUE, _has_objects):
                flat += (annotation.per_object or {}).get(key) or [None] * len(values["boxes"])
            column, stop = read_column(key, flat, stated, self.collected.notation), 0
            self.fields[name] = PER_OBJECT.get(column.kind, Kind.OBJECT_VALUE)
            for annotation, values in rows:
                start, stop = stop, stop + len(values["boxes"])
                values[name] = column.values[start:stop]
                for at in filter(column.faults.__contains__, range(start, stop)):
                    self.collected.reject(annotation, f"in object {at - start + 1}, {column.faults[at]}")

    def _add_column(self, key: str, keys: list[str]) -> None:
        name, stated = self._name(key, key, keys)
        rows = self._declare(name, Kind.VALUE, lambda annotation: not is_missing(annotation.extra.get(key)))
        column = read_column(key, [a.extra.get(key) for a, _ in rows], stated, self.collected.notation)
        self.fields[name] = column.kind
        for (_, values), value in zip(rows, column.values):
            values[name] = value
        for at, fault in column.faults.items():
            self.collected.reject(rows[at][0], fault)
        if column.kind in (Kind.TEXT, Kind.VALUE) or stated == "float?":
            # These kinds allow missing values, so an annotated split that has none still gets the field.
            for split, absent in self.absent.items():
                if name in absent and self._is_annotated(split):
                    absent.remove(name)
                    for _, values in self.splits[split]:
                        values[name] = math.nan if stated == "float?" else None
        may_be_numbers = column.kind is Kind.TEXT and not stated and not self.collected.notation.text_cells
        if (
            may_be_numbers
            and not is_id_name(key)
            and all(v and to_number(v) is not None for v in column.values)
        ):
            self.collected.note(f'"{key}" holds numbers as text; to load numbers, pass --field {key}:float')

    def _name(self, wanted: str, key: str, keys: list[str]) -> tuple[str, str | None]:
        """The name of a key's field, and the type that the user gave to the key or to that name."""
        if (name := free_name(clean(wanted), {*self.fields, *(set(keys) - {key})})) != key:
            self.collected.note(f'"{key}" is stored as "{name}": its own name means something else here')
        self.unused_types -= {key, name}
        types = self.collected.options.stated_types
        if (stated := types.get(name) or types.get(key)) and stated not in FIELD_TYPES:
            raise OptionError(f"--field {key}:{stated} applies to one column of a table. Leave it out.")
        return name, stated

    def _samples(self, split: str) -> Sequence[Sample]:
        top = len(
            common_folder(folders_of(a.image for a, _ in self.splits[split] if not a.filename or not a.data))
        )
        samples = []
        for annotation, values in self.splits[split]:
            if not annotation.rejected:
                name = annotation.filename or annotation.image[top:]
                if not name.isascii():
                    name = os.fsencode(name).decode(errors="backslashreplace")
                image = annotation.data or self.collected.matcher.path(annotation.image)
                samples.append(Sample(name, image, values, annotation.size, annotation.relative))
                samples[-1].members = annotation.members
        return samples


def _has_objects(annotation: Annotation) -> bool:
    return annotation.boxes is not None


def _subject(annotation: Annotation) -> str:
    return "it" if annotation.data else annotation.image
