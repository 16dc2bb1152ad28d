"""Decodes a sample's pair with its image's moves, and as little of it as those need."""

from time import perf_counter
from typing import cast

import numpy as np

from shardkit.errors import DamageError, OptionError
from shardkit.fields.move import move_masks
from shardkit.fields.pairs import Paired, multiple_of, scaled, size_fault
from shardkit.images.codecs import Pixels, decode_pair
from shardkit.images.jpeg import plain_size
from shardkit.images.program import narrowed
from shardkit.images.render import Piece, Renderer
from shardkit.images.view import Moves, View


class PairDecoder:
    def __init__(self, renderer: Renderer, mode: str, seconds: dict[str, float]) -> None:
        self._renderer, self._mode, self._seconds = renderer, mode, seconds

    def decode(self, name: str, pair: Paired, upright: bool, image: tuple[int, int], moves: Moves) -> Pixels:
        """(H, W, C) pixels, or (H, W) values for 16-bit grey. `moves` are for an image of the size `image`."""
        try:
            if size := plain_size(pair.image, pair.seek, upright):
                moves = _matching(name, size, image, moves)
                return self._rendered(self._renderer.cut(*pair, *size, cast(View, narrowed(moves)[0])), moves)
            start = perf_counter()
            pixels = decode_pair(pair.image, self._mode, upright=upright)
            self._seconds["decode"] += perf_counter() - start
        except DamageError as error:
            raise DamageError(f'its pair "{name}" cannot be read: {error}') from None
        moves = _matching(name, pixels.shape[:2], image, moves)
        return move_masks(pixels, moves) if pixels.ndim == 2 else self._rendered(pixels, moves)

    def _rendered(self, source: Piece | Pixels, moves: Moves) -> Pixels:
        renderer = self._renderer
        out = np.empty((moves[-1].out_height, moves[-1].out_width, renderer.channels), renderer.dtype)
        renderer.render(source, narrowed(moves), out)
        return out


def _matching(name: str, size: tuple[int, ...], image: tuple[int, int], moves: Moves) -> Moves:
    if moves == [View.whole(*image)]:  # Other people's tars may hold a pair of any size.
        return [View.whole(*size)]
    if not (times := multiple_of(size, image)):
        raise OptionError(f"{size_fault(name, size, image)}, or leave it out of fields.")
    return scaled(moves, times)
