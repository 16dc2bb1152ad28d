"""Finds the objects in free-form records: their boxes, labels, masks and other values."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Any

from numpy.typing import NDArray

from shardkit.errors import some
from shardkit.fields.rle import to_runs
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.spool import Spooled
from shardkit.sources.files.text import Fault, parse_cell, shown
from shardkit.sources.interpret import keys as known
from shardkit.sources.interpret.boxes import box_keys, box_list, read_boxes
from shardkit.sources.interpret.keys import columns_of, keys_in, pick
from shardkit.sources.interpret.masks import match_size
from shardkit.sources.options import BOX_FORMATS
from shardkit.sources.values.arrays import mask_of
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.columns import is_missing
from shardkit.sources.values.shapes import Shape, is_point, parse_rle, parse_shape, size_of

# Class names under one key and class ids under another are never joined.
_NAMED_LABELS = tuple(name for name in known.OBJECT_LABEL_KEYS if "_id" not in name)


def take_objects(collected: Collected, keys: list[str]) -> tuple[str, ...] | None:
    """Move boxes and all that goes with them out of each `extra`. Returns their possible formats, if any."""
    reader = _ObjectReader(collected, [key for key in keys if key not in collected.options.stated_types])
    if not reader.take_boxes():
        return None
    reader.take_lists()
    reader.take_labels_and_masks()
    return reader.formats


class _ObjectReader:
    def __init__(self, collected: Collected, keys: list[str]) -> None:
        self.collected, self.keys = collected, keys
        self.formats: tuple[str, ...] = BOX_FORMATS

    def take_boxes(self) -> bool:
        """Boxes lie under a key named for them, inside objects under any key, or in four columns."""
        records = [annotation.extra for annotation in self.collected.good()]
        named = [key for name in known.BOX_KEYS for key in self.keys if key.lower() == name]
        named = [
            key for key in named if any(isinstance(parse_cell(r.get(key)), list | dict) for r in records)
        ]
        found = named + [key for key in self.keys if key not in named and _any_objects(records, key)]
        found.sort(key=lambda key: not any(parse_cell(record.get(key)) for record in records))
        if found:
            joined = self._join_spellings(records, found)
            self._take(found[0], self._read_objects if joined.isdisjoint(named) else self._read_boxes)
        elif four := box_keys(tuple(self.keys)):
            found, self.formats = four
            for record in records:
                if found[0] in record:
                    cells = [record.pop(column, None) for column in found]
                    record[found[0]] = [] if all(map(is_missing, cells)) else cells
            self._take(found[0], self._read_boxes)
        return bool(found)

    def _join_spellings(self, records: list[dict[str, Any]], keys: list[str]) -> set[str]:
        """Read keys that never share a record with the first as other names for it. Returns all its names."""
        joined = set(keys[:1])
        for key in keys[1:]:
            having = [record for record in records if not is_missing(record.get(key))]
            if all(is_missing(record.get(keys[0])) for record in having):
                joined.add(key)
                if any(parse_cell(record[key]) for record in having):
                    self.collected.note(f'"{key}" in some records is read as "{keys[0]}" in the others')
                for record in having:
                    record[keys[0]] = record[key]
                for record in records:
                    record.pop(key, None)
        return joined

    def _take(self, key: str, read: Callable[[Annotation, Any], bool]) -> None:
        one_box_a_row = True
        for annotation in self.collected.annotations:
            if key in annotation.extra and not annotation.rejected:
                with self.collected.checking(annotation):
                    one_box_a_row &= read(annotation, parse_cell(annotation.extra.pop(key)))
        if one_box_a_row:
            self._merge_rows()

    def _read_boxes(self, annotation: Annotation, value: Any) -> bool:
        """Read a list of boxes or one bare box. Returns False for a list, which rules out a row for each box."""
        if holds_objects(value) or (isinstance(value, list) and value and isinstance(value[0], dict)):
            return self._read_objects(annotation, value)
        boxes = box_list(value)
        self._set_boxes(annotation, boxes)
        return not boxes or boxes is not value

    def _read_objects(self, annotation: Annotation, value: Any) -> bool:
        boxes, columns = _split_objects([] if is_missing(value) or not value else value)
        annotation.per_object = {name: items or [] for name, items in columns.items()}
        for name, items in annotation.per_object.items():
            if cause := _wrong_length(name, items, len(boxes)):
                raise Fault(f"{cause}.")
        self._set_boxes(annotation, boxes)
        return False

    def _set_boxes(self, annotation: Annotation, values: list[Any]) -> None:
        annotation.boxes, formats = read_boxes(values, self.collected.notation.decimal)
        self.formats = tuple(name for name in self.formats if name in formats)

    def _merge_rows(self) -> None:
        """Join the rows of each image. A column that varies within an image goes with the boxes."""
        groups = defaultdict(list)
        for annotation in self.collected.annotations:
            groups[annotation.file, annotation.image].append(annotation)
        label = self.collected.options.label_column or pick(self.keys, known.OBJECT_LABEL_KEYS)
        keys = keys_in(annotation.extra for annotation in self.collected.annotations)
        pairs = [(rows[0].extra, row.extra) for rows in groups.values() for row in rows[1:]]
        varying = [key for key in keys if key == label or any(a.get(key) != b.get(key) for a, b in pairs)]
        one_each = len(groups) == len(self.collected.annotations)
        self.collected.annotations = []
        for rows in groups.values():
            first, boxed = rows[0], [row for row in rows if row.boxes]
            first.rejected = any(row.rejected for row in rows)  # One bad row costs the whole image.
            if first.boxes is not None or boxed:
                columns = {key: [row.extra.get(key) for row in boxed] for key in varying}
                first.boxes, first.per_object = [box for row in boxed for box in row.boxes or ()], columns
            labels_image = one_each and len(boxed) == 1 and label == "label"
            first.extra = {k: v for k, v in first.extra.items() if k not in varying or labels_image}
            self.collected.annotations.append(first)
        if not all(
            label in annotation.extra for annotation in self.collected.good() if annotation.boxes is not None
        ):
            for annotation in self.collected.annotations:
                annotation.extra.pop(label or "", None)

    def take_lists(self) -> None:
        """Give the boxes each key that always has one value for each box, and the labels' key in any case."""
        collected, good = self.collected, self.collected.good()
        label = collected.options.label_column or pick(self.keys, known.OBJECT_LABEL_KEYS[:2])
        found = []
        for key in self.keys:
            if known.WHOLE_IMAGE_KEYS.fullmatch(key) or not _holds_lists(good, key):
                continue
            held = [(a, parse_cell(a.extra[key])) for a in good if not is_missing(a.extra.get(key))]
            fits = all(len(value) == len(a.boxes or ()) for a, value in held)
            are_masks = key == "masks" and all(is_shape(next(iter(value))) for _, value in held if value)
            is_theirs = key == label or are_masks
            if is_theirs or (fits and any(value for _, value in held)):
                found.append(key)
                for annotation, value in held:
                    annotation.per_object = {**(annotation.per_object or {}), key: list(value)}
                    if cause := _wrong_length(key, list(value), len(annotation.boxes or ())):
                        collected.reject(annotation, f"{cause}, or pass --field {key}:value.")
                for annotation in good:
                    annotation.extra.pop(key, None)
        if others := [key for key in found if key not in (label, "masks", "keypoints")]:
            collected.note(f"One value a box, which goes when its box does: {some(others, 10)}")

    def take_labels_and_masks(self) -> None:
        stated, typed = self.collected.options.label_column, self.collected.options.stated_types
        good = self.collected.good()
        records = [a.per_object for a in [a for a in good if a.boxes] or good if a.per_object]
        seen = sorted(set().union(*records) - typed.keys())
        for names in (known.SHAPE_KEYS, () if stated else _NAMED_LABELS):
            self._join_spellings(records, [key for name in names for key in seen if key.lower() == name])
        keys = keys_in(records)
        free = [key for key in keys if key not in typed]
        label = next((k for k in keys if stated in (k, f"objects.{k}")), None) or pick(
            free, known.OBJECT_LABEL_KEYS
        )
        mask = pick(free, known.SHAPE_KEYS)
        values = [value for record in records for value in record.get(mask or "", ())]
        if values and not any(map(is_shape, values)):
            mask = None
        for annotation in self.collected.good():
            columns, blank = annotation.per_object or {}, [None] * len(annotation.boxes or ())
            with self.collected.checking(annotation):
                if label:
                    annotation.labels = [_object_class(value, label) for value in columns.pop(label, blank)]
                if mask:
                    annotation.shapes = [
                        object_shape(parse_cell(value)) for value in columns.pop(mask, blank)
                    ]
                    for size in size_of(annotation.shapes):
                        match_size(self.collected, annotation, size, "an object's mask")


def _holds_lists(annotations: list[Annotation], key: str) -> bool:
    """Whether the key has values, and each is a list or an array."""
    values = (parse_cell(a.extra[key]) for a in annotations if not is_missing(a.extra.get(key)))
    first = next(values, None)
    return all(isinstance(v, list) or (isinstance(v, Spooled) and v.dtype) for v in chain([first], values))


def _any_objects(records: list[dict[str, Any]], key: str) -> bool:
    values: list[Any] = [record.get(key) for record in records]
    types = set(map(type, values))
    if types == {str} and "{" not in "".join(values):
        return False
    return bool(types & {str, list, dict}) and any(map(holds_objects, values))


def holds_objects(value: Any) -> bool:
    """Whether a value is a list of objects that have boxes, or a dict with boxes in it."""
    if isinstance(value, str):
        value = parse_cell(value) if value.startswith(("{", "[{")) else None
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    key = pick(first, known.BOX_KEYS)
    if key and isinstance(first[key], list | dict):
        return True
    inner = first.get("coordinates", first)  # Create ML
    return isinstance(value, list) and isinstance(inner, dict) and bool(box_keys(tuple(inner)))


def _split_objects(value: Any) -> tuple[list[Any], dict[str, Any]]:
    """The unchecked boxes and the other columns of: a list of objects, one object, or a dict of lists."""
    if isinstance(value, dict):
        key = pick(value, known.BOX_KEYS)
        boxes = value[key] or [] if key else None
        if isinstance(boxes, list) and (not boxes or isinstance(boxes[0], list | dict)):
            return boxes, {name: items for name, items in value.items() if name != key}
        value = [value]
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise Fault(f"{shown(value)} is not a list of objects, as in the other records. Fix it.")
    items = [dict(item) for item in value]
    return [_pop_box(item) for item in items], columns_of(items)


def _pop_box(item: dict[str, Any]) -> Any:
    if key := pick(item, (*known.BOX_KEYS, "coordinates")):
        return item.pop(key)
    named = box_keys(tuple(item))
    return {key: item.pop(key) for key in named[0]} if named else None


def _wrong_length(name: str, items: Any, boxes: int) -> str | None:
    if isinstance(items, list) and len(items) == boxes:
        return None
    return f'"{name}" is {shown(items)}, and there are {boxes} boxes. Give each box one value'


def _object_class(value: Any, key: str) -> str:
    if is_missing(value) or isinstance(value, list | dict) or not class_name(value):
        raise Fault(f"an object's {shown(key)} is {shown(value)}, not a class. Give it one.")
    return class_name(value)


def is_shape(value: Any) -> bool:
    """Whether a value is RLE, polygons or rows of pixels, and not a list of flags."""
    value = parse_cell(value)
    if isinstance(value, dict):
        return "counts" in value
    if not isinstance(value, list) or not value:
        return False
    if isinstance(value[0], list | dict):
        return True
    return len(value) >= 6 and len(value) % 2 == 0 and any(item not in (0, 1, 2) for item in value)


def is_grid(rows: Any) -> bool:
    """Whether a value is rows of pixels. Polygons seldom share a length, unless they have few corners."""
    if not isinstance(rows, list) or len(rows) < 2 or not all(isinstance(row, list) and row for row in rows):
        return False
    alike = sum(len(row) == len(rows[0]) for row in rows)
    if len(rows) >= 8 and len(rows[0]) >= 16:
        return 2 * alike > len(rows) and not is_point(rows[0][0])
    return alike == len(rows) and all(value in (0, 1, 255) for row in rows for value in row)


def pixels_of(rows: list[Any]) -> NDArray[Any]:
    if (pixels := mask_of(rows)) is None:
        raise Fault(
            "the mask's rows differ in length, or hold other things than numbers. Save it as class ids."
        )
    return pixels


def object_shape(value: Any) -> Shape:
    """One object's mask, from rows of pixels or from what `parse_shape` takes."""
    if is_grid(value):
        pixels = pixels_of(value)
        return (parse_rle({"size": pixels.shape, "counts": to_runs(pixels)}),)
    return parse_shape(value)
