"""The ends of a recipe's pipeline that several peers share."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from tools.bench.recipes import MEAN, RECIPES, STD
from tools.bench.transforms import TRANSFORMS
from tools.bench.workloads import Job

_SCALE = 1 / (255 * torch.tensor(STD))
_SHIFT = -torch.tensor(MEAN) / torch.tensor(STD)


def normalise(pixels: torch.Tensor) -> torch.Tensor:
    """uint8 (..., H, W, 3) as normalised float32 (..., 3, H, W).

    Over whole rows torch vectorises it, which makes it faster than Albumentations' or DALI's own.
    """
    width = pixels.shape[-2]
    rows = pixels.flatten(-2).float()
    torch.addcmul(_SHIFT.repeat(width), rows, _SCALE.repeat(width), out=rows)
    return rows.unflatten(-1, (width, 3)).movedim(-1, -3)


def data_loader(dataset: Any, job: Job) -> DataLoader:
    recipe = RECIPES[job.workload]
    return DataLoader(
        dataset,
        recipe.batch,
        shuffle=True,
        num_workers=job.workers,
        collate_fn=_as_lists if recipe.data == "coco" else None,
        persistent_workers=True,
    )


def _as_lists(samples: list[tuple[Any, Any]]) -> tuple[Any, ...]:
    return tuple(zip(*samples))


class OwnTransform:
    """The recipe's own transform on a decoded HWC array: as a tensor, unless it was written for Pillow."""

    def __init__(self, job: Job) -> None:
        self.transform = TRANSFORMS[job.workload]()
        self.needs_pillow = RECIPES[job.workload].needs_pillow

    def __call__(self, pixels: np.ndarray) -> Any:
        image = Image.fromarray(pixels) if self.needs_pillow else torch.from_numpy(pixels).permute(2, 0, 1)
        return self.transform(image)
