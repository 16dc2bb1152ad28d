"""Find the objects in free-form records: their boxes, labels, masks and other values."""

import json
import re
from collections import defaultdict
from typing import Any

import numpy as np

from shardkit.errors import some
from shardkit.fields.rle import to_runs
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.text import Fault, parse_json, shown
from shardkit.sources.interpret.boxes import BOX_FORMATS, box_keys, four_numbers
from shardkit.sources.interpret.masks import match_size
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.columns import is_missing
from shardkit.sources.values.shapes import Shape, parse_rle, parse_shape, size_of

BOX_KEYS = ("bboxes", "boxes", "bbox", "box", "bounding_boxes", "bounding_box", "bndbox", "box2d")
LABEL_KEYS = (
    *("labels", "label", "category", "categories", "class", "classes", "class_name", "class_names"),
    *("category_name", "category_id", "category_ids", "class_id", "class_ids", "name", "names"),
)
_NAMED_LABELS = tuple(name for name in LABEL_KEYS if "_id" not in name)  # Ids and names do not mix.
SHAPE_KEYS = ("masks", "segmentation", "segmentations", "mask")
_OF_THE_IMAGE = re.compile(r"(?i)(?:.*_)?(?:size|shape|resolution|dims|dimensions)")
_NUMBER_LIST = re.compile(r"[-+0-9.eE]+(?:[\s,]+[-+0-9.eE]+){3}")


def pick(keys: Any, wanted: tuple[str, ...]) -> str | None:
    """The first of `wanted` that is among `keys`, in any case."""
    spelled = {key.lower(): key for key in keys}
    return next((spelled[name] for name in wanted if name in spelled), None)


def take_objects(collected: Collected, keys: list[str]) -> tuple[str, ...] | None:
    """Move boxes, and all that goes with them, out of each annotation's `extra`. Returns their possible formats."""
    matcher = _Objects(collected, [key for key in keys if key not in collected.options.field_types])
    if matcher.find():
        matcher.take_lists()
        matcher.take_labels_and_masks()
        return matcher.formats
    return None


class _Objects:
    def __init__(self, collected: Collected, keys: list[str]) -> None:
        self.collected, self.keys = collected, keys
        self.formats: tuple[str, ...] = BOX_FORMATS

    def find(self) -> bool:
        annotations = self.collected.good()
        listed = [key for name in BOX_KEYS for key in self.keys if key.lower() == name]
        listed = [
            key
            for key in listed
            if any(_is_collection(annotation.extra.get(key)) for annotation in annotations)
        ]
        found = listed + [key for key in self.keys if key not in listed and _any_objects(annotations, key)]
        found.sort(
            key=lambda key: not any(parse_cell(annotation.extra.get(key)) for annotation in annotations)
        )
        if found:
            joined = self._join([annotation.extra for annotation in annotations], found)
            self._take(found[0], self._nested if joined.isdisjoint(listed) else self._listed)
            return True
        if named := box_keys(tuple(self.keys)):
            columns, self.formats = named
            for annotation in annotations:
                if columns[0] in annotation.extra:
                    cells = [annotation.extra.pop(column, None) for column in columns]
                    annotation.extra[columns[0]] = [] if all(map(is_missing, cells)) else cells
            self._take(columns[0], self._listed)
            return True
        return False

    def _join(self, records: list[dict[str, Any]], keys: list[str]) -> set[str]:
        """Keys that no record has together are spellings of the first. Returns those that became one."""
        joined = set(keys[:1])
        for key in keys[1:]:
            having = [record for record in records if not is_missing(record.get(key))]
            if all(is_missing(record.get(keys[0])) for record in having):
                joined.add(key)
                if any(parse_cell(record[key]) for record in having):
                    self.collected.notes.append(
                        f'"{key}" in some records is read as "{keys[0]}" in the others'
                    )
                for record in having:
                    record[keys[0]] = record[key]
                for record in records:
                    record.pop(key, None)
        return joined

    def _take(self, key: str, read: Any) -> None:
        single = True
        for annotation in self.collected.annotations:
            if key in annotation.extra and not annotation.rejected:
                try:
                    single &= read(annotation, parse_cell(annotation.extra.pop(key)))
                except Fault as fault:
                    self.collected.reject(annotation, fault.cause)
        if single:
            self._merge_rows()

    def _listed(self, annotation: Annotation, value: Any) -> bool:
        """Read a list of boxes, or one. Returns whether it was at most one."""
        if holds_objects(value) or (isinstance(value, list) and value and isinstance(value[0], dict)):
            return self._nested(annotation, value)
        if is_missing(value):
            value = []
        many = isinstance(value, list) and any(isinstance(item, list) for item in value)
        annotation.boxes = self._boxes(value if many or value == [] else [value])
        return not many

    def _nested(self, annotation: Annotation, value: Any) -> bool:
        """Read a list of objects, or Hugging Face's dict of lists."""
        if is_missing(value) or not value:
            value = []
        if isinstance(value, dict):
            key = pick(value, BOX_KEYS)
            boxes = value[key] or [] if key else None
            if not isinstance(boxes, list) or (boxes and not isinstance(boxes[0], list | dict)):
                return self._nested(annotation, [value])
            columns = {name: items or [] for name, items in value.items() if name != key}
            for name, items in columns.items():
                _check_length(name, items, len(boxes))
        elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
            items = [dict(item) for item in value]
            boxes = [pop_box(item) for item in items]
            names = dict.fromkeys(name for item in items for name in item)
            columns = {name: [item.get(name) for item in items] for name in names}
        else:
            raise Fault(f"{shown(value)} is not a list of objects, as in the other records. Fix it.")
        annotation.boxes, annotation.per_object = self._boxes(boxes), columns
        return False

    def _boxes(self, values: list[Any]) -> list[list[float]]:
        boxes = []
        for number, value in enumerate(values, 1):
            if isinstance(value, dict) and (named := box_keys(tuple(value))):
                value = [value[key] for key in named[0]]
                self.formats = tuple(name for name in self.formats if name in named[1])
            try:
                boxes.append(four_numbers(value, self.collected.dialect.decimal))
            except Fault as fault:
                raise Fault(
                    f"in object {number}, {fault.cause}" if len(values) > 1 else fault.cause
                ) from None
        return boxes

    def _merge_rows(self) -> None:
        """A row a box: join the rows of each image. A column that never varies within one is the image's."""
        groups = defaultdict(list)
        for annotation in self.collected.annotations:
            groups[annotation.file, annotation.image].append(annotation)
        label = self.collected.options.label_column or pick(self.keys, LABEL_KEYS)
        keys = dict.fromkeys(key for annotation in self.collected.annotations for key in annotation.extra)
        varying = [
            key
            for key in keys
            if key == label
            or any(
                row.extra.get(key) != rows[0].extra.get(key) for rows in groups.values() for row in rows[1:]
            )
        ]
        one_each = len(groups) == len(self.collected.annotations)
        self.collected.annotations = []
        for rows in groups.values():
            first, boxed = rows[0], [row for row in rows if row.boxes]
            first.rejected = any(row.rejected for row in rows)  # an image is never written with a box missing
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
        """A key that always has one value a box belongs to the boxes."""
        annotations = self.collected.good()
        label = self.collected.options.label_column or pick(self.keys, LABEL_KEYS[:2])
        found = []
        for key in self.keys:
            if self.collected.dialect.cells and not any(
                str(e.extra.get(key))[0:1] == "[" for e in annotations[:100]
            ):
                continue
            held = [(e, parse_cell(e.extra[key])) for e in annotations if not is_missing(e.extra.get(key))]
            if (
                not held
                or not all(isinstance(value, list) for _, value in held)
                or _OF_THE_IMAGE.fullmatch(key)
            ):
                continue
            fits = [len(value) == len(annotation.boxes or ()) for annotation, value in held]
            if key == label or (all(fits) and any(value for _, value in held)):
                found.append(key)
                for annotation, value in held:
                    try:
                        _check_length(key, value, len(annotation.boxes or ()))
                        annotation.per_object = {**(annotation.per_object or {}), key: value}
                    except Fault as fault:
                        self.collected.reject(annotation, f"{fault.cause[:-1]}, or pass --field {key}:value.")
                for annotation in annotations:
                    annotation.extra.pop(key, None)
        if others := [key for key in found if key != label]:
            self.collected.notes.append(f"One value a box, which goes when its box does: {some(others, 10)}")

    def take_labels_and_masks(self) -> None:
        annotations = [annotation for annotation in self.collected.good() if annotation.boxes]
        records = [annotation.per_object for annotation in annotations if annotation.per_object]
        seen = set().union(*records) - self.collected.options.field_types.keys()
        for names in (SHAPE_KEYS, () if self.collected.options.label_column else _NAMED_LABELS):
            self._join(records, [key for name in names for key in sorted(seen) if key.lower() == name])
        keys = dict.fromkeys(key for annotation in annotations for key in annotation.per_object or ())
        free = [key for key in keys if key not in self.collected.options.field_types]
        stated = self.collected.options.label_column
        label = next((key for key in keys if stated in (key, f"objects.{key}")), None) or pick(
            free, LABEL_KEYS
        )
        mask = pick(free, SHAPE_KEYS)
        if mask and not any(
            is_shape(v) for annotation in annotations for v in (annotation.per_object or {}).get(mask, ())
        ):
            mask = None
        for annotation in self.collected.good():
            columns, blank = annotation.per_object or {}, [None] * len(annotation.boxes or ())
            try:
                if label:
                    annotation.labels = [_object_class(value, label) for value in columns.pop(label, blank)]
                if mask:
                    annotation.shapes = [
                        object_shape(parse_cell(value)) for value in columns.pop(mask, blank)
                    ]
                    for size in size_of(annotation.shapes):
                        match_size(self.collected, annotation, size, "an object's mask")
            except Fault as fault:
                self.collected.reject(annotation, fault)


def parse_cell(value: Any) -> Any:
    """A cell that spells a list or a dict, as JSON, Python or NumPy prints one."""
    if not isinstance(value, str):
        return value
    text = f"[{value}]" if _NUMBER_LIST.fullmatch(value) else value
    if text[:1] not in ("[", "(", "{"):
        return value
    python = text.translate(str.maketrans("()'", '[]"'))
    numpy = re.sub(r"(?<=[\d\]])\s+(?=[-\d\[])", ",", re.sub(r"(?<=\d)\.(?!\d)", "", python))
    for spelling in (text, python, numpy):
        try:
            return parse_json(spelling)
        except Fault:
            continue
    return value


def _is_collection(value: Any) -> bool:
    return isinstance(parse_cell(value), list | dict)


def _any_objects(annotations: list[Annotation], key: str) -> bool:
    values: list[Any] = [annotation.extra.get(key) for annotation in annotations]
    types = set(map(type, values))
    if types == {str} and "{" not in "".join(values):
        return False
    return bool(types & {str, list, dict}) and any(map(holds_objects, values))


def holds_objects(value: Any) -> bool:
    if isinstance(value, str):
        value = parse_cell(value) if value.startswith(("{", "[{")) else None
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    key = pick(first, BOX_KEYS)
    if key and isinstance(first[key], list | dict):
        return True
    inner = first.get("coordinates", first)  # Create ML
    return isinstance(value, list) and isinstance(inner, dict) and bool(box_keys(tuple(inner)))


def pop_box(item: dict[str, Any]) -> Any:
    if key := pick(item, (*BOX_KEYS, "coordinates")):
        return item.pop(key)
    named = box_keys(tuple(item))
    return {key: item.pop(key) for key in named[0]} if named else None


def _check_length(name: str, items: Any, boxes: int) -> None:
    if not isinstance(items, list) or len(items) != boxes:
        raise Fault(
            f"{json.dumps(name)} is {shown(items)}, and there are {boxes} boxes. Give each box one value."
        )


def _object_class(value: Any, key: str) -> str:
    if is_missing(value) or isinstance(value, list | dict) or not class_name(value):
        raise Fault(f"an object's {shown(key)} is {shown(value)}, not a class. Give it one.")
    return class_name(value)


def is_shape(value: Any) -> bool:
    value = parse_cell(value)
    if isinstance(value, dict):
        return "counts" in value
    if not isinstance(value, list) or not value:
        return False
    if isinstance(value[0], list | dict):
        return True
    return len(value) >= 6 and len(value) % 2 == 0 and any(item not in (0, 1, 2) for item in value)


def object_shape(value: Any) -> Shape:
    rows: list[Any] = value if isinstance(value, list) and len(value) > 2 else [None]
    if all(
        isinstance(row, list) and len(row) == len(rows[0]) > 2 and all(v in (0, 1, 255) for v in row)
        for row in rows
    ):
        pixels = np.array(rows) != 0
        return (parse_rle({"size": pixels.shape, "counts": to_runs(pixels)}),)
    return parse_shape(value)
