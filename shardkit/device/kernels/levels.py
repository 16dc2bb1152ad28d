"""Looks each level of a uint8 batch up in its channel's table."""

# mypy: allow-untyped-defs

import functools

import torch
import triton
import triton.language as tl

from shardkit.device.kernels.launcher import Launcher

BLOCK = tl.constexpr(2048)


def launch(pixels: torch.Tensor, table: torch.Tensor, out: torch.Tensor, planar: bool) -> torch.Tensor | None:
    """`pixels` are contiguous (N, H, W, C). `out` lies in memory as they do, unless it is `planar`."""
    count, height, width, channels = pixels.shape
    if height * width * channels >= 2**30:
        return None  # Offsets within an image are 32-bit.
    _plan(count, height * width, channels, planar)(pixels, table, out)
    return out


@functools.lru_cache(maxsize=256)
def _plan(count: int, area: int, channels: int, planar: bool) -> Launcher:
    pieces = triton.cdiv(area * channels, BLOCK.value)
    return Launcher(look_up, count * pieces, area, pieces, channels, planar)


@triton.jit
def look_up(pixels, table, out, area, pieces, CHANNELS: tl.constexpr, PLANAR: tl.constexpr):
    image = (tl.program_id(0) // pieces).to(tl.int64) * area * CHANNELS
    at = tl.program_id(0) % pieces * BLOCK + tl.arange(0, BLOCK)
    inside = at < area * CHANNELS
    if PLANAR:
        channel = at // area
        source = at % area * CHANNELS + channel
    else:
        channel = at % CHANNELS
        source = at
    level = tl.load(pixels + image + source, mask=inside, other=0).to(tl.int32)
    tl.store(out + image + at, tl.load(table + channel * 256 + level, mask=inside), mask=inside)
