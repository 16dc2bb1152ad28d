"""The transform steps that the decoder takes over, without torch.

Each draws its parameters as torchvision does, from uniform numbers that it is given, and narrows a view.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from shardkit.errors import OptionError
from shardkit.images.view import Border, Moves, Padding, UpsideDown, View


@dataclass(frozen=True)
class Resize:
    size: tuple[int, ...]  # the short side, (height, width), or nothing
    max_size: int | None
    bicubic: bool
    as_torch: bool = False
    draws = 0

    def apply(self, moves: Moves, view: View, uniform: Sequence[float]) -> View:
        return _resize(
            moves, view, *self.output(view.out_height, view.out_width), self.bicubic, self.as_torch
        )

    def output(self, height: int, width: int) -> tuple[int, int]:
        if len(self.size) == 2:
            return self.size[0], self.size[1]
        short, long = sorted((height, width))
        if self.size:
            short, long = self.size[0], int(self.size[0] * long / short)
        if self.max_size is not None and (long > self.max_size or not self.size):
            short, long = int(self.max_size * short / long), self.max_size
        return (long, short) if width <= height else (short, long)


@dataclass(frozen=True)
class CenterCrop:
    size: tuple[int, int]
    draws = 0

    def apply(self, moves: Moves, view: View, uniform: Sequence[float]) -> View:
        height, width = min(self.size[0], view.out_height), min(self.size[1], view.out_width)
        view = view.cropped(
            round((view.out_height - height) / 2), round((view.out_width - width) / 2), height, width
        )
        if (height, width) == self.size:
            return view
        moves += [view, Padding((self.size[0] - height) // 2, (self.size[1] - width) // 2, *self.size)]
        return View.whole(*self.size)


@dataclass(frozen=True)
class Pad:
    left: int
    right: int
    top: int
    bottom: int
    border: Border
    draws = 0

    def apply(self, moves: Moves, view: View, uniform: Sequence[float]) -> View:
        return self.widened(moves, view, 0, 0)

    def widened(self, moves: Moves, view: View, rows: int, columns: int) -> View:
        """With this many more rows above and below, and columns on each side."""
        height = view.out_height + self.top + self.bottom + 2 * rows
        width = view.out_width + self.left + self.right + 2 * columns
        if (height, width) == (view.out_height, view.out_width):
            return view
        moves += [view, Padding(self.top + rows, self.left + columns, height, width, self.border)]
        return View.whole(height, width)


@dataclass(frozen=True)
class RandomCrop:
    size: tuple[int, int]
    pad: Pad | None = None
    pad_if_needed: bool = False
    draws = 2

    def apply(self, moves: Moves, view: View, uniform: Sequence[float]) -> View:
        if (pad := self.pad) is not None:
            rows = max(self.size[0] - view.out_height - pad.top - pad.bottom, 0) * self.pad_if_needed
            columns = max(self.size[1] - view.out_width - pad.left - pad.right, 0) * self.pad_if_needed
            view = pad.widened(moves, view, rows, columns)
        if self.size[0] > view.out_height or self.size[1] > view.out_width:
            raise OptionError(
                f"RandomCrop takes {self.size[0]}x{self.size[1]} from an image of {view.out_height}x"
                f"{view.out_width}. Put a Resize before it, or pass pad_if_needed=True."
            )
        return _crop_anywhere(view, *self.size, uniform)


@dataclass(frozen=True)
class RandomResizedCrop:
    size: tuple[int, int]
    scale: tuple[float, float]
    ratio: tuple[float, float]
    bicubic: bool | None  # None tosses a coin for each image, as timm's "random" does.
    as_torch: bool = False

    @functools.cached_property
    def draws(self) -> int:
        return 22 + (self.bicubic is None)

    def apply(self, moves: Moves, view: View, uniform: Sequence[float]) -> View:
        bicubic = uniform[22] < 0.5 if self.bicubic is None else self.bicubic
        return _resize(moves, self._crop(view, uniform), *self.size, bicubic, self.as_torch)

    def _crop(self, view: View, uniform: Sequence[float]) -> View:
        full_height, full_width = view.out_height, view.out_width
        (small, large), (narrow, wide) = self.scale, self.ratio
        for attempt in range(2, 22, 2):
            area = full_height * full_width * (small + (large - small) * uniform[attempt])
            aspect = narrow * (wide / narrow) ** uniform[attempt + 1]
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= full_height and 0 < width <= full_width:
                return _crop_anywhere(view, height, width, uniform)
        return centred_crop(view, self.ratio)


def centred_crop(view: View, ratio: Sequence[float]) -> View:
    """What `RandomResizedCrop` takes when ten tries have not fitted."""
    height, width = view.out_height, view.out_width
    if width / height < min(ratio):
        height = max(round(width / min(ratio)), 1)
    elif width / height > max(ratio):
        width = max(round(height * max(ratio)), 1)
    return view.cropped((view.out_height - height) // 2, (view.out_width - width) // 2, height, width)


@dataclass(frozen=True)
class HorizontalFlip:
    probability: float
    draws = 1

    def apply(self, moves: Moves, view: View, uniform: Sequence[float]) -> View:
        return view.mirrored() if uniform[0] < self.probability else view


@dataclass(frozen=True)
class VerticalFlip:
    probability: float
    draws = 1

    def apply(self, moves: Moves, view: View, uniform: Sequence[float]) -> View:
        if uniform[0] >= self.probability:
            return view
        moves += [view, UpsideDown(view.out_height, view.out_width)]
        return View.whole(view.out_height, view.out_width)


DecoderStep = Resize | CenterCrop | Pad | RandomCrop | RandomResizedCrop | HorizontalFlip | VerticalFlip
FLIPS = (HorizontalFlip, VerticalFlip)  # the steps that keep every pixel


def fold(steps: Sequence[DecoderStep], height: int, width: int, uniform: Sequence[float]) -> Moves:
    moves: Moves = []
    view, used = View.whole(height, width), 0
    for step in steps:
        view = step.apply(moves, view, uniform[used:])
        used += step.draws
    moves.append(view)
    return moves


def _resize(moves: Moves, view: View, height: int, width: int, bicubic: bool, as_torch: bool) -> View:
    if (height, width) == (view.out_height, view.out_width):
        return view
    if not height or not width:
        raise OptionError(f"Resize would make it {height}x{width}. Raise max_size, or leave this image out.")
    if view.resizes:
        moves.append(view)
        view = View.whole(view.out_height, view.out_width)
    return view.resized(height, width, bicubic, as_torch)


def _crop_anywhere(view: View, height: int, width: int, uniform: Sequence[float]) -> View:
    top, left = uniform[0] * (view.out_height - height + 1), uniform[1] * (view.out_width - width + 1)
    return view.cropped(int(top), int(left), height, width)
