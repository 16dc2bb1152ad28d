"""Instance masks as COCO's run lengths: down the columns, starting with a run of zeros."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DamageError


def to_runs(mask: NDArray[np.generic]) -> list[int]:
    flat = mask.ravel(order="F") != 0
    edges = np.flatnonzero(np.diff(flat, prepend=False))
    return np.diff(edges, prepend=0, append=flat.size).tolist()


def from_runs(runs: Sequence[int], height: int, width: int) -> NDArray[np.uint8]:
    counts = np.asarray(runs, dtype=np.int64)
    if counts.ndim != 1 or (counts < 0).any() or sum(runs) != height * width:
        raise DamageError(f"an instance mask's runs do not fill its {height}x{width} image")
    return np.repeat(np.arange(len(counts)).astype(np.uint8) & 1, counts).reshape(width, height).T
