"""Gives a column of values one kind and converts each value to it, never taking a word for a number."""

import json
import math
import re
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardkit.fields.kinds import Kind, free_name
from shardkit.sources.files.text import Fault, shown
from shardkit.sources.values.arrays import as_list
from shardkit.sources.values.dialect import Dialect

FIELD_TYPES = {
    name: Kind(name.removesuffix("?")) for name in ("int", "float", "float?", "text", "bool", "value")
}
PER_OBJECT = {Kind.INT: Kind.OBJECT_INT, Kind.FLOAT: Kind.OBJECT_FLOAT}  # Other kinds give OBJECT_VALUE.

_SCALARS = {bool: Kind.BOOL, int: Kind.INT, float: Kind.FLOAT, str: Kind.TEXT}
_NO_VALUE = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "–", "—", "?", "\\n"))
_TRUTH = {"true": True, "false": False}
_STATED_TRUTH = _TRUTH | {"1": True, "0": False, "yes": True, "no": False, "1.0": True, "0.0": False}
_WHOLE = re.compile(r"[+-]?[0-9]{1,300}")
_PLAIN = re.compile(r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|inf|Infinity)")
_ZERO_PADDED = re.compile(r"0[0-9]+")
_ZERO_PADDED_LINE = re.compile(r"^0[0-9]+$", re.MULTILINE)
_ONLY_NUMBERS = re.compile(r"[-+0-9.eE\n]*")
_TWO_READINGS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")  # such as 1,234 and 1.234
_THOUSANDS = "[ '’\u00a0\u202f]"
_WITH_POINT = re.compile(rf"[+-]?[1-9][0-9]{{0,2}}(?:(?:,|{_THOUSANDS})[0-9]{{3}})+(?:\.[0-9]*)?")
_WITH_COMMA = re.compile(
    rf"[+-]?(?:[0-9]*,[0-9]+(?:[eE][+-]?[0-9]+)?|[1-9][0-9]{{0,2}}(?:(?:\.|{_THOUSANDS})[0-9]{{3}})+(?:,[0-9]+)?)"
)
_ID_NAME = re.compile(r"(?i:(?:.*[_ .-])?(?:id|uid|code|name|key|caption|text))|.*[a-z]I[dD]")
_INT64 = range(-(1 << 63), 1 << 63)


class Field(NamedTuple):
    """Converts the values under one key to one kind."""

    key: str
    kind: Kind
    dialect: Dialect
    missing_is_nan: bool = False

    def convert(self, value: Any) -> Any:
        """The value as a record holds it. Raises `Fault` if it is not of the kind."""
        as_python = self.dialect.converts_as_python
        if self.kind is Kind.TEXT:
            return str(value) if as_python and value is not None else _to_text(value)
        if self.kind is Kind.VALUE:
            return as_list(value) if as_python else storable(value)
        if self.kind in (Kind.ARRAY, Kind.TENSOR):
            return value
        if isinstance(value, np.ndarray):
            value = value.item() if value.size == 1 else value.tolist()
        if self.kind is not Kind.BOOL:
            return self._number(value)
        if (truth := _STATED_TRUTH.get(str(value).strip().lower())) is None:
            raise self._fault(f"{shown(value)}, not true or false", "text")
        return truth

    def _number(self, value: Any) -> int | float:
        number, as_python = _read_number(value, self.dialect.decimal), self.dialect.converts_as_python
        if as_python and self.kind is Kind.FLOAT and isinstance(value, str | bytes):
            with suppress(ValueError):
                number = float(value)
        if number is None:
            if self.missing_is_nan:
                return math.nan
            raise self._fault(
                "missing" if is_missing(value) else shown(value), "float?", " to load it as NaN"
            )
        if isinstance(number, str) and _TWO_READINGS.fullmatch(number):
            raise Fault(
                f"its {shown(self.key)} is {number}, which has two readings. Save the column with decimal "
                "points and no grouping."
            )
        if not isinstance(number, int | float):
            raise self._fault(f"{shown(value)}, not a number", "text")
        if self.kind is Kind.INT:
            if number % 1 or int(number) not in _INT64:
                raise self._fault(f"{shown(value)}, not a 64-bit whole number", "float")
            return int(number)
        if abs(number) > 3.4e38 and not as_python and "inf" not in str(value).lower():
            raise self._fault(f"{shown(value)}, too large for float32", "text")
        return float(number)

    def _fault(self, found: str, better_type: str, purpose: str = "") -> Fault:
        option = f"--field '{self.key}:{better_type}'"
        if self.dialect.converts_as_python:
            option = f"field_types={{{self.key!r}: {better_type!r}}}"
        return Fault(f"its {shown(self.key)} is {found}. Fix it, or pass {option}{purpose}.")


@dataclass
class ValuesSeen:
    """What is needed to choose a column's kind, where its values cannot all be kept in memory."""

    present: int = 0
    types: set[type] = field(default_factory=set)
    all_empty: bool = True  # None and [] are all that was seen
    layouts: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)  # at most two dtypes and shapes
    fits_boxes: bool = True  # every value was a list with an item for each box
    rows_with_boxes: int = 0
    item_types: set[type] = field(default_factory=set)

    def add(self, value: Any, boxes: int) -> None:
        if value is None:
            return
        self.present += 1
        self.types.add(type(value))
        self.all_empty &= isinstance(value, list) and not value
        if isinstance(value, np.ndarray) and len(self.layouts) < 2:
            self.layouts.add((value.dtype.str, value.shape))
        self.fits_boxes &= isinstance(value, list | np.ndarray) and len(value) == boxes
        if self.fits_boxes:
            self.rows_with_boxes += bool(boxes)
            self.item_types.update(map(type, as_list(value)))

    def kind(self, rows: int, rows_with_boxes: int) -> Kind:
        if self.fits_boxes and self.rows_with_boxes == rows_with_boxes > 0:
            types = self.item_types - {bool} if self.item_types == {int, bool} else self.item_types
            return PER_OBJECT.get(_kind_of(types), Kind.OBJECT_VALUE)
        if self.types == {np.ndarray}:
            return Kind.TENSOR if len(self.layouts) == 1 and self.present == rows else Kind.ARRAY
        return _kind_of(self.types, has_gaps=self.present < rows)


class Column(NamedTuple):
    kind: Kind
    values: list[Any]
    faults: dict[int, Fault]  # by row


def is_missing(value: Any) -> bool:
    return value is None or value != value or value == ""


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name))


def decimal_mark(cells: Iterable[str]) -> str:
    """The decimal mark that these cells show: "," or ".", or "" if they show neither or both."""
    marks = set()
    for cell in cells:
        if ("," in cell or "." in cell) and cell[-1].isdigit() and not _TWO_READINGS.fullmatch(cell):
            point, comma = _PLAIN.fullmatch(cell) or _WITH_POINT.fullmatch(cell), _WITH_COMMA.fullmatch(cell)
            if bool(point) != bool(comma) and (point or "," in cell):
                marks.add("." if point else ",")
    return marks.pop() if len(marks) == 1 else ""


def to_number(text: str, decimal: str = "") -> int | float | None:
    """The number that a cell spells, or None. With no known decimal mark, `1,234` is None."""
    if text[:1].isalpha() and text not in ("inf", "Infinity"):
        return None
    if _WHOLE.fullmatch(text):
        return int(text)
    if _PLAIN.fullmatch(text):
        return None if decimal == "," and _TWO_READINGS.fullmatch(text) else float(text)
    if text != (tidy := text.strip().replace("−", "-")):
        return to_number(tidy, decimal)
    point, comma = _WITH_POINT.fullmatch(text), _WITH_COMMA.fullmatch(text)
    if point and comma and "," in text:
        point, comma = (point, None) if decimal == "." else (None, comma) if decimal else (None, None)
    if point:
        return to_number(re.sub(f",|{_THOUSANDS}", "", text))
    if comma and "," in text:
        return float(re.sub(rf"\.|{_THOUSANDS}", "", text).replace(",", "."))
    return None


def field_name(
    wanted: str, key: str, taken: Container[str], notes: list[str], kind: Kind | None = None
) -> str:
    """The name under which a key is stored. A note tells the user if that is not the key."""
    if (name := free_name(wanted, taken, kind)) != key:
        notes.append(f'"{key}" is stored as "{name}": its own name means something else here')
    return name


def read_column(key: str, values: list[Any], stated: str | None, dialect: Dialect) -> Column:
    """Choose a kind for a whole column and convert it. `stated` is the type that the user gave, if any."""
    if (column := _read_plain_column(values, stated, dialect)) is not None:
        return column
    mark = decimal_mark({value for value in values if isinstance(value, str)})
    dialect = dialect._replace(decimal=mark or dialect.decimal)
    kind, values = (FIELD_TYPES[stated], values) if stated else _infer(key, values, dialect)
    convert, column = Field(key, kind, dialect, stated == "float?").convert, Column(kind, [], {})
    for row, value in enumerate(values):
        try:
            column.values.append(convert(value))
        except Fault as fault:
            column.values.append(math.nan)
            column.faults[row] = fault.with_traceback(None)
    return column


def _read_plain_column(values: list[Any], stated: str | None, dialect: Dialect) -> Column | None:
    """A fast path for columns with nothing missing or odd, which makes no Python call for each value."""
    types = set(map(type, values))
    numbers = values
    if types == {str}:
        text = "\n".join(values)
        if stated == "text" or (
            stated is None and (not dialect.text_cells or _ZERO_PADDED_LINE.search(text))
        ):
            return Column(Kind.TEXT, values, {}) if clean(text) == text and all(values) else None
        if not _ONLY_NUMBERS.fullmatch(text) or (dialect.decimal == "," and "." in text):
            return None
        try:
            numbers = list(map(int if stated == "int" else float, values))
        except ValueError:
            return None
        types = {type(numbers[0])}
    if types == {int} and (stated == "int" or (stated is None and not dialect.whole_numbers_are_floats)):
        return Column(Kind.INT, numbers, {}) if min(numbers) in _INT64 and max(numbers) in _INT64 else None
    if types and types <= {int, float} and stated in (None, "float", "float?"):
        limit = 1 << 24 if dialect.whole_numbers_are_floats and stated is None else 3.4e38
        if -limit <= min(numbers) and max(numbers) <= limit and not math.isnan(sum(numbers)):
            return Column(Kind.FLOAT, list(map(float, numbers)), {})
    return None


def _kind_of(types: set[type], has_gaps: bool = False) -> Kind:
    if types == {int, float}:
        return Kind.FLOAT
    if len(types) != 1 or (types == {bool} and has_gaps):
        return Kind.VALUE
    return _SCALARS.get(next(iter(types)), Kind.VALUE)


def _infer(key: str, values: list[Any], dialect: Dialect) -> tuple[Kind, list[Any]]:
    """The kind that a column's values suggest, and the values to convert to it."""
    gaps_as_none: list[Any] = [None if is_missing(value) else value for value in values]
    types = set(map(type, gaps_as_none)) - {type(None)}
    are_cells = dialect.text_cells and types == {str}
    if are_cells and all(cell is None or cell.lower() in _TRUTH for cell in gaps_as_none):
        types, gaps_as_none = {bool}, [cell and _TRUTH[cell.lower()] for cell in gaps_as_none]
    if not types <= {int, float, str}:
        return _kind_of(types, None in gaps_as_none), gaps_as_none if types == {bool} else values
    if types <= {str} and not are_cells:
        return Kind.TEXT, gaps_as_none if dialect.text_cells else values
    read = {value: _read_number(value, dialect.decimal) for value in set(values) if isinstance(value, str)}
    numbers = [read.get(value, value) for value in gaps_as_none]
    is_padded = any(map(_ZERO_PADDED.fullmatch, read))
    if (is_padded and are_cells) or (is_id_name(key) and (is_padded or str in map(type, numbers))):
        return Kind.TEXT, gaps_as_none if are_cells else values
    # A few words among numbers are mistakes to report. A few numbers among words are words.
    words = sum(isinstance(number, str) and not _TWO_READINGS.fullmatch(number) for number in numbers)
    if 2 * words >= len(numbers) - numbers.count(None):
        return Kind.TEXT, gaps_as_none
    if dialect.numbers_may_be_missing and None in numbers:
        return Kind.VALUE, numbers
    return _kind_of_numbers([n for n in numbers if isinstance(n, int | float)], dialect), gaps_as_none


def _kind_of_numbers(numbers: list[Any], dialect: Dialect) -> Kind:
    kind = Kind.INT if set(map(type, numbers)) == {int} else Kind.FLOAT
    if kind is Kind.INT and (min(numbers) not in _INT64 or max(numbers) not in _INT64):
        return Kind.TEXT
    if not dialect.whole_numbers_are_floats:
        return kind
    large = [number for number in numbers if abs(number) > 1 << 24]  # float32 holds every smaller integer
    if kind is Kind.FLOAT:  # pandas and spreadsheets save whole numbers as 16777217.0.
        large = [n for n in large if abs(n) < 1 << 53 and float(np.float32(n)) != n]
    return Kind.INT if large and not any(number % 1 for number in numbers) else Kind.FLOAT


def _read_number(value: Any, decimal: str) -> Any:
    """The value as a number, None if it is missing, or unchanged if it is no number."""
    if not isinstance(value, str):
        return value if value == value else None
    number = to_number(value, decimal)
    return number if number is not None or value.strip().lower() in _NO_VALUE else value


def clean(text: str) -> str:
    """Escape lone surrogates, which file names and JSON may hold and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _to_text(value: Any) -> str | None:
    if isinstance(value, str):
        return clean(value)
    return None if is_missing(value) else json.dumps(storable(value), ensure_ascii=False, default=str)


def storable(value: Any) -> Any:
    """A value that msgpack can hold."""
    if isinstance(value, str):
        return clean(value)
    if value is None or isinstance(value, float | bytes):
        return value
    if isinstance(value, int):
        return value if value in _INT64 else str(value)
    if isinstance(value, list | tuple):
        return [storable(item) for item in value]
    if isinstance(value, dict):
        return {clean(str(key)): storable(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return storable(value.tolist())
    return clean(str(value))
