"""Exact sums, sums of squares and ranges of uint8 images, in one pass."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

BLOCK = tl.constexpr(2048)  # bytes
STEPS = 32  # blocks that a program takes at most, which keeps its sum of squares within 32 bits


def launch(images: torch.Tensor) -> torch.Tensor | None:
    """int64 (N, C, pieces, 4)."""
    count, channels, height, width = images.shape
    if channels * height * width >= 2**30:
        return None  # Offsets within an image are 32-bit.
    interleaved = channels if channels <= 4 and images.is_contiguous(memory_format=torch.channels_last) else 1
    if interleaved == 1:
        images = images.contiguous()
    size = interleaved * height * width
    pieces = -(-size // (BLOCK.value * STEPS * interleaved)) * interleaved
    out = torch.empty((count, channels, pieces, 4), dtype=torch.int64, device=images.device)
    tally[(count * channels // interleaved * pieces,)](images, out, size, pieces, interleaved)
    return out


@triton.jit
def tally(images, out, size, pieces, CHANNELS: tl.constexpr):
    """`pieces` is a multiple of CHANNELS, so each lane meets only one channel and the loads stay wide."""
    index, piece = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    image = images + index.to(tl.int64) * size
    lane = piece * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.uint32)
    squares, low, high = total, total + 255, total
    step = pieces * BLOCK
    whole = size // step * step
    for start in tl.range(0, whole, step, loop_unroll_factor=4):
        x = tl.load(image + start + lane).to(tl.uint32)
        total, squares, low, high = total + x, squares + x * x, tl.minimum(low, x), tl.maximum(high, x)
    inside = whole + lane < size
    x = tl.load(image + whole + lane, inside, 0).to(tl.uint32)
    total, squares, high = total + x, squares + x * x, tl.maximum(high, x)
    low = tl.where(inside, tl.minimum(low, x), low)
    for channel in tl.static_range(CHANNELS):
        mine = lane % CHANNELS == channel
        at = out + ((index.to(tl.int64) * CHANNELS + channel) * pieces + piece) * 4
        tl.store(at, tl.sum(tl.where(mine, total, 0)))
        tl.store(at + 1, tl.sum(tl.where(mine, squares, 0)))
        tl.store(at + 2, tl.min(tl.where(mine, low, 255)))
        tl.store(at + 3, tl.max(tl.where(mine, high, 0)))
