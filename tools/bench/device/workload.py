"""The same augmentation for every contender, and the clock."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torchvision.transforms import v2

NORM: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
JITTER: dict[str, Any] = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4}
EVERYTHING: dict[str, Any] = {"crop": 224, "flip": 0.5, "grayscale": 0.1, **JITTER, **NORM}

_STEPS = v2.Compose(
    [
        v2.RandomCrop(224),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.ColorJitter(**JITTER),
        v2.RandomGrayscale(0.1),
        v2.Normalize(**NORM),
    ]
)


def by_torchvision(images: torch.Tensor) -> torch.Tensor:
    """Image by image, which is the only way that v2 draws parameters for each."""
    return torch.stack([_STEPS(image) for image in images])


def batch(count: int, side: int, device: str = "cpu") -> torch.Tensor:
    return torch.randint(0, 256, (count, side, side, 3), dtype=torch.uint8, device=device).permute(0, 3, 1, 2)


def seconds(work: Callable[[], object], repeats: int = 9) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
