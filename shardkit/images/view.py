"""`View`: any chain of crops and flips with one resize, as a single description of the wanted pixels."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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

    @classmethod
    def whole(cls, height: int, width: int) -> "View":
        return _new(cls, (0, 0, height, width, False, height, width, 0, 0, height, width, False, False))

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
            View, (top, left, height, width, mirror, height, width, 0, 0, height, width, False, False)
        )

    def resized(self, height: int, width: int, bicubic: bool) -> "View":
        """This view, which must not resize yet, then a resize."""
        return _new(View, (*self[:5], height, width, 0, 0, height, width, False, bicubic))

    def mirrored(self) -> "View":
        if self.resizes:
            return View(*self[:11], not self.mirror_after, self.bicubic)
        return self._replace(mirror_before=not self.mirror_before)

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


class Padding(NamedTuple):
    """Black borders around an image, which then lies at (top, left)."""

    top: int
    left: int
    out_height: int
    out_width: int

    def padded(self, array: NDArray[Any], axis: int) -> NDArray[Any]:
        """`axis` is the height's, and the width's follows it."""
        widths = [(0, 0)] * array.ndim
        widths[axis] = (self.top, self.out_height - self.top - array.shape[axis])
        widths[axis + 1] = (self.left, self.out_width - self.left - array.shape[axis + 1])
        return np.pad(array, widths)


Moves = list[View | Padding]  # It starts and ends with a view, and nearly always is just one.


class Encoded(NamedTuple):
    """What a worker hands over in place of pixels when the device decodes."""

    data: NDArray[np.uint8]  # a JPEG's bytes, or (H, W, C) pixels where only the worker can decode the file
    view: View  # relative to `data`
