"""Turns what a reader collected into a `Source` whose samples all have the same fields."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from shardkit.errors import OptionError, some
from shardkit.fields.kinds import Kind
from shardkit.sources.collected import Collected
from shardkit.sources.files.naming import common_folder, folders_of
from shardkit.sources.finish.labels import choose_classes
from shardkit.sources.finish.notes import floats_merge
from shardkit.sources.sample import Sample, Source
from shardkit.sources.values.classes import Label
from shardkit.sources.values.columns import (
    PER_OBJECT,
    clean,
    field_name,
    is_id_name,
    is_missing,
    read_column,
    to_number,
)
from shardkit.sources.values.shapes import ObjectMasks, note_empty_masks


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
        self.unused_types = set(collected.options.stated_types)

    def source(self) -> Source:
        collected = self.collected
        classes, number = choose_classes(collected)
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
        notes, problems, absent_fields = collected.notes, collected.problems, dict(self.absent)
        return Source(
            collected.description, splits, self.fields, classes, roots, notes, problems, absent_fields
        )

    def _declare(self, name: str, kind: Kind, present: Callable[[int], bool]) -> Sequence[int]:
        """Add a field and return the rows that must have it. A split where no row has it goes without."""
        self.fields[name] = kind
        having = {split for split, rows in self.rows.items() if any(map(present, rows))}
        if len(having) in (0, len(self.rows)):
            return range(len(self.annotations))
        for split in self.rows.keys() - having:
            self.absent[split].add(name)
        return [row for split in sorted(having) for row in self.rows[split]]

    def _add_label(self, number: dict[Label, int]) -> None:
        present = [annotation.label is not None for annotation in self.annotations]
        if not any(present):
            return
        for row in self._declare("label", Kind.CLASS, present.__getitem__):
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

    def _add_objects(self, number: dict[Label, int], image_keys: list[str]) -> None:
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
            self.collected.notes += note_empty_masks(bare)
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
        column = read_column(key, flat, self._stated_type(key, name), self.collected.dialect)
        self.fields[name] = PER_OBJECT.get(column.kind, Kind.OBJECT_VALUE)
        start = 0
        for row in rows:
            stop = start + len(self.annotations[row].boxes or ())
            self.values[row][name] = column.values[start:stop]
            for at in range(start, stop):
                if at in column.faults:
                    self.collected.reject(
                        self.annotations[row], f"in object {at - start + 1}, {column.faults[at]}"
                    )
            start = stop

    def _add_column(self, key: str, keys: list[str]) -> None:
        name = self._name(key, key, keys)
        stated, values = (
            self._stated_type(key, name),
            [annotation.extra.get(key) for annotation in self.annotations],
        )
        rows = self._declare(name, Kind.VALUE, lambda row: not is_missing(values[row]))
        column = read_column(key, [values[row] for row in rows], stated, self.collected.dialect)
        self.fields[name] = column.kind
        for row, value in zip(rows, column.values):
            self.values[row][name] = value
        for at, cause in column.faults.items():
            self.collected.reject(self.annotations[rows[at]], cause)
        if column.kind in (Kind.TEXT, Kind.VALUE) or stated == "float?":
            # These kinds allow missing values, so an annotated split that has none still gets the field.
            for split, absent in self.absent.items():
                if name in absent and self.annotations[self.rows[split][0]].file:
                    absent.remove(name)
                    for row in self.rows[split]:
                        self.values[row][name] = math.nan if stated == "float?" else None
        if column.kind is Kind.FLOAT and not column.faults and floats_merge(column.values):
            self.collected.notes.append(
                f'"{key}" loads as float32, which cannot tell some of its numbers apart; to keep every '
                f"digit, pass --field {key}:text"
            )
        quoted = column.kind is Kind.TEXT and not (
            stated or self.collected.dialect.text_cells or is_id_name(key)
        )
        if quoted and all(text and to_number(text) is not None for text in column.values):
            self.collected.notes.append(
                f'"{key}" holds numbers as text; to load numbers, pass --field {key}:float'
            )

    def _name(self, wanted: str, key: str, keys: list[str]) -> str:
        return field_name(clean(wanted), key, self.fields.keys() | set(keys) - {key}, self.collected.notes)

    def _stated_type(self, key: str, name: str) -> str | None:
        self.unused_types -= {key, name}
        types = self.collected.options.stated_types
        return types.get(name) or types.get(key)

    def _samples(self, split: str) -> list[Sample]:
        rows, path = self.rows[split], self.collected.matcher.path
        top = len(common_folder(folders_of([self.annotations[row].image for row in rows])))
        samples = []
        for row in rows:
            annotation = self.annotations[row]
            if not annotation.rejected:
                name = annotation.filename or annotation.image[top:]
                if not name.isascii():
                    name = os.fsencode(name).decode(errors="backslashreplace")
                image = annotation.data or path(annotation.image)
                samples.append(Sample(name, image, self.values[row], annotation.size, annotation.relative))
        return samples
