"""Copies tensors to the device through pinned memory, without waiting for the device."""

import dataclasses
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkit.errors import OptionError
from shardkit.images.unconverted import Unconverted
from shardkit.nested import CONTAINERS, items_of, map_leaves, rebuilt

_SMALL = 1 << 16  # bytes; below this, a copy of its own costs more than the data


def checked_device(device: Any) -> torch.device:
    """The device that a user named, if this machine has it. Creates no CUDA context."""
    try:
        found = torch.device("cpu" if device is None else device)
        module = torch.get_device_module(found)
    except (RuntimeError, TypeError):
        raise OptionError(
            f'device={device!r} is not a device. Use "cpu", "cuda", "cuda:1" or "mps".'
        ) from None
    if found.type == "cpu":
        return torch.device("cpu")
    if not module.is_available():
        why = (
            "this build of torch has no CUDA"
            if found.type == "cuda" and not torch.backends.cuda.is_built()
            else None
        )
        raise OptionError(
            f'device="{found}" was asked for, but {why or f"torch finds no {found.type.upper()} GPU here"}. '
            "Leave device out to stay on the CPU."
        )
    if (found.index or 0) >= module.device_count():
        raise OptionError(
            f'device="{found}" was asked for, but torch finds {module.device_count()} here, numbered from 0.'
        )
    return found


def pinned(batch: Any) -> Any:
    """A copy in pinned memory, if there is a GPU. A slot's own memory could be reused while a user's copy reads it."""
    if not torch.cuda.is_available():
        return batch
    return map_leaves(lambda leaf: leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf, batch)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor on the device, in its own layout, copied on the current stream.

    The source is free at once, unless it is pinned. Then the GPU reads it later, and the host copies nothing.
    """
    if device.type != "cuda" or not tensor.is_cpu or tensor.requires_grad or tensor.layout != torch.strided:
        return tensor.to(device)
    if tensor.is_pinned():
        return tensor.to(device, non_blocking=True)
    # torch keeps a pinned block from reuse until the copies that read it have ended.
    staged = torch.empty_like(tensor, pin_memory=True)
    try:
        # torch would share this copy out to all its threads, and wait for those that workers keep off a core.
        np.copyto(staged.numpy(), tensor.numpy())
    except (TypeError, RuntimeError):  # NumPy lacks the type.
        staged.copy_(tensor)
    return staged.to(device, non_blocking=True)


def upload_array(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """`upload` for a small table, in fewer calls."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def upload_all(value: Any, device: torch.device, blocks: list[torch.Tensor]) -> Any:
    """A value with all the tensors in it uploaded. Each new allocation on the device is added to `blocks`."""
    if isinstance(value, torch.Tensor):
        blocks.append(upload(value, device))
        return blocks[-1]
    if isinstance(value, Unconverted):
        images, values = (upload_all(tensor, device, blocks) for tensor in (value.images, value.values))
        return dataclasses.replace(value, images=images, values=values)
    if not isinstance(value, CONTAINERS):
        return value
    items = items_of(value)
    listed = type(value) in (list, tuple) and len(items) > 1
    if listed and all(_is_small(item) and item.dtype == items[0].dtype for item in items):
        flat = upload_all(torch.cat([item.reshape(-1) for item in items]), device, blocks)
        # Unlike split's views, these share no version counter, so autograd lets each be changed in place.
        pieces = flat.unsafe_split_with_sizes([item.numel() for item in items])
        return rebuilt(value, [piece.view(item.shape) for piece, item in zip(pieces, items)])
    return rebuilt(value, [upload_all(item, device, blocks) for item in items])


def _is_small(item: Any) -> bool:
    return type(item) is torch.Tensor and item.is_cpu and item.is_contiguous() and item.nbytes < _SMALL
