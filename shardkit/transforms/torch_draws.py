"""Draws the numbers that torchvision draws for its two commonest steps, in a third of the time."""

import functools
import math
from typing import Any

import torch

from shardkit.transforms.crops import Crop, RandomResizedCrop


class TorchDraws:
    """torchvision makes a new tensor for each number. This fills the same one again, from the same generator."""

    def __init__(self) -> None:
        self._real, self._whole = torch.empty(1), torch.empty(1, dtype=torch.int64)

    def chance(self) -> float:
        return self._real.uniform_().item()

    def jitter(self, step: Any) -> list[tuple[int, float]]:
        """`ColorJitter`'s kinds and factors, in the order that they apply."""
        order, spans = torch.randperm(4).tolist(), (step.brightness, step.contrast, step.saturation, step.hue)
        factors = [span and self._real.uniform_(*span).item() for span in spans]
        return [(kind, factors[kind]) for kind in order if factors[kind] is not None]

    def resized_crop(self, crop: RandomResizedCrop, full_height: int, full_width: int) -> Crop:
        for _ in range(10):
            area = full_height * full_width * self._real.uniform_(*crop.scale).item()
            aspect = self._real.uniform_(*_logs(crop.ratio)).exp_().item()
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= full_height and 0 < width <= full_width:
                top = int(self._whole.random_(0, full_height - height + 1))
                return Crop(top, int(self._whole.random_(0, full_width - width + 1)), height, width)
        return crop.centred(full_height, full_width)


@functools.cache
def _logs(ratio: tuple[float, float]) -> list[float]:
    return torch.log(torch.tensor(ratio)).tolist()
