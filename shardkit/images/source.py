"""A stored image, of which only what its programs read is decoded."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from shardkit.images.codecs import Pixels
from shardkit.images.jpeg import Buffer
from shardkit.images.program import Program, narrowed
from shardkit.images.render import Piece, Renderer
from shardkit.images.run import run
from shardkit.images.view import Moves, View

Wanted = Sequence[tuple[Program, Pixels]]  # a sample's finished programs, each with the memory for its result
_MOST_LOOKS = 2  # An image that is looked at more often than this is decoded whole, and kept.
_WORTH_JOINING = 1.2  # how much larger than its views' areas together the rectangle around them may be


class Source:
    """Pixels that nobody changes."""

    def __init__(self, pixels: Pixels, renderer: Renderer | None = None) -> None:
        self._pixels, self._renderer = pixels, renderer
        self.shape, self.is_wide = pixels.shape, pixels.itemsize > 1

    def program(self, moves: Moves | None = None) -> Program:
        """For the whole image, or what these moves make of it."""
        moves = moves or [View.whole(*self.shape[:2])]
        return Program(self, narrowed(moves), moves[-1].out_height, moves[-1].out_width, self.shape[2])

    def look(self, program: Program) -> Pixels:
        """The result of a program, while the transform is still running. It may be read-only."""
        if program.ops == (View.whole(*self.shape[:2]),):
            own = self._pixels.view()
            own.flags.writeable = False
            return own
        return self._run(self._pixels, 0, 0, 1, program)

    def render(self, wanted: Wanted) -> None:
        for program, out in wanted:
            self._run(self._pixels, 0, 0, 1, program, out)

    def outlive_sample(self) -> None:
        """A step has kept the image, and the memory that it was read into is about to be reused."""
        self._pixels = self._pixels if self._pixels.flags.owndata else self._pixels.copy()

    def _run(
        self, pixels: Pixels, top: int, left: int, shrink: int, program: Program, out: Pixels | None = None
    ) -> Pixels:
        out = np.empty(program[2:], pixels.dtype) if out is None else out
        if self._renderer is None:
            run(pixels, program.ops, out)
        else:
            self._renderer.run(pixels, top, left, shrink, program.ops, out)
        return out


class JpegSource(Source):
    _renderer: Renderer

    def __init__(self, jpeg: Buffer, seek: Buffer, size: tuple[int, int], renderer: Renderer) -> None:
        self._jpeg, self._seek, self._renderer = jpeg, seek, renderer
        self.shape, self.is_wide = (*size, renderer.channels), renderer.dtype is not np.uint8
        self._looks, self._decoded = 0, False

    def look(self, program: Program) -> Pixels:
        self._looks += 1
        whole = View.whole(*self.shape[:2])
        if not self._decoded:
            piece = self._cut(whole if self._looks > _MOST_LOOKS else cast(View, program.ops[0]))
            if (piece.height, piece.width) != self.shape[:2] or piece.shrink > 1:
                return self._run(*self._renderer.decode_piece(piece, lasting=True), program)
            self._pixels = self._renderer.decode_piece(piece._replace(view=whole), lasting=True)[0]
            self._decoded = True
        return super().look(program)

    def render(self, wanted: Wanted) -> None:
        if self._decoded:
            return super().render(wanted)
        view = cast(View, wanted[0][0].ops[0])
        if len(wanted) > 1:
            reaches = [cast(View, program.ops[0]).reach() for program, _ in wanted]
            tops, lefts, bottoms, rights = zip(*reaches)
            top, left = min(tops), min(lefts)
            view = View.whole(*self.shape[:2]).cropped(top, left, max(bottoms) - top, max(rights) - left)
            apart = sum((bottom - top) * (right - left) for top, left, bottom, right in reaches)
            if len(self._seek) and view.height * view.width > _WORTH_JOINING * apart:
                for one in wanted:
                    self.render([one])
                return
        decoded = self._renderer.decode_piece(self._cut(view))
        for program, out in wanted:
            self._run(*decoded, program, out)

    def outlive_sample(self) -> None:
        self._jpeg, self._seek = bytes(self._jpeg), bytes(self._seek)

    def _cut(self, view: View) -> Piece:
        return self._renderer.cut(self._jpeg, self._seek, self.shape[0], self.shape[1], view)
