"""Applies the rules for records to a stream of Python dicts, holding only one of them at a time.

`records.py` applies the same rules to records from files, which are all in memory at once.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Sized
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from shardkit.errors import OptionError, ShardkitError
from shardkit.fields.kinds import RESERVED, Kind
from shardkit.fields.rle import to_runs
from shardkit.sources.files.text import Fault
from shardkit.sources.interpret import keys
from shardkit.sources.interpret.boxes import box_list, is_fraction, read_boxes, to_corners
from shardkit.sources.interpret.masks import PackedMask
from shardkit.sources.interpret.multi_label import MULTI_HOT, pop_labels
from shardkit.sources.interpret.objects import holds_objects, is_shape, object_shape, split_objects
from shardkit.sources.options import SourceOptions
from shardkit.sources.values import arrays
from shardkit.sources.values.classes import Label, as_label, class_numbers, holds_classes, infer_classes
from shardkit.sources.values.columns import FIELD_TYPES, Field, ValuesSeen, field_name
from shardkit.sources.values.dialect import PYTHON
from shardkit.sources.values.shapes import ObjectMasks, bounds

_GEOMETRY = ("boxes", "masks", "mask")


class Row(NamedTuple):
    """An item as plain data that the spool can hold."""

    position: int  # in the source
    image: Any  # a path, the encoded bytes, or where those lie in the spool
    geometry: dict[str, Any]  # "boxes", "masks" and "mask" where the item has them, and the "size" they state
    values: dict[str, Any]  # every other key
    pairs: dict[str, Any]  # further images by name, each held as `image` is


class RowReader:
    """Call `read` on each item, then `settle` once, and then `values` on any row."""

    def __init__(self, options: SourceOptions) -> None:
        self.options, self.label_key = options, options.label_column or "label"
        self.kinds = {"image": Kind.IMAGE, "filename": Kind.TEXT}
        self.classes: list[str] = []
        self.relative_boxes = False
        self.notes: list[str] = []
        self.declared: dict[str, Kind] = {}  # by key, the kinds that the source itself states
        self._fields: dict[str, Field] = {}  # by the name under which each is stored
        self._numbers: dict[Label, int] = {}
        self._seen: dict[str, ValuesSeen] = defaultdict(ValuesSeen)
        self._labels: dict[str, set[Label | None]] = {self.label_key: set(), "labels": set()}
        self._geometry: set[str] = set()
        self._object_keys: set[str] = set()  # the keys under which objects were found
        self._changes: Counter[str] = Counter()
        self._fractions = 0  # how many more boxes look like fractions than like pixels
        self.rows = self._rows_with_boxes = 0

    def read(self, position: int, item: dict[Any, Any]) -> Row:
        """Raises `Fault` for a bad item, which then has no say in the fields."""
        stated = self.options.image_column
        key = stated or next((key for key in keys.IMAGE_DATA_KEYS if key in item), None)
        if key not in item:
            raise Fault(
                f"it has no {stated or 'image'!r}, only {', '.join(map(repr, item)) or 'nothing'}. "
                "Name the key that holds the image with image_column"
            )
        row = Row(position, arrays.image_of(item.pop(key), self._changes), {}, {}, {})
        for name, where in self.options.paired.items():
            if item.get(where) is None:
                raise Fault(f'it has no {where!r} for its pair "{name}". Give it one')
            row.pairs[name] = arrays.image_of(item.pop(where), self._changes)
        if self.options.multi_label:
            item[MULTI_HOT] = pop_labels(item, self.options.label_column)
        self._take_boxes(item, row.geometry)
        self._take_masks(item, row.geometry)
        row.values.update({str(name): arrays.plain(value, name) for name, value in item.items()})
        if "boxes" not in row.geometry:
            self._take_objects(row.values, row.geometry)
        boxes = len(row.geometry.get("boxes", ()))
        self.rows += 1
        self._rows_with_boxes += bool(boxes)
        self._geometry.update(row.geometry.keys() & _GEOMETRY)
        for name, value in row.values.items():
            self._seen[name].add(value, boxes)
            if name in self._labels:
                listed = arrays.as_list(value)
                self._labels[name].update(map(as_label, listed if isinstance(listed, list) else [listed]))
        return row

    def _take_boxes(self, item: dict[Any, Any], geometry: dict[str, Any]) -> None:
        key = next((key for key in ("boxes", "bboxes") if key in item), None)
        if key is None or isinstance(item[key], str | int | float):
            return
        if holds_objects(listed := arrays.boxes_of(item[key], key)):
            return
        boxes, box_format = item.pop(key), self.options.box_format
        if arrays.is_tensor(boxes) and hasattr(boxes, "format"):  # torchvision's BoundingBoxes
            box_format = boxes.format.name.lower()
        if hasattr(boxes, "canvas_size"):
            geometry["size"] = list(map(int, boxes.canvas_size))
        geometry["boxes"] = self._corners(box_list(listed), box_format)

    def _take_masks(self, item: dict[Any, Any], geometry: dict[str, Any]) -> None:
        if (planes := arrays.planes_of(item.get("masks"))) is not None:
            del item["masks"]
            geometry["masks"] = [{"size": plane.shape, "counts": to_runs(plane)} for plane in planes]
            if "boxes" not in geometry:
                geometry["boxes"] = [bounds(object_shape(mask)) for mask in geometry["masks"]]
            if len(planes):
                geometry["size"] = planes.shape[1:]
        for name in keys.MASK_IMAGE_KEYS:
            is_grey = isinstance(item.get(name), Image.Image) and len(item[name].getbands()) == 1
            if is_grey and "mask" not in item and name not in self.options.stated_types:
                item["mask"] = item.pop(name)
                self._changes[f"images under {name!r} were read as masks"] += 1
        if item.get("mask") is not None and (ids := arrays.mask_of(item["mask"])) is not None:
            del item["mask"]
            geometry["mask"] = astuple(PackedMask.of(ids))

    def _take_objects(self, values: dict[str, Any], geometry: dict[str, Any]) -> None:
        """Unpack objects that lie under one key, as in Hugging Face's datasets and `CocoDetection`."""
        untyped = (key for key in values if key not in self.options.stated_types and key not in self.declared)
        key = next((key for key in untyped if _is_only_objects(values[key])), None)
        if key is None:
            return
        boxes, columns = split_objects(values.pop(key))
        geometry["boxes"] = self._corners(boxes, self.options.box_format, key)
        self._object_keys.add(key)
        if (name := keys.pick(columns, keys.SHAPE_KEYS)) and isinstance(columns[name], list):
            if not any(columns[name]):
                del columns[name]
            elif any(map(is_shape, columns[name])):
                geometry["masks"] = columns.pop(name)
        label = None if "labels" in values else keys.pick(columns, keys.OBJECT_LABEL_KEYS)
        for name, column in columns.items():
            name = "labels" if name == label else name
            while name in values:
                name = f"object_{name}"
            values[name] = column

    def _corners(self, listed: list[Any], box_format: str | None, under: str = "") -> list[list[float]]:
        """Plain boxes are corners by default. Those of objects, which lie `under` a key, have no default."""
        boxes, formats = read_boxes(listed, PYTHON)
        box_format = formats[0] if len(formats) == 1 else box_format
        if box_format is None and boxes and (under or "xyxy" not in formats):
            key = under or "boxes"
            raise ShardkitError(
                f"The boxes under {key!r}, such as {listed[0]!r:.60}, do not say their format. Pass box_format: "
                '"xywh" (the top left corner and the size, as in COCO), "xyxy" or "cxcywh". To store them as '
                f'they are, pass field_types={{{key!r}: "value"}}.'
            )
        if box_format is None and any(x2 < x1 or y2 < y1 for x1, y1, x2, y2 in boxes):
            raise Fault("a box ends before it begins, if read as xyxy. Fix it, or give box_format")
        self._fractions += sum(1 if is_fraction(box) else -1 for box in boxes)
        return [to_corners(box, box_format or "xyxy", PYTHON) for box in boxes]

    def settle(self, class_names: list[str] | None) -> None:
        """Decide the fields and the classes from all that was read. `class_names` names numbered labels."""
        types, label_column = self.options.stated_types, self.options.label_column
        # A key that holds objects in some rows leaves an empty list behind in the rows that have none.
        leftovers = {key for key in self._object_keys if key in self._seen and self._seen[key].all_empty}
        columns = [key for key in self._seen if key not in self._geometry | leftovers]
        listed = f"The keys are {', '.join(columns) or 'none but the image'}."
        if unknown := types.keys() - columns:
            raise OptionError(f"field_types gives a type to {min(unknown)!r}, which no item has. {listed}")
        self.notes += [f"{count:,} {change}" for change, count in self._changes.items()]
        if self._fractions > 0:
            self.notes.append(
                "Boxes are read as pixels, but look like fractions: multiply by the image's size"
            )
        self.kinds |= {name: RESERVED[name] for name in _GEOMETRY if name in self._geometry}
        self.kinds |= dict.fromkeys(self.options.paired, Kind.PAIR)
        for key in columns:
            kind = self._kind_of(key)
            others = {*columns, *self._fields} - {key} | self.options.paired.keys()
            name = "label" if kind is Kind.CLASS else field_name(key, key, others, self.notes, kind)
            self._fields[name], self.kinds[name] = Field(key, kind, PYTHON, types.get(key) == "float?"), kind
        if label_column and "label" not in self.kinds and not self.options.multi_label:
            raise OptionError(
                f"label_column={label_column!r} names no key that holds class names or whole numbers. {listed}"
            )
        if self.options.multi_label:
            self.classes = class_names or []
            return
        labelled = [field.key for name, field in self._fields.items() if name in ("label", "labels")]
        labels = {label for key in labelled for label in self._labels[key] if label is not None}
        if labelled and class_names:
            self.classes, self._numbers = class_names, class_numbers(labels, class_names)
        else:
            self.classes, self._numbers = infer_classes(labels, PYTHON, self.notes)

    def _kind_of(self, key: str) -> Kind:
        seen = self._seen[key]
        if stated := self.options.stated_types.get(key):
            return FIELD_TYPES[stated]
        if key in self.declared:
            return self.declared[key]
        if key == self.label_key and holds_classes(seen.types, PYTHON):
            return Kind.CLASS
        if key == "labels" and "boxes" in self._geometry and seen.types <= {list, np.ndarray}:
            return Kind.OBJECT_CLASS
        return seen.kind(self.rows, 0 if key in keys.WHOLE_IMAGE_KEYS_IN_PYTHON else self._rows_with_boxes)

    def lacking(self, present: Container[str]) -> set[str]:
        """The fields that a split goes without, given the keys under which it has any value."""
        needed = {name: f.key for name, f in self._fields.items() if f.kind not in (Kind.TEXT, Kind.VALUE)}
        needed |= {name: name for name in self._geometry}
        return {name for name, key in needed.items() if key not in present}

    def values(self, row: Row, absent: Container[str] = ()) -> dict[str, Any]:
        """The row as `Sample.values`. Raises `Fault` if it does not fit the fields."""
        for name in self._geometry.intersection(row.values):
            if (value := row.values[name]) is not None and not (isinstance(value, Sized) and not len(value)):
                raise Fault(f"its {name!r} is {value!r:.60}, and unlike that of other items. Fix it")
        boxes = row.geometry.get("boxes", [])
        values = {
            name: self._value(f, row.values.get(f.key), len(boxes))
            for name, f in self._fields.items()
            if name not in absent
        }
        if "boxes" in self._geometry:
            values["boxes"] = boxes
        if "masks" in self._geometry:
            shapes = _one_for_each_box(row.geometry.get("masks", [None] * len(boxes)), len(boxes), "masks")
            values["masks"] = ObjectMasks([object_shape(shape) for shape in shapes])
        if "mask" in self._geometry:
            mask = row.geometry.get("mask")
            values["mask"] = mask and PackedMask(*mask)
        return {name: value for name, value in values.items() if name not in absent}

    def _value(self, field: Field, value: Any, boxes: int) -> Any:
        if field.kind is Kind.CLASS:
            return self._class(field.key, value)
        if not field.kind.per_object:
            return field.convert(value)
        items = _one_for_each_box([] if value is None else arrays.as_list(value), boxes, field.key)
        if field.kind is Kind.OBJECT_CLASS:
            return [self._class(field.key, item) for item in items]
        return list(map(float, items)) if field.kind is Kind.OBJECT_FLOAT else items

    def _class(self, key: str, value: Any) -> int:
        if value is None:
            raise Fault(f"it has no {key!r}, and others have. Give it one")
        if (label := as_label(value)) is None or label not in self._numbers:
            raise Fault(f"its {key!r} holds {value!r:.60}, which is not one of the classes. Fix it")
        return self._numbers[label]


def _is_only_objects(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, dict) for item in items) and holds_objects(value)


def _one_for_each_box(items: list[Any], boxes: int, key: str) -> list[Any]:
    if len(items) != boxes:
        raise Fault(f"it has {boxes} boxes and {len(items)} {key}. Give one for each box")
    return items
