"""Turns what a reader collected into a `Source` whose samples all have the same fields."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from shardkit.errors import OptionError, some
from shardkit.fields.kinds import Kind
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.naming import common_folder, folders_of
from shardkit.sources.finish.labels import choose_classes
from shardkit.sources.finish.notes import note_on_numbers
from shardkit.sources.interpret.keys import keys_in
from shardkit.sources.sample import Sample, Source
from shardkit.sources.values.columns import PER_OBJECT, clean, field_name, is_missing, read_column
from shardkit.sources.values.shapes import ObjectMasks, note_empty_masks

_Row = tuple[Annotation, dict[str, Any]]  # an annotation, and the values of the sample that it becomes


class Assembly:
    def __init__(self, collected: Collected) -> None:
        self.collected, self.annotations = collected, collected.good()
        self.rows: list[_Row] = [(annotation, {}) for annotation in self.annotations]
        self.splits: dict[str, list[_Row]] = defaultdict(list)
        for row in self.rows:
            self.splits[row[0].split or ""].append(row)
        self.classes, self.numbers = choose_classes(collected)
        self.fields = {"image": Kind.IMAGE, "filename": Kind.TEXT}
        self.absent: dict[str, set[str]] = defaultdict(set)  # by split, the fields that it lacks
        self.unused_types = set(collected.options.stated_types)

    def source(self) -> Source:
        collected, matcher = self.collected, self.collected.matcher
        keys = keys_in(annotation.extra for annotation in self.annotations)
        if any(annotation.label is not None for annotation in self.annotations):
            self._add_label()
        if any(annotation.mask for annotation in self.annotations):
            self._add_mask()
        for name in collected.options.paired:
            self._add_pair(name)
        if any(map(_has_objects, self.annotations)):
            self._add_objects(keys)
        for key in keys:
            self._add_column(key, keys)
        if self.unused_types and self.annotations:
            raise OptionError(
                f"--field {min(self.unused_types)}: the source has no such column or key to give a type to. "
                f"Its fields are {some(self.fields, 20)}."
            )
        for split, absent in sorted(self.absent.items()):
            if absent and self._is_annotated(split):
                collected.note(f"{split} has no values for {some(sorted(absent), 6)}, and is written without")
        splits = {split: samples for split in sorted(self.splits) if (samples := self._samples(split))}
        folders = folders_of(annotation.image for annotation in self.annotations)
        roots = sorted({Path(matcher.path(f)) for f in folders}) if matcher.anywhere else [matcher.root]
        source = Source(collected.description, splits, self.fields, self.classes, roots, collected.notes)
        source.problems, source.absent = collected.problems, dict(self.absent)
        source.keypoint_names, source.flip = collected.keypoint_names, collected.flip
        source.category_ids = collected.category_ids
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
                cause = f"{annotation.image} has no label, and other images do. Give it one."
                self.collected.reject(annotation, cause)
            else:
                values["label"] = self.numbers[annotation.label]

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
                cause = f'{annotation.image} has no pair "{name}", and other images do. Give it one.'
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
            self.collected.notes += note_empty_masks(sum(v["masks"].shapes.count(()) for _, v in rows))
        keys = keys_in(annotation.per_object or () for annotation, _ in rows)
        for key in keys:
            name, stated = self._name(f"object_{key}" if key in image_keys else key, key, keys + image_keys)
            flat: list[Any] = []
            for annotation, values in self._declare(name, Kind.OBJECT_VALUE, _has_objects):
                flat += (annotation.per_object or {}).get(key) or [None] * len(values["boxes"])
            column, stop = read_column(key, flat, stated, self.collected.dialect), 0
            self.fields[name] = PER_OBJECT.get(column.kind, Kind.OBJECT_VALUE)
            for annotation, values in rows:
                start, stop = stop, stop + len(values["boxes"])
                values[name] = column.values[start:stop]
                for at in filter(column.faults.__contains__, range(start, stop)):
                    self.collected.reject(annotation, f"in object {at - start + 1}, {column.faults[at]}")

    def _add_column(self, key: str, keys: list[str]) -> None:
        name, stated = self._name(key, key, keys)
        rows = self._declare(name, Kind.VALUE, lambda annotation: not is_missing(annotation.extra.get(key)))
        column = read_column(key, [a.extra.get(key) for a, _ in rows], stated, self.collected.dialect)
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
        self.collected.notes += note_on_numbers(
            key, column, bool(stated or self.collected.dialect.text_cells)
        )

    def _name(self, wanted: str, key: str, keys: list[str]) -> tuple[str, str | None]:
        """The name of a key's field, and the type that the user gave to the key or to that name."""
        name = field_name(clean(wanted), key, {*self.fields, *(set(keys) - {key})}, self.collected.notes)
        self.unused_types -= {key, name}
        types = self.collected.options.stated_types
        return name, types.get(name) or types.get(key)

    def _samples(self, split: str) -> Sequence[Sample]:
        top = len(common_folder(folders_of(annotation.image for annotation, _ in self.splits[split])))
        samples = []
        for annotation, values in self.splits[split]:
            if not annotation.rejected:
                name = annotation.filename or annotation.image[top:]
                if not name.isascii():
                    name = os.fsencode(name).decode(errors="backslashreplace")
                image = annotation.data or self.collected.matcher.path(annotation.image)
                samples.append(Sample(name, image, values, annotation.size, annotation.relative))
        return samples


def _has_objects(annotation: Annotation) -> bool:
    return annotation.boxes is not None
