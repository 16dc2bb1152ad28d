"""Turns uint8 images into the floats that `ToTensor` and `Normalize` give, bit for bit, by looking each level up."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shardkit import native
from shardkit.device import host, kernels
from shardkit.device.transfer import upload
from shardkit.images.unconverted import Levels, Patch, Unconverted

_CPU = torch.device("cpu")


def as_levels(table: torch.Tensor) -> Levels:
    return Levels(_bits(table.contiguous()).tobytes(), str(table.dtype).removeprefix("torch."))


def as_tensor(levels: Levels | None, channels: int, device: torch.device = _CPU) -> torch.Tensor:
    """A (channels, 256) table, which must not be changed. None stands for the levels themselves."""
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    return _table(levels, channels, device, stream)


@functools.lru_cache(maxsize=256)
def _table(levels: Levels | None, channels: int, device: torch.device, stream: int | None) -> torch.Tensor:
    """Each stream has its own, since one stream's work may run before another's copy has."""
    if levels is None:
        return torch.arange(256, dtype=torch.uint8, device=device).repeat(channels, 1)
    table = torch.frombuffer(bytearray(levels.table), dtype=getattr(torch, levels.dtype))
    return upload(table.view(channels, 256), device)


def only_scales(levels: Levels) -> bool:
    """Whether this is float32 from 0 to 1, which is what `Augment` makes of uint8 by itself."""
    table = np.frombuffer(levels.table, np.float32).reshape(-1, 256) if levels.dtype == "float32" else 0
    return bool(np.allclose(table, np.arange(256) / 255))


def finished(image: Unconverted, planar: bool) -> torch.Tensor:
    """One image, from its (H, W, C) pixels, as a (C, H, W) tensor that lies in memory in either order."""
    pixels = torch.from_numpy(np.require(image.images, requirements="W")).permute(2, 0, 1)
    if image.levels is None:
        return pixels.contiguous() if planar else pixels
    batch = Unconverted(pixels[None], image.levels, image.patches, image.values)
    out = torch.empty_like(pixels, dtype=getattr(torch, image.levels.dtype), memory_format=_LAYOUTS[planar])
    _convert(batch, out[None])
    return out


_LAYOUTS = (torch.preserve_format, torch.contiguous_format)


def finish(batch: Unconverted, memory_format: torch.memory_format) -> torch.Tensor:
    """An (N, C, H, W) batch on any device, or one (C, H, W) image."""
    images = batch.images
    assert batch.levels is not None
    dtype, shape = getattr(torch, batch.levels.dtype), (1, *images.shape)[-4:]
    out = host.empty(shape, dtype, images.device, memory_format)
    if out.numel():
        _convert(Unconverted(images.view(shape), batch.levels, batch.patches, batch.values), out)
    return out if images.ndim == 4 else out[0]


def _convert(batch: Unconverted, out: torch.Tensor) -> None:
    images = batch.images
    table = as_tensor(batch.levels, images.shape[1], images.device)
    pixels, planar = images.permute(0, 2, 3, 1).contiguous(), out.is_contiguous()
    if kernels.attempt("levels", images.device, pixels, table, out, planar) is not None:
        pass
    elif images.is_cpu and native.BUILT:
        source, bits, target = pixels.numpy(), _bits(table), _bits(out if planar else out.permute(0, 2, 3, 1))

        def work(share: range) -> None:
            native.lookup(source[share.start : share.stop], bits, target[share.start : share.stop], planar)

        host.share_out(work, len(images), out.numel())
    else:
        for channel, floats in enumerate(table):
            out[:, channel] = floats[images[:, channel].int()]
    if batch.patches:
        erase(out, batch.patches, batch.values)


def erase(images: torch.Tensor, patches: Sequence[Patch], values: Any) -> None:
    # torch would wake its threads for each large patch, and they spin on the workers' cores.
    erased, values = (_bits(x) if images.is_cpu else x for x in (images, values))
    start = 0
    for row, top, left, height, width, shape in patches:
        patch = values[start : (start := start + math.prod(shape))]
        erased[row, :, top : top + height, left : left + width] = patch.reshape(shape)


def _bits(floats: torch.Tensor) -> Any:
    """The same memory as NumPy's integers, since NumPy has no bfloat16."""
    return floats.view(getattr(torch, f"int{8 * floats.itemsize}")).numpy()
