"""Applies the rules for records to those from files: the rows of a table, or a JSON file for each image.

`rows.py` applies them to a stream of Python dicts.
"""

import functools
import re
from collections import Counter
from typing import Any

import numpy as np

from shardkit.errors import OptionError, ShardkitError, counted, some
from shardkit.fields.rle import to_runs
from shardkit.sources.collected import Annotation, Collected, stated_size
from shardkit.sources.files.listing import IMAGE_ENDINGS, ending
from shardkit.sources.files.naming import folders_of, name_of, split_of_folder
from shardkit.sources.files.text import Fault, locate, parse_cell, shown
from shardkit.sources.interpret.boxes import settle_boxes
from shardkit.sources.interpret.keys import CLASS_KEY, MASK_KEYS, keys_in, pick
from shardkit.sources.interpret.masks import MaskFile, PackedMask, match_size
from shardkit.sources.interpret.multi_label import take_label_sets
from shardkit.sources.interpret.objects import take_objects
from shardkit.sources.values.arrays import one_channel
from shardkit.sources.values.classes import class_name, holds_classes
from shardkit.sources.values.columns import is_id_name, is_missing, to_number
from shardkit.sources.values.shapes import ShapeMask, parse_shape, size_of

_SIZE_PREFIXES = ("", "frame", "im", "img", "image")  # A later prefix wins.
_SIZE_HOLDERS = ("size", "imagesize", "imgsize", "framesize", "dimensions", "resolution", "image")
_NO_LABEL = ("", "nan", "NaN", "#N/A", "<NA>", "NULL")


def interpret(collected: Collected, usual_box_format: str | None = None) -> None:
    """Take masks, objects and labels out of each `extra`. Call `take_mask` on each annotation first."""
    keys = keys_in(annotation.extra for annotation in collected.annotations)
    _settle_masks(collected, keys)
    if (formats := take_objects(collected, keys)) is not None:
        _take_sizes(collected)
        settle_boxes(collected, formats, usual_box_format)
    (take_label_sets if collected.options.multi_label else _take_label)(collected, keys)
    good, options = collected.good(), collected.options
    if not any(annotation.label or annotation.labels or annotation.mask for annotation in good):
        _ask_for_labels(collected, good)
    elif not (collected.only_annotated or options.label_column or options.format):
        _compare_with_folders(collected, good)
    for annotation in good:
        if annotation.boxes and annotation.labels is None:
            annotation.labels = [annotation.label or "object"] * len(annotation.boxes)
    if len({annotation.image for annotation in good}) < len(good):
        rows = Counter((annotation.file, annotation.image) for annotation in good)
        if repeated := [image for (_, image), count in rows.items() if count > 1]:
            images = counted(len(repeated), "image")
            collected.note(f"{images} in several rows, written once a row: {some(repeated)}")


def _take_sizes(collected: Collected) -> None:
    """Take each image's stated size, unless that width and height are those of the record's first box."""
    for annotation in collected.annotations:
        if annotation.boxes and annotation.size is None:
            take_size(annotation)
            x, y, a, b = annotation.boxes[0]
            if (size := annotation.size) and any(
                abs(size[0] - height) <= 1 and abs(size[1] - width) <= 1
                for height, width in ((b, a), (b - y, a - x))
            ):
                annotation.size = None


def take_size(annotation: Annotation) -> None:
    holders = _size_keys(tuple(annotation.extra))[1]
    for record in (annotation.extra, *(parse_cell(annotation.extra[key]) for key in holders)):
        for height, width in _size_keys(tuple(record))[0] if isinstance(record, dict) else ():
            annotation.size = stated_size(record[height], record[width]) or annotation.size


@functools.lru_cache(maxsize=64)
def _size_keys(keys: tuple[str, ...]) -> tuple[list[tuple[str, str]], list[str]]:
    """The pairs of keys that give a height and a width, and the keys that may hold such a pair."""
    plain = {re.sub(r"[\W_]", "", str(key).lower()): key for key in keys}
    names = [(prefix + "height", prefix + "width") for prefix in _SIZE_PREFIXES]
    names[1:1] = [(prefix + "h", prefix + "w") for prefix in _SIZE_PREFIXES[1:]]
    pairs = [(plain[height], plain[width]) for height, width in names if height in plain and width in plain]
    return pairs, [plain[name] for name in _SIZE_HOLDERS if name in plain]


def take_mask(collected: Collected, annotation: Annotation, key: str) -> None:
    """Turn `key` into the annotation's mask if it is one. Anything else stays an ordinary field."""
    value = parse_cell(annotation.extra.get(key))
    if key in collected.options.stated_types:
        return
    with collected.checking(annotation):
        if isinstance(value, str) and ending(value) in IMAGE_ENDINGS:
            path = collected.matcher.find(value, annotation.file, mask=True)
            if path == annotation.image:
                raise Fault(f"the mask {shown(value)} is the image itself. Name the mask's folder.")
            collected.accounted.add(path)
            annotation.mask = MaskFile(collected.matcher.path(path))
        elif _is_mask_per_box(annotation, value):
            annotation.has_mask_per_box = True
            if len(value) == 1 and len(value[0]) > 2 and len(set(map(len, value[0]))) == 1:
                _take_grid(collected, annotation, value)
            if not annotation.mask:
                annotation.extra.pop(key, None)
                annotation.extra["masks"] = value
        elif isinstance(value, dict | list) and value:
            _take_drawn_mask(collected, annotation, value)
    if annotation.mask or annotation.rejected:
        annotation.extra.pop(key, None)


def _is_mask_per_box(annotation: Annotation, value: Any) -> bool:
    """Whether each box has rows of pixels or a list of polygons. Lists of points are one mask's polygons."""
    if not isinstance(value, list) or len(value) != _box_count(annotation) or "masks" in annotation.extra:
        return False
    if not all(isinstance(item, list) and all(isinstance(row, list) for row in item) for item in value):
        return False
    return any(len(item[0]) > 2 for item in value if item)


def _take_drawn_mask(collected: Collected, annotation: Annotation, value: Any) -> None:
    """Take RLE, polygons or rows of pixels as the image's mask. Any other list or dict stays a field."""
    first = value[0] if isinstance(value, list) else value
    if isinstance(first, dict):
        if "counts" not in first and not {"x", "y"} <= first.keys():
            return
    elif not any(isinstance(item, list) and item for item in value):
        if not all(type(item) in (int, float) for item in value) or len(value) == _box_count(annotation):
            return
        if len(value) < 6 or len(value) % 2 or max(value) <= 2:  # Flags, or too few numbers for a polygon.
            return
    elif _take_grid(collected, annotation, value):
        return
    shape = parse_shape(value)
    for size in size_of([shape]):
        match_size(collected, annotation, size, "the RLE mask")
    polygons: list[Any] = [part for part in shape if not isinstance(part, tuple) and len(part)]
    annotation.mask = ShapeMask(shape, relative=bool(polygons) and all(max(part) <= 1 for part in polygons))


def _take_grid(collected: Collected, annotation: Annotation, rows: list[Any]) -> bool:
    """Take a list of lists as rows of pixels, or leave it as a field. Returns False if it is polygons."""
    try:
        grid = np.array(rows)
    except ValueError:
        if len(rows) >= 8 and sum(isinstance(row, list) and len(set(map(str, row))) <= 2 for row in rows) > 4:
            raise Fault("the rows of the mask differ in length. Save it at the image's size.") from None
        return False
    if not grid.size:
        return True
    if grid.dtype.kind not in "biuf":
        if len(rows) != _box_count(annotation) and grid.size > 64:
            raise Fault("the mask holds values that are not numbers. Save it as class ids.")
        return not isinstance(grid.flat[0], dict)
    if grid.shape[-1] != 2 and (len(rows) != _box_count(annotation) or 1 in grid.shape[::2]):
        grid = one_channel(grid)
    if grid.ndim != 2:
        if grid.shape[-1] == 2:
            return False
        if len(rows) != _box_count(annotation):
            raise Fault(f"the mask has the shape {grid.shape}, not (height, width). Save it as class ids.")
        annotation.has_mask_per_box = True
        annotation.extra["masks"] = annotation.extra.pop("mask", rows)  # one for each box
        return True
    try:
        match_size(collected, annotation, (grid.shape[0], grid.shape[1]), "the mask")
    except Fault:  # It is a mask of the wrong size, a row of flags for each box, or polygons.
        height, width = grid.shape
        whole = grid.dtype.kind != "f" or (np.floor(grid) == grid).all()
        flags = whole and grid.max() <= 2
        if height == _box_count(annotation) and (flags or width < 6):
            return True
        few_values = height >= 4 and grid.size >= 64 and len(np.unique(grid)) <= grid.size // 8
        # Polygons seldom share a length unless they have few corners, and never lie within a few pixels.
        like_ids = whole and (few_values or grid.max() < 8 or (height > 2 and width > 12))
        if flags or (like_ids and width > 2) or width % 2 or width == 4:
            raise
        return False
    annotation.mask = PackedMask.of(grid)
    return True


def _box_count(annotation: Annotation) -> int | None:
    boxes = parse_cell(annotation.extra.get("bboxes", annotation.extra.get("boxes")))
    return len(boxes) if isinstance(boxes, list) else None


def _settle_masks(collected: Collected, keys: list[str]) -> None:
    """Once any record has a mask, read the doubtful ones of the other records the same way."""
    if any(annotation.has_mask_per_box and not annotation.mask for annotation in collected.annotations):
        # In a record with one box, a list of one mask was taken for the mask of the whole image.
        for annotation in collected.annotations:
            if annotation.has_mask_per_box and isinstance(mask := annotation.mask, PackedMask):
                annotation.extra["masks"] = [{"size": mask.size, "counts": to_runs(mask(*mask.size) != 0)}]
                annotation.mask = None
    elif not any(annotation.mask for annotation in collected.annotations):
        return
    key = pick(keys, MASK_KEYS) or ""
    outlines = {type(a.mask) for a in collected.annotations if a.mask} == {ShapeMask}
    for annotation in collected.good():
        value = annotation.extra.pop(key, None) if key else None
        if value in ([], [[]], "[]"):
            annotation.mask = annotation.mask or (ShapeMask(()) if outlines else None)
        elif not is_missing(value) and value != {}:
            cause = f"the mask {shown(value)} is not a nested list, a path, RLE or polygons. Fix it."
            collected.reject(annotation, cause)


def _take_label(collected: Collected, keys: list[str]) -> None:
    stated = collected.options.label_column
    key = stated or pick([key for key in keys if key not in collected.options.stated_types], ("label",))
    annotations = [annotation for annotation in collected.good() if key in annotation.extra]
    if key is None or not annotations:
        labels_objects = any(annotation.labels for annotation in collected.annotations)
        if stated and stated not in keys and collected.good() and not labels_objects:
            raise OptionError(
                f"--label-column {stated}: no such column. There are: {some(keys, 20) or 'none'}."
            )
        return
    if not holds_classes({type(annotation.extra[key]) for annotation in annotations}, collected.dialect):
        if stated:
            raise OptionError(f"--label-column {stated} holds lists. For several labels, add --multi-label.")
        return
    known: dict[Any, str | None] = {}
    for annotation in annotations:
        value = annotation.extra.pop(key)
        if value not in known:
            name = "" if value is None else class_name(value)
            known[value] = None if name in _NO_LABEL else name
        annotation.label = known[value]
    if any(isinstance(parse_cell(name), list) and name[0] == "[" for name in filter(None, known.values())):
        collected.note(f'Each list in "{key}" is one class. For several labels an image, pass --multi-label')
    if not any(known.values()):
        collected.note(f'"{key}" is empty throughout, so there are no labels')
    numbers = [to_number(name, collected.dialect.decimal or ",") for name in known.values() if name]
    if not stated and None not in numbers and (odd := next((n for n in numbers if n and n % 1), None)):
        raise OptionError(
            f'{annotations[0].file}: "{key}" holds numbers such as {odd}. Pass --field {key}:float to make it a '
            f"regression target, or --label-column {key} to make each value a class."
        )


def _compare_with_folders(collected: Collected, annotations: list[Annotation]) -> None:
    """Refuse labels that contradict the class folders in which the images lie."""
    folders = {name_of(folder[:-1]) for folder in folders_of(e.image for e in annotations if e.label)}
    if len(folders) < 2 or not folders <= {annotation.label for annotation in annotations}:
        return
    for annotation in annotations:
        if annotation.label and name_of(annotation.image.rpartition("/")[0]) != annotation.label:
            raise ShardkitError(
                f"{locate(annotation.file, annotation.where)} labels {annotation.image} as "
                f"{shown(annotation.label)}, and its class folder says otherwise. Pass --annotations to go by "
                "the annotations, or --format folders."
            )


def _ask_for_labels(collected: Collected, annotations: list[Annotation]) -> None:
    """Where no column gave classes, name one that might. Boxes are never called `object` in its place."""
    typed, boxed = collected.options.stated_types, [a for a in annotations if a.boxes]
    keys = [k for k in keys_in({**a.extra, **(a.per_object or {})} for a in annotations) if k not in typed]
    named = [key for key in keys if CLASS_KEY.search(key)]
    words = [k for a in boxed for k, v in (a.per_object or {}).items() if k in keys and _is_word(v[0])]
    if key := next(iter(named + [key for key in words if not is_id_name(key)]), None):
        hint = f'to make classes of "{key}", pass --label-column {key}'
        if boxed:
            raise OptionError(
                f"{boxed[0].file}: the boxes have no class; {hint}, or else --field {key}:value."
            )
        collected.note(f"No labels: {hint}, with --multi-label if an image may have several")
    elif boxed and (keys := [key for key in keys if not re.search("(?i)width|height|size", key)]):
        collected.note(
            f'Every box has the class "object": if {some(keys)} holds classes, pass --label-column'
        )
    elif not boxed and not collected.options.multi_label:
        folders = folders_of(annotation.image for annotation in annotations if not annotation.data)
        if len(folders) > len(set(map(split_of_folder, folders))):
            collected.note("No labels: if the images' folders are classes, pass --format folders")


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and value[:1].isalpha() and value.lower() not in ("true", "false")
