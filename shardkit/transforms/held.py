"""Finds the steps that a user's own object holds, and swaps them in a copy of it."""

import copy
import dis
import functools
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchvision import transforms as classic
from torchvision.transforms import v2

from shardkit.nested import items_of, rebuilt

_DEEPEST = 5
_MOST_ITEMS = 256  # A longer list or dict is data, and not a list of steps.
_LIBRARIES = ("torchvision", "albumentations", "albucore", "numpy", "PIL", "builtins", "transformers")
_OPAQUE = {*_LIBRARIES, "torch"} - {"torchvision"}  # Its containers and Lambda hold the user's steps.
_MODULE_LISTS = (torch.nn.ModuleList, torch.nn.ModuleDict)


def is_torchvision(value: Any) -> bool:
    """Whether this is one of torchvision's steps or pipelines, with no class of the user's over it."""
    if type(value) is torch.nn.Sequential:
        return bool(len(value)) and all(map(is_torchvision, value))
    ours = type(value).__module__.startswith(classic.__name__) and callable(value)
    return ours and type(value) not in (classic.Lambda, v2.Lambda)


def swapped(value: Any, swap: Callable[[Any], Any]) -> Any:
    """A copy in which `swap` has replaced what it wants to, or the value itself if that is nothing.

    An object that is reached in two ways, as by an attribute and by a lambda in a pipeline, becomes two objects in the
    copy. If a call may set attributes, only one of those would change, so then nothing is swapped.
    """
    inside = {id(item) for pipeline in reachable(value, is_torchvision) for item in _around(pipeline)}
    copied: list[Any] = []

    def visit(value: Any, depth: int) -> Any:
        if depth and (replacement := swap(value)) is not value:
            return replacement
        if depth > _DEEPEST:
            return value
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
            old = items_of(value)
            # A pipeline's own list of steps stays its own, since the class may change it.
            new = old if type(value) is list and id(value) in inside else [visit(x, depth + 1) for x in old]
            return value if all(a is b for a, b in zip(old, new)) else rebuilt(value, new)
        if isinstance(value, types.MethodType):
            owner = visit(value.__self__, depth + 1)
            return value if owner is value.__self__ else types.MethodType(value.__func__, owner)
        if not _is_users(value) or (attributes := visit(vars(value), depth + 1)) is vars(value):
            return value
        copied.append(value)
        vars(changed := copy.copy(value)).update(attributes)
        return changed

    result, ids = visit(value, 0), set(map(id, copied))
    parted = len(ids) < len(copied) or not ids.isdisjoint(inside)
    return value if parted and any(_sets_attributes(type(owner)) for owner in copied) else result


class Settings:
    """The attributes of a pipeline and of torchvision's steps in it, as they are now."""

    def __init__(self, pipeline: Any) -> None:
        holders = [vars(item) for item in _around(pipeline) if is_torchvision(item)]
        self._live = holders + [value for held in holders for value in held.values() if type(value) is list]
        self._then = [copy.copy(item) for item in self._live]

    def have_changed(self) -> bool:
        try:
            return self._live != self._then
        except (RuntimeError, ValueError):  # A tensor or an array was replaced.
            return True


def reachable(value: Any, wanted: Callable[[Any], bool]) -> list[Any]:
    """The wanted objects that a step refers to: in its attributes, and in its functions' closures and globals."""
    return list(filter(wanted, _around(value, wanted)))


def _around(value: Any, stops: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """The value and all that it refers to, but for what lies behind a stop."""
    seen: dict[int, Any] = {}
    level = [value]
    for _ in range(2 * _DEEPEST):
        fresh = {id(item): item for item in level if id(item) not in seen}
        seen.update(fresh)
        yield from fresh.values()
        level = [inner for item in fresh.values() if not stops(item) for inner in _references(item)]


def _references(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        yield from items_of(value) if len(value) <= _MOST_ITEMS else ()
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, types.FunctionType):
        yield from (value.__defaults__, value.__kwdefaults__)
        for cell in value.__closure__ or ():
            yield from _contents(cell)
        names = list(_names(value.__code__))
        for used in map(value.__globals__.get, names):
            yield from map(vars(used).get, names) if isinstance(used, types.ModuleType) else (used,)
    elif isinstance(value, torch.nn.Module) or _library_of(type(value)) not in _OPAQUE:
        slots = gc.get_referents(value) if hasattr(value, "__slots__") else ()
        yield from (*getattr(value, "__dict__", {}).values(), *slots)
        for kind in type(value).__mro__:
            if _library_of(kind) not in (*_LIBRARIES, "torch"):
                yield from vars(kind).values()


def _library_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # The variable has no value yet.
        return []


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # a comprehension or an inner function
            yield from _names(constant)


def _sets_attributes(kind: type) -> bool:
    """Whether a call of such an object runs a method of the user's that sets an attribute of anything."""
    names = ["__call__", "forward"]
    for name in names:
        for base in kind.__mro__:
            code = getattr(vars(base).get(name), "__code__", None)
            if code and _library_of(base) not in (*_LIBRARIES, "torch"):
                if "setattr" in code.co_names or any(op.opname == "STORE_ATTR" for op in dis.Bytecode(code)):
                    return True
                names += set(_names(code)).difference(names)
    return False


def _is_users(value: Any) -> bool:
    """Whether an object's attributes are worth a look."""
    library = _library_of(type(value))
    if library == "torch":
        return isinstance(value, _MODULE_LISTS)
    return library not in _LIBRARIES and isinstance(getattr(value, "__dict__", None), dict)
