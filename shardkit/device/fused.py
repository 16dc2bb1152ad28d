"""Runs `FusedOps` on a batch: by the Triton kernel or its C twin where they apply, else in plain torch."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkit import native
from shardkit.device import host, kernels, ops
from shardkit.device.transfer import upload, upload_array
from shardkit.errors import OptionError

Images = torch.Tensor | list[torch.Tensor]

_CACHED_VALUES = 200_000  # The CPU works on about this many at a time, so that each step finds them in cache.


def describe_images(owner: str, images: Any) -> tuple[torch.dtype, int, NDArray[np.int64]]:
    """A batch's type, its channels, and (height, width) for each image, or once for a stacked batch."""
    if isinstance(images, torch.Tensor) and images.ndim == 4:
        return images.dtype, images.shape[1], np.array([tuple(images.shape[2:])])
    if isinstance(images, list | tuple) and all(isinstance(i, torch.Tensor) and i.ndim == 3 for i in images):
        if len({(image.dtype, len(image), image.device) for image in images}) != 1:
            raise OptionError(f"{owner} needs the images of a list to agree in type, channels and device.")
        return images[0].dtype, len(images[0]), np.array([tuple(image.shape[1:]) for image in images])
    found = (
        f"a tensor of shape {tuple(images.shape)}"
        if isinstance(images, torch.Tensor)
        else type(images).__name__
    )
    raise OptionError(
        f"{owner} takes an (N, C, H, W) tensor or a list of (C, H, W) tensors, and got {found}."
    )


def apply_fused(
    images: Images,
    fused_ops: ops.FusedOps,
    draws: NDArray[np.float32] | None,
    memory_format: torch.memory_format,
    table: torch.Tensor | None = None,
) -> Images:
    """`draws` has a row for each image, and may be None where the pass only converts and normalises.

    `table` is their copy on the device, if it was sent ahead.
    """
    if isinstance(images, torch.Tensor):
        return _apply(images, fused_ops, draws, memory_format, table)
    if fused_ops.crop is None or draws is None:
        rows = [None] * len(images) if draws is None else draws[:, None]
        return [_apply(image[None], fused_ops, row, memory_format)[0] for image, row in zip(images, rows)]
    height, width = fused_ops.crop
    corners = draws[:, [ops.TOP, ops.LEFT]].astype(int).tolist()
    crops = [image[:, y : y + height, x : x + width] for image, (y, x) in zip(images, corners)]
    draws = draws.copy()
    draws[:, [ops.TOP, ops.LEFT]] = 0
    return _apply(torch.stack(crops), fused_ops._replace(crop=None), draws, memory_format)


def _apply(
    images: torch.Tensor,
    fused_ops: ops.FusedOps,
    draws: NDArray[np.float32] | None,
    memory_format: torch.memory_format,
    table: torch.Tensor | None = None,
) -> torch.Tensor:
    count, channels = images.shape[:2]
    shape = (count, channels, *(fused_ops.crop or images.shape[2:]))
    out = host.empty(shape, fused_ops.dtype, images.device, memory_format)
    if not out.numel():
        return out
    tracked = images.requires_grad and torch.is_grad_enabled()
    fits = channels in (1, 3) and images.dtype != torch.float64 and not tracked
    if fits and kernels.serves(images.device):
        if table is None and draws is not None and fused_ops.is_random:
            table = upload_array(draws, images.device)
        if kernels.attempt("fused", images.device, images, fused_ops, table, out) is not None:
            return out
    if images.is_cpu and images.dtype == torch.uint8 and channels == 3 and native.BUILT:
        _in_c(images, fused_ops, np.zeros((count, ops.COLUMNS), np.float32) if draws is None else draws, out)
        return out
    step = max(1, _CACHED_VALUES // out[0].numel()) if images.is_cpu and not tracked else count
    for i in range(0, count, step):
        _in_torch(
            images[i : i + step], fused_ops, None if draws is None else draws[i : i + step], out[i : i + step]
        )
    return out


def _in_c(
    images: torch.Tensor, fused_ops: ops.FusedOps, draws: NDArray[np.float32], out: torch.Tensor
) -> None:
    planar_in, planar_out = images.stride(1) != 1, out.is_contiguous()
    pixels = (images if planar_in else images.permute(0, 2, 3, 1)).numpy()
    target = out if planar_out else out.permute(0, 2, 3, 1)
    frames = (*images.shape[2:], planar_in), (*out.shape[2:], planar_out)
    options = (*frames, len(fused_ops.jitters), fused_ops.scale, *fused_ops.affine(3))
    # Interleaved images that are all treated alike are one tall image, and take one call.
    alike = not (fused_ops.is_random or planar_in or planar_out) and out.dtype == torch.float32
    as_one = alike and pixels.flags.c_contiguous and out.numel() < 1 << 31

    def work(share: range) -> None:
        if as_one:
            tall = (len(share) * out.shape[2], out.shape[3], False)
            rows = slice(share.start, share.stop)
            native.augment(pixels[rows], draws[0], target[rows].numpy(), tall, tall, *options[2:])
            return
        wide = None if out.dtype == torch.float32 else np.empty(target.shape[1:], np.float32)
        for i in share:
            floats = target[i].numpy() if wide is None else wide
            native.augment(np.ascontiguousarray(pixels[i]), draws[i], floats, *options)
            if wide is not None:
                target[i] = torch.from_numpy(wide)

    # Rounding to half is torch's work, and it brings threads of its own.
    host.share_out(work, len(images), out.numel() if out.dtype == torch.float32 else 0)


def _in_torch(
    images: torch.Tensor, fused_ops: ops.FusedOps, draws: NDArray[np.float32] | None, out: torch.Tensor
) -> None:
    channels, height, width = out.shape[1:]
    x = torch.empty(out.shape, dtype=torch.promote_types(out.dtype, torch.float32), device=out.device)
    if draws is None or not (fused_ops.crop or fused_ops.flips):
        x.copy_(images)
    else:
        for i, (top, left, flip) in enumerate(draws[:, [ops.TOP, ops.LEFT, ops.FLIP]].astype(int).tolist()):
            x[i] = images[i, :, top : top + height, left : left + width]
            if flip:
                x[i] = x[i].flip(-1)
    x *= fused_ops.scale

    def spread(values: Any, *shape: int) -> torch.Tensor:
        return upload(torch.tensor(values, dtype=x.dtype, device="cpu"), x.device).view(*shape, 1, 1)

    if draws is not None:
        for i in range(len(fused_ops.jitters)):
            kinds, factors = draws[:, ops.ORDER + i], draws[:, ops.FACTOR + i]
            if channels == 1:
                factors = np.where(kinds == ops.SATURATION, 1, factors)
            # Each jitter blends the image with something: black, its mean grey, or its own grey.
            blend = None
            if (kinds != ops.BRIGHTNESS).any():
                gray = _gray(x)
                blend = gray.mean((2, 3), keepdim=True) * spread(
                    (1 - factors) * (kinds == ops.CONTRAST), -1, 1
                )
                if (kinds == ops.SATURATION).any():
                    blend = blend + gray * spread((1 - factors) * (kinds == ops.SATURATION), -1, 1)
            x *= spread(factors, -1, 1)
            if blend is not None:
                x += blend
            x.clamp_(0, 1)
        if draws[:, ops.GRAY].any():
            x = torch.where(spread(draws[:, ops.GRAY], -1, 1) > 0, _gray(x), x)
    gain, bias = fused_ops.affine(channels)
    out.copy_(x.mul_(spread(gain, -1)).add_(spread(bias, -1)))


def _gray(x: torch.Tensor) -> torch.Tensor:
    if x.shape[1] == 1:
        return x
    return (x[:, :1] * ops.LUMA[0]).add_(x[:, 1:2], alpha=ops.LUMA[1]).add_(x[:, 2:], alpha=ops.LUMA[2])
