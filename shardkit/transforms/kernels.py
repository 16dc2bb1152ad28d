"""An image type on which torchvision v2's steps run natively, wherever they stand.

torchvision still draws every parameter, and then looks up its kernel by the image's type.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as F
from torchvision.transforms.v2.functional import _geometry

from shardkit import native
from shardkit.images import adjust
from shardkit.images.codecs import Pixels
from shardkit.images.render import native_resize_is_exact, resize_natively
from shardkit.images.view import View

_Step = Callable[..., Pixels | None]  # None leaves the call to torchvision.
_SMALL_GRID = 66  # Up to this many pixels, torch multiplies the grid in a plain loop of its own.


class NativeImage(tv_tensors.Image):
    """A kernel's result is one too, and is channels-last whatever the layout of its input."""

    def reshape(self, *args: Any, **kwargs: Any) -> Tensor:
        """AugMix makes its image a batch of one, which must keep the type to reach the kernels."""
        plain = self.as_subclass(Tensor)
        out = plain.reshape(*args, **kwargs)
        return out.as_subclass(NativeImage) if out.shape == (1, *plain.shape) else out


def mark(tensor: Tensor) -> Tensor:
    """The same (C, H, W) memory, as an image that takes the native steps if there are any."""
    return tensor.as_subclass(NativeImage if native.BUILT else tv_tensors.Image)


def admit(step: Any) -> None:
    """Make a v2 step, and those inside it, treat a NativeImage as they treat a tv_tensors.Image.

    Options such as `fill={tv_tensors.Image: 127, "others": 0}` are looked up by the exact type, and would
    silently give the value for others. This changes the step, so give it a copy of the user's.
    """
    if not isinstance(step, torch.nn.Module):
        return
    twin = Tensor if isinstance(step, v2.AugMix) else tv_tensors.Image  # See NativeImage.reshape.
    for name, value in list(vars(step).items()):
        if isinstance(value, dict) and twin in value:
            setattr(step, name, {**value, NativeImage: value[twin]})
    inner = getattr(step, "transforms", ())
    for child in (*step.children(), *(inner if isinstance(inner, list | tuple) else ())):
        admit(child)


def native_steps_are_exact() -> bool:
    """Whether adjust's jitter, grayscale and sharpness give this torch's bytes. Warps are checked apart."""
    return native.BUILT and _blends_are_exact()


@functools.cache
def _blends_are_exact() -> bool:
    """These factors put many results on a whole number, where a multiply-add that is not fused shows."""
    pixels = _noise(32, 38)  # Whole vectors: past the last, torch's own contrast is not always fused.
    image = _tensor(pixels)
    cases: list[tuple[Pixels, Tensor]] = [
        (adjust.jitter(pixels, [(adjust.BRIGHTNESS, 1.1)]), F.adjust_brightness(image, 1.1)),
        (adjust.jitter(pixels, [(adjust.CONTRAST, 0.7)]), F.adjust_contrast(image, 0.7)),
        (adjust.jitter(pixels, [(adjust.SATURATION, 0.3)]), F.adjust_saturation(image, 0.3)),
        (adjust.jitter(pixels, [(adjust.SATURATION, 1.6)]), F.adjust_saturation(image, 1.6)),
        (adjust.jitter(pixels, [(adjust.HUE, -0.1)]), F.adjust_hue(image, -0.1)),
        (adjust.grayscale(pixels, 1), F.rgb_to_grayscale(image)),
    ]
    return all(_same(ours, theirs) for ours, theirs in cases)


@functools.cache
def _fused_grid() -> bool | None:
    """Whether this torch's matrix product is fused, or None if the native warp matches it neither way."""
    pixels = _noise(30, 38)
    # These put many sources halfway between two pixels.
    cases = [
        (0.0, [0.0, 0.5], 1.0, [45.0, 45.0], InterpolationMode.NEAREST, None),
        (0.0, [0.5, 0.5], 1.0, [45.0, 45.0], InterpolationMode.BILINEAR, [9.0, 99.0, 199.0]),
    ]
    wanted = [F.affine(_tensor(pixels), *case) for case in cases]
    for fused in (False, True):
        try:
            if all(_same(_affine(fused, pixels, *case), theirs) for case, theirs in zip(cases, wanted)):
                return fused
        except (AttributeError, TypeError):  # Another torchvision may lack the private helpers.
            break
    return None


def _noise(height: int, width: int) -> Pixels:
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def _tensor(pixels: Pixels) -> Tensor:
    return torch.from_numpy(pixels.transpose(2, 0, 1))


def _same(ours: Pixels | None, theirs: Tensor) -> bool:
    return ours is not None and np.array_equal(ours.transpose(2, 0, 1), theirs.numpy())


def _kernel(
    name: str, covered: Callable[[], bool] = lambda: True, *, planar: bool = True
) -> Callable[..., Any]:
    """Register a step on (H, W, C) pixels. `planar` says whether it gains enough to pay for interleaving."""
    functional = getattr(F, name)

    def register(step: _Step) -> _Step:
        def kernel(image: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            plain, out = image.as_subclass(Tensor), None
            pixels = _pixels(plain) if native.BUILT and covered() else None
            if pixels is not None and (planar or pixels.strides[2] == 1):
                try:
                    out = step(adjust.contiguous(pixels), *args, **kwargs)
                except (AttributeError, TypeError, ValueError, OverflowError):
                    out = None  # torchvision takes more parameters, and has its own words for bad ones.
            if out is None:
                return functional(plain, *args, **kwargs).as_subclass(NativeImage)
            planes = out.transpose(2, 0, 1)
            return torch.from_numpy(planes if plain.ndim == 3 else planes[None]).as_subclass(NativeImage)

        F.register_kernel(functional, NativeImage)(kernel)
        return step

    return register


def _pixels(image: Tensor) -> Pixels | None:
    """An (H, W, C) view of one uint8 image, or of a batch of one."""
    if image.dtype is not torch.uint8 or not image.is_cpu:
        return None
    planes = image.numpy()
    if planes.ndim == 4 and len(planes) == 1:
        planes = planes[0]
    return planes.transpose(1, 2, 0) if planes.ndim == 3 and len(planes) in (1, 3) and planes.size else None


def _jitter(pixels: Pixels, kind: int, factor: float) -> Pixels | None:
    # torch multiplies by an int in uint8, and by a tensor in that tensor's type.
    return adjust.jitter(pixels, ((kind, factor),)) if isinstance(factor, float) else None


@_kernel("adjust_brightness", native_steps_are_exact)
def _brightness(pixels: Pixels, brightness_factor: float) -> Pixels | None:
    return _jitter(pixels, adjust.BRIGHTNESS, brightness_factor)


@_kernel("adjust_contrast", native_steps_are_exact)
def _contrast(pixels: Pixels, contrast_factor: float) -> Pixels | None:
    return _jitter(pixels, adjust.CONTRAST, contrast_factor)


@_kernel("adjust_saturation", native_steps_are_exact)
def _saturation(pixels: Pixels, saturation_factor: float) -> Pixels | None:
    return _jitter(pixels, adjust.SATURATION, saturation_factor)


@_kernel("adjust_hue", native_steps_are_exact)
def _hue(pixels: Pixels, hue_factor: float) -> Pixels | None:
    return _jitter(pixels, adjust.HUE, hue_factor)


@_kernel("rgb_to_grayscale", native_steps_are_exact)
def _grayscale(pixels: Pixels, num_output_channels: int = 1) -> Pixels:
    return adjust.grayscale(pixels, num_output_channels)


@_kernel("adjust_sharpness", native_steps_are_exact)
def _sharpness(pixels: Pixels, sharpness_factor: float) -> Pixels | None:
    return adjust.sharpness(pixels, sharpness_factor) if isinstance(sharpness_factor, int | float) else None


@_kernel("posterize", planar=False)
def _posterize(pixels: Pixels, bits: int) -> Pixels | None:
    return adjust.posterize(pixels, bits) if isinstance(bits, int) else None


@_kernel("solarize")
def _solarize(pixels: Pixels, threshold: float) -> Pixels | None:
    return adjust.solarize(pixels, threshold) if isinstance(threshold, int | float) else None


@_kernel("permute_channels", planar=False)
def _permute_channels(pixels: Pixels, permutation: Sequence[int] | Tensor) -> Pixels:
    return adjust.permute_channels(
        pixels, permutation.tolist() if isinstance(permutation, Tensor) else permutation
    )


_kernel("invert", planar=False)(adjust.invert)
_kernel("autocontrast")(adjust.autocontrast)
_kernel("equalize")(adjust.equalize)


@_kernel("gaussian_blur")
def _gaussian_blur(pixels: Pixels, kernel_size: Any, sigma: Any = None) -> Pixels | None:
    sizes = [kernel_size] * 2 if isinstance(kernel_size, int) else kernel_size
    if sigma is None:
        sigma = [size * 0.15 + 0.35 for size in sizes]
    elif isinstance(sigma, int | float):
        sigma = [sigma]
    if not isinstance(sigma, list | tuple):
        return None
    return adjust.gaussian_blur(pixels, sizes, sigma * 2 if len(sigma) == 1 else sigma)


@_kernel("pad", planar=False)
def _pad(pixels: Pixels, padding: Any, fill: Any = None, padding_mode: str = "constant") -> Pixels | None:
    if padding_mode != "constant" or not _is_fill(fill):
        return None
    left, right, top, bottom = _geometry._parse_pad_padding(padding)
    return adjust.pad(pixels, left, top, right, bottom, fill)


@_kernel("horizontal_flip", planar=False)
def _horizontal_flip(pixels: Pixels) -> Pixels:
    out = np.empty(pixels.shape, np.uint8)
    resize_natively(pixels, View.whole(*pixels.shape[:2]).mirrored(), out, 0, 0)
    return out


def _is_fill(fill: Any) -> bool:
    return fill is None or isinstance(fill, int | float | list | tuple)


@_kernel("resized_crop", native_resize_is_exact)
def _resized_crop(
    pixels: Pixels,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Any,
    interpolation: Any = InterpolationMode.BILINEAR,
    antialias: bool | None = True,
    *,
    max_size: int | None = None,
) -> Pixels | None:
    how = _geometry._check_interpolation(interpolation).value
    if antialias is not True or how not in ("bilinear", "bicubic"):
        return None
    if not all(isinstance(number, int) for number in (top, left, height, width)):
        return None
    if not (0 <= top < top + height <= pixels.shape[0] and 0 <= left < left + width <= pixels.shape[1]):
        return None
    rows, columns = _geometry._compute_resized_output_size((height, width), size=size, max_size=max_size)
    out = np.empty((rows, columns, pixels.shape[2]), np.uint8)
    resize_natively(
        pixels, View.whole(height, width).resized(rows, columns, how == "bicubic"), out, top, left
    )
    return out


@_kernel("resize", native_resize_is_exact)
def _resize(
    pixels: Pixels,
    size: Any,
    interpolation: Any = InterpolationMode.BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Pixels | None:
    return _resized_crop(pixels, 0, 0, *pixels.shape[:2], size, interpolation, antialias, max_size=max_size)


def _affine(
    fused: bool,
    pixels: Pixels,
    angle: float,
    translate: Any,
    scale: float,
    shear: Any,
    interpolation: Any = InterpolationMode.NEAREST,
    fill: Any = None,
    center: Any = None,
    *,
    expand: bool = False,
) -> Pixels | None:
    how = _geometry._check_interpolation(interpolation)
    if how.value not in ("nearest", "bilinear") or not _is_fill(fill):
        return None
    angle, translate, shear, center = _geometry._affine_parse_args(
        angle, translate, scale, shear, how, center
    )
    height, width = pixels.shape[:2]
    pivot = [0.0, 0.0] if center is None else [at - side * 0.5 for at, side in zip(center, (width, height))]
    matrix = _geometry._get_inverse_affine_matrix(pivot, angle, [float(t) for t in translate], scale, shear)
    if expand:
        width, height = _geometry._compute_affine_output_size(matrix, width, height)
    fused = fused and height * width > _SMALL_GRID
    return adjust.warp(
        pixels, matrix, bilinear=how.value == "bilinear", fill=fill, size=(height, width), fused_grid=fused
    )


@_kernel("affine")
def _affine_here(pixels: Pixels, *args: Any, **kwargs: Any) -> Pixels | None:
    return None if (fused := _fused_grid()) is None else _affine(fused, pixels, *args, **kwargs)


@_kernel("rotate")
def _rotate(
    pixels: Pixels,
    angle: float,
    interpolation: Any = InterpolationMode.NEAREST,
    expand: bool = False,
    center: Any = None,
    fill: Any = None,
) -> Pixels | None:
    if center is None and angle % 90 == 0:  # torchvision may only move the pixels.
        return None
    return _affine_here(
        pixels, -(angle % 360), [0, 0], 1.0, [0, 0], interpolation, fill, center, expand=expand
    )
