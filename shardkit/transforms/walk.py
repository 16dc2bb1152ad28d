"""Finds what a transform can reach: its attributes and closures, and the globals that its code names."""

import array
import collections
import contextlib
import ctypes
import dataclasses
import dis
import functools
import gc
import logging
import marshal
import random
import sys
import types
from collections.abc import Iterator
from multiprocessing import synchronize
from typing import Any

import numpy as np
import torch
import xxhash

# Their objects' attributes are walked, and their code is not.
_LIBRARIES = {
    *("torch", "torchvision", "numpy", "PIL", "albumentations", "albucore", "timm", "transformers", "cv2"),
    *("shardkit", "pandas", "pyarrow", "scipy", *sys.stdlib_module_names),
}
_ATOMS = (int, float, complex, str, bytes, type(None))
_PLAIN = {*_ATOMS, bool}
_LONGEST = 4096  # A larger container holds data, not steps.
_MOST = 100_000
_MOST_BYTES = 256 << 20  # Of a larger array, only some values are compared.
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
# `multiprocessing`'s Value and Array hold ctypes' own.
_BUFFERS = (bytearray, array.array, ctypes._SimpleCData, ctypes.Array, ctypes.Structure)
GENERATORS = (
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    torch.Generator,
)


def reachable(*roots: Any) -> Iterator[Any]:
    """Each object once, code objects included. It calls no code of theirs, so a placeholder cannot raise."""
    seen: dict[int, Any] = {}
    waiting = list(roots)[::-1]
    while waiting and len(seen) < _MOST:
        value = waiting.pop()
        if not issubclass(type(value), _ATOMS) and id(value) not in seen:
            seen[id(value)] = value
            yield value
            waiting += reversed(parts_of(value))


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    digest: int
    # The digest holds their addresses, which a new object must not get.
    parts: list[Any] = dataclasses.field(compare=False, repr=False)
    # Those that steps share with the script. A worker must not be killed while it holds one.
    locks: list[Any] = dataclasses.field(compare=False, repr=False)


def fingerprint(*roots: Any) -> Fingerprint:
    """It changes if anything that can be reached does, but for the state of generators."""
    digest, kept, locks = xxhash.xxh3_128(), [], []
    for value in reachable(*roots):
        kept.append(parts := parts_of(value))
        digest.update(marshal.dumps([part if type(part) in _PLAIN else id(part) for part in parts], 2))
        with contextlib.suppress(Exception):  # What cannot be read is passed over.
            digest.update(_bulk(value))
        if issubclass(type(value), synchronize.Lock | synchronize.RLock):
            locks.append(value)
    return Fingerprint(digest.intdigest(), kept, locks)


def _bulk(value: Any) -> Any:
    """The bytes of data that is too large to walk, or is not kept in Python's objects."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        if not value.is_cpu or value.dtype is torch.bfloat16:
            return b"%d" % value._version
        value, kind = value.detach().numpy(), np.ndarray
    elif issubclass(kind, _BUFFERS):
        value, kind = np.frombuffer(value, np.uint8), np.ndarray
    if issubclass(kind, np.ndarray) and not issubclass(kind, np.memmap):
        return (
            value.flat[::1024].tobytes()
            if value.nbytes > _MOST_BYTES
            else np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        )
    if kind is synchronize.Event:  # `is_set` would wait for a lock.
        return b"%d" % value._flag._semlock._is_zero()
    if issubclass(kind, _CONTAINERS) and len(value) > _LONGEST:
        items = [*value, *value.values()] if issubclass(kind, dict) else list(value)
        with contextlib.suppress(ValueError):
            return marshal.dumps(items, 2)
        return marshal.dumps(list(map(id, items)), 2)
    return b""


def parts_of(value: Any) -> list[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        return _named_by(value)
    if kind is types.CodeType:
        return [constant for constant in value.co_consts if type(constant) is types.CodeType]
    if kind is types.MethodType:
        return [value.__self__, value.__func__]
    if kind is types.BuiltinMethodType:
        return [value.__self__]
    if kind is types.MappingProxyType:
        return gc.get_referents(value)
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind in (staticmethod, classmethod, property):
        return [value.fget if kind is property else value.__func__]
    if issubclass(kind, type):
        return (
            []
            if _is_library(type.__getattribute__(value, "__module__"))
            else [*vars(value).values(), *value.__bases__]
        )
    if issubclass(kind, (types.ModuleType, logging.Logger, *GENERATORS)):
        return []
    if str(kind.__module__).startswith("shardkit.loader"):
        return []
    parts = [kind, *_attributes(value)]
    for module in [part for part in parts if type(part) is types.ModuleType]:  # as in `self.config.SIZE`
        settings = {} if _is_library(module.__name__) else vars(module)
        parts += [own for name, own in settings.items() if not name.startswith("_") and not callable(own)]
    for container in _CONTAINERS:
        if issubclass(kind, container) and container.__len__(value) <= _LONGEST:
            parts += (
                [*dict.keys(value), *dict.values(value)] if container is dict else container.__iter__(value)
            )
    return parts


def _attributes(value: Any) -> list[Any]:
    found = []
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(member) is types.MemberDescriptorType and not name.startswith("__"):
                try:
                    found.append(member.__get__(value))
                except AttributeError:
                    continue
    try:
        return [*found, *object.__getattribute__(value, "__dict__").values()]
    except Exception:  # It has none, or is a proxy that refuses.
        return found


def _named_by(function: types.FunctionType) -> list[Any]:
    parts = [
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
        *vars(function).values(),
    ]
    for cell in function.__closure__ or ():
        try:
            parts.append(cell.cell_contents)
        except ValueError:  # It has not been assigned yet.
            continue
    if _is_library(function.__globals__.get("__name__")):
        return parts
    names, global_names, imported = _names_in(function.__code__)
    # Such imports lead through the whole of a large package.
    if "-packages" in function.__code__.co_filename:
        imported = []
    parts += [
        function.__code__,
        *(function.__globals__[name] for name in global_names if name in function.__globals__),
        *(sys.modules[name] for name in imported if name in sys.modules and not _is_library(name)),
    ]
    modules: set[int] = set()
    for part in parts:  # It grows, to reach `package.module.NAME`.
        if issubclass(type(part), types.ModuleType) and id(part) not in modules:
            modules.add(id(part))
            own = object.__getattribute__(part, "__dict__")
            parts += [] if _is_library(own.get("__name__")) else [own[name] for name in names if name in own]
    return parts


@functools.lru_cache(maxsize=1 << 15)
def _names_in(function: types.CodeType) -> tuple[list[str], list[str], list[str]]:
    """All names, those of globals, and those of imports. `image.size` must not name the script's own `size`."""
    codes = list(reachable(function))
    steps = [step for code in codes for step in dis.get_instructions(code)]
    return (
        list(dict.fromkeys(name for code in codes for name in code.co_names)),
        list(dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))),
        list(dict.fromkeys(step.argval for step in steps if step.opname == "IMPORT_NAME")),
    )


def _is_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES
