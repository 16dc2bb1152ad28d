"""What the keys of free-form records mean: rows of a table, or the JSON files of single images."""

import functools
import re
from collections import Counter
from itertools import chain
from typing import Any

import numpy as np

from shardkit.errors import OptionError, ShardkitError, counted, some
from shardkit.fields.rle import to_runs
from shardkit.sources.collected import Draft, Entry
from shardkit.sources.files.listing import IMAGE_ENDINGS, ending
from shardkit.sources.files.naming import folders_of, name_of, split_of_folder
from shardkit.sources.files.text import Fault, locate, shown
from shardkit.sources.interpret.boxes import settle_boxes
from shardkit.sources.interpret.masks import MaskFile, PackedMask, match_size
from shardkit.sources.interpret.objects import parse_cell, pick, take_objects
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.columns import is_missing, to_number
from shardkit.sources.values.shapes import ShapeMask, parse_shape, size_of

MASK_KEYS = ("mask", "mask_path", "mask_file", "mask_filename", "mask_file_name")
_SIZE_PREFIXES = ("", "frame", "im", "img", "image")  # The last that is there wins.
_SIZE_HOLDERS = ("size", "imagesize", "imgsize", "framesize", "dimensions", "resolution", "image")
_NO_LABEL = ("", "nan", "NaN", "#N/A", "<NA>", "NULL")


def interpret(draft: Draft, usual_box_format: str | None = None) -> None:
    """Call this once every record has an entry, and `take_mask` has seen each."""
    keys = list(dict.fromkeys(chain.from_iterable(entry.extra for entry in draft.entries)))
    a_box = any(entry.mask_a_box and not entry.mask for entry in draft.entries)
    for entry in draft.entries if a_box else ():
        if entry.mask_a_box and isinstance(entry.mask, PackedMask):  # A lone box's looks like the image's.
            size = entry.mask.size
            entry.extra["masks"] = [{"size": list(size), "counts": to_runs(entry.mask(*size) != 0)}]
            entry.mask = None
    if a_box or any(entry.mask for entry in draft.entries):
        _drop_empty_masks(draft, keys)
    if (formats := take_objects(draft, keys)) is not None:
        _take_sizes(draft)
        settle_boxes(draft, formats, usual_box_format)
    _take_label(draft, keys)
    entries = draft.good()
    for entry in entries:
        if entry.boxes and entry.labels is None:
            entry.labels = [entry.label or "object"] * len(entry.boxes)
    images = {entry.image for entry in entries}
    repeats = Counter((entry.file, entry.image) for entry in entries if len(images) < len(entries))
    if repeated := [image for (_, image), count in repeats.items() if count > 1]:
        draft.notes.append(
            f"{counted(len(repeated), 'image')} in several rows, written once a row: {some(repeated)}"
        )
    if not any(entry.label or entry.boxes or entry.mask for entry in entries):
        _hint_at_labels(draft, keys)
    elif not (draft.options.has_annotations or draft.options.label_column or draft.options.has_format):
        _compare_with_folders(draft, entries)


def _take_sizes(draft: Draft) -> None:
    """Beside a row's box, a width and a height may be those of the box."""
    for entry in draft.entries:
        if entry.boxes and entry.size is None:
            take_size(entry)
            x, y, a, b = entry.boxes[0]
            if (size := entry.size) and any(
                abs(size[0] - height) <= 1 and abs(size[1] - width) <= 1
                for height, width in ((b, a), (b - y, a - x))
            ):
                entry.size = None


def take_size(entry: Entry) -> None:
    holders = _size_keys(tuple(entry.extra))[1]
    for record in (entry.extra, *(parse_cell(entry.extra[key]) for key in holders)):
        for height, width in _size_keys(tuple(record))[0] if isinstance(record, dict) else ():
            entry.size = stated_size(record[height], record[width]) or entry.size


@functools.lru_cache(maxsize=64)
def _size_keys(keys: tuple[str, ...]) -> tuple[list[tuple[str, str]], list[str]]:
    """The pairs of keys that give a height and a width, and the keys that may hold such a pair."""
    plain = {re.sub(r"[\W_]", "", str(key).lower()): key for key in keys}
    names = [(prefix + "height", prefix + "width") for prefix in _SIZE_PREFIXES]
    names[1:1] = [(prefix + "h", prefix + "w") for prefix in _SIZE_PREFIXES[1:]]
    pairs = [(plain[height], plain[width]) for height, width in names if height in plain and width in plain]
    return pairs, [plain[name] for name in _SIZE_HOLDERS if name in plain]


def stated_size(height: Any, width: Any) -> tuple[int, int] | None:
    """Tools write 0 or nothing where they do not know."""
    sides: list[Any] = [to_number(side) if isinstance(side, str) else side for side in (height, width)]
    if all(type(side) in (int, float) and 1 <= side < 1 << 31 for side in sides):
        return round(sides[0]), round(sides[1])
    return None


def take_mask(draft: Draft, entry: Entry, key: str) -> None:
    """Turn `key` into the entry's mask if it is one. Anything else stays an ordinary field."""
    value = parse_cell(entry.extra.get(key))
    if key in draft.options.field_types:
        return
    try:
        if isinstance(value, str) and ending(value) in IMAGE_ENDINGS:
            path = draft.finder.find(value, entry.file, mask=True)
            if path == entry.image:
                raise Fault(f"the mask {shown(value)} is the image itself. Name the mask's folder.")
            draft.accounted.add(path)
            entry.mask = MaskFile(draft.finder.path(path))
        elif _is_a_mask_a_box(entry, value):
            entry.mask_a_box = True
            if len(value) == 1 and len(value[0]) > 2 and len(set(map(len, value[0]))) == 1:
                _take_grid(draft, entry, value)
            if not entry.mask:
                entry.extra.pop(key, None)
                entry.extra["masks"] = value
        elif isinstance(value, dict | list) and value:
            _take_drawn_mask(draft, entry, value)
    except Fault as fault:
        draft.reject(entry, fault)
    if entry.mask or entry.rejected:
        entry.extra.pop(key, None)


def _is_a_mask_a_box(entry: Entry, value: Any) -> bool:
    """For each box, rows of pixels or a list of polygons. Lists of points are the polygons of one mask."""
    if not isinstance(value, list) or len(value) != _boxes_in(entry) or "masks" in entry.extra:
        return False
    if not all(isinstance(item, list) and all(isinstance(row, list) for row in item) for item in value):
        return False
    return any(len(item[0]) > 2 for item in value if item)


def _take_drawn_mask(draft: Draft, entry: Entry, value: Any) -> None:
    first = value[0] if isinstance(value, list) else value
    if isinstance(first, dict):
        if "counts" not in first and not {"x", "y"} <= first.keys():
            return
    elif not any(isinstance(item, list) and item for item in value):
        numbers = all(type(item) in (int, float) for item in value)
        if (
            not numbers
            or len(value) < 6
            or len(value) % 2
            or max(value) <= 2
            or len(value) == _boxes_in(entry)
        ):
            return
    elif _take_grid(draft, entry, value):
        return
    shape = parse_shape(value)
    for size in size_of([shape]):
        match_size(draft, entry, size, "the RLE mask")
    polygons: list[Any] = [part for part in shape if not isinstance(part, tuple) and len(part)]
    entry.mask = ShapeMask(shape, relative=bool(polygons) and all(max(part) <= 1 for part in polygons))


def _take_grid(draft: Draft, entry: Entry, rows: list[Any]) -> bool:
    """Deal with a list of lists unless it is polygons, and return whether it was dealt with."""
    try:
        grid = np.array(rows)
    except ValueError:
        if len(rows) >= 8 and sum(isinstance(row, list) and len(set(map(str, row))) <= 2 for row in rows) > 4:
            raise Fault("the rows of the mask differ in length. Save it at the image's size.") from None
        return False
    if not grid.size:
        return True
    if grid.dtype.kind not in "biuf":
        if len(rows) != _boxes_in(entry) and grid.size > 64:
            raise Fault("the mask holds values that are not numbers. Save it as class ids.")
        return not isinstance(grid.flat[0], dict)
    if grid.ndim == 3 and 1 in (grid.shape[0], grid.shape[2]) and grid.shape[2] != 2:
        grid = grid[0] if grid.shape[0] == 1 else grid[..., 0]
    if grid.ndim != 2:
        if grid.shape[-1] == 2:
            return False
        if len(rows) != _boxes_in(entry):
            raise Fault(f"the mask has the shape {grid.shape}, not (height, width). Save it as class ids.")
        entry.mask_a_box = True
        entry.extra["masks"] = entry.extra.pop("mask", rows)  # one for each box
        return True
    try:
        match_size(draft, entry, (grid.shape[0], grid.shape[1]), "the mask")
    except Fault:
        height, width = grid.shape
        whole = grid.dtype.kind != "f" or (np.floor(grid) == grid).all()
        flags = whole and grid.max() <= 2
        if height == _boxes_in(entry) and (flags or width < 6):
            return True
        few_values = height >= 4 and grid.size >= 64 and len(np.unique(grid)) <= grid.size // 8
        # Polygons seldom share a length unless they have few corners, and never lie within a few pixels.
        like_ids = whole and (few_values or grid.max() < 8 or (height > 2 and width > 12))
        if flags or (like_ids and width > 2) or width % 2 or width == 4:
            raise
        return False
    entry.mask = PackedMask.of(grid)
    return True


def _boxes_in(entry: Entry) -> int | None:
    boxes = parse_cell(entry.extra.get("bboxes", entry.extra.get("boxes")))
    return len(boxes) if isinstance(boxes, list) else None


def _drop_empty_masks(draft: Draft, keys: list[str]) -> None:
    key = pick(keys, MASK_KEYS)
    outlines = {type(entry.mask) for entry in draft.entries if entry.mask} == {ShapeMask}
    for entry in draft.good() if key else ():
        value = entry.extra.pop(key or "", None)
        if value in ([], [[]], "[]"):
            entry.mask = entry.mask or (ShapeMask(()) if outlines else None)
        elif not is_missing(value) and value != {}:
            draft.reject(
                entry, f"the mask {shown(value)} is not a nested list, a path, RLE or polygons. Fix it."
            )


def _take_label(draft: Draft, keys: list[str]) -> None:
    stated = draft.options.label_column
    key = stated or pick([key for key in keys if key not in draft.options.field_types], ("label",))
    entries = [entry for entry in draft.good() if key in entry.extra]
    if key is None or not entries:
        if stated and stated not in keys and draft.good() and not any(e.labels for e in draft.entries):
            raise OptionError(
                f"--label-column {stated}: no such column. There are: {some(keys, 20) or 'none'}."
            )
        return
    if any(isinstance(entry.extra[key], list | dict) for entry in entries):
        if stated:
            raise OptionError(
                f"--label-column {stated} holds lists, and an image has one label. Drop the flag."
            )
        return
    known: dict[Any, str | None] = {}
    for entry in entries:
        value = entry.extra.pop(key)
        if value not in known:
            name = "" if value is None else class_name(value)
            known[value] = None if name in _NO_LABEL else name
        entry.label = known[value]
    if not any(known.values()):
        draft.notes.append(f'"{key}" is empty throughout, so there are no labels')
    numbers = [to_number(name, draft.dialect.decimal or ",") for name in known.values() if name]
    if not stated and None not in numbers and (odd := next((n for n in numbers if n and n % 1), None)):
        raise OptionError(
            f'{entries[0].file}: "{key}" holds numbers such as {odd}. Pass --field {key}:float to make it a '
            f"regression target, or --label-column {key} to make each value a class."
        )


def _compare_with_folders(draft: Draft, entries: list[Entry]) -> None:
    """Folders named after the labels are a second set of labels, which had better agree."""
    folders = {name_of(folder[:-1]) for folder in folders_of(e.image for e in entries if e.label)}
    if len(folders) < 2 or not folders <= {entry.label for entry in entries}:
        return
    for entry in entries:
        if entry.label and name_of(entry.image.rpartition("/")[0]) != entry.label:
            raise ShardkitError(
                f"{locate(entry.file, entry.place)} labels {entry.image} as {shown(entry.label)}, and its class "
                "folder says otherwise. Pass --annotations to go by the annotations, or --format folders."
            )


def _hint_at_labels(draft: Draft, keys: list[str]) -> None:
    if key := pick(
        keys, ("class", "labels", "category", "species", "breed", "class_name", "class_id", "diagnosis")
    ):
        draft.notes.append(f'No labels: to make classes of "{key}", pass --label-column {key}')
        return
    folders = folders_of(entry.image for entry in draft.entries)
    if len(folders) > len(set(map(split_of_folder, folders))):
        draft.notes.append("No labels: if the images' folders are classes, pass --format folders")
