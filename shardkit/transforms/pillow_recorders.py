"""Recorders for Pillow's functions, and the moves that those make.

Each takes the arguments of the function that hooks.py pairs it with, and returns None to decline.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageFilter
from PIL.Image import Resampling, Transform, Transpose

from shardkit.images.pillow_memory import CHANNELS
from shardkit.images.program import Op
from shardkit.images.view import Border, Move, Padding, UpsideDown, View, Warp
from shardkit.transforms.lazy_pillow import contents_of, lazy_image, program_of, recorded
from shardkit.transforms.recording import Change, Function, active, trail_of, with_trail

_SMOOTH = (Resampling.BILINEAR, Resampling.BICUBIC)
# Whether each swaps the axes, then flips top to bottom, and then left to right.
_TRANSPOSES = {
    Transpose.FLIP_LEFT_RIGHT: (False, False, True),
    Transpose.FLIP_TOP_BOTTOM: (False, True, False),
    Transpose.ROTATE_180: (False, True, True),
    Transpose.TRANSPOSE: (True, False, False),
    Transpose.ROTATE_90: (True, True, False),
    Transpose.ROTATE_270: (True, False, True),
    Transpose.TRANSVERSE: (True, True, True),
}


def then(image: Any, *op: Any) -> Image.Image | None:
    program = program_of(image)
    return program and lazy_image(program.then(op), image)


def _moved(image: Any, moves: Sequence[Move]) -> Image.Image | None:
    program = program_of(image)
    return program and lazy_image(program.moved(*moves), image)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def copy(image: Any) -> Image.Image | None:
    program = recorded(image)
    return program and lazy_image(program, image)


def convert(image: Any, mode: str | None = None) -> Image.Image | None:
    if mode is None or mode == image.mode:
        return copy(image)
    return then(image, Op.GREY, CHANNELS[mode]) if mode in CHANNELS and recorded(image) else None


def crop_moves(image: Any, box: Any = None) -> list[Move]:
    width, height = image.size
    left, top, right, bottom = (0, 0, width, height) if box is None else map(int, map(round, box))
    if right <= left or bottom <= top:
        raise ValueError
    if left >= 0 and top >= 0 and right <= width and bottom <= height:
        return [View.whole(height, width).cropped(top, left, bottom - top, right - left)]
    y, x = max(-top, 0), max(-left, 0)
    border = Padding(y, x, y + max(height, bottom), x + max(width, right))
    return [border, View.whole(*border[2:4]).cropped(top + y, left + x, bottom - top, right - left)]


def crop(image: Any, box: Any = None) -> Image.Image | None:
    return recorded(image) and _moved(image, crop_moves(image, box))


def resize_moves(
    image: Any, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
) -> list[Move]:
    width, height = map(range(1 << 31).index, size)
    if box is not None and tuple(box) != (0, 0, *image.size):
        return transform_moves(image, size, Transform.EXTENT, box)
    return [View.whole(image.height, image.width).resized(height, width, resample != Resampling.BILINEAR)]


def resize(
    image: Any, size: Any, resample: Any = None, box: None = None, reducing_gap: None = None
) -> Image.Image | None:
    covered = (resample is None or resample in _SMOOTH) and box is None and reducing_gap is None
    if (
        not covered
        or type(size) not in (tuple, list)
        or not all(isinstance(n, int | np.integer) and n for n in size)
    ):
        return None
    return _moved(image, resize_moves(image, [int(side) for side in size], resample))


def _flips(height: int, width: int, vertical: bool, horizontal: bool) -> list[Move]:
    moves: list[Move] = [UpsideDown(height, width)] * vertical
    return moves + [View.whole(height, width).mirrored()] * horizontal


def transpose_moves(image: Any, method: Any) -> list[Move]:
    swaps, *flips = _TRANSPOSES[Transpose(method)]
    if not swaps:
        return _flips(image.height, image.width, *flips)
    return [Warp(image.width, image.height, (0, 1, 0, 1, 0, 0)), *_flips(image.width, image.height, *flips)]


def transpose(image: Any, method: Any) -> Image.Image | None:
    if _TRANSPOSES[Transpose(method)][0]:
        return then(image, Op.TRANSPOSE, Transpose(method))
    return _moved(image, transpose_moves(image, method))


def transform_moves(image: Any, size: Any, method: Any, data: Any = None, *_: Any, **__: Any) -> list[Move]:
    width, height = map(int, size)
    if hasattr(method, "getdata"):
        method, data = method.getdata()
    if method == Transform.EXTENT:
        left, top, right, bottom = data
        data = (right - left) / width, 0, left, 0, (bottom - top) / height, top
    elif method not in (Transform.AFFINE, Transform.PERSPECTIVE):
        raise ValueError
    return [Warp(height, width, tuple(map(float, data[: 8 if method == Transform.PERSPECTIVE else 6])))]


def transform(
    image: Any,
    size: Any,
    method: Any,
    data: Any = None,
    resample: Any = Resampling.NEAREST,
    fill: Any = 1,
    fillcolor: Any = None,
) -> Image.Image | None:
    if method != Transform.AFFINE or resample not in (Resampling.NEAREST, *_SMOOTH):
        return None
    (width, height), matrix = size, tuple(data[:6])
    if not all(type(side) is int and side > 0 for side in size) or sum(map(is_number, matrix)) != 6:
        return None
    return then(image, Op.WARP, height, width, matrix, resample, (_levels(image, fillcolor) * 3)[:3])


def _levels(image: Any, colour: Any) -> tuple[int, ...]:
    """Pillow has rules of its own for other colours, such as one number for all of RGB."""
    channels = CHANNELS.get(image.mode, 0)
    colour = ImageColor.getcolor(colour, image.mode) if isinstance(colour, str) else colour
    if colour is None or (type(colour) is int and colour == 0):
        return (0,) * channels
    levels = colour if type(colour) is tuple else (colour,)
    if len(levels) != channels or not all(type(level) is int and 0 <= level < 256 for level in levels):
        raise ValueError
    return levels


def _padding(image: Any, sides: Any, border: Border) -> list[Move]:
    sides = tuple(sides) if isinstance(sides, tuple | list) else (sides,)
    left, top, right, bottom = map(int, sides * (4 // len(sides)))
    if min(left, top, right, bottom) < 0 and border.mode == "constant":
        return crop_moves(image, (-left, -top, image.width + right, image.height + bottom))
    if not all(isinstance(side, int) and side >= 0 for side in sides):
        raise ValueError
    return [Padding(top, left, top + image.height + bottom, left + image.width + right, border)]


def expand_moves(image: Any, border: Any = 0, fill: Any = 0) -> list[Move]:
    return _padding(image, border, Border(levels=_levels(image, fill)))


def expand(image: Any, border: Any = 0, fill: Any = 0) -> Image.Image | None:
    sides = border if type(border) is tuple else (border, border)
    covered = len(sides) > 1 and all(type(side) is int and side >= 0 for side in sides)
    return _moved(image, expand_moves(image, border, fill)) if covered else None


def pad_moves(image: Any, padding: Any, fill: Any = 0, padding_mode: str = "constant") -> list[Move] | None:
    """torchvision's. A constant border reaches `expand`."""
    covered = padding_mode in ("edge", "reflect", "symmetric")
    return _padding(image, padding, Border(padding_mode)) if covered else None


def pad(image: Any, padding: Any, fill: Any = 0, padding_mode: str = "constant") -> Image.Image | None:
    moves = pad_moves(image, padding, fill, padding_mode)
    return _moved(image, moves) if moves else None


def point(image: Any, lut: Any, mode: None = None) -> Image.Image | None:
    if mode is not None or image.mode not in CHANNELS:
        return None
    if callable(lut):
        lut = [lut(level) for level in range(256)] * CHANNELS[image.mode]
    if type(lut) is not list or len(lut) != 256 * CHANNELS[image.mode]:
        return None
    try:
        table = bytes(lut)
    except (TypeError, ValueError):
        table = bytes(min(max(round(level), 0), 255) for level in lut)
    return then(image, Op.TABLE, table)


def filter_moves(image: Any, filter: Any) -> list[Move] | None:
    """A user's own filter, or kernel, may shift the image."""
    kind = filter if isinstance(filter, type) else type(filter)
    return [] if kind.__module__ == ImageFilter.__name__ and kind is not ImageFilter.Kernel else None


def blur(image: Any, filter: Any) -> Image.Image | None:
    if type(filter) is not ImageFilter.GaussianBlur:
        return None
    radius: Any = filter.radius
    across, down = (radius, radius) if is_number(radius) else radius
    covered = is_number(across) and is_number(down) and min(across, down) > 0
    return then(image, Op.BLUR, across, down) if covered else None


def autocontrast(image: Any, cutoff: Any = 0) -> Image.Image | None:
    return None if cutoff else then(image, Op.AUTOCONTRAST)


def equalize(image: Any) -> Image.Image | None:
    return then(image, Op.EQUALIZE)


def exif_transpose(image: Any) -> Image.Image | None:
    """The loader has applied the file's own orientation."""
    return None if image.info or image._exif else copy(image)


def hue(image: Any, hue_factor: Any) -> Image.Image | None:
    covered = is_number(hue_factor) and abs(hue_factor) <= 0.5 and getattr(image, "mode", None) == "RGB"
    return then(image, Op.HUE, int(hue_factor * 255) % 256) if covered else None


def grey(image: Any, num_output_channels: int = 1) -> Image.Image | None:
    return then(image, Op.GREY, int(num_output_channels)) if num_output_channels in (1, 3) else None


def enhancer_init(kind: type, code: Op) -> Callable[[Function], Function]:
    """An enhancer blends its image with a `degenerate` one, which is its own result for a factor of 0."""

    def hook(real: Function) -> Function:
        def init(self: Any, image: Any) -> None:
            program = program_of(image) if type(self) is kind and active.run else None
            if program is None:
                return real(self, image)
            degenerate = program.then((code, 0.0))
            self.image, self.degenerate = image, lazy_image(degenerate)
            self.recorded = code, program, degenerate, None if recorded(image) else contents_of(image)

        return init

    return hook


def enhance(real: Function) -> Function:
    def record(self: Any, factor: Any) -> Image.Image | None:
        if not (hasattr(self, "recorded") and is_number(factor)):
            return None
        code, program, degenerate, contents = self.recorded
        unchanged = contents_of(self.image) == contents if contents else recorded(self.image) is program
        if not unchanged or recorded(self.degenerate) is not degenerate:
            return None
        return lazy_image(program.then((code, float(factor))), self.image)

    def hook(self: Any, factor: Any) -> Any:
        result = record(self, factor) or real(self, factor)
        known = type(self).__module__ == "PIL.ImageEnhance"
        if known and (run := active.run) and run.start and (trail := trail_of(self.image)):
            kind = type(self)
            with_trail(result, (*trail, Change((), lambda other: kind(other).enhance(factor), colours=True)))
        return result

    return hook


def thumbnail(real: Function) -> Function:
    def hook(image: Image.Image, *args: Any, **kwargs: Any) -> None:
        trail, before = trail_of(image), View.whole(image.height, image.width)
        real(image, *args, **kwargs)
        if trail is not None:
            size, move = image.size, before.resized(image.height, image.width, True)
            with_trail(image, (*trail, Change([move], lambda other: other.resize(size))))

    return hook


def paste(real: Function) -> Function:
    """Pasting an image onto a plain canvas, as a letterbox does, gives it a border."""

    def hook(canvas: Image.Image, im: Any, box: Any = None, mask: Any = None) -> None:
        trail = trail_of(im) if isinstance(im, Image.Image) and mask is None and im is not canvas else None
        colours = canvas.getcolors(1) if trail and not isinstance(box, Image.Image) else None
        real(canvas, im, box, mask)
        if trail and colours:
            (left, top), mode, size = (box or (0, 0))[:2], canvas.mode, canvas.size

            def again(other: Image.Image) -> Image.Image:
                real(result := Image.new(mode, size, colours[0][1]), other, box)
                return result

            moves = crop_moves(im, (-left, -top, canvas.width - left, canvas.height - top))
            with_trail(canvas, (*trail, Change(moves, again)))

    return hook
