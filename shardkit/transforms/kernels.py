"""Recorders for torchvision's functions on tensors, and for those that go between tensors and Pillow.

Each takes its function's arguments, and returns None to leave the call to torchvision.
"""

import functools
import math
import warnings
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import _geometry

from shardkit.images.program import Op, Program
from shardkit.images.source import Original
from shardkit.images.view import Border, Move, Padding, View
from shardkit.transforms import lazy_pillow
from shardkit.transforms.lazy_tensor import LazyTensor, lazy_tensor, pointwise, record_of
from shardkit.transforms.pillow_recorders import is_number
from shardkit.transforms.recording import (
    Change,
    Function,
    SampleRun,
    active,
    running,
    size_of,
    trail_of,
    with_trail,
)
from shardkit.transforms.tables import converted

_SMALL_GRID = 66  # Up to this many pixels, torch multiplies a warp's grid in a plain loop of its own.
# torch gives these results in planes, and the others in their input's layout. A later `view` can tell.
_PLANAR = (Op.TORCH_HUE, Op.EQUALIZE, Op.PERMUTE, Op.TORCH_BLUR, Op.TORCH_WARP, Op.TORCH_GREY)


def _may_defer() -> bool:
    return active.run is not None and active.run.lazy_tensors


def _program(image: Any) -> Program | None:
    """Of a uint8 tensor, or of a Pillow image, on which v2 runs a few of its kernels for tensors."""
    if isinstance(image, Image.Image):
        return lazy_pillow.program_of(image)
    if (record := record_of(image)) is not None:
        return None if record.levels else record.images
    fits = type(image) in (Tensor, tv_tensors.Image) and image.dtype is torch.uint8 and image.is_cpu
    ours = _may_defer() and (isinstance(image, LazyTensor) or image is active.run.given)  # type: ignore[union-attr]
    if not (ours and fits and image.ndim == 3 and len(image) == 3 and image.numel()):
        return None
    real = image.cell.looked() if isinstance(image, LazyTensor) else image.as_subclass(Tensor)
    return Original(real.permute(1, 2, 0).clone(memory_format=torch.contiguous_format).numpy()).program()


def _like(image: Any, program: Program, *, planar: bool) -> Any:
    if isinstance(image, Image.Image):
        return lazy_pillow.lazy_image(program)
    planar = planar or (image.cell.planar if record_of(image) else image.stride(0) != 1)
    return lazy_tensor(program, None, planar, type(image))


def _then(image: Any, *op: Any) -> Any:
    """On one channel, several of these kernels return the very tensor that they were given."""
    program = _program(image)
    if program is None or (program.channels == 1 and op[0] not in (Op.TORCH_BLUR, Op.TORCH_WARP)):
        return None
    return _like(image, program.then(op), planar=op[0] in _PLANAR)


def _blend(code: Op, image: Any, factor: Any) -> Any:
    """torch multiplies by an int in uint8, and by a tensor in that tensor's type."""
    return _then(image, code, factor) if isinstance(factor, float) and 0 <= factor < 1e6 else None


def adjust_brightness(image: Any, brightness_factor: Any) -> Any:
    return _blend(Op.TORCH_BRIGHTNESS, image, brightness_factor)


def adjust_contrast(image: Any, contrast_factor: Any) -> Any:
    return _blend(Op.TORCH_CONTRAST, image, contrast_factor)


def adjust_saturation(image: Any, saturation_factor: Any) -> Any:
    return _blend(Op.TORCH_SATURATION, image, saturation_factor)


def adjust_sharpness(image: Any, sharpness_factor: Any) -> Any:
    covered = is_number(sharpness_factor) and min(size_of(image)) > 2
    return _blend(Op.TORCH_SHARPNESS, image, float(sharpness_factor)) if covered else None


def adjust_hue(image: Any, hue_factor: Any) -> Any:
    covered = isinstance(hue_factor, float) and abs(hue_factor) <= 0.5
    return _then(image, Op.TORCH_HUE, hue_factor) if covered else None


def rgb_to_grayscale(image: Any, num_output_channels: int = 1) -> Any:
    return _then(image, Op.TORCH_GREY, int(num_output_channels)) if num_output_channels in (1, 3) else None


def autocontrast(image: Any) -> Any:
    return _then(image, Op.TORCH_AUTOCONTRAST)


def equalize(image: Any) -> Any:
    return _then(image, Op.EQUALIZE)


def invert(image: Any) -> Any:
    return _then(image, Op.TABLE, bytes(range(255, -1, -1)) * 3)


def posterize(image: Any, bits: Any) -> Any:
    covered = type(bits) is int and 0 <= bits < 8
    return (
        _then(image, Op.TABLE, (np.arange(256) >> 8 - bits << 8 - bits).astype(np.uint8).tobytes() * 3)
        if covered
        else None
    )


def solarize(image: Any, threshold: Any) -> Any:
    if not (is_number(threshold) and 0 <= threshold <= 255):
        return None
    first = math.ceil(np.float32(threshold))  # torch compares in float32.
    return _then(image, Op.TABLE, bytes([*range(first), *range(255 - first, -1, -1)]) * 3)


def permute_channels(image: Any, permutation: Any) -> Any:
    order = tuple(permutation.tolist() if isinstance(permutation, Tensor) else permutation)
    covered = len(order) == 3 and all(type(channel) is int and 0 <= channel < 3 for channel in order)
    return _then(image, Op.PERMUTE, order) if covered else None


def gaussian_blur(image: Any, kernel_size: Any, sigma: Any = None) -> Any:
    across, down = sizes = (kernel_size,) * 2 if type(kernel_size) is int else tuple(kernel_size)
    if sigma is None:
        sigma = [size * 0.15 + 0.35 for size in sizes]
    sigmas = (sigma,) * 2 if is_number(sigma) else tuple(sigma) * (2 // len(sigma) if sigma else 0)
    fits = all(
        type(n) is int and n > 0 and n % 2 and n // 2 < side
        for n, side in zip((down, across), size_of(image))
    )
    covered = fits and len(sigmas) == 2 and all(is_number(value) and value > 0 for value in sigmas)
    return _then(image, Op.TORCH_BLUR, sizes, sigmas) if covered else None


def _levels(image: Any, fill: Any) -> tuple[float, ...]:
    levels = tuple(fill) if type(fill) in (list, tuple) else (0 if fill is None else fill,)
    if len(levels) not in (1, len(image)) or not all(
        is_number(level) and 0 <= level <= 255 for level in levels
    ):
        raise ValueError
    return levels


def pad(image: Any, padding: Any, fill: Any = None, padding_mode: str = "constant") -> Any:
    left, right, top, bottom = sides = _geometry._parse_pad_padding(padding)
    if padding_mode != "constant" or not all(type(side) is int and side >= 0 for side in sides):
        return None
    border, program = Border(levels=tuple(map(int, _levels(image, fill)))), _program(image)
    if program is None:
        return None
    move = Padding(top, left, top + program.height + bottom, left + program.width + right, border)
    return _like(image, program.moved(move), planar=True)


def resized_crop(
    image: Any,
    top: Any,
    left: Any,
    height: Any,
    width: Any,
    size: Any,
    interpolation: Any = InterpolationMode.BILINEAR,
    antialias: bool | None = True,
    *,
    max_size: int | None = None,
) -> Any:
    how, whole = _geometry._check_interpolation(interpolation).value, size_of(image)
    rows, columns = _geometry._compute_resized_output_size((height, width), size=size, max_size=max_size)
    if antialias is not True or how not in ("bilinear", "bicubic") or (rows, columns) == (height, width):
        return None
    if (
        not all(type(number) is int for number in (top, left, height, width, rows, columns))
        or min(rows, columns) < 1
    ):
        return None
    inside = 0 <= top < top + height <= whole[0] and 0 <= left < left + width <= whole[1]
    if not inside or (program := _program(image)) is None:
        return None
    view = View.whole(*whole).cropped(top, left, height, width).resized(rows, columns, how == "bicubic", True)
    is_cut = width < whole[1] or (record_of(image) is not None and image.cell.base is not None)
    return _like(image, program.moved(view), planar=is_cut)


def resize(
    image: Any,
    size: Any,
    interpolation: Any = InterpolationMode.BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Any:
    height, width = size_of(image)
    return resized_crop(image, 0, 0, height, width, size, interpolation, antialias, max_size=max_size)


def affine(
    image: Any,
    angle: Any,
    translate: Any,
    scale: Any,
    shear: Any,
    interpolation: Any = InterpolationMode.NEAREST,
    fill: Any = None,
    center: Any = None,
    *,
    expand: bool = False,
) -> Any:
    how, (height, width) = _geometry._check_interpolation(interpolation), size_of(image)
    angle, translate, shear, center = _geometry._affine_parse_args(
        angle, translate, scale, shear, how, center
    )
    pivot = [0.0, 0.0] if center is None else [at - side * 0.5 for at, side in zip(center, (width, height))]
    matrix = _geometry._get_inverse_affine_matrix(pivot, angle, [float(t) for t in translate], scale, shear)
    if expand:
        width, height = _geometry._compute_affine_output_size(matrix, width, height)
    if how.value not in ("nearest", "bilinear") or height * width <= _SMALL_GRID:
        return None
    levels = (_levels(image, fill) * 3)[:3]
    return _then(
        image, Op.TORCH_WARP, height, width, matrix, how.value == "bilinear", levels, fill is not None
    )


def rotate(
    image: Any,
    angle: Any,
    interpolation: Any = InterpolationMode.NEAREST,
    expand: bool = False,
    center: Any = None,
    fill: Any = None,
) -> Any:
    if center is None and angle % 90 == 0:  # torchvision may only move the pixels.
        return None
    return affine(image, -(angle % 360), [0, 0], 1.0, [0, 0], interpolation, fill, center, expand=expand)


def on_levels(real: Function) -> Function:
    """The recorder for a function that treats all values of a channel alike, such as `normalize`."""
    return lambda image, *args, **kwargs: pointwise(real, type(image), image, *args, **kwargs)


def _scaled(table: Tensor) -> Tensor:
    return table.to(torch.get_default_dtype()).div(255)


def to_tensor(pic: Any) -> Any:
    if isinstance(pic, Tensor) and pic.dtype is torch.uint16:  # which steps get under mode="I;16"
        return pic.as_subclass(Tensor).to(torch.get_default_dtype()).div(65535)
    if not _may_defer() or (program := lazy_pillow.program_of(pic)) is None:
        return None
    return lazy_tensor(
        program, converted(None, program.channels, torch.get_default_dtype(), _scaled)[0], True
    )


def pil_to_tensor(pic: Any, kind: type = Tensor) -> Any:
    if isinstance(pic, Tensor) and pic.dtype is torch.uint16:
        return pic.as_subclass(kind)
    program = lazy_pillow.program_of(pic) if _may_defer() else None
    return program and lazy_tensor(program, None, False, kind)


to_image = functools.partial(pil_to_tensor, kind=tv_tensors.Image)


def to_pil_image(pic: Any, mode: str | None = None) -> Any:
    record = record_of(pic)
    if record is None or record.levels or mode not in (None, "RGB" if record.images.channels == 3 else "L"):
        return None
    return lazy_pillow.lazy_image(record.images)


def moves_by_pillow(on_pillow: Function) -> Function:
    """How a function moves any image: as its form for Pillow moves a blank one of the same size."""

    def moves_of(image: Any, *args: Any, **kwargs: Any) -> list[Move] | None:
        channels = len(image.getbands()) if isinstance(image, Image.Image) else image.shape[-3]
        blank = np.broadcast_to(np.uint8(0), (*size_of(image), 3 if channels == 3 else 1))
        with (
            running(SampleRun(start=(start := Change((), on_pillow)))),
            warnings.catch_warnings(action="ignore"),
        ):
            result = on_pillow(
                with_trail(lazy_pillow.lazy_image(Original(blank).program()), (start,)), *args, **kwargs
            )
            trail = trail_of(result)
        return None if trail is None else [move for change in trail for move in change.moves]

    return moves_of
