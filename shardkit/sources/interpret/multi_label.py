"""Reads several labels an image, and stores them as a vector with a 1 for each class that the image has."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardkit.errors import OptionError, some
from shardkit.fields.kinds import Kind
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.text import Fault, parse_cell, shown
from shardkit.sources.interpret.keys import pick
from shardkit.sources.sample import Problem, Sample, Source
from shardkit.sources.values import arrays
from shardkit.sources.values.classes import class_name, class_numbers, infer_classes
from shardkit.sources.values.columns import is_missing
from shardkit.sources.values.dialect import JSON

MULTI_HOT = "multi_hot"  # Until `with_vectors` has run, this field holds a list of names.

_KEYS = ("labels", "label", "tags", "classes", "categories")
_SEPARATORS = ("|", ";", ",", "\t")
_FLAGS = {"0": False, "1": True, "false": False, "true": True}


def split_labels(value: Any, separator: str | None = None) -> list[str]:
    """The names in a list, or in text. Text with no other separator is split at spaces."""
    if isinstance(value, str) and value.startswith(("[", "('", '("')):
        quoted = re.findall(r"'([^']*)'", value) if re.fullmatch(r"\[(?:'[^']*'\s*)+\]", value) else None
        if not isinstance(value := quoted or parse_cell(value), list):  # NumPy prints no commas.
            raise Fault(f"its labels {shown(value)} are not a list. Fix them.")
    if isinstance(value, str):
        value = value.split(separator or next((mark for mark in _SEPARATORS if mark in value), None))
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise Fault(f"its labels {shown(value)} are not names or numbers. Fix them.")
    names = (class_name(int(item) if type(item) is bool else item) for item in items if not is_missing(item))
    return list(filter(None, names))


def pop_labels(item: dict[Any, Any], stated: str | None) -> list[str]:
    """Take the labels out of a Python row, where text is always one name."""
    if (key := stated or next((key for key in _KEYS if key in item), None)) not in item:
        raise Fault(f"it has no {stated or 'labels'!r}. Name the key that holds them with label_column")
    value = arrays.plain(item.pop(key), key, 1)
    return split_labels(value if isinstance(value, list) else [value])


def label_set(collected: Collected, annotation: Annotation) -> list[str]:
    return annotation.extra.get(MULTI_HOT, []) if collected.options.multi_label else []


def take_label_sets(collected: Collected, keys: list[str]) -> None:
    """Take each image's labels from one column, from its several rows, or from a column of 0 and 1 a class."""
    stated, good = collected.options.label_column, collected.good()
    free = [key for key in keys if key not in collected.options.stated_types]
    if (key := stated or pick(free, _KEYS)) not in keys:
        if stated or not _take_flags(collected, free):
            raise OptionError(f"--multi-label: pass --label-column. There are: {some(keys, 20) or 'none'}.")
        return
    cells = [cell for a in good if isinstance(cell := a.extra.get(key), str) and not cell.startswith("[")]
    separator = next((mark for mark in _SEPARATORS if any(mark in cell for cell in cells)), None)
    has_row_a_label = len({(annotation.file, annotation.image) for annotation in good}) < len(good)
    if separator is None and not has_row_a_label and any(" " in cell for cell in cells):
        collected.note(f'"{key}" is split at spaces. If names hold spaces, separate them with semicolons')
    first: dict[tuple[str, str], Annotation] = {}
    for annotation in good:
        if key in annotation.extra:
            with collected.checking(annotation):
                names = split_labels(
                    annotation.extra.pop(key), separator or ("|" if has_row_a_label else None)
                )
                kept = first.setdefault((annotation.file, annotation.image), annotation)
                kept.extra.setdefault(MULTI_HOT, []).extend(names)
    collected.annotations = [
        a for a in collected.annotations if a.rejected or first.get((a.file, a.image), a) is a
    ]


def _take_flags(collected: Collected, keys: list[str]) -> bool:
    rows = [annotation.extra for annotation in collected.good()]
    cells = {key: {class_name(row[key]).lower() for row in rows if key in row} for key in keys}
    if len(flags := [key for key in keys if cells[key] and cells[key] <= _FLAGS.keys()]) < 2:
        return False
    for row in rows:
        if own := [key for key in flags if key in row]:
            row[MULTI_HOT] = [class_name(key) for key in own if _FLAGS[class_name(row.pop(key)).lower()]]
    collected.classes = list(map(class_name, flags))
    collected.note(f"The classes are the columns that hold only 0 and 1: {some(flags, 10)}")
    return True


def with_vectors(source: Source, given: list[str] | None) -> Source:
    if MULTI_HOT not in source.fields or source.fields.keys() & {"label", "labels"}:
        raise OptionError(
            f"--multi-label does not apply to {source.description}. It needs a table, a list or Python rows, "
            "with no boxes."
        )
    splits = {name: list(samples) for name, samples in source.splits.items()}
    sets = {tuple(sample.values.get(MULTI_HOT) or ()) for samples in splits.values() for sample in samples}
    names: set[Any] = set().union(*sets)
    # No list of classes repeats a number, so lists such as [0, 1, 0] are vectors already.
    width = len(min(sets)) if len(set(map(len, sets))) == 1 and names <= {"0", "1"} else 0
    names = set(map(str, range(width))) if width > 2 else names
    classes = given or source.classes or infer_classes(names, JSON, source.notes)[0]
    numbers, vectors = class_numbers(names, classes), {}
    for labels in sets:
        present = [str(at) for at, flag in enumerate(labels) if flag == "1"] if width > 2 else labels
        if all(name in numbers for name in present):
            vectors[labels] = np.zeros(len(classes), "<f4")
            vectors[labels][[numbers[name] for name in present]] = 1
    kept: dict[str, Sequence[Sample]] = dict(splits)
    for name in (name for name in splits if MULTI_HOT in source.fields_of(name)):
        if not any(sample.values[MULTI_HOT] is not None for sample in splits[name]):
            source.absent.setdefault(name, set()).add(MULTI_HOT)
            continue
        kept[name] = own = list[Sample]()
        for sample in splits[name]:
            if (labels := tuple(sample.values[MULTI_HOT] or ())) in vectors:
                own.append(replace(sample, values=sample.values | {MULTI_HOT: vectors[labels]}))
            else:
                unknown = next(label for label in labels if label not in numbers or width > 2)
                cause = (
                    f"its class {shown(unknown)} is not among the {len(classes)} of --classes. Add it there."
                )
                source.problems.append(Problem(sample.filename, cause))
    return replace(source, splits=kept, classes=classes, fields=source.fields | {MULTI_HOT: Kind.TENSOR})
