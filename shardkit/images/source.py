"""A stored image, of which only what its programs read is decoded."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from shardkit.images.codecs import Pixels
from shardkit.images.jpeg import Buffer
from shardkit.images.program import Program, narrowed
from shardkit.images.render import Piece, Renderer
from shardkit.images.run import run
from shardkit.images.unconverted import Unconverted
from shardkit.images.view import Moves, View
from shardkit.nested import leaves

Wanted = Sequence[tuple[Program, Pixels]]  # a sample's finished programs, each with the memory for its result
_MOST_LOOKS = 2  # An image that is looked at more often than this is decoded whole, and kept.
_WORTH_JOINING = 1.2  # how much larger than its views' areas together the rectangle around them may be


class Original:
    """Pixels that nobody changes."""

    was_looked_at = False

    def __init__(self, pixels: Pixels, renderer: Renderer | None = None) -> None:
        self.pixels, self._renderer = pixels, renderer
        self.shape, self.is_wide = pixels.shape, pixels.itemsize > 1

    def program(self, moves: Moves | None = None) -> Program:
        """For the whole image, or what these moves make of it."""
        moves = moves or [View.whole(*self.shape[:2])]
        return Program(self, narrowed(moves), moves[-1].out_height, moves[-1].out_width, self.shape[2])

    def look(self, program: Program) -> Pixels:
        """The result of a program, while the transform is still running. It may be read-only."""
        self.was_looked_at = True
        if program.ops == (View.whole(*self.shape[:2]),):
            own = self.pixels.view()
            own.flags.writeable = False
            return own
        return self._run(self.pixels, 0, 0, 1, program)

    def render(self, wanted: Wanted) -> None:
        for program, out in wanted:
            self._run(self.pixels, 0, 0, 1, program, out)

    def outlive_sample(self) -> None:
        """A step has kept the image, and the memory that it was read into is about to be reused."""
        self.pixels = self.pixels if self.pixels.flags.owndata else self.pixels.copy()

    def _run(
        self, pixels: Pixels, top: int, left: int, shrink: int, program: Program, out: Pixels | None = None
    ) -> Pixels:
        out = np.empty(program[2:], pixels.dtype) if out is None else out
        if self._renderer is None:
            run(pixels, program.ops, out)
        else:
            self._renderer.run(pixels, top, left, shrink, program.ops, out)
        return out


class JpegOriginal(Original):
    _renderer: Renderer

    def __init__(self, jpeg: Buffer, seek: Buffer, size: tuple[int, int], renderer: Renderer) -> None:
        self.jpeg, self.seek, self._renderer = jpeg, seek, renderer
        self.shape, self.is_wide = (*size, renderer.channels), renderer.dtype is not np.uint8
        self._looks, self.is_decoded = 0, False

    def look(self, program: Program) -> Pixels:
        self._looks, self.was_looked_at = self._looks + 1, True
        whole = View.whole(*self.shape[:2])
        if not self.is_decoded:
            piece = self._cut(whole if self._looks > _MOST_LOOKS else cast(View, program.ops[0]))
            if (piece.height, piece.width) != self.shape[:2] or piece.shrink > 1:
                return self._run(*self._renderer.decode_piece(piece, lasting=True), program)
            self.pixels = self._renderer.decode_piece(piece._replace(view=whole), lasting=True)[0]
            self.is_decoded = True
        return super().look(program)

    def render(self, wanted: Wanted) -> None:
        if self.is_decoded:
            return super().render(wanted)
        view = cast(View, wanted[0][0].ops[0])
        if len(wanted) > 1:
            reaches = [cast(View, program.ops[0]).reach() for program, _ in wanted]
            tops, lefts, bottoms, rights = zip(*reaches)
            top, left = min(tops), min(lefts)
            view = View.whole(*self.shape[:2]).cropped(top, left, max(bottoms) - top, max(rights) - left)
            apart = sum((bottom - top) * (right - left) for top, left, bottom, right in reaches)
            if len(self.seek) and view.height * view.width > _WORTH_JOINING * apart:
                for one in wanted:
                    self.render([one])
                return
        decoded = self._renderer.decode_piece(self._cut(view))
        for program, out in wanted:
            self._run(*decoded, program, out)

    def outlive_sample(self) -> None:
        self.jpeg, self.seek = bytes(self.jpeg), bytes(self.seek)

    def _cut(self, view: View) -> Piece:
        return self._renderer.cut(self.jpeg, self.seek, self.shape[0], self.shape[1], view)


def waiting(images: Any) -> dict[Original, list[Unconverted]]:
    """The views in a transform's result that are still programs, by the image that they read."""
    found: dict[Original, list[Unconverted]] = {}
    for view in leaves(images):
        if type(view) is Unconverted and type(view.images) is Program:
            found.setdefault(view.images.source, []).append(view)
    return found


def render_all(images: Any, room: Callable[[int, tuple[int, ...]], Pixels] | None = None) -> None:
    """Replace those programs with their pixels. `room` gives each its memory, by its number and shape."""
    numbers = itertools.count()
    for source, views in waiting(images).items():
        programs = [view.images for view in views]
        for view, shape in zip(views, (program[2:] for program in programs)):
            view.images = room(next(numbers), shape) if room else np.empty(shape, np.uint8)
        source.render([(program, view.images) for program, view in zip(programs, views)])
