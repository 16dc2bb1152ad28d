"""Checks and parses the kinds of option that many functions take."""

import operator
import re
from collections.abc import Collection
from numbers import Real
from typing import Any

from shardkit.errors import OptionError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


def whole_number(option: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise OptionError(f"{option} must be a whole number, not {value!r}.")
    if (least is not None and number < least) or (most is not None and number > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise OptionError(f"{option} must be {bounds}, not {number}.")
    return number


def one_of(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{option} is {value!r}. Use one of {', '.join(choices)}.")


def parse_bytes(name: str, value: object) -> int:
    """A positive number, or text such as "256MB" or "1.5 GiB"."""
    count = 0
    if isinstance(value, Real) and not isinstance(value, bool) and not value <= 0 and value < 1e30:
        count = int(float(value))
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        power = " kmgt".index((match[2] or " ").lower())
        count = round(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if count < 1:
        raise OptionError(f'{name} must be a number of bytes or a size such as "256MB", not {value!r}.')
    return count
