"""How a field of each kind follows its image through crops, flips, resizes and EXIF turns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.fields.kinds import Kind
from shardkit.images.pillow import UPRIGHT, turn_upright
from shardkit.images.view import Moves, Padding, UpsideDown, View

Array = NDArray[Any]
_X, _Y = range(2)


class Frame(NamedTuple):
    """An image's size as its file holds it, and its EXIF orientation."""

    height: int
    width: int
    orientation: int

    @property
    def upright(self) -> tuple[int, int]:
        return (self.width, self.height) if UPRIGHT[self.orientation][0] else (self.height, self.width)


def move_boxes(boxes: Array, moves: Moves) -> Array:
    """Each crop clips the boxes, as torchvision's do, so that a later step moves only what is still seen."""
    boxes = np.asarray(boxes, np.float32).reshape(-1, 4)
    for move in moves:
        if isinstance(move, Padding):
            boxes = boxes + _corners(move.left, move.top)
            continue
        if isinstance(move, UpsideDown):
            boxes = _mirror_boxes(boxes, _Y, move.out_height)
            continue
        boxes = clip_boxes(boxes - _corners(move.left, move.top), move.height, move.width)
        boxes = _mirror_boxes(boxes, _X, move.width) if move.mirror_before else boxes
        if move.resizes:
            boxes = boxes * _corners(move.resized_width / move.width, move.resized_height / move.height)
            if (move.out_height, move.out_width) != (move.resized_height, move.resized_width):
                boxes = boxes - _corners(move.out_left, move.out_top)
                boxes = clip_boxes(boxes, move.out_height, move.out_width)
            boxes = _mirror_boxes(boxes, _X, move.out_width) if move.mirror_after else boxes
    return boxes


def move_masks(masks: Array, moves: Moves) -> Array:
    """Moves (..., H, W) ids. A resize takes the neighbour that torchvision takes."""
    for move in moves:
        if not isinstance(move, View):
            masks = move.of_masks(masks)
            continue
        masks = masks[..., move.top : move.top + move.height, move.left : move.left + move.width]
        masks = masks[..., ::-1] if move.mirror_before else masks
        if move.resizes:
            rows = _nearest(move.height, move.resized_height, move.out_top, move.out_height)
            columns = _nearest(move.width, move.resized_width, move.out_left, move.out_width)
            masks = masks[..., rows, :][..., columns[::-1] if move.mirror_after else columns]
    return masks


# The kinds that `Kind.geometric` names, for the loader's crops and for `Augment`'s.
BY_KIND: dict[Kind, Callable[[Array, Moves], Array]] = {
    Kind.BOXES: move_boxes,
    Kind.MASK: move_masks,
    Kind.OBJECT_MASKS: move_masks,
}


def clip_boxes(boxes: Array, height: int, width: int) -> Array:
    return np.minimum(np.maximum(boxes, 0), np.array([width, height] * 2, boxes.dtype))


def turn_boxes(boxes: Array, frame: Frame) -> Array:
    """Boxes that were drawn on the file's own frame, moved onto the upright image."""
    swap, vertical, horizontal = UPRIGHT[frame.orientation]
    height, width = frame.upright
    boxes = boxes[:, [1, 0, 3, 2]] if swap else boxes
    boxes = _mirror_boxes(boxes, _X, width) if horizontal else boxes
    return _mirror_boxes(boxes, _Y, height) if vertical else boxes


def fit_ids(ids: Array, orientation: int, size: tuple[int, int]) -> Array:
    """A mask turned upright and resized for storing, with no blending.

    Each pixel takes the one under its centre, so that the mask does not drift off its image. `move_masks`
    does drift, since it must give what torchvision gives.
    """
    ids = turn_upright(ids, orientation)
    if ids.shape == size:
        return ids
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(ids.shape, size))
    return np.ascontiguousarray(ids[rows][:, columns])


def _corners(x: float, y: float) -> Array:
    return np.array([x, y, x, y], np.float32)


def _mirror_boxes(boxes: Array, axis: int, side: int) -> Array:
    mirrored = boxes.copy()
    mirrored[:, axis::2] = side - boxes[:, axis + 2 :: -2]
    return mirrored


def _nearest(size: int, resized: int, first: int, count: int) -> NDArray[np.intp]:
    scale = np.float32(size) / np.float32(resized)  # In float32, to round as torch does.
    return np.minimum((np.arange(first, first + count, dtype=np.float32) * scale).astype(np.intp), size - 1)
