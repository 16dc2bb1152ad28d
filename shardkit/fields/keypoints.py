"""Moves keypoints, which are (K, J, 3): x, y and visibility. The arithmetic is that of torchvision's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.fields.legend import Flip
from shardkit.images.pillow import UPRIGHT
from shardkit.images.view import Moves, Padding, UpsideDown, Warp

Points = NDArray[Any]
NO_SIDES = (
    "Images are mirrored, and the dataset does not say which keypoints are left and right, so none swap. If some "
    "are, write it again with names such as left_eye and right_eye, or with flip_idx in YOLO's data.yaml."
)
_X, _Y = range(2)


def move_keypoints(points: Points, moves: Moves, flip: Flip = None) -> Points:
    """Each crop hides the points that it cuts off, so that a later border does not bring them back."""
    points, mirrors = np.array(points, np.float32), 0
    for move in moves:
        if isinstance(move, Padding):
            points[..., :2] += move.left, move.top
        elif isinstance(move, UpsideDown):
            mirrors += _mirror(points, _Y, move.out_height)
        elif isinstance(move, Warp):
            xy = move.of_points(points[..., :2] + 0.5) - 0.5
            points[..., :2] = np.where(xy > -1, np.maximum(xy, 0), xy)  # See `_mirror`.
            hide_outside(points, move.out_height, move.out_width)
            mirrors += move.reflects
        else:
            _crop(points, move.top, move.left, move.height, move.width)
            mirrors += move.mirror_before and _mirror(points, _X, move.width)
            if move.resizes:
                points[..., :2] *= move.resized_width / move.width, move.resized_height / move.height
                _crop(points, move.out_top, move.out_left, move.out_height, move.out_width)
                mirrors += move.mirror_after and _mirror(points, _X, move.out_width)
    return settled(points, flip if mirrors % 2 else None)


def turn_keypoints(points: Points, orientation: int, upright: tuple[int, int], flip: Flip) -> Points:
    """Points that were drawn on the file's own frame, moved onto the upright image."""
    swap, vertical, horizontal = UPRIGHT[orientation]
    points = points[..., [1, 0, 2] if swap else [0, 1, 2]]
    if vertical:
        _mirror(points, _Y, upright[0])
    if horizontal:
        _mirror(points, _X, upright[1])
    return settled(points, flip if swap ^ vertical ^ horizontal else None)


def hide_outside(points: Points, height: int, width: int) -> None:
    x, y = points[..., _X], points[..., _Y]
    points[~((x >= 0) & (x < width) & (y >= 0) & (y < height)), 2] = 0


def settled(points: Points, swap: Flip) -> Points:
    """With each hidden point at (0, 0), as COCO has it, and each point in its partner's place if `swap` is given."""
    points[points[..., 2] == 0] = 0
    return points if swap is None else points.take(swap, 1)


def _crop(points: Points, top: int, left: int, height: int, width: int) -> None:
    points[..., :2] -= left, top
    hide_outside(points, height, width)


def _mirror(points: Points, axis: int, side: int) -> bool:
    """A point is a pixel's number, so one inside the last pixel would land just short of the first."""
    points[..., axis] = np.maximum(side - 1 - points[..., axis], 0)
    return True
