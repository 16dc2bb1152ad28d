"""Joins samples into a batch in a worker, and turns that batch into tensors in the training process."""

import dataclasses
import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import OptionError
from shardkit.fields.kinds import Kind
from shardkit.fields.move import MovedRuns
from shardkit.images.codecs import MOST_CHANNELS
from shardkit.images.unconverted import Planned, Unconverted, Unstacked
from shardkit.loader.workers.messages import PackedView, Placed, Slot
from shardkit.nested import CONTAINERS, items_of, rebuilt

_NUMBERS = {Kind.CLASS: np.int64, Kind.INT: np.int64, Kind.FLOAT: np.float64, Kind.BOOL: np.bool_}
_AS_THEY_ARE = (Kind.TEXT, Kind.VALUE, Kind.OBJECT_VALUE)
# Smaller tensors travel in the message. Users keep labels for long, and that must not hold a batch's slot.
_LARGE = 1 << 14


class MixedSizesError(OptionError):
    def __init__(self, row: int, what: str, shape: Sequence[int], first: Sequence[int]) -> None:
        sizes = ["x".join(map(str, size)) for size in (shape, first)]
        fix = (
            "Add a step that fixes the size to transform, such as v2.Resize((224, 224)), or use batch_size=1 "
            "or a collate_fn."
            if what in ("image", "mask")
            else "Give it one shape, pad it in a collate_fn, or wrap it in a list to keep it from being stacked."
        )
        super().__init__(f"Its {what} is {sizes[0]} and another in the batch is {sizes[1]}. {fix}")
        self.row = row


def allocate(
    slot: Slot, shape: tuple[int, ...], dtype: Any, channels_last: bool
) -> tuple[Placed, NDArray[Any]]:
    """Room for an array in the slot."""
    dtype = np.dtype(dtype)
    where, memory = slot.take(math.prod(shape) * dtype.itemsize)
    return Placed(where, shape, dtype.name, channels_last), memory.view(dtype).reshape(shape)


def collate(name: str, kind: Kind | None, values: list[Any], slot: Slot, stack: bool) -> Any:
    """One field of a batch. `kind` is None for a field that sample_transform made; `stack` is for images and masks."""
    if kind is Kind.PAIR:
        kind = Kind.MASK if values and getattr(values[0], "ndim", 0) == 2 else Kind.IMAGE
    if kind in _AS_THEY_ARE and not (values and all(map(_is_array, values))):
        return values
    if any(type(value) is Unconverted for value in values):
        return _unconverted(name, values, slot, stack or kind is not Kind.IMAGE)
    if kind is Kind.IMAGE and values and not _is_array(values[0]):
        return _views(name, values, slot, stack)
    if kind is not None and (
        kind.per_object or kind is Kind.ARRAY or (kind in (Kind.IMAGE, Kind.MASK) and not stack)
    ):
        if values and type(values[0]) is MovedRuns:
            return [_drawn(masks, slot) for masks in values]
        return [
            _single(value, slot, kind is Kind.IMAGE and _has_channels_first(value))
            if _is_array(value)
            else value
            for value in values
        ]
    if values and all(map(_is_array, values)):
        return _stacked(name, values, slot, kind is Kind.IMAGE and _has_channels_first(values[0]))
    if (values or kind in _NUMBERS) and all(isinstance(value, numbers.Real | np.bool_) for value in values):
        array = np.array(values)
        if kind in _NUMBERS and (not values or array.dtype.kind != "f"):
            return array.astype(_NUMBERS[kind])
        return array
    return values


def _views(name: str, values: list[Any], slot: Slot, stack: bool) -> Any:
    """What a transform returned beside or around its images, joined as `default_collate` joins it."""
    first = values[0]
    if isinstance(first, CONTAINERS):
        shapes = {(len(value), *value) if isinstance(value, Mapping) else len(value) for value in values}
        if len(shapes) > 1:
            raise OptionError(
                "transform must return the same number of views, or the same keys, for every image."
            )
        columns = zip(*map(items_of, values))
        joined = [collate(name, Kind.IMAGE, list(column), slot, stack) for column in columns]
        return joined if type(first) is tuple else rebuilt(first, joined)
    return np.array(values) if isinstance(first, numbers.Real | np.bool_) else values


def _unconverted(name: str, values: list[Any], slot: Slot, stack: bool) -> Any:
    """uint8 images with their conversion. If they are stacked and do not all share one, they are converted here."""
    if not _can_stay_unconverted(values, stack):
        from shardkit.device.levels import finished

        if any(type(getattr(value, "images", None)) is PackedView for value in values):
            return Unstacked(collate(name, Kind.IMAGE, [value], slot, False)[0] for value in values)
        tensors = [finished(value, False) if type(value) is Unconverted else value for value in values]
        return collate(name, Kind.IMAGE, tensors, slot, stack)
    return (
        [_joined(name, [value], slot, False) for value in values]
        if not stack
        else _joined(name, values, slot, True)
    )


def _can_stay_unconverted(values: list[Any], stack: bool) -> bool:
    conversions = {value.levels if type(value) is Unconverted else "done" for value in values}
    return "done" not in conversions and not (stack and len(conversions) > 1)


def _joined(name: str, views: list[Unconverted], slot: Slot, stack: bool) -> Any:
    rows, levels, written = [view.images for view in views], views[0].levels, None
    if any(type(row) is PackedView for row in rows):
        _check_shapes(name, rows)
        images: Any = Planned(rows[0].shape, stack, rows)
    elif not stack:
        images = _single(rows[0], slot, True)
    else:
        in_place = (placed for placed, own in slot.stacks if all(map(operator.is_, rows, own)))
        placed = next(in_place, None) or _stacked(name, rows, slot, True)
        images = placed._replace(shape=(len(rows), *placed.shape[1:]))
    patches = tuple(patch._replace(row=row) for row, view in enumerate(views) for patch in view.patches)
    if patches:
        import torch

        written = _single(torch.cat([view.values for view in views if view.patches]), slot, False)
    return Unconverted(images, levels, patches, written) if levels or type(images) is Planned else images


def to_tensors(
    batch: Mapping[str, Any], kinds: Mapping[str, Kind], slot: NDArray[np.uint8]
) -> dict[str, Any]:
    return {
        name: value
        if kinds.get(name) in _AS_THEY_ARE and isinstance(value, list)
        else _to_tensor(value, slot, name == "image")
        for name, value in batch.items()
    }


def _to_tensor(value: Any, slot: NDArray[np.uint8], views: bool = False) -> Any:
    import torch

    if isinstance(value, np.ndarray):
        return torch.from_numpy(value) if _is_array(value) else value
    if isinstance(value, list) or (views and isinstance(value, CONTAINERS) and type(value) is not Placed):
        return rebuilt(value, [_to_tensor(item, slot, views) for item in items_of(value)])
    if isinstance(value, Unconverted):
        images, values = (_to_tensor(part, slot) for part in (value.images, value.values))
        return dataclasses.replace(value, images=images, values=values)
    if isinstance(value, Planned):
        value.packed.data = _to_tensor(value.packed.data, slot)
    if not isinstance(value, Placed):
        return value
    half = value.dtype == "bfloat16"
    array = placed_array(value, np.dtype(np.int16 if half else value.dtype), slot)
    tensor = torch.from_numpy(array.swapaxes(-1, -3).swapaxes(-1, -2) if value.channels_last else array)
    return tensor.view(torch.bfloat16) if half else tensor


def placed_array(placed: Placed, dtype: np.dtype[Any], slot: NDArray[np.uint8]) -> NDArray[Any]:
    memory = slot[placed.where :] if isinstance(placed.where, int) else placed.where
    return memory[: math.prod(placed.shape) * dtype.itemsize].view(dtype).reshape(placed.shape)


def _is_array(value: Any) -> bool:
    return hasattr(value, "is_contiguous") or (
        isinstance(value, np.ndarray) and value.dtype.kind not in "OSU"
    )


def _has_channels_first(image: Any) -> bool:
    """Arrays here are the decoder's pixels. A transform's own have become tensors, and may have any axes."""
    return isinstance(image, np.ndarray) or (image.ndim >= 3 and image.shape[-3] <= MOST_CHANNELS)


def _single(value: Any, slot: Slot, image: bool) -> Any:
    array, dtype = _to_numpy(value, image)
    if array.nbytes < _LARGE and not image and dtype == array.dtype.name:
        return np.array(array, order="C")
    placed, out = allocate(slot, array.shape, array.dtype, image and array.ndim >= 3)
    out[...] = array
    return placed._replace(dtype=dtype)


def place_tensor(tensor: Any, slot: Slot) -> Any:
    """One that `collate_fn` made. It stays channels_last if it is."""
    return _single(tensor, slot, tensor.ndim == 4 and not tensor.is_contiguous() and tensor.stride(1) == 1)


def _drawn(masks: MovedRuns, slot: Slot) -> Any:
    if math.prod(masks.shape) < _LARGE:
        return masks.render()
    placed, out = allocate(slot, masks.shape, masks.dtype, False)
    masks.render(out)
    return placed


def _check_shapes(name: str, values: list[Any]) -> None:
    for row, value in enumerate(values):
        if value.shape != values[0].shape:
            raise MixedSizesError(row, name, value.shape, values[0].shape)


def _stacked(name: str, values: list[Any], slot: Slot, image: bool) -> Any:
    _check_shapes(name, values)
    arrays, dtypes = zip(*(_to_numpy(value, image) for value in values))
    dtype = np.result_type(*{array.dtype for array in arrays})
    if (
        len(set(dtypes)) > 1 and name != "mask"
    ):  # 8-bit and 16-bit masks hold ids on one scale; others do not.
        raise OptionError(f'"{name}" is {" in one sample and ".join(sorted(set(dtypes)))} in another.')
    if not image and arrays[0].nbytes < _LARGE and dtypes[0] == arrays[0].dtype.name:
        return np.stack(arrays)
    placed, out = allocate(slot, (len(arrays), *arrays[0].shape), dtype, image and arrays[0].ndim >= 3)
    np.stack(arrays, out=out)
    return placed if name == "mask" else placed._replace(dtype=dtypes[0])


def _to_numpy(value: Any, image: bool) -> tuple[NDArray[Any], str]:
    """An array with an image's channels last, and its type's name, which NumPy may not know."""
    if isinstance(value, np.ndarray):
        return value, value.dtype.name
    import torch

    tensor, dtype = value.detach().cpu().as_subclass(torch.Tensor), str(value.dtype).removeprefix("torch.")
    if image and tensor.ndim >= 3:
        tensor = tensor.movedim(-3, -1).contiguous()  # torch does this several times faster than NumPy.
    return (tensor.view(torch.int16) if dtype == "bfloat16" else tensor).numpy(), dtype
