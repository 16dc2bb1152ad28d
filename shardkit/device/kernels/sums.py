"""Exact sums, sums of squares and ranges of uint8 images, in one pass."""

# mypy: allow-untyped-defs

import functools

import torch
import triton
import triton.language as tl

from shardkit.device.kernels.launcher import Launcher

THREADS = tl.constexpr(64)
STEPS = 8  # that a program takes at most. Its sum of squares stays within 32 bits up to 63.


def launch(images: torch.Tensor) -> torch.Tensor | None:
    """int64 (N, C, pieces, 4)."""
    count, channels, height, width = images.shape
    if channels * height * width >= 2**30:
        return None  # Offsets within an image are 32-bit.
    interleaved = 3 if channels == 3 and images.is_contiguous(memory_format=torch.channels_last) else 1
    pieces, launcher = _plan(count * channels // interleaved, interleaved * height * width, interleaved)
    out = torch.empty((count, channels, pieces, 4), dtype=torch.int64, device=images.device)
    launcher(images if interleaved == 3 else images.contiguous(), out)
    return out


@functools.lru_cache(maxsize=256)
def _plan(count: int, size: int, channels: int) -> tuple[int, Launcher]:
    pieces = triton.cdiv(size, 16 * channels * THREADS.value * STEPS)
    return pieces, Launcher(tally, count * pieces, size, pieces, channels, warps=THREADS.value // 32)


@triton.jit
def tally(images, out, size, pieces, CHANNELS: tl.constexpr):
    """A thread takes 16 pixels a step, so the channel of each of its bytes is known at compile time."""
    index, piece = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    image = images + index.to(tl.int64) * size
    STEP: tl.constexpr = 16 * CHANNELS * THREADS
    lane = tl.arange(0, THREADS)[:, None] * 16 * CHANNELS + tl.arange(0, 16)[None, :]
    zero = tl.zeros([THREADS], tl.uint32)
    red = (zero, zero, zero + 255, zero)
    green, blue = red, red
    whole = size // STEP * STEP
    for start in range(piece * STEP, whole, pieces * STEP):
        red, green, blue = _step(image, start + lane, None, red, green, blue, CHANNELS)
    if piece == pieces - 1:
        red, green, blue = _step(image, whole + lane, size, red, green, blue, CHANNELS)
    out += (index.to(tl.int64) * CHANNELS * pieces + piece) * 4
    _store(out, red)
    if CHANNELS == 3:
        _store(out + 4 * pieces, green)
        _store(out + 8 * pieces, blue)


@triton.jit
def _step(image, at, size, red, green, blue, CHANNELS: tl.constexpr):
    """Adds the bytes from these offsets on. `size` is None where they all lie inside the image."""
    a = _load(image, at, size)
    if CHANNELS == 1:
        red = _add(red, a)
    else:
        b, c = _load(image, at + 16, size), _load(image, at + 32, size)
        red, green, blue = (
            _add(red, _pick(a, b, c, 0)),
            _add(green, _pick(a, b, c, 1)),
            _add(blue, _pick(a, b, c, 2)),
        )
    return red, green, blue


@triton.jit
def _load(image, at, size):
    """The bytes, and the same again for the minimum. Outside the image they are 0 and 255."""
    if size is None:
        x = tl.load(image + at).to(tl.uint32)
        both = x, x
    else:
        x = tl.load(image + at, at < size, 0).to(tl.uint32)
        both = x, tl.where(at < size, x, 255)
    return both


@triton.jit
def _pick(a, b, c, CHANNEL: tl.constexpr):
    """One channel of three runs of 16 bytes. In each column, exactly one of the runs has that channel."""
    column = tl.arange(0, 16)[None, :]
    first, second = column % 3 == CHANNEL, (column + 16) % 3 == CHANNEL
    return tl.where(first, a[0], tl.where(second, b[0], c[0])), tl.where(
        first, a[1], tl.where(second, b[1], c[1])
    )


@triton.jit
def _add(totals, values):
    total, squares, low, high = totals
    x, for_minimum = values
    total, squares = total + tl.sum(x, 1), squares + tl.sum(x * x, 1)
    return total, squares, tl.minimum(low, tl.min(for_minimum, 1)), tl.maximum(high, tl.max(x, 1))


@triton.jit
def _store(out, totals):
    total, squares, low, high = totals
    tl.store(out, tl.sum(total))
    tl.store(out + 1, tl.sum(squares))
    tl.store(out + 2, tl.min(low))
    tl.store(out + 3, tl.max(high))
