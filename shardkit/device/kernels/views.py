"""Crops, mirrors and antialiased resizes for a batch of images of any sizes, in one launch."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from shardkit.device.transfer import upload
from shardkit.images.view import View

BLOCK = tl.constexpr(256)  # output pixels
COLUMNS = tl.constexpr(12)


def launch(images: list[torch.Tensor], views: list[View], out: torch.Tensor) -> torch.Tensor | None:
    """From uint8 (3, H, W) images in any layout, to a channels_last batch."""
    if max(out[0].numel(), *(image.numel() for image in images)) >= 2**31:
        return None  # Offsets within an image are 32-bit.
    rows = []
    for image, v in zip(images, views):
        channel_step, row_step, column_step = image.stride()
        left = v.left + v.width - 1 if v.mirror_before else v.left
        corner = image.data_ptr() + v.top * row_step + left * column_step
        steps = (channel_step, row_step, -column_step if v.mirror_before else column_step)
        sizes = (v.height, v.width, v.resized_height, v.resized_width)
        rows.append((corner, *steps, *sizes, v.out_top, v.out_left, int(v.mirror_after), int(v.bicubic)))
    table = upload(torch.tensor(rows, dtype=torch.int64, device="cpu"), out.device)
    count, _, height, width = out.shape
    resize[(count * -(-height * width // BLOCK.value),)](table, out, height, width)
    return out


@triton.jit
def resize(table, out, out_height, out_width):
    pixels = out_height * out_width
    blocks = (pixels + BLOCK - 1) // BLOCK
    index = tl.program_id(0) // blocks
    pixel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    row = table + index * COLUMNS
    corner = tl.load(row).to(tl.pointer_type(tl.uint8))
    channel_step, row_step, column_step = _int(row + 1), _int(row + 2), _int(row + 3)
    bicubic = _int(row + 11) > 0
    y, x = tl.minimum(pixel, pixels - 1) // out_width, tl.minimum(pixel, pixels - 1) % out_width
    x = tl.where(_int(row + 10) > 0, out_width - 1 - x, x)
    top, rows, y_phase, y_pace = _taps(y + _int(row + 8), _int(row + 4), _int(row + 6), bicubic)
    left, columns, x_phase, x_pace = _taps(x + _int(row + 9), _int(row + 5), _int(row + 7), bicubic)
    zero = tl.zeros([BLOCK], tl.float32)
    red, green, blue, weights = zero, zero, zero, zero
    most_columns = tl.max(columns)
    for i in range(tl.max(rows)):
        r, g, b, across = zero, zero, zero, zero
        for j in range(most_columns):
            weight = tl.where(j < columns, _filter(x_phase + j * x_pace, bicubic), 0.0)
            at = corner + (top + tl.minimum(i, rows - 1)) * row_step
            at += (left + tl.minimum(j, columns - 1)) * column_step
            r += weight * tl.load(at).to(tl.float32)
            g += weight * tl.load(at + channel_step).to(tl.float32)
            b += weight * tl.load(at + 2 * channel_step).to(tl.float32)
            across += weight
        # torch's uint8 resize rounds and clips between its two passes, so this does too.
        weight = tl.where(i < rows, _filter(y_phase + i * y_pace, bicubic), 0.0)
        red += weight * _level(r / across)
        green += weight * _level(g / across)
        blue += weight * _level(b / across)
        weights += weight
    at = out + (index.to(tl.int64) * pixels + pixel) * 3
    tl.store(at, _level(red / weights).to(tl.uint8), pixel < pixels)
    tl.store(at + 1, _level(green / weights).to(tl.uint8), pixel < pixels)
    tl.store(at + 2, _level(blue / weights).to(tl.uint8), pixel < pixels)


@triton.jit
def _int(at):
    return tl.load(at).to(tl.int32)


@triton.jit
def _taps(position, length, resized, bicubic):
    """The first source pixel and their number, where the first lies on the filter, and the step along it."""
    # In whole units of 1 / (2 * resized) pixels, since float32 is too coarse far along a large image.
    centre = (2 * position.to(tl.int64) + 1) * length
    unit = 2 * tl.maximum(length, resized)
    reach = tl.where(bicubic, 2 * unit, unit)
    first = tl.maximum(centre - reach + resized, 0) // (2 * resized)
    stop = tl.minimum((centre + reach + resized) // (2 * resized), length)
    phase = ((2 * first + 1) * resized - centre).to(tl.float32) / unit
    return first.to(tl.int32), (stop - first).to(tl.int32), phase, 2.0 * resized / unit


@triton.jit
def _filter(x, bicubic):
    x = tl.abs(x)
    cubic = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    return tl.where(bicubic, tl.where(x < 2, cubic, 0.0), tl.maximum(1 - x, 0.0))


@triton.jit
def _level(x):
    return tl.clamp(tl.floor(x + 0.5), 0.0, 255.0)
