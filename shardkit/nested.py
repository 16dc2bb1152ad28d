"""Walks the lists, tuples and dicts that a user's transform may return."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

CONTAINERS = (list, tuple, Mapping)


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


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, CONTAINERS):
        for item in items_of(value):
            yield from leaves(item)
    else:
        yield value
