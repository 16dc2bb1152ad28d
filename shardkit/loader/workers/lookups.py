"""Draws the crops, borders and flips of a whole batch at once, as `crops.fold` does for one image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.images.view import Moves, Padding, View
from shardkit.transforms import crops

Lookup = NDArray[np.int32]
COPYING = (crops.CenterCrop, crops.Pad, crops.RandomCrop, *crops.FLIPS)  # the steps that blend no pixels


class Lookups(NamedTuple):
    """For each image, the row and the column that each of its result's shows, or -1 in a constant border."""

    rows: Lookup
    columns: Lookup
    fills: set[tuple[int, ...]]  # the levels of those borders


def fold_batch(steps: Sequence[Any], height: int, width: int, draws: NDArray[np.float64]) -> Lookups:
    """The steps are of `COPYING`, and `draws` has a row for each image."""
    # Until a step draws, one lookup stands for all the images.
    rows, columns = (np.arange(side, dtype=np.int32)[None] for side in (height, width))
    fills, count = set(), len(draws)
    for step in steps:
        own, draws = draws[:, : step.draws], draws[:, step.draws :]
        if isinstance(step, crops.HorizontalFlip):
            columns = np.where(own < step.probability, columns[:, ::-1], columns)
            continue
        if isinstance(step, crops.VerticalFlip):
            rows = np.where(own < step.probability, rows[:, ::-1], rows)
            continue
        moves: Moves = []
        last = step.apply(moves, View.whole(rows.shape[1], columns.shape[1]), (0, 0))
        for move in moves if step.draws else [*moves, last]:
            if isinstance(move, View):
                rows = rows[:, move.top : move.top + move.height]
                columns = columns[:, move.left : move.left + move.width]
            elif isinstance(move, Padding):
                rows = _padded(rows, move.top, move.out_height, move.border.mode)
                columns = _padded(columns, move.left, move.out_width, move.border.mode)
                fills |= {move.border.levels} if move.border.mode == "constant" else set()
        if step.draws:
            rows, columns = _anywhere(rows, last.height, own[:, 0]), _anywhere(columns, last.width, own[:, 1])
    return Lookups(_for_each(rows, count), _for_each(columns, count), fills)


def _padded(lookup: Lookup, before: int, length: int, mode: Any) -> Lookup:
    stop = before + lookup.shape[1]
    if mode != "constant":
        return np.pad(lookup, ((0, 0), (before, length - stop)), mode)
    out = np.full((len(lookup), length), -1, np.int32)
    out[:, before:stop] = lookup
    return out


def _anywhere(lookup: Lookup, size: int, uniform: NDArray[np.float64]) -> Lookup:
    firsts = (uniform * (lookup.shape[1] - size + 1)).astype(np.intp)
    firsts += np.arange(0, lookup.size, lookup.shape[1])
    return lookup.take(firsts[:, None] + np.arange(size))


def _for_each(lookup: Lookup, count: int) -> Lookup:
    return np.ascontiguousarray(lookup if len(lookup) == count else lookup.repeat(count, axis=0))
