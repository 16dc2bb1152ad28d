"""A tensor that carries an image's record on from `ToTensor`.

It records conversions, arithmetic with numbers, crops, flips and erasing. Any other use is a look: it gets a real
tensor, and passes that use and all later ones on to it.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchvision import tv_tensors

from shardkit.device.levels import finished
from shardkit.images.program import Program
from shardkit.images.unconverted import Levels, Patch, Unconverted
from shardkit.images.view import Move, UpsideDown, View
from shardkit.transforms.recording import Function, Trail, active, divert, look, still, trail_of, with_trail
from shardkit.transforms.tables import converted, key_of

_ARITHMETIC = [
    name
    for verb in ("add", "sub", "mul", "div", "truediv", "true_divide", "neg", "clamp", "clip")
    for name in (verb, f"{verb}_", f"__{verb}__", f"__i{verb}__", f"__r{verb}__")
]
_CASTS = ("to", "type", "float", "double", "half", "bfloat16", "cpu")
# Other functions make a tv_tensors.Image a plain tensor.
_KEEP_TYPE = ("clone", "to", "detach", "requires_grad_")
_PROPERTIES = ("device", "is_cpu", "is_cuda", "requires_grad", "layout")
_WITHOUT_PIXELS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__, torch.is_floating_point),
}


class Cell:
    """The memory behind a tensor and its aliases: a record until it is looked at, and then a real tensor."""

    __slots__ = ("__weakref__", "base", "crops", "guard", "planar", "real", "record", "trail")

    def __init__(self, record: Unconverted | None, planar: bool, real: Tensor | None = None) -> None:
        self.record, self.planar, self.real = record, planar, real
        # A crop shares its memory with the tensor that it was cut from.
        self.base: tuple[Cell, tuple[slice, ...]] | None = None
        self.crops: list[weakref.ref[Cell]] = []
        self.trail: Trail | None = None
        self.guard: Tensor | None = None  # its values when unknown code first had them

    @property
    def live(self) -> Unconverted | None:
        """The record, unless something may have written to the memory."""
        return self.record if self.base is None or self.base[0].live else None

    @property
    def is_shared(self) -> bool:
        return self.base is not None or any(crop() for crop in self.crops)

    def looked(self) -> Tensor:
        if self.real is None:
            if self.base is not None:
                self.real = self.base[0].looked()[self.base[1]]
            elif (record := self.record) is not None:
                pixels = Unconverted(look(record.images), record.levels, record.patches, record.values)
                self.real = finished(pixels, self.planar)
            self.record = None
        assert self.real is not None
        return self.real

    def exposed(self) -> Tensor:
        real = self.looked()
        if self.base is not None:
            self.base[0].exposed()
        if self.trail is not None and self.guard is None and (run := active.run) and run.start:
            self.guard = real.detach().clone()
            if real.dtype is not torch.bfloat16:
                run.shown = self.guard.permute(1, 2, 0).numpy(), self.trail
        return real

    def is_intact(self) -> bool:
        own = self.guard is None or (self.real is not None and torch.equal(self.guard, self.real))
        return own and (self.base is None or self.base[0].is_intact())


class _PassesForPlain(type(Tensor)):  # type: ignore[misc]
    """v2 looks up kernels, fills and dtypes by a tensor's exact type, and users compare it too."""

    def __eq__(cls, other: object) -> bool:
        return cls.plain_type is getattr(other, "plain_type", other)

    def __hash__(cls) -> int:
        return hash(cls.plain_type)


class LazyTensor(Tensor, metaclass=_PassesForPlain):
    plain_type: type[Tensor] = Tensor
    _real: Tensor | None = None

    @functools.cached_property
    def cell(self) -> Cell:
        """Only reached for a real tensor that was given this type by `other.as_subclass(type(lazy))`."""
        with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
            return Cell(None, True, Tensor.as_subclass(self, Tensor))

    @functools.cached_property
    def _facts(self) -> tuple[torch.Size, torch.dtype]:
        return self.cell.looked().shape, self.cell.looked().dtype

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._facts[0] if self._real is None else self._real.shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._facts[1] if self._real is None else self._real.dtype

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    def as_subclass(self, cls: Any) -> Any:
        if cls in (Tensor, tv_tensors.Image) and (
            self._real is None or self._real.shape == self.cell.looked().shape
        ):
            return wrap(self.cell, cls)
        return _exposed(self).as_subclass(cls)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(_exposed(self))

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _exposed(self).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], LazyTensor):
            if func in _WITHOUT_PIXELS:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(
                        args[0] if args[0]._real is None else args[0]._real, *args[1:], **kwargs or {}
                    )
            return _diverted(func)(*args, **kwargs or {})
        return _on_pixels(func, *args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what passes `__torch_function__` by, such as `torch.tensor(image)` and TorchScript."""
        args, kwargs = tree_map_only(LazyTensor, lambda lazy: lazy.cell.exposed(), (args, kwargs or {}))
        return func(*args, **kwargs)


class LazyImage(tv_tensors.Image, LazyTensor):
    """With its bases the other way round, `functools.singledispatch` could not put them in order."""

    plain_type = tv_tensors.Image


for _name in "shape", "ndim", "dtype", "__repr__", "__deepcopy__", "__torch_function__":
    setattr(LazyImage, _name, vars(LazyTensor)[_name])


def wrap(cell: Cell, kind: Any) -> LazyTensor:
    shape: Sequence[int]
    if cell.real is not None:
        shape, dtype = cell.real.shape, cell.real.dtype
    else:
        assert cell.record is not None
        program, levels = cell.record.images, cell.record.levels
        shape = program.channels, program.height, program.width
        dtype = getattr(torch, levels.dtype) if levels else torch.uint8
    lazy: LazyTensor = Tensor._make_wrapper_subclass(
        LazyTensor if kind == Tensor else LazyImage, shape, dtype=dtype
    )
    lazy.cell, lazy._facts = cell, (torch.Size(shape), dtype)
    return lazy


def lazy_tensor(program: Program, levels: Levels | None, planar: bool, kind: Any = Tensor) -> LazyTensor:
    return wrap(Cell(Unconverted(program, levels), planar), kind)


def record_of(image: Any) -> Unconverted | None:
    return image.cell.live if isinstance(image, LazyTensor) else None


def unwrapped(image: Any) -> Any:
    """The real tensor of a lazy one that has been looked at. Anything else stays as it is."""
    return _exposed(image) if isinstance(image, LazyTensor) and not image.cell.live else image


def _exposed(lazy: LazyTensor) -> Tensor:
    real = lazy.cell.exposed()
    if lazy._real is None:
        lazy._real = real if lazy.plain_type is Tensor else real.as_subclass(lazy.plain_type)
    return lazy._real


def _on_pixels(func: Function, *args: Any, **kwargs: Any) -> Any:
    real_args, real_kwargs = tree_map_only(LazyTensor, _exposed, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    return args[0] if args and result is real_args[0] else result


@trail_of.register
def _trail_of(image: Tensor) -> Trail | None:
    if not isinstance(image, LazyTensor):
        return trail_of.dispatch(object)(image)
    return image.cell.trail if image.cell.is_intact() else None


@with_trail.register
def _with_trail(image: Tensor, trail: Trail | None) -> Tensor:
    if not isinstance(image, LazyTensor):
        fits = image.ndim == 3 and type(image) in (Tensor, tv_tensors.Image)
        if not (fits and active.run and active.run.lazy_tensors):
            return with_trail.dispatch(object)(image, trail)
        image = wrap(Cell(None, True, image.as_subclass(Tensor)), type(image))
    cell, begins = image.cell, trail is None or len(trail) == 1
    cell.trail, cell.guard = trail, None if begins or cell.guard is None else cell.looked().detach().clone()
    return image


def pointwise(func: Function, kind: Any, image: Any, *args: Any, **kwargs: Any) -> LazyTensor | None:
    """Record a function of each value alone, by running it on the 256 levels."""
    key = func, *map(key_of, args), *kwargs, *map(key_of, kwargs.values())
    return with_levels(image, kind, key, lambda table: func(table, *args, **kwargs))


def with_levels(image: Any, kind: Any, key: Any, convert: Function) -> LazyTensor | None:
    if (record := record_of(image)) is None or record.patches:
        return None
    program, cell = record.images, image.cell
    levels, same = converted(record.levels, program.channels, key, convert)
    if not same:
        return lazy_tensor(program, levels, cell.planar, kind)
    if levels != record.levels and cell.is_shared:
        return None
    cell.record = Unconverted(program, levels)
    return image if image.plain_type == kind else wrap(cell, kind)


def _arithmetic_moves(image: Any, *args: Any, **kwargs: Any) -> list[Move] | None:
    """With a factor `alpha`, torch's rounding depends on where in memory a value lies."""
    for value in (*args, *kwargs.values()):
        key_of(value)
    return None if "alpha" in kwargs or "out" in kwargs else []


def _window(image: Any, index: Any) -> tuple[int, int, int, int]:
    """The top, left, height and width of `image[:, rows, columns]`."""
    parts = list(index) if type(index) is tuple else [index]
    if not all(part is Ellipsis or type(part) is slice for part in parts):
        raise TypeError
    at = parts.index(Ellipsis) if Ellipsis in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * (3 - len(parts) + (at < len(parts)))
    channels, rows, columns = parts
    if channels != slice(None) or Ellipsis in parts:
        raise TypeError
    ys, xs = (range(*part.indices(side)) for part, side in zip((rows, columns), image.shape[1:], strict=True))
    if not (ys and xs and ys.step == xs.step == 1):
        raise ValueError
    return ys.start, xs.start, len(ys), len(xs)


def _crop_moves(image: Any, index: Any) -> list[Move]:
    return [View.whole(*image.shape[1:]).cropped(*_window(image, index))]


def _crop(func: Function, kind: Any, image: Any, index: Any) -> LazyTensor | None:
    (top, left, height, width), record = _window(image, index), record_of(image)
    if record is None or record.patches:
        cell = Cell(None, image.cell.planar)
    else:
        cell = Cell(
            Unconverted(record.images.moved(*_crop_moves(image, index)), record.levels), image.cell.planar
        )
    cell.base = image.cell, (slice(None), slice(top, top + height), slice(left, left + width))
    image.cell.crops.append(weakref.ref(cell))
    if cell.record is None:
        cell.looked()
    return wrap(cell, kind)


def _flip_moves(image: Any, *axes: Any, dims: Any = None) -> list[Move] | None:
    axes = dims if dims is not None else axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes
    _, height, width = image.shape
    flips: dict[int, Move] = {1: UpsideDown(height, width), 2: View.whole(height, width).mirrored()}
    chosen = [axis + 3 if axis < 0 else axis for axis in axes]
    return [flips[axis] for axis in chosen] if chosen and len(flips.keys() & chosen) == len(chosen) else None


def _flip(func: Function, kind: Any, image: Any, *args: Any, **kwargs: Any) -> LazyTensor | None:
    record, moves = record_of(image), _flip_moves(image, *args, **kwargs)
    if record is None or record.patches or moves is None:
        return None
    return lazy_tensor(record.images.moved(*moves), record.levels, image.cell.planar, kind)


def _erase_moves(image: Any, index: Any, values: Any) -> list[Move] | None:
    """Values that may have come from the image itself could be a moved copy of it."""
    _window(image, index)
    constant = not isinstance(values, Tensor) or values.numel() <= 3
    return [] if constant or not (isinstance(values, LazyTensor) or image.cell.guard is not None) else None


def _erase(func: Function, kind: Any, image: Any, index: Any, values: Any) -> LazyTensor | None:
    (top, left, height, width), record = _window(image, index), record_of(image)
    if record is None or record.levels is None or image.cell.is_shared or type(values) is not Tensor:
        return None
    sides = zip(values.shape[::-1], (width, height, record.images.channels))
    if values.ndim > 3 or values.requires_grad or any(side not in (1, full) for side, full in sides):
        return None
    flat = values.to(getattr(torch, record.levels.dtype)).flatten()
    written = torch.cat([record.values, flat]) if record.patches else flat.clone()
    patch = Patch(0, top, left, height, width, tuple(values.shape))
    image.cell.record = Unconverted(record.images, record.levels, (*record.patches, patch), written)
    return image


def _copy(func: Function, kind: Any, image: Any, *args: Any) -> LazyTensor | None:
    """`clone`, `contiguous`, `detach` and `requires_grad_(False)`."""
    name, cell, record = func.__name__, image.cell, record_of(image)
    if record is None or args != (False,) * (name == "requires_grad_"):
        return None
    if name == "contiguous" and (cell.base or record.images.channels == 1):
        return None
    if name == "clone" or (name == "contiguous" and not cell.planar):
        return wrap(Cell(record, cell.planar or name == "contiguous"), kind)
    return wrap(cell, kind)


_RECORDERS: dict[str, tuple[Function, Callable[..., Any]]] = {
    **dict.fromkeys((*_ARITHMETIC, *_CASTS), (pointwise, _arithmetic_moves)),
    **dict.fromkeys(("clone", "contiguous", "detach", "requires_grad_"), (_copy, still)),
    "flip": (_flip, _flip_moves),
    "__getitem__": (_crop, _crop_moves),
    "__setitem__": (_erase, _erase_moves),
}


@functools.lru_cache(maxsize=1024)
def _diverted(func: Function) -> Function:
    name, real = getattr(func, "__name__", ""), functools.partial(_on_pixels, func)
    if name not in _RECORDERS:
        return real
    recorder, moves_of = _RECORDERS[name]

    def record(image: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(image, LazyTensor) or moves_of(image, *args, **kwargs) is None:
            return None
        keeps_type = name in _KEEP_TYPE or tv_tensors._torch_function_helpers._must_return_subclass()
        return recorder(func, image.plain_type if keeps_type else Tensor, image, *args, **kwargs)

    return divert(real, record, moves_of, colours=recorder is _erase)
