"""Give a column of raw values one kind, without turning anything into a number that was not one."""

import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from shardkit.fields.kinds import Kind
from shardkit.sources.files.text import shown

FIELD_TYPES = ("int", "float", "float?", "text", "bool", "value")

_NO_VALUE = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "–", "—", "?", "\\n"))
_TRUTH = {"true": True, "false": False}
_STATED_TRUTH = _TRUTH | {"1": True, "0": False, "yes": True, "no": False, "1.0": True, "0.0": False}
_WHOLE = re.compile(r"[+-]?[0-9]{1,300}")
_PLAIN = re.compile(r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|inf|Infinity)")
_PADDED = re.compile(r"0[0-9]+")
_PADDED_LINE = re.compile(r"^0[0-9]+$", re.MULTILINE)
_ONLY_NUMBERS = re.compile(r"[-+0-9.eE\n]*")
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")  # 1,234 and 1.234 each have two readings
_GROUP = "[ '’\u00a0\u202f]"
_POINT = re.compile(rf"[+-]?[1-9][0-9]{{0,2}}(?:(?:,|{_GROUP})[0-9]{{3}})+(?:\.[0-9]*)?")
_COMMA = re.compile(
    rf"[+-]?(?:[0-9]*,[0-9]+(?:[eE][+-]?[0-9]+)?|[1-9][0-9]{{0,2}}(?:(?:\.|{_GROUP})[0-9]{{3}})+(?:,[0-9]+)?)"
)
_ID_NAME = re.compile(r"(?i:(?:.*[_ .-])?(?:id|uid|code|name|key|caption|text))|.*[a-z]I[dD]")
_INT64 = range(-(1 << 63), 1 << 63)


class Dialect(NamedTuple):
    """How a source spells its values."""

    cells: bool = False  # the values of a table are all text, and may stand for numbers
    table: bool = False  # whole numbers load as float32 too
    decimal: str = ""  # the decimal mark, where the file shows it
    strict: bool = True  # a missing number is a fault; otherwise the column becomes a list with None in it


class Column(NamedTuple):
    kind: Kind
    values: list[Any]
    faults: dict[int, str]  # by row


def is_missing(value: Any) -> bool:
    return value is None or value != value or value == ""


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name))


def decimal_mark(cells: Iterable[str]) -> str:
    """The decimal mark that these cells prove: "," or ".", or "" for neither or both."""
    marks = set()
    for cell in cells:
        if ("," in cell or "." in cell) and cell[-1].isdigit() and not _EITHER.fullmatch(cell):
            point, comma = _PLAIN.fullmatch(cell) or _POINT.fullmatch(cell), _COMMA.fullmatch(cell)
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
        return None if decimal == "," and _EITHER.fullmatch(text) else float(text)
    if text != (tidy := text.strip().replace("−", "-")):
        return to_number(tidy, decimal)
    point, comma = _POINT.fullmatch(text), _COMMA.fullmatch(text)
    if point and comma and "," in text:
        point, comma = (point, None) if decimal == "." else (None, comma) if decimal else (None, None)
    if point:
        return to_number(re.sub(f",|{_GROUP}", "", text))
    if comma and "," in text:
        return float(re.sub(rf"\.|{_GROUP}", "", text).replace(",", "."))
    return None


def settle(name: str, values: list[Any], stated: str | None, dialect: Dialect) -> Column:
    """`stated` is the type that the user gave, if any."""
    if (column := _all_at_once(values, stated, dialect)) is not None:
        return column
    if stated == "text":
        return _each(Kind.TEXT, values, _to_text)
    if stated == "value":
        return _each(Kind.VALUE, values, storable)
    if stated == "bool":
        truths = [_STATED_TRUTH.get(str(value).strip().lower()) for value in values]
        cause = "{} is {}, not true or false. Fix it, or pass --field {}:text."
        faults = {i: cause.format(name, shown(values[i]), name) for i, v in enumerate(truths) if v is None}
        return Column(Kind.BOOL, truths, faults)
    if stated:
        return _numbers(name, values, _parsed(values, dialect), stated, dialect)

    types = {type(value) for value in values if not is_missing(value)}
    if types == {str} and dialect.cells:
        return _from_cells(name, values, dialect)
    if types == {bool}:
        return _truths([None if is_missing(value) else value for value in values])
    if types <= {str}:
        return _each(Kind.TEXT, values, lambda v: None if dialect.cells and v == "" else _to_text(v))
    if types <= {int, float, str}:
        numbers = _parsed(values, dialect)
        if not any(
            isinstance(n, str) or (isinstance(v, str) and _PADDED.fullmatch(v))
            for n, v in zip(numbers, values)
        ):
            return _numbers(name, values, numbers, None, dialect)
        return (
            _each(Kind.TEXT, values, _to_text) if is_id_name(name) else _mixed(name, values, numbers, dialect)
        )
    return _each(Kind.VALUE, values, storable)


def _all_at_once(values: list[Any], stated: str | None, dialect: Dialect) -> Column | None:
    """The usual columns, with nothing missing and nothing odd, without a Python call for each value."""
    types = set(map(type, values))
    numbers = values
    if types == {str}:
        text = "\n".join(values)
        if stated == "text" or (stated is None and (not dialect.cells or _PADDED_LINE.search(text))):
            return Column(Kind.TEXT, values, {}) if clean(text) == text and all(values) else None
        if not _ONLY_NUMBERS.fullmatch(text) or (dialect.decimal == "," and "." in text):
            return None
        try:
            numbers = list(map(int if stated == "int" else float, values))
        except ValueError:
            return None
        types = {type(numbers[0])}
    if types == {int} and (stated == "int" or (stated is None and not dialect.table)):
        return Column(Kind.INT, numbers, {}) if min(numbers) in _INT64 and max(numbers) in _INT64 else None
    if types and types <= {int, float} and stated in (None, "float", "float?"):
        limit = 1 << 24 if dialect.table and stated is None else 3.4e38
        if -limit <= min(numbers) and max(numbers) <= limit and not math.isnan(sum(numbers)):
            return Column(Kind.FLOAT, list(map(float, numbers)), {})
    return None


def _each(kind: Kind, values: list[Any], convert: Callable[[Any], Any]) -> Column:
    return Column(kind, [convert(value) for value in values], {})


def _truths(values: list[bool | None]) -> Column:
    return Column(Kind.VALUE if None in values else Kind.BOOL, values, {})


def _from_cells(name: str, values: list[Any], dialect: Dialect) -> Column:
    distinct = {value for value in values if not is_missing(value)}
    if all(cell.lower() in _TRUTH for cell in distinct):
        return _truths([None if is_missing(value) else _TRUTH[value.lower()] for value in values])
    if any(map(_PADDED.fullmatch, distinct)):
        return _each(Kind.TEXT, values, lambda value: _to_text(value) or None)
    numbers = _parsed(values, dialect)
    if all(number is None for number in numbers) or (is_id_name(name) and str in set(map(type, numbers))):
        return _each(Kind.TEXT, values, lambda value: _to_text(value) or None)
    return _mixed(name, values, numbers, dialect)


def _mixed(name: str, values: list[Any], numbers: list[Any], dialect: Dialect) -> Column:
    """A few words among numbers are mistakes; a few numbers among words are words."""
    words = sum(isinstance(number, str) and not _EITHER.fullmatch(number) for number in numbers)
    if 2 * words < len(numbers) - numbers.count(None):
        return _numbers(name, values, numbers, None, dialect)
    return _each(Kind.TEXT, values, lambda value: _to_text(value) or None)


def _parsed(values: list[Any], dialect: Dialect) -> list[Any]:
    """Each value as a number, as None where it is missing, or as it was."""
    cells: dict[str, Any] = dict.fromkeys(value for value in values if isinstance(value, str))
    decimal = decimal_mark(cells) or dialect.decimal
    for cell in cells:
        number = to_number(cell, decimal)
        cells[cell] = number if number is not None or cell.strip().lower() in _NO_VALUE else cell
    return [cells[v] if isinstance(v, str) else v if v == v else None for v in values]


def _numbers(
    name: str, values: list[Any], numbers: list[Any], stated: str | None, dialect: Dialect
) -> Column:
    whole = [number for number in numbers if type(number) is int]
    integer = stated == "int"
    if stated is None:
        if not dialect.strict and None in numbers:
            return _each(Kind.VALUE, numbers, storable)
        if whole and float not in set(map(type, numbers)):
            if min(whole) not in _INT64 or max(whole) not in _INT64:
                return _each(Kind.TEXT, values, lambda value: _to_text(value) or None)
            integer = not dialect.table or max(map(abs, whole)) > 1 << 24
        elif dialect.table:  # pandas and spreadsheets save whole numbers as 16777217.0
            floats = [number for number in numbers if isinstance(number, int | float)]
            large = [number for number in floats if 1 << 24 < abs(number) < 1 << 53]
            integer = any(float(np.float32(n)) != n for n in large) and not any(n % 1 for n in floats)
    faults = {}
    result: list[Any] = []
    for row, number in enumerate(numbers):
        cause = None
        if number is None:
            number = math.nan
            if stated != "float?":
                found = "has no value" if is_missing(values[row]) else f"is {shown(values[row])}"
                cause = f"{found}. Fill it in, or pass --field '{name}:float?' to load it as NaN."
        elif isinstance(number, str) and _EITHER.fullmatch(number):
            cause = (
                f"is {number}, which has two readings. Save the column with decimal points and no grouping."
            )
        elif not isinstance(number, int | float):
            cause = f"is {shown(number)}, not a number. Fix it, or pass --field '{name}:text'."
        elif integer:
            if number % 1 or int(number) not in _INT64:
                cause = f"is {shown(values[row])}, not a 64-bit whole number. Pass --field '{name}:float'."
            else:
                number = int(number)
        elif abs(number) > 3.4e38 and not (isinstance(number, float) and "inf" in str(values[row]).lower()):
            cause = f"is {shown(values[row])}, too large for float32. Fix it, or pass --field '{name}:text'."
        else:
            number = float(number)
        if cause:
            faults[row] = f"{shown(name)} {cause}"
        result.append(number)
    return Column(Kind.INT if integer else Kind.FLOAT, result, faults)


def clean(text: str) -> str:
    """Text that UTF-8 can hold: a file name or a JSON escape may have half a character in it."""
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
