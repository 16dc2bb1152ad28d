"""Walks nested lists, tuples and dicts, such as a user's transform may return."""

import contextlib
import functools
import itertools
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
    if not _is_container(type(value)):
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
    if not _is_container(type(value)):
        return iter((value,))
    return itertools.chain.from_iterable(map(leaves, items_of(value)))


# `isinstance` is slow with an abstract class, and this is asked several times a sample.
_is_container: Callable[[type], bool] = functools.lru_cache(256)(lambda kind: issubclass(kind, CONTAINERS))
