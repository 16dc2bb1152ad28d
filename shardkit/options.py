"""The checks that many options share."""

import operator
from collections.abc import Collection
from typing import Any

from shardkit.errors import OptionError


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
