"""Walks nested lists, tuples and dicts, such as a user's transform may return."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

CONTAINERS = (list, tuple, Mapping)
MAX_DEPTH = 64  # of a value that is written or loaded


def items_of(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, Mapping) else container)


def rebuilt(container: Any, items: list[Any]) -> Any:
    """A container of the same type and keys, with these items. A type that cannot be made becomes plain."""
    plain = dict(zip(container, items)) if isinstance(container, Mapping) else items
    with contextlib.suppress(TypeError):
        return getattr(container, "_make", type(container))(plain)
    return plain


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, CONTAINERS):
        return function(value)
    return rebuilt(value, [map_leaves(function, item) for item in items_of(value)])


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (containers := [item for item in level if isinstance(item, list | dict)]):
            return False
        level = [item for container in containers for item in items_of(container)]
    return True


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, CONTAINERS):
        for item in items_of(value):
            yield from leaves(item)
    else:
        yield value
