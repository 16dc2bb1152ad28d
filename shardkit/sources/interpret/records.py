"""The rules for records: the rows of a table, a JSON file for each image, or the items of a Python source."""

import functools
import re
from collections import Counter
from typing import Any

from shardkit.errors import OptionError, ShardkitError, counted, some
from shardkit.nested import leaves
from shardkit.sources.collected import Annotation, Collected, stated_size
from shardkit.sources.files.listing import IMAGE_ENDINGS, ending
from shardkit.sources.files.naming import folders_of, name_of, plain_key, split_named, split_of_folder
from shardkit.sources.files.text import Fault, locate, parse_cell, shown
from shardkit.sources.interpret.boxes import settle_boxes
from shardkit.sources.interpret.keys import CLASS_KEY, MASK_KEYS, keys_in, pick
from shardkit.sources.interpret.masks import MaskFile, PackedMask, match_size
from shardkit.sources.interpret.multi_label import take_attributes, take_label_sets
from shardkit.sources.interpret.objects import is_grid, is_shape, pixels_of, take_objects
from shardkit.sources.interpret.points import take_landmarks
from shardkit.sources.interpret.run_lengths import take_run_lengths
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.columns import is_id_name, is_missing, to_number
from shardkit.sources.values.shapes import ShapeMask, parse_shape, size_of

_SIZE_PREFIXES = ("", "frame", "im", "img", "image")  # A later prefix wins.
_SIZE_HOLDERS = ("size", "imagesize", "imgsize", "framesize", "dimensions", "resolution", "image")
_SPLIT_KEYS = ("split", "subset", "set", "partition", "usage", "phase", "dataset", "data set")
_NO_LABEL = ("", "nan", "NaN", "#N/A", "<NA>", "NULL")


def interpret(collected: Collected, usual_box_format: str | None = None) -> None:
    """Take masks, objects and labels out of each `extra`."""
    keys = keys_in(annotation.extra for annotation in collected.annotations)
    collected.spell_options(keys)
    _take_splits(collected, keys)
    if take_run_lengths(collected, keys):
        return
    if collected.options.keypoints:
        keys = take_landmarks(collected, keys)
    keys = _take_masks(collected, keys)
    if (formats := take_objects(collected, keys)) is not None:
        _take_sizes(collected)
        settle_boxes(collected, formats, usual_box_format)
    if collected.options.multi_label:
        take_label_sets(collected, keys)
    else:
        _take_label(collected, keys)
        take_attributes(collected, keys)
    good, options = collected.good(), collected.options
    if not options.multi_label and not any(a.label or a.labels or a.mask for a in good):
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


def _take_splits(collected: Collected, keys: list[str]) -> None:
    """A column such as "split" gives the splits, if it holds only their names. It is kept as a field too."""
    annotations, options = collected.annotations, collected.options
    key = pick([key for key in keys if key not in options.stated_types], _SPLIT_KEYS)
    if key and options.split_by is None and not any(annotation.split for annotation in annotations):
        names = {cell: split_named(cell) for cell in {str(a.extra.get(key)) for a in annotations}}
        if None not in names.values() and len(set(names.values())) > 1:
            for annotation in annotations:
                annotation.split = names[str(annotation.extra[key])]


def _take_sizes(collected: Collected) -> None:
    """Take each image's stated size, unless that width and height are those of the record's first box."""
    for annotation in collected.annotations:
        if annotation.boxes and annotation.size is None:
            take_size(collected, annotation)
            x, y, a, b = annotation.boxes[0]
            if (size := annotation.size) and any(
                abs(size[0] - height) <= 1 and abs(size[1] - width) <= 1
                for height, width in ((b, a), (b - y, a - x))
            ):
                annotation.size = None


def take_size(collected: Collected, annotation: Annotation) -> None:
    free = {
        key: value
        for key, value in annotation.extra.items()
        if collected.options.stated_types.get(key) != "keep"
    }
    for record in (free, *(parse_cell(free[key]) for key in _size_keys(tuple(free))[1])):
        for height, width in _size_keys(tuple(record))[0] if isinstance(record, dict) else ():
            annotation.size = stated_size(record[height], record[width]) or annotation.size


@functools.lru_cache(maxsize=64)
def _size_keys(keys: tuple[str, ...]) -> tuple[list[tuple[str, str]], list[str]]:
    """The pairs of keys that give a height and a width, and the keys that may hold such a pair."""
    plain = {plain_key(str(key)): key for key in keys}
    names = [(prefix + "height", prefix + "width") for prefix in _SIZE_PREFIXES]
    names[1:1] = [(prefix + "h", prefix + "w") for prefix in _SIZE_PREFIXES[1:]]
    pairs = [(plain[height], plain[width]) for height, width in names if height in plain and width in plain]
    return pairs, [plain[name] for name in _SIZE_HOLDERS if name in plain]


def _take_masks(collected: Collected, keys: list[str]) -> list[str]:
    """Read "mask" as the image's mask, or rename it if it has one for each box. Returns the keys that are left.

    All records are read one way. If none has a mask there, it is an ordinary field, such as a flag a box.
    """
    good = collected.good()
    if not (key := pick([key for key in keys if key not in collected.options.stated_types], MASK_KEYS)):
        return keys
    held = [(annotation, parse_cell(annotation.extra.get(key))) for annotation in good]
    if "masks" not in keys and any(_is_mask_per_box(*pair) for pair in held):
        for annotation in good:
            annotation.extra["masks"] = annotation.extra.pop(key, None)
        return ["masks" if other == key else other for other in keys]
    if not any(annotation.mask or _is_mask(annotation, value) for annotation, value in held):
        return keys
    for annotation, value in held:
        annotation.extra.pop(key, None)
        if not is_missing(value) and value not in ([], [[]], {}):
            with collected.checking(annotation):
                annotation.mask = _read_mask(collected, annotation, value)
    if {type(annotation.mask) for annotation in good if annotation.mask} == {ShapeMask}:
        for annotation in (annotation for annotation, value in held if value in ([], [[]])):
            annotation.mask = ShapeMask(())
    return [other for other in keys if other != key]


def _is_mask_per_box(annotation: Annotation, value: Any) -> bool:
    """Whether each box has rows of pixels or a list of polygons. Lists of points are one mask's polygons."""
    if not isinstance(value, list) or len(value) != _box_count(annotation):
        return False
    if not all(isinstance(item, list) and all(isinstance(row, list) for row in item) for item in value):
        return False
    return any(len(item[0]) > 2 for item in value if item)


def _is_mask(annotation: Annotation, value: Any) -> bool:
    if isinstance(value, str):
        return ending(value) in IMAGE_ENDINGS
    if not isinstance(value, list) or len(value) != _box_count(annotation):
        return is_shape(value)
    are_flags = all(leaf in (0, 1, 2, None) for leaf in leaves(value))
    return not are_flags and isinstance(value[0], list | dict)


def _box_count(annotation: Annotation) -> int | None:
    boxes = parse_cell(annotation.extra.get("bboxes", annotation.extra.get("boxes")))
    return len(boxes) if isinstance(boxes, list) else None


def _read_mask(collected: Collected, annotation: Annotation, value: Any) -> MaskFile | PackedMask | ShapeMask:
    if isinstance(value, str):
        path = collected.matcher.find(value, annotation.file, mask=True)
        if path == annotation.image:
            raise Fault(f"the mask {shown(value)} is the image itself. Name the mask's folder.")
        collected.accounted.add(path)
        return MaskFile(collected.matcher.path(path))
    if not is_shape(value):
        raise Fault(f"the mask {shown(value)} is not a nested list, a path, RLE or polygons. Fix it.")
    row = value[0] if isinstance(value, list) and isinstance(value[0], list) else None
    if row and (is_grid(value) or is_grid(row) or (len(value), len(row)) in collected.sizes(annotation)):
        mask = PackedMask.of(pixels_of(value))
        match_size(collected, annotation, mask.size, "the mask")
        return mask
    shape = parse_shape(value)
    for size in size_of([shape]):
        match_size(collected, annotation, size, "the RLE mask")
    polygons: list[Any] = [part for part in shape if not isinstance(part, tuple) and len(part)]
    return ShapeMask(shape, relative=bool(polygons) and all(max(part) <= 1 for part in polygons))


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
    values = [annotation.extra[key] for annotation in annotations]
    if not set(map(type, values)) <= {str, int, float, bool, type(None)}:
        if stated:
            raise OptionError(f"--label-column {stated} holds lists. For several labels, add --multi-label.")
        return
    if not stated and any(type(value) is float and value % 1 > 0 for value in values):
        return  # It is a regression target. Text that spells such numbers could also be names, as 1.1 is.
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
    numbers = [to_number(name, collected.notation.decimal or ",") for name in known.values() if name]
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
    named = [key for key in keys if CLASS_KEY.search(key) and key.lower() != "label"]
    words = [k for a in boxed for k, v in (a.per_object or {}).items() if k in keys and v and _is_word(v[0])]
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
    elif not boxed and not collected.only_annotated:
        folders = folders_of(annotation.image for annotation in annotations if not annotation.data)
        if len(folders) > len(set(map(split_of_folder, folders))):
            collected.note("No labels: if the images' folders are classes, pass --format folders")


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and value[:1].isalpha() and value.lower() not in ("true", "false")
