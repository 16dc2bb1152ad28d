"""Makes the pixels of a `View`, decoding as little of the image as it can."""

import functools
from time import perf_counter
from typing import NamedTuple, cast

import numpy as np

from shardkit import native
from shardkit.images import pillow
from shardkit.images.codecs import MODES, Pixels, decode
from shardkit.images.jpeg import Buffer, decode_jpeg, splice
from shardkit.images.view import Moves, View

# For each scale, the decoded pixels that a draft keeps for each output pixel along both axes. With fewer, the
# decoder's own coarse filter shows through the resize, and the sharpest photos fall under 35 dB.
_DRAFT_HEADROOM = {8: 3.0, 4: 2.2, 2: 1.6}
_COARSE_COLOUR = 2  # From this shrinkage on, the resize smooths halved chroma, and the decoder need not.
_SMALL_OUTPUT = 64  # Below this side, the blurred edge of the crop is much of the picture.
_SCRATCH_LIMIT = 256 << 20


class Piece(NamedTuple):
    """The part of a JPEG that a view needs, as a smaller JPEG, and where it lies in the whole image."""

    jpeg: Buffer
    top: int
    left: int
    height: int
    width: int
    shrink: int  # to be decoded at 1/shrink of its size
    view: View
    whole: Buffer  # the original, for Pillow to decode if simplejpeg refuses the piece


class Renderer:
    """Renders a JPEG in two steps, `cut` then `from_piece`. It reuses a buffer, so one thread owns it."""

    def __init__(self, mode: str, *, draft: bool, native_resize: bool, seconds: dict[str, float]) -> None:
        self._mode = mode
        self.channels, self.dtype = MODES[mode]
        self._draft = draft and native.BUILT and mode != "I;16"
        self._native_resize = native_resize and native.BUILT and mode != "I;16"
        self._seconds = seconds  # Each phase adds its time to this.
        self._scratch = np.empty(0, np.uint8)

    def cut(
        self, jpeg: Buffer, seek: Buffer, height: int, width: int, view: View, *, for_others: bool = False
    ) -> Piece:
        """Splice out what the view needs. `for_others` says that another decoder will render it."""
        shrink = draft_factor(view) if self._draft else 1
        if shrink == 1 and self._native_resize and not for_others:
            region = view.reach()
        else:  # torch and the GPU read the whole rectangle, and a draft's filter reads other pixels.
            region = (view.top, view.left, view.top + view.height, view.left + view.width)
        start = perf_counter()
        part, top, left, bottom, right = splice(jpeg, seek, height, width, region)
        self._seconds["splice"] += perf_counter() - start
        return Piece(part, top, left, bottom - top, right - left, shrink, view, jpeg)

    def render(self, source: Piece | Pixels, moves: Moves, out: Pixels) -> None:
        """`source` is pixels, or the piece that was cut for the first move."""
        for move in moves:
            if not isinstance(move, View):
                source = move.of_pixels(cast(Pixels, source))
                continue
            last = move is moves[-1]
            target = out if last else np.empty((move.out_height, move.out_width, self.channels), self.dtype)
            if isinstance(source, Piece):
                self.from_piece(source, target)
            else:
                self.from_pixels(source, move, target)
            source = target

    def from_piece(self, piece: Piece, out: Pixels) -> None:
        """Decode the piece, and write its view into `out`."""
        pixels, top, left, shrink = self.decode_piece(piece)
        self.from_pixels(pixels, piece.view, out, top, left, shrink)

    def decode_piece(self, piece: Piece) -> tuple[Pixels, int, int, int]:
        """Pixels that last until the next decode, with the `top`, `left` and `shrink` that `from_pixels` takes."""
        jpeg, top, left, height, width, shrink, view, whole = piece
        height, width = -(-height // shrink), -(-width // shrink)
        size = 3 * height * width
        if len(self._scratch) < size <= _SCRATCH_LIMIT:
            self._scratch = np.empty(2 * size, np.uint8)
        buffer = self._scratch if size <= _SCRATCH_LIMIT else None
        start = perf_counter()
        try:
            if shrink == 1:
                coarse_colour = self._draft and _shrinkage(view) >= _COARSE_COLOUR
                pixels = decode_jpeg(jpeg, coarse_colour=coarse_colour, buffer=buffer)
            else:
                pixels = decode_jpeg(jpeg, draft_size=(height, width), buffer=buffer)
            if self._mode != "RGB":
                pixels = pillow.convert(pixels, self._mode)
        except ValueError:  # Pillow reads more files, and explains its failures.
            pixels, top, left, shrink = decode(whole, self._mode), 0, 0, 1
        self._seconds["decode"] += perf_counter() - start
        return pixels, top, left, shrink

    def from_pixels(
        self, pixels: Pixels, view: View, out: Pixels, top: int = 0, left: int = 0, shrink: int = 1
    ) -> None:
        """`pixels` hold the image from (top, left) on, at 1/shrink of its size."""
        start = perf_counter()
        y, x = view.top - top, view.left - left
        if self._native_resize or (native.BUILT and out.itemsize == 1 and (shrink > 1 or not view.resizes)):
            resize_natively(pixels, view, out, y, x, shrink)
        else:
            out[:] = resize_with_torch(pixels[y : y + view.height, x : x + view.width], view)
        self._seconds["resize"] += perf_counter() - start


def draft_factor(view: View) -> int:
    """By how much libjpeg-turbo may shrink the image as it decodes: 1, 2, 4 or 8."""
    if min(view.height, view.width) < 16:  # simplejpeg picks the scale by size, and tiny sizes are ambiguous.
        return 1
    ratio = _shrinkage(view)
    return next((shrink for shrink, room in _DRAFT_HEADROOM.items() if ratio >= shrink * room), 1)


def _shrinkage(view: View) -> float:
    ratio = min(view.height / view.resized_height, view.width / view.resized_width)
    return ratio / 2 if min(view.out_height, view.out_width) < _SMALL_OUTPUT else ratio


def resize_natively(pixels: Pixels, view: View, out: Pixels, y: int, x: int, shrink: int = 1) -> None:
    """The view's rectangle starts at (y, x) of `pixels`, before they were shrunk."""
    _, _, height, width, before, resized_height, resized_width, top, left, rows, columns, after, bicubic = (
        view
    )
    native.resize(
        np.ascontiguousarray(pixels),
        pixels.shape,
        (y / shrink, height / shrink, resized_height, top, rows),
        (x / shrink, width / shrink, resized_width, left, columns, before, after),
        bicubic,
        out,
    )


def resize_with_torch(rectangle: Pixels, view: View) -> Pixels:
    pixels = rectangle[:, ::-1] if view.mirror_before else rectangle
    if view.resizes:
        import torch
        from torchvision.transforms.v2 import InterpolationMode, functional

        wide = pixels.dtype == np.uint16  # torchvision would truncate these, and wrap an overshoot.
        image = torch.from_numpy(np.array(pixels, np.float32 if wide else np.uint8, order="C"))
        how = InterpolationMode.BICUBIC if view.bicubic else InterpolationMode.BILINEAR
        image = functional.resize(image.permute(2, 0, 1), [view.resized_height, view.resized_width], how)
        pixels = (image.round_().clamp_(0, 65535) if wide else image).permute(1, 2, 0).numpy()
    window = pixels[view.out_top :, view.out_left :][: view.out_height, : view.out_width]
    return window[:, ::-1] if view.mirror_after else window


@functools.cache
def native_resize_is_exact() -> bool:
    """Whether the C resize is fast here and gives this torchvision's bytes, which depend on the processor."""
    if not native.BUILT or not native.has_avx2():
        return False
    pixels = np.random.default_rng(0).integers(0, 256, (47, 61, 3), np.uint8)
    for height, width, bicubic in ((20, 70, False), (53, 17, False), (20, 70, True)):
        view, out = View.whole(47, 61).resized(height, width, bicubic), np.empty((height, width, 3), np.uint8)
        resize_natively(pixels, view, out, 0, 0)
        if not np.array_equal(out, resize_with_torch(pixels, view)):
            return False
    return True
