"""Takes keypoints through a step that knows only x and y.

A ring of probes goes along with them. If it comes back running the other way round, the step was a reflection.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkit.errors import OptionError
from shardkit.fields.keypoints import NO_SIDES, hide_outside, settled
from shardkit.transforms.work import Work

_TURNS = np.arange(8) * np.pi / 4
_RING = 0.5 + 0.3 * np.stack((np.cos(_TURNS), np.sin(_TURNS)), 1)


def with_probes(work: Work, size: tuple[int, int]) -> NDArray[np.float32]:
    """The (x, y) of all the sample's keypoints, and then of the probes for an image of this size."""
    xy = work.sample["keypoints"].numpy()[..., :2].reshape(-1, 2)
    return np.concatenate((xy, _RING * size[::-1]), dtype=np.float32)


def take_back(work: Work, moved: NDArray[Any], size: tuple[int, int]) -> None:
    """Give the sample its keypoints from what a step made of `with_probes`, on an image of this size."""
    points = work.sample["keypoints"].numpy().copy()
    if moved.shape != (points.size // 3 + len(_RING), 2):
        raise OptionError("it added or removed keypoints, and each object must keep its own")
    xy = points[..., :2]
    xy[:] = moved[: -len(_RING)].reshape(xy.shape)
    if reflects := _runs_backwards(moved[-len(_RING) :]):
        xy[(xy > -1) & (xy < 0)] = 0  # A mirror takes a point inside the last pixel just short of the first.
        if work.flip is None:
            work.notice(NO_SIDES)
    hide_outside(points, *size)
    work.sample["keypoints"] = torch.from_numpy(settled(points, work.flip if reflects else None))


def _runs_backwards(ring: NDArray[Any]) -> bool:
    """At every corner, since a step that shuffles tiles reverses some."""
    edges = np.roll(ring, -1, 0) - ring
    following = np.roll(edges, -1, 0)
    return bool((edges[:, 0] * following[:, 1] < edges[:, 1] * following[:, 0]).all())
