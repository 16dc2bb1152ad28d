"""The fused kernel: crop, flip, colour jitter and normalisation, with no float copy in between."""

# mypy: allow-untyped-defs

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from shardkit.device import ops
from shardkit.device.kernels import quads
from shardkit.device.kernels.launcher import Launcher
from shardkit.device.kernels.quads import (
    BLUE,
    COLUMNS,
    CONTRAST,
    FACTOR,
    FLIP,
    GRAY,
    GREEN,
    LEFT,
    ORDER,
    RED,
    SATURATION,
    TOP,
)

BLOCK = tl.constexpr(1024)  # pixels that a program holds
SIDE = tl.constexpr(32)  # the same, as a square
PIECES = tl.constexpr(7)  # programs that share an image's mean


def launch(
    images: torch.Tensor, fused_ops: ops.FusedOps, draws: torch.Tensor | None, out: torch.Tensor
) -> torch.Tensor | None:
    word_aligned = images.dtype == torch.uint8 and images.data_ptr() % 4 == 0
    plan = _plan(fused_ops, images.shape, images.stride(), word_aligned, out.is_contiguous())
    if plan is None:
        return None
    sums = None
    if plan.sum_luma is not None:
        sums = torch.empty(plan.sums, dtype=torch.float32, device=images.device)
        plan.sum_luma(sums, images, draws)
    plan.convert(out, sums, images, draws)
    return out


class _Plan(NamedTuple):
    sums: int  # partial sums of grey, for contrast
    sum_luma: Launcher | None
    convert: Launcher


@functools.lru_cache(maxsize=256)
def _plan(
    fused_ops: ops.FusedOps, shape: torch.Size, steps: tuple[int, ...], word_aligned: bool, planar: bool
) -> _Plan | None:
    count, channels = shape[:2]
    height, width = fused_ops.crop or shape[2:]
    if max(channels * height * width, *(n * step for n, step in zip(shape[1:], steps[1:]))) >= 2**29:
        return None  # Offsets within an image are 32-bit.
    packed = channels == 3 and steps[1] == 1 and steps[3] == 3
    dense = not (fused_ops.crop or fused_ops.flips) and steps[2] == width * steps[3]
    gain, bias = ((values * 3)[:3] for values in fused_ops.affine(channels))
    pixels, jitters = height * width, len(fused_ops.jitters)
    source: tuple[float, ...]
    if packed and word_aligned and not planar and width % 4 == 0 and steps[0] % 4 == 0:
        source = (pixels // 4, width // 4, steps[0], steps[2], fused_ops.scale, jitters)
        sums, programs = count * quads.PIECES.value, count * triton.cdiv(pixels // 4, quads.BLOCK.value)
        first = Launcher(quads.sum_quads, sums, *source)
        second = Launcher(quads.convert_quads, programs, *source, *gain, *bias, dense)
    else:
        source = (height, width, *steps, fused_ops.scale, channels, packed, jitters)
        sums, programs = count * PIECES.value, count * triton.cdiv(pixels, BLOCK.value)
        first = Launcher(sum_luma, sums, *source)
        second = Launcher(convert, programs, *source, *gain, *bias, not dense, fused_ops.grays, planar)
    return _Plan(sums, first if ops.CONTRAST in fused_ops.jitters else None, second)


@triton.jit
def sum_luma(
    sums, images, draws, height, width, image_step, channel_step, row_step, column_step, scale,
    CHANNELS: tl.constexpr, PACKED: tl.constexpr, JITTERS: tl.constexpr,
):  # fmt: skip
    """Sums each crop's grey as contrast will find it, after the jitters that were drawn before it."""
    if PACKED:  # As constants, these fold into the loads.
        channel_step, column_step = 1, 3
    index, piece = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES
    image, draw = images + index.to(tl.int64) * image_step, draws + index * COLUMNS
    image += tl.load(draw + TOP).to(tl.int32) * row_step + tl.load(draw + LEFT).to(tl.int32) * column_step
    earlier = 0
    for i in tl.static_range(1, JITTERS):
        earlier = tl.where(tl.load(draw + ORDER + i) == CONTRAST, i, earlier)
    total = tl.zeros([BLOCK], tl.float32)
    for top in range(piece * SIDE, height, PIECES * SIDE):
        y = top + tl.arange(0, BLOCK) // SIDE
        row, band = image + tl.minimum(y, height - 1) * row_step, tl.zeros([BLOCK], tl.float32)
        for left in range(0, width, SIDE):
            x = left + tl.arange(0, BLOCK) % SIDE
            red, green, blue = _read(
                row + tl.minimum(x, width - 1) * column_step, channel_step, scale, CHANNELS
            )
            for i in tl.static_range(JITTERS - 1):
                if i < earlier:
                    red, green, blue = _jitter(red, green, blue, image, draw + i, 0.0, CHANNELS)
            band += tl.where(x < width, _luma(red, green, blue, CHANNELS), 0.0)
        total += tl.where(y < height, band, 0.0)
    tl.store(sums + tl.program_id(0), tl.sum(total))


@triton.jit
def convert(
    out, sums, images, draws, height, width, image_step, channel_step, row_step, column_step, scale,
    CHANNELS: tl.constexpr, PACKED: tl.constexpr, JITTERS: tl.constexpr,
    red_gain, green_gain, blue_gain, red_bias, green_bias, blue_bias,
    BY_ROWS: tl.constexpr, GRAYS: tl.constexpr, PLANAR: tl.constexpr,
):  # fmt: skip
    if PACKED:
        channel_step, column_step = 1, 3
    pixels = height * width
    blocks = (pixels + BLOCK - 1) // BLOCK
    index, start = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK
    image = images + index.to(tl.int64) * image_step
    if draws is not None:
        draw = draws + index * COLUMNS
        flip = tl.load(draw + FLIP).to(tl.int32)
        left = tl.load(draw + LEFT).to(tl.int32) + flip * (width - 1)
        image += tl.load(draw + TOP).to(tl.int32) * row_step + left * column_step
        column_step *= 1 - 2 * flip
    # Reading the last pixel again costs fewer instructions than a mask.
    pixel = tl.minimum(start + tl.arange(0, BLOCK), pixels - 1)
    offset = pixel * column_step
    if BY_ROWS:
        y = (pixel.to(tl.uint32) // tl.cast(width, tl.uint32)).to(tl.int32)
        offset = y * row_step + (pixel - y * width) * column_step
    red, green, blue = _read(image + offset, channel_step, scale, CHANNELS)
    mean = 0.0
    if sums is not None:
        for i in tl.static_range(PIECES):
            mean += tl.load(sums + index * PIECES + i)
        mean /= pixels
    for i in tl.static_range(JITTERS):
        red, green, blue = _jitter(red, green, blue, image, draw + i, mean, CHANNELS)
    if GRAYS:  # noqa: SIM102 (the outer test is made at compile time)
        if tl.load(draw + GRAY) > 0:
            red = _luma(red, green, blue, CHANNELS)
            green, blue = red, red
    red, green, blue = (
        red * red_gain + red_bias,
        green * green_gain + green_bias,
        blue * blue_gain + blue_bias,
    )
    _write(out + index.to(tl.int64) * pixels * CHANNELS, start, pixels, red, green, blue, CHANNELS, PLANAR)


@triton.jit
def _read(at, channel_step, scale, CHANNELS: tl.constexpr):
    red = tl.load(at).to(tl.float32) * scale
    green, blue = red, red
    if CHANNELS == 3:
        green = tl.load(at + channel_step).to(tl.float32) * scale
        blue = tl.load(at + 2 * channel_step).to(tl.float32) * scale
    return red, green, blue


@triton.jit
def _write(out, start, pixels, red, green, blue, CHANNELS: tl.constexpr, PLANAR: tl.constexpr):
    kind = out.dtype.element_ty
    red, green, blue = red.to(kind), green.to(kind), blue.to(kind)
    if PLANAR or CHANNELS == 1:
        pixel = start + tl.arange(0, BLOCK)
        tl.store(out + pixel, red, pixel < pixels)
        if CHANNELS == 3:
            tl.store(out + pixels + pixel, green, pixel < pixels)
            tl.store(out + 2 * pixels + pixel, blue, pixel < pixels)
    else:
        # Three strided stores would each write a third of every memory sector. Tensors have sides that are
        # powers of two, so interleave four channels, and gather the spare one away in shared memory.
        four = tl.reshape(tl.join(tl.join(red, blue), tl.join(green, green)), [4 * BLOCK])
        value = tl.arange(0, 4 * BLOCK)
        three = tl.gather(four, tl.minimum(value + value // 3, 4 * BLOCK - 1), 0)
        tl.store(out + 3 * start + value, three, (value < 3 * BLOCK) & (3 * start + value < 3 * pixels))


@triton.jit
def _luma(red, green, blue, CHANNELS: tl.constexpr):
    return red * RED + green * GREEN + blue * BLUE if CHANNELS == 3 else red


@triton.jit
def _jitter(red, green, blue, image, draw, mean, CHANNELS: tl.constexpr):
    """Each jitter blends the image with something: black, its mean grey, or its own grey."""
    kind, factor = tl.load(draw + ORDER), tl.load(draw + FACTOR)
    if CHANNELS == 1:
        factor = tl.where(kind == SATURATION, 1.0, factor)
    blend = _luma(red, green, blue, CHANNELS) * tl.where(kind == SATURATION, 1 - factor, 0.0)
    blend += tl.where(kind == CONTRAST, (1 - factor) * mean, 0.0)
    red, green, blue = red * factor + blend, green * factor + blend, blue * factor + blend
    # A clamp that turns NaN into 0 is free, and integer pixels have none to keep.
    NANS: tl.constexpr = tl.PropagateNan.ALL if image.dtype.element_ty.is_floating() else tl.PropagateNan.NONE
    return tl.clamp(red, 0.0, 1.0, NANS), tl.clamp(green, 0.0, 1.0, NANS), tl.clamp(blue, 0.0, 1.0, NANS)
