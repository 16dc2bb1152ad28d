"""A stored image whose crops are not known yet, and so is decoded when the first one is asked for."""

from collections import defaultdict
from collections.abc import Callable
from typing import cast

import numpy as np

from shardkit.images.codecs import Pixels
from shardkit.images.render import Piece, Renderer
from shardkit.images.view import Moves, View, narrowed


class Source:
    """`cut` splices out what a view needs of a JPEG, and `decode` gives the whole image."""

    def __init__(
        self,
        renderer: Renderer,
        size: tuple[int, int],
        decode: Callable[[], Pixels],
        cut: Callable[[View], Piece] | None = None,
    ) -> None:
        self.size, self.channels, self.dtype = size, renderer.channels, renderer.dtype
        self._renderer, self._decode, self._cut = renderer, decode, cut
        self._pixels: Pixels | None = None
        self._top = self._left = 0  # where those pixels lie in the image
        self._several = False

    @classmethod
    def of(cls, pixels: Pixels) -> "Source":
        """For a trial, where speed does not count."""
        mode = "RGB" if pixels.shape[2] == 3 else "L"
        renderer = Renderer(mode, draft=False, native_resize=False, seconds=defaultdict(float))
        return cls(renderer, (pixels.shape[0], pixels.shape[1]), lambda: pixels)

    def expect_several_crops(self) -> None:
        """Decoding the whole image once then costs less than a splice and a decode for each."""
        self._several = True

    def decode_for(self, all_moves: list[Moves]) -> None:
        """Decode the rectangle around these crops. Render them, and no others, before another image is decoded."""
        if self._cut is None or self._pixels is not None:
            return
        views = [cast(View, narrowed(moves)[0]) for moves in all_moves]
        top, left = min(view.top for view in views), min(view.left for view in views)
        bottom, right = max(v.top + v.height for v in views), max(v.left + v.width for v in views)
        piece = self._cut(View.whole(*self.size).cropped(top, left, bottom - top, right - left))
        self._pixels, self._top, self._left, _ = self._renderer.decode_piece(piece)

    def render(self, moves: Moves) -> Pixels:
        moves = narrowed(moves)
        first, last = cast(View, moves[0]), moves[-1]
        out = np.empty((last.out_height, last.out_width, self.channels), self.dtype)
        if self._pixels is None and self._cut is not None and not self._several:
            self._renderer.render(self._cut(first), moves, out)
        else:
            self._pixels = self._decode() if self._pixels is None else self._pixels
            moves[0] = first._replace(top=first.top - self._top, left=first.left - self._left)
            self._renderer.render(self._pixels, moves, out)
        return out
