"""Makes the pixels of a program, decoding as little of the image as it can."""

from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np

from shardkit import native
from shardkit.images import pillow
from shardkit.images.codecs import MODES, Pixels, decode
from shardkit.images.jpeg import Buffer, decode_jpeg, decode_region, decodes_regions, splice
from shardkit.images.program import Operation
from shardkit.images.run import run
from shardkit.images.view import View

# For each scale, the decoded pixels that a draft keeps for each output pixel along both axes. With fewer, the
# decoder's own coarse filter shows through the resize, and the sharpest photos fall under 35 dB.
_DRAFT_HEADROOM = {8: 3.0, 4: 2.2, 2: 1.6}
_COARSE_COLOUR = 2  # From this shrinkage on, the resize smooths halved chroma, and the decoder need not.
_SMALL_OUTPUT = 64  # Below this side, the blurred edge of the crop is much of the picture.
_SCRATCH_LIMIT = 256 << 20
_Region = tuple[int, int, int, int]  # top, left, bottom and right


class Piece(NamedTuple):
    """The part of a JPEG that a view needs, and where it lies in the whole image."""

    jpeg: Buffer  # a smaller JPEG of that part, unless there is a `seek`
    top: int
    left: int
    height: int
    width: int
    shrink: int  # to be decoded at 1/shrink of its size
    view: View
    whole: Buffer  # the original, for Pillow to decode if simplejpeg refuses the piece
    seek: Buffer = b""  # the original's index, if the part is to be decoded straight from it


class Renderer:
    """Renders a JPEG in two steps, `cut` then `render`. It reuses a buffer, so one thread owns it."""

    def __init__(self, mode: str, *, draft: bool, seconds: dict[str, float]) -> None:
        self._mode = mode
        self.channels, self.dtype = MODES[mode]
        self._draft = draft and native.BUILT and mode != "I;16"
        self._seconds = seconds  # Each phase adds its time to this.
        self._scratch = np.empty(0, np.uint8)

    def cut(self, jpeg: Buffer, seek: Buffer, height: int, width: int, view: View) -> Piece:
        """Choose what the view needs."""
        shrink = draft_factor(view) if self._draft else 1
        # Our own decoder has no drafts, and is faster than libjpeg-turbo's at any scale but the smallest.
        if shrink < 8 and len(seek) and self._mode == "RGB" and decodes_regions():
            top, left, bottom, right = view.reach()
            return Piece(jpeg, top, left, bottom - top, right - left, 1, view, jpeg, seek)
        region = view.reach()
        if shrink > 1:  # A draft's filter reads other pixels.
            region = (view.top, view.left, view.top + view.height, view.left + view.width)
        return self._spliced(jpeg, seek, (height, width), region, shrink, view)

    def render(self, source: Piece | Pixels, ops: Sequence[Operation], out: Pixels) -> None:
        """`source` is pixels, or the piece that was cut for the first operation."""
        if type(source) is Piece:
            self.run(*self.decode_piece(source), ops, out)
        else:
            self.run(source, 0, 0, 1, ops, out)  # type: ignore[arg-type]

    def decode_piece(self, piece: Piece, *, lasting: bool = False) -> tuple[Pixels, int, int, int]:
        """The first arguments of `run`. Unless the pixels are `lasting`, the next decode overwrites them."""
        jpeg, top, left, height, width, shrink, view, whole, seek = piece
        height, width = -(-height // shrink), -(-width // shrink)
        size = 3 * height * width
        reuses = size <= _SCRATCH_LIMIT and not lasting
        if reuses and len(self._scratch) < size:
            self._scratch = np.empty(2 * size, np.uint8)
        buffer = self._scratch if reuses else None
        start = perf_counter()
        if len(seek):
            pixels = (np.empty(size, np.uint8) if buffer is None else buffer[:size]).reshape(height, width, 3)
            taken = decode_region(jpeg, seek, top, left, pixels)
            self._seconds["decode"] += perf_counter() - start
            if taken:
                return pixels, top, left, 1
            region = (top, left, top + height, left + width)
            piece = self._spliced(jpeg, seek, native.jpeg_size(jpeg), region, 1, view)
            return self.decode_piece(piece, lasting=lasting)
        try:
            if shrink == 1:
                pixels = decode_jpeg(jpeg, coarse_colour=self._has_coarse_colour(view), buffer=buffer)
            else:
                pixels = decode_jpeg(jpeg, draft_size=(height, width), buffer=buffer)
            if self._mode != "RGB":
                pixels = pillow.convert(pixels, self._mode)
        except ValueError:  # Pillow reads more files, and explains its failures.
            pixels, top, left, shrink = decode(whole, self._mode), 0, 0, 1
        self._seconds["decode"] += perf_counter() - start
        return pixels, top, left, shrink

    def run(
        self, pixels: Pixels, top: int, left: int, shrink: int, ops: Sequence[Operation], out: Pixels
    ) -> None:
        """`pixels` hold the image from (top, left) on, at 1/shrink of its size."""
        start = perf_counter()
        run(pixels, ops, out, top, left, shrink)
        self._seconds["transform" if tuple in map(type, ops) else "resize"] += perf_counter() - start

    def _spliced(
        self, jpeg: Buffer, seek: Buffer, size: tuple[int, int], region: _Region, shrink: int, view: View
    ) -> Piece:
        start = perf_counter()
        part, top, left, bottom, right = splice(jpeg, seek, *size, region)
        self._seconds["splice"] += perf_counter() - start
        return Piece(part, top, left, bottom - top, right - left, shrink, view, jpeg)

    def _has_coarse_colour(self, view: View) -> bool:
        return self._draft and _shrinkage(view) >= _COARSE_COLOUR


def draft_factor(view: View) -> int:
    """By how much libjpeg-turbo may shrink the image as it decodes: 1, 2, 4 or 8."""
    if min(view.height, view.width) < 16:  # simplejpeg picks the scale by size, and tiny sizes are ambiguous.
        return 1
    ratio = _shrinkage(view)
    return next((shrink for shrink, room in _DRAFT_HEADROOM.items() if ratio >= shrink * room), 1)


def _shrinkage(view: View) -> float:
    ratio = min(view.height / view.resized_height, view.width / view.resized_width)
    return ratio / 2 if min(view.out_height, view.out_width) < _SMALL_OUTPUT else ratio
