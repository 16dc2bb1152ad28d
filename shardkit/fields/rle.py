"""Instance masks as COCO's run lengths: down the columns, starting with a run of zeros."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DamageError

RunLengths = NDArray[np.int64]


def to_runs(mask: NDArray[np.generic]) -> list[int]:
    flat = mask.ravel(order="F") != 0
    edges = np.flatnonzero(np.diff(flat, prepend=False))
    return np.diff(edges, prepend=0, append=flat.size).tolist()


def checked_runs(runs: Sequence[int] | RunLengths, height: int, width: int) -> RunLengths:
    counts = np.asarray(runs, dtype=np.int64)
    # Python's own sum cannot overflow.
    if counts.ndim != 1 or (counts < 0).any() or not sum(runs) == counts.sum() == height * width:
        raise DamageError(f"an instance mask's runs do not fill its {height}x{width} image")
    return counts


def from_runs(runs: Sequence[int] | RunLengths, height: int, width: int) -> NDArray[np.uint8]:
    counts = checked_runs(runs, height, width)
    return np.repeat(np.arange(len(counts)).astype(np.uint8) & 1, counts).reshape(width, height).T
