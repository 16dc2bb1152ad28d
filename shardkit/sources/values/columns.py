"""Gives a column of values one kind and converts each value to it, never taking a word for a number."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from shardkit.fields.kinds import Kind
from shardkit.sources.files.spool import Spooled
from shardkit.sources.files.text import Fault, shown

# "keep" leaves the kind to the values. As any type does, it stops a key being read as a label, a box or a mask.
FIELD_TYPES = ("int", "float", "float?", "text", "bool", "value", "array", "keep")
PER_OBJECT = {Kind.INT: Kind.OBJECT_INT, Kind.FLOAT: Kind.OBJECT_FLOAT}  # Other kinds give OBJECT_VALUE.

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
_TO_ASCII = str.maketrans("−－＋．０１２３４５６７８９", "--+.0123456789")
_ID_NAME = re.compile(r"(?i:(?:.*[_ .-])?(?:id|uid|code|name|key|caption|text))|.*[a-z]I[dD]")
_INT64 = range(-(1 << 63), 1 << 63)


class Notation(NamedTuple):
    """What a kind of file can say about its numbers. The defaults are those of JSON and Python."""

    text_cells: bool = False  # every value is text, as in CSV, and may spell a number
    whole_numbers_are_floats: bool = False  # 1 and 1.0 are not told apart, so both load as floats
    decimal: str = ""  # the decimal mark, where the file shows it
    numbers_may_be_missing: bool = False  # a labelling tool's optional key is then a list with None in it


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
    if text != (tidy := text.strip().translate(_TO_ASCII)):
        return to_number(tidy, decimal)
    point, comma = _WITH_POINT.fullmatch(text), _WITH_COMMA.fullmatch(text)
    if point and comma and "," in text:
        point, comma = (point, None) if decimal == "." else (None, comma) if decimal else (None, None)
    if point:
        return to_number(re.sub(f",|{_THOUSANDS}", "", text))
    if comma and "," in text:
        return float(re.sub(rf"\.|{_THOUSANDS}", "", text).replace(",", "."))
    return None


def read_column(key: str, values: list[Any], stated: str | None, notation: Notation) -> Column:
    """Choose a kind for a whole column and convert it. `stated` is the type that the user gave, if any."""
    stated = None if stated == "keep" else stated
    if (column := _read_plain_column(values, stated, notation)) is not None:
        return column
    mark = decimal_mark({value for value in values if isinstance(value, str)})
    notation = notation._replace(decimal=mark or notation.decimal)
    kind, values = (Kind(stated.removesuffix("?")), values) if stated else _infer(key, values, notation)
    column = Column(kind, [], {})
    for row, value in enumerate(values):
        try:
            column.values.append(_convert(key, value, kind, notation.decimal, stated == "float?"))
        except Fault as fault:
            column.values.append(math.nan)
            column.faults[row] = fault.with_traceback(None)
    return column


def _convert(key: str, value: Any, kind: Kind, decimal: str, missing_is_nan: bool) -> Any:
    """The value as a record holds it. Raises `Fault` if it is not of the kind."""
    if kind in (Kind.ARRAY, Kind.TENSOR):
        if value is not None and not _is_array(value):
            raise _wrong(key, f"{shown(value)}, not an array", "value")
        return value
    if kind in (Kind.TEXT, Kind.VALUE):
        return _to_text(value) if kind is Kind.TEXT else storable(value)
    if _is_array(value) and math.prod(value.shape) == 1:
        value = value.load().item()
    if kind is Kind.BOOL:
        if (truth := _STATED_TRUTH.get(str(value).strip().lower())) is None:
            raise _wrong(key, f"{shown(value)}, not true or false", "text")
        return truth
    if (number := read_number(value, decimal)) is None:
        if missing_is_nan:
            return math.nan
        raise _wrong(key, "missing" if is_missing(value) else shown(value), "float?", " to load it as NaN")
    if isinstance(number, str) and _TWO_READINGS.fullmatch(number):
        raise Fault(
            f"its {shown(key)} is {number}, which has two readings. Save the column with decimal points and "
            "no grouping."
        )
    if not isinstance(number, int | float):
        raise _wrong(key, f"{shown(value)}, not a number", "text")
    if kind is Kind.INT:
        if number % 1 or int(number) not in _INT64:
            raise _wrong(key, f"{shown(value)}, not a 64-bit whole number", "float")
        return int(number)
    if abs(number) > 3.4e38 and "inf" not in str(value).lower():
        raise _wrong(key, f"{shown(value)}, too large a number", "text")
    return float(number)


def _wrong(key: str, found: str, better: str, purpose: str = "") -> Fault:
    return Fault(
        f"its {shown(key)} is {found}. Fix it, or pass --field '{key}:{better}' (field_types=){purpose}."
    )


def _is_array(value: Any) -> bool:
    return isinstance(value, Spooled) and bool(value.dtype)


def _read_plain_column(values: list[Any], stated: str | None, notation: Notation) -> Column | None:
    """A fast path for columns with nothing missing or odd, which makes no Python call for each value."""
    types = set(map(type, values))
    numbers = values
    if types == {str}:
        text = "\n".join(values)
        if stated == "text" or (
            stated is None and (not notation.text_cells or _ZERO_PADDED_LINE.search(text))
        ):
            return Column(Kind.TEXT, values, {}) if clean(text) == text and all(values) else None
        if not _ONLY_NUMBERS.fullmatch(text) or (notation.decimal == "," and "." in text):
            return None
        try:
            numbers = list(map(int if stated == "int" else float, values))
        except ValueError:
            return None
        types = {type(numbers[0])}
    if types == {int} and (stated == "int" or (stated is None and not notation.whole_numbers_are_floats)):
        return Column(Kind.INT, numbers, {}) if min(numbers) in _INT64 and max(numbers) in _INT64 else None
    if types and types <= {int, float} and stated in (None, "float", "float?"):
        limit = 1 << 24 if notation.whole_numbers_are_floats and stated is None else 3.4e38
        if -limit <= min(numbers) and max(numbers) <= limit and not math.isnan(sum(numbers)):
            return Column(Kind.FLOAT, list(map(float, numbers)), {})
    return None


def _infer(key: str, values: list[Any], notation: Notation) -> tuple[Kind, list[Any]]:
    """The kind that a column's values suggest, and the values to convert to it."""
    gaps_as_none: list[Any] = [None if is_missing(value) else value for value in values]
    types = set(map(type, gaps_as_none)) - {type(None)}
    are_cells = notation.text_cells and types == {str}
    if are_cells and all(cell is None or cell.lower() in _TRUTH for cell in gaps_as_none):
        types, gaps_as_none = {bool}, [cell and _TRUTH[cell.lower()] for cell in gaps_as_none]
    if not types <= {int, float, str}:
        has_gaps = None in gaps_as_none
        if types == {bool}:
            return Kind.VALUE if has_gaps else Kind.BOOL, gaps_as_none
        if not all(value is None or _is_array(value) for value in values):
            return Kind.VALUE, values
        is_ragged = has_gaps or len({(value.dtype, value.shape) for value in values}) > 1
        return Kind.ARRAY if is_ragged else Kind.TENSOR, values
    if types <= {str} and not are_cells:
        return Kind.TEXT, gaps_as_none if notation.text_cells else values
    read = {value: read_number(value, notation.decimal) for value in set(values) if isinstance(value, str)}
    numbers = [read.get(value, value) for value in gaps_as_none]
    is_padded = any(map(_ZERO_PADDED.fullmatch, read))
    if (is_padded and are_cells) or (is_id_name(key) and (is_padded or str in map(type, numbers))):
        return Kind.TEXT, gaps_as_none if are_cells else values
    # A few words among numbers are mistakes to report. A few numbers among words are words.
    words = sum(isinstance(number, str) and not _TWO_READINGS.fullmatch(number) for number in numbers)
    if 2 * words >= len(numbers) - numbers.count(None):
        return Kind.TEXT, gaps_as_none
    if notation.numbers_may_be_missing and None in numbers:
        return Kind.VALUE, numbers
    return _kind_of_numbers([n for n in numbers if isinstance(n, int | float)], notation), gaps_as_none


def _kind_of_numbers(numbers: list[Any], notation: Notation) -> Kind:
    kind = Kind.INT if set(map(type, numbers)) == {int} else Kind.FLOAT
    if kind is Kind.INT and (min(numbers) not in _INT64 or max(numbers) not in _INT64):
        return Kind.TEXT
    if not notation.whole_numbers_are_floats:
        return kind
    # Large whole numbers are ids or times, which pandas may save as 16777217.0.
    is_large = 1 << 24 < max(map(abs, numbers), default=0) < 1 << (63 if kind is Kind.INT else 53)
    return Kind.INT if is_large and not any(number % 1 for number in numbers) else Kind.FLOAT


def read_number(value: Any, decimal: str) -> Any:
    """The value as a number, None if it is missing, or unchanged if it is no number."""
    if not isinstance(value, str):
        return value if value == value else None
    number = to_number(value, decimal)
    return number if number is not None or value.strip().lower() in _NO_VALUE else value


def clean(text: str) -> str:
    """Escape lone surrogates, which file names and JSON may hold and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _to_text(value: Any) -> str | None:
    if isinstance(value, Spooled) and not value.dtype:
        value = value.load().decode(errors="backslashreplace")
    if isinstance(value, str):
        return clean(value)
    return None if is_missing(value) else json.dumps(storable(value), ensure_ascii=False, default=str)


def storable(value: Any) -> Any:
    """A value that msgpack can hold."""
    if isinstance(value, str):
        return clean(value)
    if _is_array(value):
        return list(value)
    if value is None or isinstance(value, float | bytes | Spooled):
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
