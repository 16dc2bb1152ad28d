"""The transform steps that the decoder takes over, without torch.

Each draws its parameters as torchvision does, from uniform numbers that it is given, and narrows a view.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import OptionError
from shardkit.fields.objects import clip_boxes
from shardkit.images.view import View


class Padding(NamedTuple):
    """Black borders, which a CenterCrop adds to an image that is too small."""

    top: int
    left: int
    out_height: int
    out_width: int


Moves = list[View | Padding]  # starts and ends with a view; nearly always it is one view


@dataclass(frozen=True)
class Resize:
    size: tuple[int, ...]  # the short side, (height, width), or nothing
    max_size: int | None
    bicubic: bool
    draws = 0

    def apply(self, moves: Moves, view: View, uniform: Sequence[float]) -> View:
        return _resize(moves, view, *self.output(view.out_height, view.out_width), self.bicubic)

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
class RandomCrop:
    size: tuple[int, int]
    draws = 2

    def apply(self, moves: Moves, view: View, uniform: Sequence[float]) -> View:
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
    bicubic: bool
    draws = 22

    def apply(self, moves: Moves, view: View, uniform: Sequence[float]) -> View:
        return _resize(moves, self._crop(view, uniform), *self.size, self.bicubic)

    def _crop(self, view: View, uniform: Sequence[float]) -> View:
        full_height, full_width = view.out_height, view.out_width
        (small, large), (narrow, wide) = self.scale, self.ratio
        for attempt in range(2, 22, 2):
            area = full_height * full_width * (small + (large - small) * uniform[attempt])
            aspect = narrow * (wide / narrow) ** uniform[attempt + 1]
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= full_height and 0 < width <= full_width:
                return _crop_anywhere(view, height, width, uniform)
        height, width = full_height, full_width
        if width / height < min(self.ratio):
            height = max(round(width / min(self.ratio)), 1)
        elif width / height > max(self.ratio):
            width = max(round(height * max(self.ratio)), 1)
        return view.cropped((full_height - height) // 2, (full_width - width) // 2, height, width)


@dataclass(frozen=True)
class Flip:
    probability: float
    draws = 1

    def apply(self, moves: Moves, view: View, uniform: Sequence[float]) -> View:
        return view.mirrored() if uniform[0] < self.probability else view


Step = Resize | CenterCrop | RandomCrop | RandomResizedCrop | Flip


def fold(steps: Sequence[Step], height: int, width: int, uniform: Sequence[float]) -> Moves:
    moves: Moves = []
    view, used = View.whole(height, width), 0
    for step in steps:
        view = step.apply(moves, view, uniform[used:])
        used += step.draws
    moves.append(view)
    return moves


def move_boxes(boxes: NDArray[np.float32], moves: Moves) -> NDArray[np.float32]:
    """Each crop clips the boxes, as torchvision's do, so that a later step moves only what is still seen."""
    for move in moves:
        if isinstance(move, Padding):
            boxes = boxes + _pair(move.left, move.top)
            continue
        boxes = _cut_boxes(boxes, move.top, move.left, move.height, move.width)
        boxes = _mirror_boxes(boxes, move.width) if move.mirror_before else boxes
        if move.resizes:
            boxes = boxes * _pair(move.resized_width / move.width, move.resized_height / move.height)
            if (move.out_height, move.out_width) != (move.resized_height, move.resized_width):
                boxes = _cut_boxes(boxes, move.window_top, move.window_left, move.out_height, move.out_width)
            boxes = _mirror_boxes(boxes, move.out_width) if move.mirror_after else boxes
    return boxes


def move_masks(masks: NDArray[Any], moves: Moves) -> NDArray[Any]:
    """(..., H, W) ids, by nearest neighbour."""
    for move in moves:
        if isinstance(move, Padding):
            masks = pad(masks, move, masks.ndim - 2)
            continue
        masks = masks[..., move.top : move.top + move.height, move.left : move.left + move.width]
        masks = masks[..., ::-1] if move.mirror_before else masks
        if move.resizes:
            rows = _nearest(move.height, move.resized_height, move.window_top, move.out_height)
            columns = _nearest(move.width, move.resized_width, move.window_left, move.out_width)
            masks = masks[..., rows, :][..., columns[::-1] if move.mirror_after else columns]
    return masks


def pad(array: NDArray[Any], padding: Padding, axis: int) -> NDArray[Any]:
    """`axis` is the height's; the width's follows it."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (padding.top, padding.out_height - padding.top - array.shape[axis])
    widths[axis + 1] = (padding.left, padding.out_width - padding.left - array.shape[axis + 1])
    return np.pad(array, widths)


def _resize(moves: Moves, view: View, height: int, width: int, bicubic: bool) -> View:
    if (height, width) == (view.out_height, view.out_width):
        return view
    if not height or not width:
        raise OptionError(f"Resize would make it {height}x{width}. Raise max_size, or leave this image out.")
    if view.resizes:
        moves.append(view)
        view = View.whole(view.out_height, view.out_width)
    return view.resized(height, width, bicubic)


def _crop_anywhere(view: View, height: int, width: int, uniform: Sequence[float]) -> View:
    top, left = uniform[0] * (view.out_height - height + 1), uniform[1] * (view.out_width - width + 1)
    return view.cropped(int(top), int(left), height, width)


def _nearest(size: int, resized: int, first: int, count: int) -> NDArray[np.intp]:
    scale = np.float32(size) / np.float32(resized)  # In float32, to round as torch does.
    return np.minimum((np.arange(first, first + count, dtype=np.float32) * scale).astype(np.intp), size - 1)


def _pair(x: float, y: float) -> NDArray[np.float32]:
    return np.array([x, y, x, y], np.float32)


def _cut_boxes(
    boxes: NDArray[np.float32], top: int, left: int, height: int, width: int
) -> NDArray[np.float32]:
    return clip_boxes(boxes - _pair(left, top), height, width)


def _mirror_boxes(boxes: NDArray[np.float32], width: int) -> NDArray[np.float32]:
    mirrored = boxes.copy()
    mirrored[:, ::2] = width - boxes[:, 2::-2]
    return mirrored
