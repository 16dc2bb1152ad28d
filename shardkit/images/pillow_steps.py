"""Pillow images whose slowest operations run natively, so that steps written for Pillow are faster unchanged."""

import contextlib
import functools
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from shardkit import native
from shardkit.images.codecs import Pixels

_CHANNELS = {"L": 1, "RGB": 3}
_SMOOTH = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)
_UNCOVERED = (TypeError, ValueError, OverflowError)  # Pillow takes more, and has its own words for the rest.
_CORE = "_im"  # where Pillow keeps an image's memory


class NativePillow(Image.Image):
    """It gives Pillow's bytes, and leaves to Pillow whatever the C does not cover."""

    def _new(self, im: Any) -> Image.Image:
        """Nearly every operation of Pillow's makes its result here."""
        return adopt(super()._new(im))

    def __getattr__(self, name: str) -> Any:
        """Pillow's own memory is filled when it is first needed, so a run of native steps never converts."""
        if name != _CORE or "_pixels" not in vars(self):
            raise AttributeError(f"'Image' object has no attribute {name!r}")
        core = vars(self)[_CORE] = _core_of(vars(self).pop("_pixels"))
        return core

    def __eq__(self, other: object) -> bool:
        """Pillow's own test also asks for the same class."""
        return super().__eq__(adopt(other.copy()) if type(other) is Image.Image else other)

    def transform(
        self,
        size: tuple[int, int],
        method: Any,
        data: Any = None,
        resample: int = Image.Resampling.NEAREST,
        fill: int = 1,
        fillcolor: Any = None,
    ) -> Image.Image:
        if method == Image.Transform.AFFINE and resample in _SMOOTH and self._is_covered():
            with contextlib.suppress(*_UNCOVERED):
                return self._result(_warp(from_pillow(self), size, data, resample, self._levels(fillcolor)))
        return adopt(super().transform(size, method, data, resample, fill, fillcolor))

    def filter(self, filter: Any) -> Image.Image:
        if self._is_covered():
            with contextlib.suppress(*_UNCOVERED):
                if (out := _filtered(self, filter)) is not None:
                    return self._result(out)
        return adopt(super().filter(filter))

    def point(self, lut: Any, mode: str | None = None) -> Image.Image:
        """Most of ImageOps ends here, where Pillow spends half its time rounding a table that is whole."""
        if type(lut) is list and mode is None and self.mode in _CHANNELS:
            with contextlib.suppress(*_UNCOVERED):
                bytes(lut)  # This fails unless they are all levels.
                return self._new(self.im.point(lut, None))
        return super().point(lut, mode)

    def _is_covered(self) -> bool:
        return native.BUILT and self.mode in _CHANNELS and _matches_pillow()

    def _levels(self, colour: Any) -> tuple[int, ...]:
        level: Any = Image.new(self.mode, (1, 1), 0 if colour is None else colour).getpixel((0, 0))
        return level if self.mode == "RGB" else (level,) * 3

    def _result(self, pixels: Pixels) -> Image.Image:
        image = to_pillow(pixels)
        image.info = self.info.copy()
        return image


def to_pillow(pixels: Pixels) -> Image.Image:
    """A copy of uint8 (H, W, C) pixels, in the mode L or RGB."""
    height, width, channels = pixels.shape
    if pixels.dtype != np.uint8 or channels not in (1, 3):
        raise ValueError(
            f"expected uint8 pixels of 1 or 3 channels, not {pixels.dtype} of shape {pixels.shape}"
        )
    image = NativePillow()
    image._mode, image._size = "RGB" if channels == 3 else "L", (width, height)
    del vars(image)[_CORE]
    vars(image)["_pixels"] = pixels.copy()
    return image


def _core_of(pixels: Pixels) -> Any:
    height, width, channels = pixels.shape
    mode = layout = "RGB" if channels == 3 else "L"
    data: Any = pixels
    if native.BUILT and channels == 3 and pixels.size:  # Pillow holds four bytes a pixel, and pads slowly.
        native.repack(data, padded := np.empty((height, width, 4), np.uint8))
        data, layout = padded, "RGBX"
    image = Image.new(mode, (width, height), None)
    image.frombytes(data, "raw", layout)
    return image.im


def from_pillow(image: Image.Image) -> Pixels:
    """A writable (H, W, C) copy of an image in the mode L or RGB."""
    if image.mode not in _CHANNELS:
        raise ValueError(f"expected an image in the mode L or RGB, not {image.mode}")
    if _CORE not in vars(image) and "_pixels" in vars(image):
        return vars(image)["_pixels"].copy()
    width, height = image.size
    if native.BUILT and image.mode == "RGB" and width and height:
        padded = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(height, width, 4)
        native.repack(padded, out := np.empty((height, width, 3), np.uint8))
        return out
    return np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, _CHANNELS[image.mode]).copy()


def adopt(image: Image.Image) -> Image.Image:
    """Give an ordinary image in memory our class, in place.

    Pillow's results keep the class of their first operand. For ImageEnhance's Brightness and Contrast, that
    is a blank image of Pillow's own, so their results need this.
    """
    if type(image) is Image.Image:
        image.__class__ = NativePillow
    return image


def _warp(pixels: Pixels, size: tuple[int, int], matrix: Any, resample: int, fill: tuple[int, ...]) -> Pixels:
    width, height = size
    out = np.empty((height, width, pixels.shape[2]), np.uint8)
    native.pillow_warp(pixels, out, matrix[:6], resample == Image.Resampling.BICUBIC, fill)
    return out


def _filtered(image: Image.Image, how: Any) -> Pixels | None:
    """A subclass of a filter may do anything, so only these exact ones are taken."""
    kind = how if isinstance(how, type) else type(how)
    if kind is not ImageFilter.GaussianBlur and how is not ImageFilter.SMOOTH:
        return None
    pixels = from_pillow(image)
    out = np.empty_like(pixels)
    if how is ImageFilter.SMOOTH:  # ImageEnhance.Sharpness blends with this.
        native.sharpness(pixels, out, 0.0)
    else:
        radius = (how() if how is kind else how).radius
        native.pillow_blur(pixels, out, (radius, radius) if isinstance(radius, int | float) else radius)
    return out


@functools.cache
def _matches_pillow() -> bool:
    """Whether this Pillow computes as the C does. One that fuses multiply-adds differs by ties alone."""
    pixels = np.random.default_rng(0).integers(0, 256, (23, 29, 3), np.uint8)
    image, matrix = Image.fromarray(pixels), (0.9137, 0.3119, -2.7183, -0.2861, 1.0472, 3.1416)
    pairs = [
        (_filtered(image, how), image.filter(how))
        for how in (ImageFilter.GaussianBlur(1.7), ImageFilter.SMOOTH)
    ]
    for how in _SMOOTH:
        theirs = image.transform(image.size, Image.Transform.AFFINE, matrix, how)
        pairs.append((_warp(pixels, image.size, matrix, how, (0, 0, 0)), theirs))
    return all(np.count_nonzero(ours != np.asarray(theirs)) <= pixels.size // 1000 for ours, theirs in pairs)
