"""The field that each key of a Python source becomes, told from all of its values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardkit.errors import OptionError
from shardkit.fields.kinds import RESERVED, Kind

_TYPES = {
    "int": Kind.INT,
    "float": Kind.FLOAT,
    "float?": Kind.FLOAT,
    "text": Kind.TEXT,
    "bool": Kind.BOOL,
    "value": Kind.VALUE,
}
_SCALARS = {bool: Kind.BOOL, int: Kind.INT, float: Kind.FLOAT, str: Kind.TEXT}
# These describe the image, even where they happen to be as long as its list of boxes.
_WHOLE_IMAGE = ("size", "orig_size", "image_size", "shape", "image_id", "label")
_MAX_CLASS = 1 << 20


@dataclass
class ValuesSeen:
    """What has been seen under one key."""

    present: int = 0
    types: set[type] = field(default_factory=set)
    layouts: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)  # of arrays; two tell enough
    element_types: set[type] = field(default_factory=set)
    per_object: int = 0  # rows that have objects, and one annotation for each
    mismatched: bool = False
    class_values: set[int | str] = field(default_factory=set)

    def see(self, value: Any, objects: int, *, is_class: bool) -> None:
        if value is None:
            return
        self.present += 1
        self.types.add(type(value))
        if isinstance(value, np.ndarray) and len(self.layouts) < 2:
            self.layouts.add((value.dtype.str, value.shape))
        listed = isinstance(value, list | np.ndarray)
        self.mismatched |= not listed or len(value) != objects
        if listed and (is_class or not self.mismatched):
            items = _as_list(value)
            self.per_object += bool(objects)
            self.element_types.update(map(type, items))
        else:
            items = [value]
        if is_class:
            self.class_values.update(item for item in items if type(item) in (int, str))


@dataclass(frozen=True)
class Field:
    key: str
    name: str
    kind: Kind
    may_miss: bool = False

    def value(self, value: Any, objects: int, numbers: Mapping[int | str, int]) -> Any:
        """The value in a record's form. Raises `ValueError` with the cause and the fix."""
        kind = self.kind
        if kind is Kind.CLASS:
            return self._class(value, numbers)
        if kind.per_object:
            items = [] if value is None else _as_list(value)
            if len(items) != objects:
                raise ValueError(f"it has {objects} boxes and {len(items)} {self.key}. Give one for each box")
            if kind is Kind.OBJECT_CLASS:
                return [self._class(item, numbers) for item in items]
            return list(map(float, items)) if kind is Kind.OBJECT_FLOAT else items
        if kind in (Kind.INT, Kind.FLOAT, Kind.BOOL):
            return self._number(value)
        if kind is Kind.TEXT and value is not None:
            return str(value)
        return _as_list(value) if kind is Kind.VALUE and isinstance(value, np.ndarray) else value

    def _number(self, value: Any) -> Any:
        if value is None or value != value or (isinstance(value, str) and not value.strip()):
            if self.may_miss:
                return math.nan
            raise ValueError(
                f"its {self.key!r} is missing. Fill it in, or allow that with "
                f"field_types={{{self.key!r}: 'float?'}}"
            )
        try:
            if self.kind is Kind.FLOAT:
                return float(value)
            number = int(value)
            if (isinstance(value, str) or number == value) and (self.kind is Kind.INT or number in (0, 1)):
                return number if self.kind is Kind.INT else bool(number)
        except (ValueError, TypeError, OverflowError):
            pass
        raise ValueError(f"its {self.key!r} is {value!r:.60}, which is no {self.kind}. Fix it, or its type")

    def _class(self, value: Any, numbers: Mapping[int | str, int]) -> int:
        if value is None:
            raise ValueError(f"it has no {self.key!r}, and others have. Give it one")
        if type(value) not in (int, str) or value not in numbers:
            raise ValueError(f"its {self.key!r} holds {value!r:.60}, which is not one of the classes. Fix it")
        return numbers[value]


def decide_fields(
    columns: Mapping[str, ValuesSeen], rows: int, with_objects: int, label_key: str, types: Mapping[str, str]
) -> list[Field]:
    """`with_objects` is the number of rows that have a box, or -1 where none has even an empty list."""
    for key, name in types.items():
        if key not in columns or name not in _TYPES:
            raise OptionError(
                f"field_types gives {key!r} the type {name!r}. The keys are {', '.join(columns) or 'none'}, "
                f"and the types are {', '.join(_TYPES)}."
            )
    fields, taken = [], {*columns, *RESERVED, "target"}
    for key, column in columns.items():
        if key in types:
            kind = _TYPES[types[key]]
        elif key == label_key and column.present and column.types <= {int, str, bool}:
            kind = Kind.CLASS if column.types != {bool} else Kind.BOOL
        elif key == "labels" and with_objects >= 0 and column.types <= {list, np.ndarray}:
            kind = Kind.OBJECT_CLASS
        else:
            kind = _kind(column, rows, column.per_object == with_objects > 0 and key not in _WHOLE_IMAGE)
        name = "label" if kind is Kind.CLASS else key
        if name == "target" or RESERVED.get(name, kind) is not kind:
            while name in taken:
                name += "_"
            taken.add(name)
        fields.append(Field(key, name, kind, types.get(key) == "float?"))
    return fields


def decide_classes(values: set[int | str], known: list[str] | None) -> tuple[list[str], dict[int | str, int]]:
    """The class list, and each value's place in it. Numbers keep their value wherever they can."""
    if known is None:
        numbers = [value for value in values if isinstance(value, int)]
        if len(numbers) < len(values) or max(numbers, default=0) >= _MAX_CLASS:
            known = sorted(set(map(str, values)))
            places = {name: place for place, name in enumerate(known)}
            return known, {value: places[str(value)] for value in values}
        known = [str(number) for number in range(max(numbers, default=-1) + 1)]
    by_name: dict[int | str, int] = {name: place for place, name in enumerate(known)}
    return known, by_name | {place: place for place in range(len(known))}


def _kind(column: ValuesSeen, rows: int, per_object: bool) -> Kind:
    if per_object and not column.mismatched:
        if column.element_types <= {int, bool}:
            return Kind.OBJECT_INT if int in column.element_types else Kind.OBJECT_VALUE
        return Kind.OBJECT_FLOAT if column.element_types <= {int, float} else Kind.OBJECT_VALUE
    if column.types == {np.ndarray}:
        return Kind.TENSOR if len(column.layouts) == 1 and column.present == rows else Kind.ARRAY
    if column.types == {int, float}:
        return Kind.FLOAT
    if len(column.types) != 1 or (column.types == {bool} and column.present < rows):
        return Kind.VALUE
    return _SCALARS.get(next(iter(column.types)), Kind.VALUE)


def _as_list(value: Any) -> list[Any]:
    return value.tolist() if isinstance(value, np.ndarray) else value
