"""Joins a dataset's samples with their updates, as a source to be written."""

import contextlib
import json
import math
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shardkit.errors import MissingFileError, OptionError, counted, some
from shardkit.fields.kinds import Kind
from shardkit.shards.format.names import TIMM_NAME
from shardkit.shards.format.side_files import splits_written
from shardkit.shards.locate import names_several, open_splits
from shardkit.shards.subsets import is_dataset, open_data
from shardkit.sources.files.naming import family
from shardkit.sources.files.text import Fault, shown
from shardkit.sources.finish.coordinates import check_coordinates
from shardkit.sources.finish.labels import renumber
from shardkit.sources.finish.splits import divide
from shardkit.sources.formats.tars import is_tars
from shardkit.sources.interpret.multi_label import MULTI_HOT, UNCERTAIN
from shardkit.sources.open import checked, open_source, resolve
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import Problem, Sample, Source
from shardkit.sources.values.classes import are_numbers
from shardkit.storage import open_folder
from shardkit.storage.urls import is_url, redact
from shardkit.writer.revise.read import Updates, differences

_Row = tuple[Sample, Sample | None]  # a sample, and its update
_VECTORS = (MULTI_HOT, UNCERTAIN)
# The kind that a new field gets if some samples lack it, and the kinds that no sample may lack.
_WITH_GAPS = {Kind.INT: Kind.VALUE, Kind.BOOL: Kind.VALUE, Kind.OBJECT_INT: Kind.OBJECT_VALUE}
_NO_GAPS = (Kind.CLASS, Kind.BOXES, Kind.OBJECT_CLASS, Kind.OBJECT_MASKS, Kind.KEYPOINTS, Kind.TENSOR)


def is_revision(source: Any, options: SourceOptions) -> bool:
    """Whether these are annotations for a dataset that shardkit wrote."""
    if options.annotations is None and options.masks is None:
        return False
    if is_dataset(source):
        return all(part.layout.upright for part in open_data(source)[1].parts)
    return is_tars(source) and not any(
        tars for _, tars in open_splits(source, options.storage_options).values()
    )


def open_revision(source: Any, options: SourceOptions, scratch: Path, dest: str) -> Source:
    options = checked(options)
    options = options._replace(annotations=resolve(options.annotations, Path()))
    if options.pairs:
        raise OptionError("--pair cannot add to a dataset that shardkit wrote. Write it from its source.")
    old = open_source(source, SourceOptions(storage_options=options.storage_options), scratch, dest)
    if "" in old.splits and (split := _only_split(source, options)):
        old = replace(old, splits={split: old.splits[""]}, absent={split: old.absent.get("", set())})
    if options.classes and old.classes and are_numbers(old.classes):
        old = renumber(old, options.classes)
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the dataset"
    updates = Updates(old, redact(name) if is_url(name) else name, options, scratch)
    merged = _Merge(old, updates, options).source()
    if options.resizes:
        check_coordinates(merged, options)
    merged = merged if options.classes is None else renumber(merged, options.classes)
    return divide(merged, options) if options.split or options.split_by is not None else merged


def _only_split(source: Any, options: SourceOptions) -> str | None:
    """A folder with one split opens as that split, which must keep its own folder."""
    if isinstance(source, str | os.PathLike) and not names_several(os.fspath(source)):
        folder = open_folder(source, options.storage_options)
        with contextlib.suppress(MissingFileError):
            splits = splits_written(folder.read(TIMM_NAME)) or ()
            return next(iter(splits)) if len(splits) == 1 else None
    return None


class _Merge:
    def __init__(self, old: Source, updates: Updates, options: SourceOptions) -> None:
        self._old, self._new, self._updates, self._options = old, updates.source, updates, options
        self._fields, self._problems = dict(old.fields), old.problems + self._new.problems
        self._notes = list(dict.fromkeys(old.notes + self._new.notes))
        self._splits = {name: [(s, updates.of(s)) for s in own] for name, own in old.splits.items()}
        self._rows = [row for rows in self._splits.values() for row in rows]

    def source(self) -> Source:
        old, new, classes = self._old, self._new, self._updates.classes
        self._settle_kinds()
        if self._options.split_by is None and "split" not in self._options.stated_types:
            self._refuse_other_splits()
        splits, absent = {}, {}
        for split, rows in self._splits.items():
            had = old.fields_of(split).keys() & self._fields.keys()
            absent[split] = self._fields.keys() - had.union(*(update.values for _, update in rows if update))
            splits[split] = self._joined(rows, had, absent[split] | {"image", "filename"})
        if old.classes and (added := classes[len(old.classes) :]):
            self._notes.append(f"New classes: {some(added, 8)}")
        taken = set(old.category_ids.values())  # A new class keeps its COCO id, unless an old one has it.
        return replace(
            old,
            description=f"{old.description}, with {new.description}",
            splits={**splits},
            fields=self._fields,
            classes=classes,
            notes=[self._changes(), *self._notes],
            problems=self._problems,
            absent=absent,
            keypoint_names=old.keypoint_names or new.keypoint_names,
            flip=old.flip if old.keypoint_names else new.flip,
            category_ids={n: own for n, own in new.category_ids.items() if own not in taken}
            | old.category_ids,
            is_shuffled=True,
        )

    def _refuse_other_splits(self) -> None:
        """A sample that is called test must not stay in train."""
        for split, rows in self._splits.items():
            for sample, update in rows:
                named = update.values.get("split") if update else None
                is_new = isinstance(named, str) and named != sample.values.get("split")
                if is_new and family(str(named).lower()) != family(split):
                    raise OptionError(
                        f"The annotations put {sample.filename} in {shown(named)}, and samples keep their splits. "
                        "To divide train, or the only split, pass --split-by split. To store the column alone, "
                        "pass --field split:text."
                    )

    def _keeps(self, name: str) -> bool:
        """Whether any sample's old value of this field is left."""
        return any(name in old.values and not (new and name in new.values) for old, new in self._rows)

    def _settle_kinds(self) -> None:
        if self._updates.has_colour_masks and self._keeps("mask"):
            raise OptionError(
                "The masks are in colour, and nothing says which colour each of the dataset's ids had. Save them "
                "as grey or palette PNGs, or replace every mask."
            )
        for name, kind in self._new.fields.items():
            own = self._fields.setdefault(name, kind)
            if own is kind or (_holds(own, kind) and name not in self._options.stated_types):
                continue
            if self._keeps(name):
                raise OptionError(
                    f"{shown(name)} is {kind} in the annotations and {own} in the dataset. Give it to every "
                    "sample, or under another name."
                )
            self._fields[name] = kind
        gone = [
            name for name, kind in self._fields.items() if kind.per_object and name not in self._new.fields
        ]
        if gone and not self._keeps("boxes"):
            self._notes.append(f"Every object is replaced, so their {some(gone, 8)} went with them")
            self._fields = {name: kind for name, kind in self._fields.items() if name not in gone}

    def _joined(self, rows: list[_Row], had: set[str], absent: set[str]) -> list[Sample]:
        """A split's samples, with their updates. `had` names the fields that it had before."""
        samples, gaps = [], Counter[str]()
        fields = {name: kind for name, kind in self._fields.items() if name not in absent}
        of_objects = [name for name, kind in fields.items() if name in had and kind.per_object]
        for sample, update in rows:
            try:
                sample = self._updated(sample, update, of_objects) if update else sample
            except Fault as fault:
                self._problems.append(Problem(sample.filename, fault.cause))
            values, boxes = sample.values, sample.values.get("boxes")
            if MULTI_HOT in values:
                values |= {
                    name: self._padded(values.get(name))
                    for name in _VECTORS
                    if fields.get(name) is Kind.TENSOR
                }
            missing = [name for name in fields if name not in values]
            lacking = [name for name in missing if not (fields[name].per_object and boxes == [])]
            if needed := [name for name in lacking if fields[name] in _NO_GAPS]:
                cause = f"the annotations give it no {shown(needed[0])}, and other images get that. Add it."
                self._problems.append(Problem(sample.filename, cause))
                continue
            gaps.update(lacking)
            values.update({name: self._gap(fields[name], len(boxes or ())) for name in missing})
            samples.append(sample)
        for name, count in gaps.items():
            self._fields[name] = _WITH_GAPS.get(fields[name], self._fields[name])
            self._notes.append(f"{shown(name)} is missing in {counted(count, 'sample')}")
        return samples

    def _updated(self, sample: Sample, update: Sample, of_objects: list[str]) -> Sample:
        values, given = dict(sample.values), update.values
        if "boxes" in given:
            if given["boxes"] and (lost := [name for name in of_objects if name not in given]):
                raise Fault(f"its new objects lack the {some(lost, 8)} that the dataset's have. Add those.")
            values = {name: value for name, value in values.items() if not self._old.fields[name].per_object}
        for name, value in given.items():
            if name in _VECTORS and MULTI_HOT in given:
                value = np.where(np.isnan(value), self._padded(values.get(name)), value)
            elif self._fields[name] in (Kind.TENSOR, Kind.ARRAY):
                value = _as_array(name, value, values.get(name), self._fields[name] is Kind.TENSOR)
            values[name] = value
        for name, flag in zip(self._updates.classes, given.get(MULTI_HOT, ())):
            if name not in given and values.get(name) in (1, -1) and not np.isnan(flag):
                values[name] = type(values[name])(
                    2 * flag - 1
                )  # CelebA's columns are kept beside the vector.
        sample = replace(sample, values=values, redrawn=update.redrawn, relative_boxes=update.relative_boxes)
        return self._with_copies(sample, given) if sample.members else sample

    def _with_copies(self, sample: Sample, given: dict[str, Any]) -> Sample:
        """A repack keeps a tar's members for other readers, who must not find the old values there."""
        members, record = dict(sample.members or {}), sample.values.get("json")
        plain: dict[str, Any] = {
            name: value for name, value in given.items() if isinstance(value, str | int | float)
        }
        members |= {name: str(value).encode() for name, value in plain.items() if name in members}
        if "json" in members and isinstance(record, dict):
            if "label" in plain and (key := self._options.label_column or "label") in record:
                name = self._updates.classes[number := plain.pop("label")]
                plain[key] = (
                    name if isinstance(record[key], str) else int(name) if are_numbers([name]) else number
                )
            if changed := {key: value for key, value in plain.items() if record.get(key, value) != value}:
                sample.values["json"] = record | changed
                members["json"] = json.dumps(record | changed).encode()
        return replace(sample, members=members)

    def _gap(self, kind: Kind, objects: int) -> Any:
        if kind is Kind.KEYPOINTS:
            return np.zeros((0, len(self._old.keypoint_names or self._new.keypoint_names), 3), "<f4")
        missing = math.nan if kind in (Kind.FLOAT, Kind.OBJECT_FLOAT) else None
        return [missing] * objects if kind.per_object else missing

    def _padded(self, vector: Any) -> Any:
        """A vector of labels, with a place for each new class."""
        padded = np.zeros(len(self._updates.classes), "<f4")
        if vector is not None:
            padded[: len(vector)] = vector
        return padded

    def _changes(self) -> str:
        updated = [(update, sample) for sample, update in self._rows if update]
        changed = Counter(name for pair in updated for name in differences(*pair))
        listed = some((f"{name} in {count:,}" for name, count in changed.items()), 8) or "nothing"
        return f"The annotations name {len(updated):,} of {counted(len(self._rows), 'sample')}, and change {listed}"


def _holds(own: Kind, kind: Kind) -> bool:
    """Whether a field of the dataset can take values of another kind."""
    if own in (Kind.VALUE, Kind.OBJECT_VALUE):
        return own.per_object == kind.per_object and not kind.geometric
    return own in (Kind.TENSOR, Kind.ARRAY) and kind is Kind.VALUE


def _as_array(name: str, value: Any, before: Any, same_shape: bool) -> Any:
    try:
        array = np.asarray(value)
        array = array if before is None else array.astype(before.dtype, casting="same_kind")
        if array.dtype.kind in "biuf" and (before is None or not same_shape or array.shape == before.shape):
            return array
    except (ValueError, TypeError):
        pass
    raise Fault(f"its {shown(name)} is {shown(value)}, which is not an array like the dataset's. Fix it.")
