"""Crops, flips and one resize, folded into a single description of which pixels are wanted."""

from typing import NamedTuple


class View(NamedTuple):
    """Take a rectangle of the image, mirror it, resize it, take a window of that, and mirror that.

    The two mirrors stand apart because a resize's rounding is not symmetric.
    """

    top: int
    left: int
    height: int
    width: int
    mirror_before: bool
    resized_height: int
    resized_width: int
    window_top: int
    window_left: int
    out_height: int
    out_width: int
    mirror_after: bool
    bicubic: bool  # else bilinear; antialiased either way
