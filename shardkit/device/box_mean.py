"""The mean of each window, at a cost that does not depend on its size.

Along each axis in turn, cut the line into blocks as long as the kernel. A window is then the end of one block
and the start of the next, and two running sums a block give all of those. Nothing is subtracted, as it is in
a summed-area table, so a window's result depends on its own pixels alone: no error builds up across the
image, and a NaN or a huge value stays in the windows that hold it.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from shardkit import native
from shardkit.device import host, kernels
from shardkit.device.ops import FLOATS, FULL_SCALE
from shardkit.errors import OptionError


class BoxAxis(NamedTuple):
    """The box filter along one axis."""

    length: int
    kernel: int
    stride: int
    padding: int
    count_padding: bool

    @property
    def outputs(self) -> int:
        return (self.length + 2 * self.padding - self.kernel) // self.stride + 1

    @property
    def blocks(self) -> int:
        """The number of blocks, up to the last in which a window starts."""
        return (self.outputs - 1) * self.stride // self.kernel + 1


def box_mean(
    x: Any,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    *,
    count_include_pad: bool = True,
) -> Any:
    """`avg_pool2d`'s shapes and values for any kernel, on x's own device, and differentiable.

    Args:
        x: (N, C, H, W), (C, H, W) or (H, W), a Pillow image, or a list of those. Integers give float32 on their own
            scale, and floats keep their type.
        kernel_size: The window's side, or (height, width).
        stride: The step between windows. Unlike `avg_pool2d`'s, it is 1 unless given.
        padding: The zeros added at each edge, up to half the kernel.
        count_include_pad: Whether those zeros count in a window's mean.
    """
    if isinstance(x, list):
        return [
            box_mean(item, kernel_size, stride, padding, count_include_pad=count_include_pad) for item in x
        ]
    if isinstance(x, Image.Image):  # as a step of a transform
        x = torch.from_numpy(np.atleast_3d(np.array(x))).permute(2, 0, 1)
    if not isinstance(x, torch.Tensor) or x.ndim not in (2, 3, 4) or x.is_complex() or 0 in x.shape[-3:]:
        found = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, torch.Tensor) else type(x).__name__
        raise OptionError(f"box_mean takes a real (N, C, H, W), (C, H, W) or (H, W) tensor, and got {found}.")
    sizes = _pair("kernel_size", kernel_size, 1), _pair("stride", stride, 1), _pair("padding", padding, 0)
    rows, columns = (_axis(*axis, bool(count_include_pad)) for axis in zip(x.shape[-2:], *sizes))
    batch = x[(None,) * (4 - x.ndim)]
    channels_last = not batch.is_contiguous() and batch.is_contiguous(memory_format=torch.channels_last)
    dtype = x.dtype if x.is_floating_point() else torch.float32
    out = None
    tracked = x.requires_grad and torch.is_grad_enabled()
    if len(batch) and not tracked and (x.dtype in FLOATS or x.dtype in FULL_SCALE):
        # Both kinds of kernel take contiguous (images, H, W, channels).
        planes = (
            batch.detach().permute(0, 2, 3, 1) if channels_last else batch.detach().flatten(0, 1)[..., None]
        )
        out = kernels.attempt("windows", x.device, planes.contiguous(), rows, columns)
        if out is None and x.is_cpu and native.BUILT:
            out = _in_c(planes, rows, columns)
    if out is None:
        # The CPU's cumsum adds in float64 anyway, and MPS has none.
        wide = torch.float64 if x.is_cuda or dtype == torch.float64 else torch.float32
        out = _along_rows(_along_rows(batch.to(wide), columns).mT, rows).mT
    else:
        out = out.permute(0, 3, 1, 2) if channels_last else out.view(*batch.shape[:2], *out.shape[1:3])
    out = out.to(dtype).contiguous(
        memory_format=torch.channels_last if channels_last else torch.contiguous_format
    )
    return out if x.ndim == 4 else out[(0,) * (4 - x.ndim)]


def _pair(name: str, value: Any, least: int) -> tuple[int, int]:
    pair = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(pair) not in (1, 2) or not all(isinstance(side, Integral) and int(side) >= least for side in pair):
        raise OptionError(f"box_mean's {name} must be a whole number from {least} up, or two, not {value!r}.")
    return int(pair[0]), int(pair[-1])


def _axis(length: int, kernel: int, stride: int, padding: int, count_padding: bool) -> BoxAxis:
    if padding > kernel // 2:
        raise OptionError(
            f"box_mean's padding of {padding} is more than half its kernel of {kernel}. Pad less."
        )
    if kernel > length + 2 * padding:
        raise OptionError(
            f"box_mean's kernel of {kernel} is larger than the image's side of {length} with {padding} of "
            "padding at each end. Use a smaller kernel, or more padding."
        )
    return BoxAxis(length, kernel, min(stride, length + 1), padding, count_padding)


def _along_rows(x: torch.Tensor, axis: BoxAxis) -> torch.Tensor:
    length, kernel, stride, padding, count_padding = axis
    blocks = F.pad(x, (padding, (axis.blocks + 1) * kernel - length - padding))
    blocks = blocks.unflatten(-1, (axis.blocks + 1, kernel))
    ends = blocks[..., :-1, :].flip(-1).cumsum(-1).flip(-1)
    heads = F.pad(blocks[..., 1:, :-1].cumsum(-1), (1, 0))
    sums = (ends + heads).flatten(-2)[..., : (axis.outputs - 1) * stride + 1 : stride]
    if count_padding:
        return sums / kernel
    starts = torch.arange(axis.outputs, device=x.device) * stride - padding
    return sums / ((starts + kernel).clamp(max=length) - starts.clamp(min=0))


def _in_c(planes: torch.Tensor, rows: BoxAxis, columns: BoxAxis) -> torch.Tensor:
    is_float = planes.dtype != torch.uint8
    pixels = (planes.float() if is_float else planes).contiguous().numpy()
    count, channels = len(planes), planes.shape[3]
    shape = (count, rows.outputs, columns.outputs, channels)
    out = host.empty(shape, torch.float32, planes.device, torch.contiguous_format)
    means, blocks = out.numpy(), rows.blocks

    def work(share: range) -> None:
        for i in range(share.start // blocks, (share.stop - 1) // blocks + 1):
            first, last = max(share.start - i * blocks, 0), min(share.stop - i * blocks, blocks)
            native.box_mean(pixels[i], means[i], is_float, channels, rows, columns, first, last)

    host.share_out(work, count * blocks, pixels.size)
    return out
