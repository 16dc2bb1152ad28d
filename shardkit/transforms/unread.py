"""A sample whose instance masks are drawn only if `sample_transform` reads them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils import _pytree


@dataclass(frozen=True)
class Unread:
    """Stands for a value that nothing has asked for."""

    read: Callable[[], Any]


def _after_reading(name: str) -> Callable[..., Any]:
    def method(self: "LazySample", *args: Any) -> Any:
        return getattr(dict, name)(self.read(*self), *args)

    return method


class LazySample(dict[str, Any]):
    """A dict that replaces an `Unread` with its value before anything can see it."""

    def read(self, *names: str) -> "LazySample":
        for name in names:
            if type(value := dict.get(self, name)) is Unread:
                self[name] = value.read()
        return self

    def __getitem__(self, name: str) -> Any:
        return dict.__getitem__(self.read(name), name)

    def get(self, name: str, default: Any = None) -> Any:
        return dict.get(self.read(name), name, default)

    def pop(self, name: str, *default: Any) -> Any:
        return dict.pop(self.read(name), name, *default)

    def setdefault(self, name: str, default: Any = None) -> Any:
        return dict.setdefault(self.read(name), name, default)

    def copy(self) -> "LazySample":
        return LazySample(dict.items(self))

    def __iter__(self) -> Iterator[str]:
        """Without this, `dict(sample)`, `|` and `**` would copy the values past `__getitem__`."""
        return dict.__iter__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    items, values, popitem = map(_after_reading, ("items", "values", "popitem"))
    __repr__ = _after_reading("__repr__")


def as_it_stands(sample: Any) -> Any:
    """A mapping's items, with whatever is unread left so."""
    return dict.items(sample) if type(sample) is LazySample else sample.items()


# v2 steps look for images only in the containers that torch knows by their exact type.
_pytree.register_pytree_node(
    LazySample,
    lambda sample: (list(sample.values()), list(sample)),
    lambda values, names: dict(zip(names, values)),
)
