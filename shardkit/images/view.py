"""`View`: any chain of crops and flips with one resize, as a single description of the wanted pixels."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import OptionError

_new = tuple.__new__  # Each sample makes several views, and the class's own constructor takes twice as long.


class View(NamedTuple):
    """Take a rectangle of the image, mirror it, resize it, crop the `out_` rectangle, and mirror that.

    There are two mirrors because a resize's rounding is not symmetric.
    """

    top: int
    left: int
    height: int
    width: int
    mirror_before: bool
    resized_height: int
    resized_width: int
    out_top: int
    out_left: int
    out_height: int
    out_width: int
    mirror_after: bool
    bicubic: bool  # else bilinear; antialiased either way
    as_torch: bool = False  # whether the resize rounds as torch's does, and not as Pillow's

    @classmethod
    def whole(cls, height: int, width: int) -> "View":
        return _new(
            cls, (0, 0, height, width, False, height, width, 0, 0, height, width, False, False, False)
        )

    @property
    def resizes(self) -> bool:
        return self.height != self.resized_height or self.width != self.resized_width

    def cropped(self, top: int, left: int, height: int, width: int) -> "View":
        """This view, then a crop that lies inside it."""
        if self.resizes:
            left = self.out_width - left - width if self.mirror_after else left
            return View(*self[:7], self.out_top + top, self.out_left + left, height, width, *self[11:])
        mirror = self.mirror_before
        top, left = self.top + top, self.left + (self.width - left - width if mirror else left)
        return _new(
            View, (top, left, height, width, mirror, height, width, 0, 0, height, width, False, False, False)
        )

    def resized(self, height: int, width: int, bicubic: bool, as_torch: bool = False) -> "View":
        """This view, which must not resize yet, then a resize."""
        return _new(View, (*self[:5], height, width, 0, 0, height, width, False, bicubic, as_torch))

    def mirrored(self) -> "View":
        if self.resizes:
            return _new(View, (*self[:11], not self.mirror_after, *self[12:]))
        return _new(View, (*self[:4], not self.mirror_before, *self[5:]))

    def reach(self) -> tuple[int, int, int, int]:
        """The (top, left, bottom, right) of the image's pixels that the result depends on."""
        top, bottom = self._reach(self.height, self.resized_height, self.out_top, self.out_height)
        left, right = self._reach(self.width, self.resized_width, self.out_left, self.out_width)
        if self.mirror_before:
            left, right = self.width - right, self.width - left
        return self.top + top, self.left + left, self.top + bottom, self.left + right

    def _reach(self, size: int, resized: int, first: int, count: int) -> tuple[int, int]:
        if count == resized:
            return 0, size
        scale = size / resized
        support = max(scale, 1) * (2 if self.bicubic else 1)
        low, high = scale * (first + 0.5) - support + 0.5, scale * (first + count - 0.5) + support + 0.5
        return max(int(low), 0), min(int(high), size)


class Border(NamedTuple):
    """What padding is made of."""

    mode: str = "constant"  # or "edge", "reflect" or "symmetric", as NumPy has them
    levels: tuple[int, ...] = (0,)  # one for all channels, or one each
    mask_id: int = 0


class Padding(NamedTuple):
    """A border around an image, which then lies at (top, left)."""

    top: int
    left: int
    out_height: int
    out_width: int
    border: Border = Border()

    def of_pixels(self, pixels: NDArray[Any]) -> NDArray[Any]:
        height, width, channels = pixels.shape
        bottom, right = self.top + height, self.left + width
        if self.border.mode != "constant":
            widths = (self.top, self.out_height - bottom), (self.left, self.out_width - right), (0, 0)
            return np.pad(pixels, widths, self.border.mode)  # type: ignore[call-overload]
        if len(levels := self.border.levels) not in (1, channels):
            raise OptionError(f"fill has {len(levels)} values, and the image has {channels} channel(s).")
        out = np.empty((self.out_height, self.out_width, channels), pixels.dtype)
        out[0] = levels
        out[1:] = out[0]
        out[self.top : bottom, self.left : right] = pixels
        return out

    def of_masks(self, masks: NDArray[Any]) -> NDArray[Any]:
        if self.border.mode != "constant":
            planes = masks.reshape(-1, *masks.shape[-2:]).transpose(1, 2, 0)
            return self.of_pixels(planes).transpose(2, 0, 1).reshape(*masks.shape[:-2], *self[2:4])
        out = np.full((*masks.shape[:-2], self.out_height, self.out_width), self.border.mask_id, masks.dtype)
        out[..., self.top : self.top + masks.shape[-2], self.left : self.left + masks.shape[-1]] = masks
        return out


class UpsideDown(NamedTuple):
    """A vertical flip."""

    out_height: int
    out_width: int

    def of_pixels(self, pixels: NDArray[Any]) -> NDArray[Any]:
        return pixels[::-1]

    def of_masks(self, masks: NDArray[Any]) -> NDArray[Any]:
        return masks[..., ::-1, :]


class Warp(NamedTuple):
    """An affine or perspective change. As Pillow's, the matrix takes a place in the result to its source."""

    out_height: int
    out_width: int
    matrix: tuple[float, ...]  # six numbers, or eight

    @property
    def reflects(self) -> bool:
        return bool(np.linalg.det(self._square()) < 0)

    def of_points(self, xy: NDArray[Any]) -> NDArray[np.float64]:
        """Where (..., 2) places end up. A pixel's centre lies at a half."""
        return _projected(np.linalg.inv(self._square()), xy)

    def of_masks(self, masks: NDArray[Any]) -> NDArray[Any]:
        centres = np.stack(np.meshgrid(np.arange(self.out_width), np.arange(self.out_height)), -1) + 0.5
        x, y = np.moveaxis(np.floor(_projected(self._square(), centres)), -1, 0)
        inside = (x >= 0) & (x < masks.shape[-1]) & (y >= 0) & (y < masks.shape[-2])
        rows, columns = (np.where(inside, axis, 0).astype(np.intp) for axis in (y, x))
        return masks[..., rows, columns] * inside

    def _square(self) -> NDArray[np.float64]:
        return np.array([*(*self.matrix, 0, 0)[:8], 1], np.float64).reshape(3, 3)


def _projected(matrix: NDArray[Any], xy: NDArray[Any]) -> NDArray[np.float64]:
    places = xy @ matrix[:, :2].T + matrix[:, 2]
    return places[..., :2] / places[..., 2:]


Move = View | Padding | UpsideDown | Warp
Moves = list[Move]  # The decoder's start and end with a view, and nearly always are just one.
