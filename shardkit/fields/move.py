"""How a field of each kind follows its image through crops, flips, resizes and EXIF turns."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit import native
from shardkit.fields.keypoints import move_keypoints
from shardkit.fields.kinds import Kind
from shardkit.fields.legend import Flip
from shardkit.fields.rle import RunLengths, from_runs
from shardkit.images.pillow import UPRIGHT, turn_upright
from shardkit.images.view import Moves, Padding, UpsideDown, View, Warp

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
        if isinstance(move, Warp):
            boxes = _warp_boxes(boxes, move)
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


@dataclass(frozen=True)
class MovedRuns:
    """Instance masks that are still run lengths, so that only those that are wanted are drawn, and once."""

    runs: list[RunLengths]
    size: tuple[int, int]
    moves: Moves
    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.runs), self.moves[-1].out_height, self.moves[-1].out_width

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, keep: NDArray[np.bool_]) -> "MovedRuns":
        return MovedRuns(list(itertools.compress(self.runs, keep)), self.size, self.moves)

    def render(self, out: Array | None = None) -> Array:
        out = np.empty(self.shape, self.dtype) if out is None else out
        lookups = _lookups(self.moves, self.size, self.dtype) if self.runs else None
        for mask, runs in zip(out, self.runs):
            if lookups is None:
                mask[:] = _move_in_turn(from_runs(runs, *self.size), self.moves)
            else:
                native.render_runs(runs, self.size, *lookups, mask)
        return out


def move_masks(masks: Any, moves: Moves) -> Any:
    """Moves (..., H, W) ids, or `MovedRuns`. A resize takes the neighbour that torchvision takes."""
    if isinstance(masks, MovedRuns):
        return MovedRuns(masks.runs, masks.size, masks.moves + moves)
    resizes = masks.ndim == 2 and any(isinstance(move, View) and move.resizes for move in moves)
    if not resizes or (lookups := _lookups(moves, masks.shape, masks.dtype)) is None:
        return _move_in_turn(masks, moves)
    rows, columns, fill = lookups
    out, border = np.empty((len(rows), len(columns)), masks.dtype), np.array([fill], masks.dtype)
    native.gather(np.ascontiguousarray(masks), np.zeros(1, np.int64), masks.shape, rows, columns, border, out)
    return out


def _move_in_turn(masks: Array, moves: Moves) -> Array:
    for move in moves:
        if not isinstance(move, View):
            masks = move.of_masks(masks)
        elif move.resizes:
            rows, columns = _shown(move)
            masks = masks.take(rows, -2).take(columns, -1)
        else:
            masks = masks[..., move.top : move.top + move.height, move.left : move.left + move.width]
            masks = masks[..., ::-1] if move.mirror_before else masks
    return masks


def _lookups(moves: Moves, size: tuple[int, int], dtype: np.dtype[Any]) -> tuple[Array, Array, int] | None:
    """The row and column that each of the result's shows (-1 in a border), and the border's id.

    None where the C cannot take the moves.
    """
    fill, *others = {move.border.mask_id for move in moves if isinstance(move, Padding)} or {0}
    if not native.BUILT or others or not (dtype.kind in "iu" and 0 <= fill <= np.iinfo(dtype).max):
        return None
    rows, columns = (np.arange(side, dtype=np.int32) for side in size)
    for move in moves:
        if isinstance(move, View):
            ys, xs = _shown(move)
            rows, columns = rows[ys], columns[xs]
        elif isinstance(move, UpsideDown):
            rows = rows[::-1]
        elif isinstance(move, Warp) or move.border.mode != "constant":
            return None
        else:
            rows = _bordered(rows, move.top, move.out_height)
            columns = _bordered(columns, move.left, move.out_width)
    return rows, columns, fill


def _bordered(lookup: Array, first: int, length: int) -> Array:
    out = np.full(length, -1, np.int32)
    out[first : first + len(lookup)] = lookup
    return out


def _shown(view: View) -> tuple[Array, Array]:
    """The rows and the columns that a view takes of a mask."""
    if view.resizes:
        rows = _nearest(view.height, view.resized_height, view.out_top, view.out_height)
        columns = _nearest(view.width, view.resized_width, view.out_left, view.out_width)
        columns = columns[::-1] if view.mirror_after else columns
    else:
        rows, columns = np.arange(view.height), np.arange(view.width)
    return view.top + rows, view.left + (view.width - 1 - columns if view.mirror_before else columns)


def by_kind(flip: Flip) -> dict[Kind, Callable[[Array, Moves], Array]]:
    """How the loader's crops and `Augment`'s move each kind. Of pairs, this is for 16-bit grey."""
    masks = dict.fromkeys((Kind.MASK, Kind.OBJECT_MASKS, Kind.PAIR), move_masks)
    return {**masks, Kind.BOXES: move_boxes, Kind.KEYPOINTS: functools.partial(move_keypoints, flip=flip)}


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


def _warp_boxes(boxes: Array, warp: Warp) -> Array:
    """The box around each one's corners. One that a crop has flattened must not gain an area by turning."""
    corners = warp.of_points(boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]])
    around = np.concatenate((corners.min(1), corners.max(1)), 1, dtype=np.float32)
    around[(boxes[:, 2:] <= boxes[:, :2]).any(1)] = 0
    return clip_boxes(around, warp.out_height, warp.out_width)


def _mirror_boxes(boxes: Array, axis: int, side: int) -> Array:
    mirrored = boxes.copy()
    mirrored[:, axis::2] = side - boxes[:, axis + 2 :: -2]
    return mirrored


def _nearest(size: int, resized: int, first: int, count: int) -> NDArray[np.intp]:
    scale = np.float32(size) / np.float32(resized)  # In float32, to round as torch does.
    return np.minimum((np.arange(first, first + count, dtype=np.float32) * scale).astype(np.intp), size - 1)
