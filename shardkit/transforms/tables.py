"""Finds what a function of each value alone makes of the 256 levels, and remembers it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardkit.device.levels import as_levels, as_tensor
from shardkit.images.unconverted import Levels
from shardkit.transforms.recording import Function, running

_PLAIN = (int, float, str, torch.dtype, torch.device)
_MOST_TABLES = 4096
_tables: dict[Any, tuple[Levels | None, bool]] = {}


def converted(
    levels: Levels | None, channels: int, key: Any, convert: Function
) -> tuple[Levels | None, bool]:
    """The levels after `convert`, which `key` stands for, and whether it returned the memory that it was given."""
    if (found := _tables.get(key := (levels, channels, key))) is None:
        given = as_tensor(levels, channels).clone().view(channels, 16, 16)
        try:
            with running(None):
                result = convert(given)
        except RuntimeError:  # The call fails on the image too, in its own words.
            raise ValueError from None
        if not isinstance(result, Tensor):
            raise ValueError
        same = result.data_ptr() == given.data_ptr()
        stays_bytes = same and levels is None and torch.equal(given.flatten(1), as_tensor(None, channels))
        if (
            result.shape != given.shape
            or not result.is_cpu
            or not (stays_bytes or result.is_floating_point())
        ):
            raise ValueError
        if len(_tables) >= _MOST_TABLES:
            _tables.clear()
        found = _tables[key] = None if stays_bytes else as_levels(result), same
    return found


def key_of(value: Any) -> Any:
    """Something hashable for an argument that is the same for every pixel of a channel."""
    if value is None or isinstance(value, _PLAIN):
        return type(value), value
    if type(value) in (list, tuple) and len(value) <= 3:
        return (*value,) if {*map(type, value)} == {float} else tuple(map(key_of, value))
    if isinstance(value, (np.ndarray, np.generic)) and value.size <= 3:
        return value.dtype, value.shape, value.tobytes()
    if type(value) is Tensor and not value.requires_grad and value.numel() <= 3:
        return key_of(value.numpy())
    raise TypeError
