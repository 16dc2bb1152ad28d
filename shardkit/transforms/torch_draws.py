"""Draws the numbers that torchvision draws for its commonest and its slowest steps, in far less time."""

import functools
import math
import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkit.images.view import View
from shardkit.transforms.crops import centred_crop


class TorchDraws(threading.local):
    """torchvision makes a new tensor for each number. This fills the same one again, from the same generator."""

    def __init__(self) -> None:
        self._real = torch.empty(1, dtype=torch.float32, device="cpu")
        self._whole, self._order = (torch.empty(count, dtype=torch.int64, device="cpu") for count in (1, 4))
        self._reals, self._wholes = self._real.numpy().data, self._whole.numpy().data

    def uniform(self, low: float = 0, high: float = 1) -> Any:
        self._real.uniform_(low, high)
        return self._reals[0]

    def below(self, stop: int) -> int:
        self._whole.random_(0, stop)
        return self._wholes[0]

    def jitter(self, step: Any) -> list[tuple[int, float]]:
        """`ColorJitter`'s kinds and factors, in the order that they apply."""
        order = torch.randperm(4, out=self._order).tolist()
        spans = step.brightness, step.contrast, step.saturation, step.hue
        factors = [span and self.uniform(*span) for span in spans]
        return [(kind, factors[kind]) for kind in order if factors[kind] is not None]

    def resized_crop(self, step: Any, full_height: int, full_width: int) -> View:
        whole, (narrow, wide) = View.whole(full_height, full_width), _logs(*step.ratio)
        for _ in range(10):
            area = full_height * full_width * self.uniform(*step.scale)
            self._real.uniform_(narrow, wide).exp_()
            height, width = round(math.sqrt(area / self._reals[0])), round(math.sqrt(area * self._reals[0]))
            if 0 < height <= full_height and 0 < width <= full_width:
                top = self.below(full_height - height + 1)
                return whole.cropped(top, self.below(full_width - width + 1), height, width)
        return centred_crop(whole, step.ratio)

    def iou_crop(self, step: Any, boxes: NDArray[np.float32], height: int, width: int) -> dict[str, Any]:
        """`RandomIoUCrop`'s parameters, for XYXY boxes. Its smallest crop must hold a pixel."""
        while (overlap := step.options[self.below(len(step.options))]) < 1:
            if found := _iou_trials(step, boxes, np.array([width, height], np.float32), overlap):
                return found
        return {}


def _iou_trials(
    step: Any, boxes: NDArray[np.float32], size: NDArray[np.float32], overlap: float
) -> dict[str, Any] | None:
    """Works out all trials at once, and leaves the generator where the first good one would leave it.

    A trial takes two numbers for its size, and the next two for its place unless its aspect ratio is refused. So each
    pair of numbers is tried as a size, and then the trials are followed from pair to pair.
    """
    start = torch.get_rng_state()
    pairs = torch.rand(2 * step.trials, 2).numpy()
    scales = np.float32(step.min_scale) + np.float32(step.max_scale - step.min_scale) * pairs[:-1]
    sides = np.trunc(size * scales)
    near = np.trunc((size - sides) * pairs[1:])[:, None]  # (pairs, 1, x and y), to broadcast over the boxes
    far, centres = near + sides[:, None], (boxes[:, :2] + boxes[:, 2:]) / 2
    inside = _both(np.logical_and, (near < centres) & (centres < far))
    shared = _both(np.multiply, (np.minimum(boxes[:, 2:], far) - np.maximum(boxes[:, :2], near)).clip(0))
    unions = _both(np.multiply, boxes[:, 2:] - boxes[:, :2]) + _both(np.multiply, sides)[:, None] - shared
    good = (inside & (shared / unions >= np.float32(overlap))).any(1).tolist()
    used, found, shapes = 0, None, sides.astype(int).tolist()
    for _ in range(step.trials):
        at, (width, height) = used, shapes[used]
        placed = step.min_aspect_ratio <= width / height <= step.max_aspect_ratio
        used += 1 + placed
        if placed and good[at]:
            left, top = near[at, 0].astype(int).tolist()
            found = {"top": top, "left": left, "height": height, "width": width}
            found["is_within_crop_area"] = torch.tensor(inside[at])
            break
    torch.set_rng_state(start)
    torch.rand(used, 2)
    return found


def _both(join: np.ufunc, x_and_y: NDArray[Any]) -> Any:
    """NumPy's own reductions are slow over so short an axis."""
    return join(x_and_y[..., 0], x_and_y[..., 1])


@functools.cache
def _logs(*ratio: float) -> list[float]:
    return torch.log(torch.tensor(ratio)).tolist()
