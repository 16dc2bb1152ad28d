"""From a reader's draft to a source whose samples all have the same fields."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from shardkit.errors import OptionError, counted, some
from shardkit.fields.kinds import RESERVED, Kind
from shardkit.sources.collected import Draft
from shardkit.sources.files.listing import IMAGE_ENDINGS, ending
from shardkit.sources.files.naming import common_folder, folders_of
from shardkit.sources.finish.notes import COORDINATES, floats_merge, unmoved
from shardkit.sources.sample import Sample, Source
from shardkit.sources.values.classes import are_numbers, look_alikes, order_classes, read_class_file
from shardkit.sources.values.columns import clean, is_id_name, is_missing, settle, to_number
from shardkit.sources.values.shapes import ObjectMasks

_PER_OBJECT = {Kind.INT: Kind.OBJECT_INT, Kind.FLOAT: Kind.OBJECT_FLOAT}


def assemble(draft: Draft) -> Source:
    return _Assembly(draft).source()


class _Assembly:
    def __init__(self, draft: Draft) -> None:
        self.draft, self.entries = draft, draft.good()
        self.values: list[dict[str, Any]] = [{} for _ in self.entries]
        self.rows: dict[str, list[int]] = defaultdict(list)  # by split
        for row, entry in enumerate(self.entries):
            self.rows[entry.split or ""].append(row)
        self.fields = {"image": Kind.IMAGE, "filename": Kind.TEXT}
        self.absent: dict[str, set[str]] = defaultdict(set)
        self.unused_types = set(draft.options.field_types)

    def source(self) -> Source:
        draft = self.draft
        classes, number = self._classes()
        self._add_label(number)
        self._add_mask()
        keys = list(dict.fromkeys(chain.from_iterable(entry.extra for entry in self.entries)))
        self._add_objects(number, keys)
        for key in keys:
            self._add_column(key, keys)
        if self.unused_types and self.entries:
            raise OptionError(
                f"--field {min(self.unused_types)}: the source has no such column or key to give a type to. "
                f"Its fields are {some(self.fields, 20)}."
            )
        splits: dict[str, Sequence[Sample]] = {
            split: samples for split in sorted(self.rows) if (samples := self._samples(split))
        }
        for split, absent in sorted(self.absent.items()):
            if absent and self.entries[self.rows[split][0]].file:
                draft.notes.append(
                    f"{split} has no values for {some(sorted(absent), 6)}, and is written without"
                )
        roots = [draft.finder.root]
        if draft.finder.anywhere:
            roots = sorted({Path(draft.finder.path(f)) for f in folders_of(e.image for e in self.entries)})
        return Source(
            draft.description,
            splits,
            self.fields,
            classes,
            roots,
            draft.notes,
            draft.problems,
            dict(self.absent),
        )

    def _declare(self, name: str, kind: Kind, present: Callable[[int], bool]) -> Sequence[int]:
        """Add a field, and give the rows that must have it: those of each split where any row does."""
        self.fields[name] = kind
        having = {split for split, rows in self.rows.items() if any(map(present, rows))}
        if len(having) in (0, len(self.rows)):
            return range(len(self.entries))
        for split in self.rows.keys() - having:
            self.absent[split].add(name)
        return [row for split in sorted(having) for row in self.rows[split]]

    def _classes(self) -> tuple[list[str], dict[str, int]]:
        draft = self.draft
        used = {entry.label for entry in self.entries if entry.label is not None}
        used.update(chain.from_iterable(entry.labels for entry in self.entries if entry.labels))
        if any(e.labels and e.label and set(e.labels) != {e.label} for e in self.entries):
            draft.notes.append("The images' labels and the objects' labels share one class list")
        classes = draft.classes
        if classes is None and not draft.options.has_classes and (used or any(e.mask for e in self.entries)):
            for path in draft.class_files():
                listed = read_class_file(path)
                if len(set(listed)) < len(listed) or any(
                    ending(n.split()[0]) in IMAGE_ENDINGS for n in listed
                ):
                    continue
                positions = {str(at): at for at in range(len(listed))}
                if listed and (used <= set(listed) or (used <= positions.keys() and not are_numbers(listed))):
                    draft.notes.append(f"Classes from {draft.finder.relative(path)}")
                    return listed, positions | {name: at for at, name in enumerate(listed)}
        if classes is None:
            classes = order_classes(used)
            if classes and are_numbers(classes) and classes[-1] != str(len(classes) - 1):
                draft.notes.append(f"The labels are renumbered from 0: {some(classes)} are now class names")
            if alike := look_alikes(classes):
                draft.notes.append(
                    f"These classes look alike, and are kept apart: {some(map(repr, alike), 6)}"
                )
        elif repeated := [name for name, count in Counter(classes).items() if count > 1]:
            draft.notes.append(f"Classes that share a name are now one: {some(repeated)}")
            classes = list(dict.fromkeys(classes))
        return classes, {name: at for at, name in enumerate(classes)}

    def _add_label(self, number: dict[str, int]) -> None:
        present = [entry.label is not None for entry in self.entries]
        for row in self._declare("label", Kind.CLASS, present.__getitem__) if any(present) else ():
            entry = self.entries[row]
            if entry.label is None:
                self.draft.reject(entry, f"{entry.image} has no label, and other images do. Give it one.")
            else:
                self.values[row]["label"] = number[entry.label]

    def _add_mask(self) -> None:
        if not any(entry.mask for entry in self.entries):
            return
        rows = self._declare("mask", Kind.MASK, [bool(e.mask or e.file) for e in self.entries].__getitem__)
        for row in rows:
            self.values[row]["mask"] = self.entries[row].mask
        if bare := [self.entries[row].image for row in rows if not self.entries[row].mask]:
            self.draft.notes.append(f"No mask for {some(bare)}")

    def _add_objects(self, number: dict[str, int], image_keys: list[str]) -> None:
        def has_objects(row: int) -> bool:
            return self.entries[row].boxes is not None

        if all(entry.boxes is None for entry in self.entries):
            return
        rows = self._declare("boxes", Kind.BOXES, has_objects)
        self._declare("labels", Kind.OBJECT_CLASS, has_objects)
        entries = [self.entries[row] for row in rows]
        for row, entry in zip(rows, entries):
            self.values[row].update(boxes=entry.boxes or [], labels=[number[n] for n in entry.labels or ()])
        if any(any(entry.shapes or ()) for entry in entries):
            self._declare("masks", Kind.OBJECT_MASKS, has_objects)
            bare = 0
            for row, entry in zip(rows, entries):
                shapes = entry.shapes or [()] * len(entry.boxes or ())
                self.values[row]["masks"] = ObjectMasks(shapes, entry.relative)
                bare += sum(not shape for shape in shapes)
            if bare:
                self.draft.notes.append(f"{counted(bare, 'object')} with only a box, given an empty mask")
        keys = list(dict.fromkeys(chain.from_iterable(entry.per_object or () for entry in entries)))
        for key in keys:
            name = self._name(f"object_{key}" if key in image_keys else key, key, [*keys, *image_keys])
            self._declare(name, Kind.OBJECT_VALUE, has_objects)
            self._add_object_column(key, name, rows)

    def _add_object_column(self, key: str, name: str, rows: Sequence[int]) -> None:
        flat: list[Any] = []
        for row in rows:
            entry = self.entries[row]
            flat += (entry.per_object or {}).get(key) or [None] * len(entry.boxes or ())
        column = settle(key, flat, self._stated_type(key, name), self.draft.dialect)
        self.fields[name] = _PER_OBJECT.get(column.kind, Kind.OBJECT_VALUE)
        start = 0
        for row in rows:
            stop = start + len(self.entries[row].boxes or ())
            self.values[row][name] = column.values[start:stop]
            for at in range(start, stop) if column.faults else ():
                if at in column.faults:
                    self.draft.reject(self.entries[row], f"in object {at - start + 1}, {column.faults[at]}")
            start = stop
        self._note_coordinates(name, column.kind)

    def _add_column(self, key: str, keys: list[str]) -> None:
        name = self._name(key, key, keys)
        stated, values = self._stated_type(key, name), [entry.extra.get(key) for entry in self.entries]
        rows = self._declare(name, Kind.VALUE, lambda row: not is_missing(values[row]))
        column = settle(key, [values[row] for row in rows], stated, self.draft.dialect)
        self.fields[name] = column.kind
        for row, value in zip(rows, column.values):
            self.values[row][name] = value
        for at, cause in column.faults.items():
            self.draft.reject(self.entries[rows[at]], cause)
        if column.kind in (Kind.TEXT, Kind.VALUE) or stated == "float?":
            # These may be missing, so a split that happens to have none keeps the fields of the others.
            for split, absent in self.absent.items():
                if name in absent and self.entries[self.rows[split][0]].file:
                    absent.remove(name)
                    for row in self.rows[split]:
                        self.values[row][name] = math.nan if stated == "float?" else None
        self._note_coordinates(name, column.kind)
        if column.kind is Kind.FLOAT and not column.faults and floats_merge(column.values):
            self.draft.notes.append(
                f'"{key}" loads as float32, which cannot tell some of its numbers apart; to keep every '
                f"digit, pass --field {key}:text"
            )
        quoted = column.kind is Kind.TEXT and not (stated or self.draft.dialect.cells or is_id_name(key))
        if quoted and all(text and to_number(text) is not None for text in column.values):
            self.draft.notes.append(
                f'"{key}" holds numbers as text; to load numbers, pass --field {key}:float'
            )

    def _name(self, wanted: str, key: str, keys: list[str]) -> str:
        name = clean(wanted)
        while name in RESERVED or name == "target" or name in self.fields or (name != key and name in keys):
            name += "_"
        if name != key:
            self.draft.notes.append(f'"{key}" is stored as "{name}": its own name means something else here')
        return name

    def _stated_type(self, key: str, name: str) -> str | None:
        self.unused_types -= {key, name}
        types = self.draft.options.field_types
        return types.get(name) or types.get(key)

    def _note_coordinates(self, name: str, kind: Kind) -> None:
        if kind in (Kind.VALUE, Kind.TEXT) and COORDINATES.search(name):
            self.draft.notes.append(unmoved(name))

    def _samples(self, split: str) -> list[Sample]:
        rows, path = self.rows[split], self.draft.finder.path
        top = len(common_folder(folders_of([self.entries[row].image for row in rows])))
        samples = []
        for row in rows:
            entry = self.entries[row]
            if not entry.rejected:
                name = entry.name or entry.image[top:]
                if not name.isascii():
                    name = os.fsencode(name).decode(errors="backslashreplace")
                image = entry.data or path(entry.image)
                samples.append(Sample(name, image, self.values[row], entry.size, entry.relative))
        return samples
