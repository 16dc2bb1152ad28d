"""The steps of a transform, with the bytes that torchvision v2 gives on a uint8 tensor.

They need the C extension. Each takes C-contiguous uint8 (H, W, C) pixels of 1 or 3 channels, leaves them as
they are, and returns a new array. A parameter out of range raises ValueError.
"""

import math
from collections.abc import Sequence

import numpy as np

from shardkit import native
from shardkit.images.codecs import Pixels

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
Fill = float | Sequence[float] | None


def jitter(pixels: Pixels, steps: Sequence[tuple[int, float]]) -> Pixels:
    """Apply each (kind, factor) in order."""
    native.jitter(pixels, out := _like(pixels), steps)
    return out


def grayscale(pixels: Pixels, channels: int) -> Pixels:
    if channels not in (1, 3):
        raise ValueError(f"grey has 1 or 3 channels, not {channels}")
    if pixels.shape[2] == 1:
        return pixels.repeat(channels, axis=2)
    native.grayscale(pixels, out := np.empty((*pixels.shape[:2], channels), np.uint8))
    return out


def invert(pixels: Pixels) -> Pixels:
    return ~pixels


def posterize(pixels: Pixels, bits: int) -> Pixels:
    if not 0 <= bits <= 8:
        raise ValueError(f"bits must be from 0 to 8, not {bits}")
    return pixels & np.uint8(0xFF00 >> bits & 0xFF)


def solarize(pixels: Pixels, threshold: float) -> Pixels:
    if not 0 <= threshold <= 255:
        raise ValueError(f"a threshold must be from 0 to 255, not {threshold}")
    out = (pixels >= np.uint8(math.ceil(np.float32(threshold)))).view(np.uint8)  # torch compares in float32.
    np.negative(out, out=out)
    return np.bitwise_xor(out, pixels, out=out)


def autocontrast(pixels: Pixels) -> Pixels:
    native.autocontrast(pixels, out := _like(pixels))
    return out


def equalize(pixels: Pixels) -> Pixels:
    native.equalize(pixels, out := _like(pixels))
    return out


def sharpness(pixels: Pixels, factor: float) -> Pixels:
    native.sharpness(pixels, out := _like(pixels), factor)
    return out


def gaussian_blur(pixels: Pixels, kernel_size: Sequence[int], sigma: Sequence[float]) -> Pixels:
    """Both pairs are (x, y). The edges are reflected, so half a kernel must be less than the image's side."""
    native.gaussian_blur(pixels, out := _like(pixels), kernel_size, sigma)
    return out


def warp(
    pixels: Pixels,
    matrix: Sequence[float],
    *,
    bilinear: bool = False,
    fill: Fill = None,
    size: tuple[int, int] | None = None,
    fused_grid: bool = False,
) -> Pixels:
    """`matrix` has two rows of three, and takes an output's (x, y, 1) to its source, both from the centre.

    `size` is the output's (height, width). `fused_grid` says whether the matrix product of the torch to be
    matched fuses its multiply-adds, which decides ties.
    """
    levels = _levels(fill, pixels.shape[2])
    out = np.empty((*size, pixels.shape[2]) if size else pixels.shape, np.uint8)
    native.warp(pixels, out, matrix, bilinear, (levels * 3)[:3], fill is not None, fused_grid)
    return out


def pad(pixels: Pixels, left: int, top: int, right: int, bottom: int, fill: Fill = None) -> Pixels:
    height, width, channels = pixels.shape
    levels = _levels(fill, channels)
    if min(left, top, right, bottom) < 0 or not all(0 <= level <= 255 for level in levels):
        raise ValueError("padding must not be negative, and its fill must be from 0 to 255")
    out = np.empty((top + height + bottom, left + width + right, channels), np.uint8)
    out[0] = levels
    out[1:] = out[0]  # NumPy repeats a row many times faster than a pixel.
    out[top : top + height, left : left + width] = pixels
    return out


def permute_channels(pixels: Pixels, order: Sequence[int]) -> Pixels:
    """Channel i of the result is channel `order[i]` of RGB pixels."""
    native.permute(pixels, out := _like(pixels), order)
    return out


def contiguous(pixels: Pixels) -> Pixels:
    """(H, W, C) pixels of any strides as the steps take them, which may be the same array."""
    if pixels.flags.c_contiguous:
        return pixels
    if pixels.shape[2] == 1 or pixels.strides[1:] == (3, 1):
        return np.ascontiguousarray(pixels)
    native.interleave(np.ascontiguousarray(pixels.transpose(2, 0, 1)), out := _like(pixels))
    return out


def _like(pixels: Pixels) -> Pixels:
    return np.empty(pixels.shape, np.uint8)


def _levels(fill: Fill, channels: int) -> tuple[float, ...]:
    levels = tuple(fill) if isinstance(fill, list | tuple) else (0 if fill is None else fill,)
    if len(levels) not in (1, channels):
        raise ValueError(f"a fill has one level or one for each of {channels} channel(s), not {len(levels)}")
    return levels
