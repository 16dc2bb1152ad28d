"""Reads Kaggle's masks: a row for each object or class, with pairs of a start and a length in one cell."""

import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np

from shardkit.errors import OptionError, counted, some
from shardkit.fields.rle import from_runs, to_runs
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.naming import folder_of, folders_of, plain_key
from shardkit.sources.files.text import Fault, shown
from shardkit.sources.interpret.keys import OBJECT_LABEL_KEYS
from shardkit.sources.options import RUN_TYPES
from shardkit.sources.values.classes import are_numbers, class_name
from shardkit.sources.values.columns import is_missing
from shardkit.sources.values.shapes import ClassMask, Shape, bounds, parse_rle

_MAY_HOLD_RUNS = re.compile(r"(?:mask)?rle(?:masks?)?|encoding|annotation|segmentation|masks?")
_RUNS = re.compile(r"\d+ \d+(?: \d+ \d+)+")
_LABEL_KEYS = set(map(plain_key, OBJECT_LABEL_KEYS[:-2]))


def take_run_lengths(collected: Collected, keys: list[str]) -> bool:
    """Give each image its objects, and a mask of their classes. Returns False if no column holds runs."""
    if not (key := _column(collected, keys)):
        return False
    options, types = collected.options, dict(collected.options.stated_types)
    along_rows = types.pop(key, None) == "rle-rows"
    collected.options = options._replace(field_types=types)
    label = options.label_column or next((k for k in keys if plain_key(k) in _LABEL_KEYS - types.keys()), "")
    if label and label not in keys:
        raise OptionError(f"--label-column {label}: no such column. There are: {', '.join(keys)}.")
    groups = defaultdict(list)
    for annotation in collected.annotations:
        groups[annotation.file, annotation.image].append(annotation)
    collected.annotations = [rows[0] for rows in groups.values()]
    for rows in (rows for rows in groups.values() if key in rows[0].extra):
        first, shapes, labels = rows[0], [], []
        for row in rows:
            cell, name = row.extra.pop(key, None), row.extra.pop(label, "object")
            with collected.checking(first, row.where):
                if not is_missing(cell) and str(cell).lower() not in ("-1", "nan"):
                    if is_missing(name):
                        raise Fault(f"its {shown(label)} is empty. Give it a class.")
                    first.size = first.size or collected.sizes(first)[-1]
                    shapes.append(_shape(str(cell), first.size, along_rows))
                    labels.append(class_name(name))
        first.shapes, first.labels, first.boxes = shapes, labels, list(map(bounds, shapes))
    _add_backgrounds(collected)
    _number_classes(collected)
    return True


def _column(collected: Collected, keys: list[str]) -> str | None:
    """Competitions count pixels in either direction, and only the name EncodedPixels says which."""
    types = collected.options.stated_types
    for key in keys:
        if types.get(key) in RUN_TYPES or (key not in types and plain_key(key) == "encodedpixels"):
            return key
    for key in (key for key in keys if key not in types and _MAY_HOLD_RUNS.fullmatch(plain_key(key))):
        for annotation in collected.annotations:
            if isinstance(cell := annotation.extra.get(key), str) and _RUNS.fullmatch(cell):
                raise OptionError(
                    f'{annotation.file}: "{key}" seems to hold run-length masks. Pass --field {key}:rle if they '
                    f"count pixels down the columns, {key}:rle-rows if along the rows, or {key}:text to keep "
                    "the text. `shardkit show` draws the result."
                )
    return None


def _shape(cell: str, size: tuple[int, int], along_rows: bool) -> Shape:
    """Pixels are numbered from 1."""
    counts: Any = None
    with suppress(ValueError, OverflowError):
        starts, lengths = np.array(cell.strip("[]").replace(",", " ").split(), np.int64).reshape(-1, 2).T
        edges = np.stack((starts - 1, starts - 1 + lengths), 1).ravel()
        counts = np.diff(edges, prepend=0, append=size[0] * size[1])
    if counts is None or counts.min() < 0:
        raise Fault(
            f"{shown(cell)} is not pairs of a start, from 1 and rising, and a length, in an image of "
            f"{size[0]}x{size[1]}. Use the images that were annotated."
        )
    counts = to_runs(from_runs(counts, *size[::-1]).T) if along_rows else counts.tolist()
    return (parse_rle({"size": size, "counts": counts}),)


def _add_backgrounds(collected: Collected) -> None:
    """Where no row is empty, the table lists only the images that show something."""
    listed = [annotation for annotation in collected.good() if annotation.boxes is not None]
    if listed and all(a.boxes for a in listed) and not collected.only_annotated:
        folders, known = folders_of(annotation.image for annotation in listed), collected.known_images()
        bare = [i for i in collected.matcher.listing.images if folder_of(i) in folders and i not in known]
        collected.annotations += [Annotation(image, listed[0].file, "no row", boxes=[]) for image in bare]
        if bare:
            collected.note(f"{counted(len(bare), 'image')} with no row, taken to show nothing: {some(bare)}")


def _number_classes(collected: Collected) -> None:
    """The id 0 is the background, so classes that are numbered from 1 keep their numbers."""
    used = {name for annotation in collected.good() for name in annotation.labels or ()}
    ordered = sorted(used, key=int) if are_numbers(used) else sorted(used - {"background"})
    if used and are_numbers(used) and int(ordered[0]) > 0 and int(ordered[-1]) < 1000:
        collected.classes = list(map(str, range(int(ordered[-1]) + 1)))
    else:
        collected.classes = ["background", *ordered]
    collected.names_masks, ids = True, {name: at for at, name in enumerate(collected.classes)}
    for annotation in collected.good():
        if annotation.boxes is not None:
            annotation.mask = ClassMask(
                annotation.shapes or (), [ids[name] for name in annotation.labels or ()]
            )
