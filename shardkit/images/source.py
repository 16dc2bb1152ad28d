"""A stored image whose crops are not known yet, and so is decoded when the first one is asked for."""

from collections import defaultdict
from collections.abc import Callable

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
        self.size, self.channels = size, renderer.channels
        self._renderer, self._decode, self._cut = renderer, decode, cut
        self._pixels: Pixels | None = None

    @classmethod
    def of(cls, pixels: Pixels) -> "Source":
        """For a trial, where speed does not count."""
        mode = "RGB" if pixels.shape[2] == 3 else "L"
        renderer = Renderer(mode, draft=False, native_resize=False, seconds=defaultdict(float))
        return cls(renderer, (pixels.shape[0], pixels.shape[1]), lambda: pixels)

    def expect_several_crops(self) -> None:
        """Decoding the whole image once then costs less than a splice and a decode for each."""
        self._cut = None

    def render(self, moves: Moves) -> Pixels:
        moves = narrowed(moves)
        first, last = moves[0], moves[-1]
        out = np.empty((last.out_height, last.out_width, self.channels), self._renderer.dtype)
        if self._cut is not None and isinstance(first, View):
            self._renderer.render(self._cut(first), moves, out)
        else:
            self._pixels = self._decode() if self._pixels is None else self._pixels
            self._renderer.render(self._pixels, moves, out)
        return out
