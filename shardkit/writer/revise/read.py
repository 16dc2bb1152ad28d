"""Reads annotations against a dataset's filenames, and gives what they say of each of its samples."""

import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shardkit.errors import OptionError, ShardkitError, some
from shardkit.fields.kinds import Kind, free_name
from shardkit.sources.collected import Collected
from shardkit.sources.files.text import Fault, shown
from shardkit.sources.interpret.keys import keys_in
from shardkit.sources.interpret.masks import MaskFile
from shardkit.sources.interpret.multi_label import MULTI_HOT, UNCERTAIN
from shardkit.sources.open import read_over
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import Problem, Redrawn, Sample, Source
from shardkit.sources.values.classes import are_numbers
from shardkit.sources.values.columns import is_missing
from shardkit.writer.revise.classes import GrowingClasses
from shardkit.writer.revise.images import StoredImages

_GROUP = "\0"  # starts the name of a group of annotations that give the same fields
_TYPES = {Kind.INT: "int", Kind.FLOAT: "float?", Kind.TEXT: "text", Kind.BOOL: "bool"}
_TYPES |= {Kind.OBJECT_INT: "int", Kind.OBJECT_FLOAT: "float"}


class Updates:
    """`of(sample)` has only the values that the annotations give, with the labels numbered by `classes`."""

    def __init__(self, dataset: Source, name: str, options: SourceOptions, scratch: Path) -> None:
        self._dataset, self._options = dataset, options
        self._images = images = StoredImages(dataset, name, options, scratch)
        self._filled: dict[str, set[str]] = {}  # by group, the columns that its rows fill in
        self._by_id: dict[int, Sample] = {}
        self._lists_classes = self.has_colour_masks = False
        reading = options._replace(
            format=options.format or ("flat" if options.annotations is None else None),
            classes=None if dataset.classes else options.classes,
            split=None,
            split_by=None,
            resizes=options.resizes or images.may_be_resized,
        )
        # An image that is accounted for is neither reported as unannotated nor taken to show nothing.
        collected = Collected(images, reading, scratch, accounted=set(images.samples))
        collected.has_doubt = UNCERTAIN in dataset.fields
        self.source = read_over(collected, self._group)
        self.source.notes = [note for note in self.source.notes if not note.startswith(_GROUP)]
        self._refuse_misreading()
        self._match()
        self.classes = self._renumber()

    def of(self, sample: Sample) -> Sample | None:
        return self._by_id.get(id(sample))

    def _group(self, collected: Collected) -> None:
        """Make a split of the annotations that give the same fields, since a split may go without a field."""
        had_masks = "mask" in self._dataset.fields  # Then an image with no mask file keeps its own.
        collected.annotations = [
            a
            for a in collected.annotations
            if a.file or (isinstance(a.mask, MaskFile) if had_masks else a.mask)
        ]
        for a in collected.annotations:
            old = self._images.samples[a.image][0].values
            # A table's label is the image's too if each image has one box, as a few corrected ones may.
            if (
                "labels" in old
                and set(a.labels or ()) == {a.label}
                and set(old["labels"]) != {old.get("label")}
            ):
                a.label = None
            keys = sorted(key for key, value in a.extra.items() if not is_missing(value))
            a.filename, a.split = a.image, f"{_GROUP}{keys} {a.label is None} {a.boxes is None}"
            if a.split not in self._filled:
                self._filled[a.split] = {free_name(key, ()) for key in keys}
            self.has_colour_masks |= bool(getattr(a.mask, "colours", None))
        keys = keys_in({**a.extra, **(a.per_object or {})} for a in collected.annotations)
        kinds = {key: self._dataset.fields.get(free_name(key, ()), Kind.VALUE) for key in keys}
        types = {key: _TYPES[kind] for key, kind in kinds.items() if kind in _TYPES}
        collected.options = collected.options._replace(field_types={**types, **self._options.stated_types})
        self._lists_classes = collected.classes is not None or bool(collected.class_files())
        labels = {label for a in collected.annotations for label in (a.label, *(a.labels or ())) if label}
        if labels and self._dataset.classes and not self._lists_classes:
            collected.classes = sorted(labels)

    def _refuse_misreading(self) -> None:
        """The flags of the first write are easily left out, and the labels would then stay as they were."""
        old, new = self._dataset, self.source
        added = [name for name in new.fields if name not in (*old.fields, *self._options.stated_types)]
        if (
            new.description.startswith("a table")
            and self._images.only_numbers
            and not self._options.image_column
        ):
            raise OptionError(
                "The table names its images by bare numbers. If those are filenames, and not the samples' indexes, "
                'pass --image-column. If they are indexes, look them up in Dataset.column("filename").'
            )
        like_labels = {"label", "labels_", "tags"}.intersection(added).union(old.classes)
        untyped = new.fields.keys() - self._options.stated_types
        if MULTI_HOT in old.fields and MULTI_HOT not in new.fields and untyped & like_labels:
            raise OptionError("The dataset has several labels an image. To change them, pass --multi-label.")
        for name in added:
            if alike := next((own for own in old.fields if own.casefold() == name.casefold()), None):
                raise OptionError(
                    f"The annotations have {shown(name)}, and the dataset has {shown(alike)}. Rename it."
                )
            if name == "labels_" and "labels" in old.fields:
                raise OptionError(
                    'The annotations have "labels" and no boxes. Give each object with its box.'
                )
            if new.fields[name] is Kind.TEXT and not new.fields.keys() & {"label", "labels", MULTI_HOT}:
                values = {sample.values.get(name) for own in new.splits.values() for sample in own}
                if not values.isdisjoint(old.classes):
                    raise OptionError(
                        f"The column {shown(name)} holds the dataset's classes. Pass --label-column {name} to "
                        f"change the labels, or --field {name}:text to add it beside them."
                    )
        ours, theirs = old.keypoint_names, new.keypoint_names
        if ours and theirs and ours != theirs and (len(ours) != len(theirs) or not are_numbers(theirs)):
            raise ShardkitError(
                f"The annotations have the keypoints {some(theirs)}, and the dataset has {some(ours)}. Give the "
                "same points, in the same order."
            )

    def _match(self) -> None:
        by_image = defaultdict(list)
        for group, samples in self.source.splits.items():
            fields, filled = self.source.fields_of(group), self._filled[group]
            for sample in samples:
                values = {
                    name: value
                    for name, value in sample.values.items()
                    if name in fields and value is not None and (name in filled or not _is_nan(value))
                }
                by_image[sample.filename].append(replace(sample, values=values))
        for image, (first, *others) in by_image.items():
            try:
                if any(differences(first, other) or differences(other, first) for other in others):
                    raise Fault("it is annotated twice, and differently. Keep one of the two.")
                for sample in self._images.copies(image):
                    self._by_id[id(sample)] = self._placed(sample, first)
            except Fault as fault:
                self.source.problems.append(Problem(image, fault.cause))

    def _placed(self, sample: Sample, update: Sample) -> Sample:
        """The update, with the image on which its boxes and masks were drawn."""
        fields = self.source.fields
        names = tuple(name for name in update.values if fields[name].geometric or fields[name].per_object)
        frame = self._images.drawn_on(sample, update) if names else None
        return replace(update, values=dict(update.values), redrawn=frame and Redrawn(names, frame))

    def _renumber(self) -> list[str]:
        old, new, updates = self._dataset, self.source, [update.values for update in self._by_id.values()]
        if not old.classes:
            return new.classes
        used = set(range(len(new.classes)) if self._lists_classes else ())
        for values in updates:
            used.update(values.get("labels", ()), [values["label"]] if "label" in values else ())
            used.update(np.flatnonzero(values[MULTI_HOT]).tolist() if MULTI_HOT in values else ())
        classes = GrowingClasses(old, self._options.classes)
        numbers = {at: classes.number(new.classes[at]) for at in sorted(used)}
        if "mask" in new.fields and self._lists_classes and any(at != to for at, to in numbers.items()):
            raise ShardkitError(
                f"The masks' ids stand for {some(new.classes)}, and the dataset's classes are "
                f"{some(old.classes)}. Save the masks with the dataset's ids."
            )
        for values in updates:
            if "label" in values:
                values["label"] = numbers[values["label"]]
            if "labels" in values:
                values["labels"] = [numbers[at] for at in values["labels"]]
            for name in (MULTI_HOT, UNCERTAIN) if MULTI_HOT in values else ():
                # NaN stands for a class that a table of flags has no column for.
                vector = np.full(len(classes.names), np.nan if self._lists_classes else 0, "<f4")
                vector[list(numbers.values())] = values[name][list(numbers)] if name in values else 0
                if name in values or old.fields.get(name) is Kind.TENSOR:
                    values[name] = vector
        return classes.names


def differences(new: Sample, old: Sample) -> list[str]:
    """The fields to which `new` gives another value."""

    def same(a: Any, b: Any) -> bool:
        if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
            return np.array_equal(a, b)
        return bool(a == b) or (_is_nan(a) and _is_nan(b))

    return [name for name, value in new.values.items() if not same(value, old.values.get(name))]


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)
