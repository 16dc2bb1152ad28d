"""A transform's trailing ToDtype and Normalize steps, folded into one recipe."""

from collections.abc import Sequence
from typing import Any

import torch

from shardkit.device.recipe import FLOATS, FULL_SCALE, Recipe, check_channels, normalisation
from shardkit.errors import OptionError


class Tail:
    def __init__(self, steps: Sequence[Any]) -> None:
        self.steps = list(steps)
        self._norms = {
            i: normalisation("Normalize", step.mean, step.std)
            for i, step in enumerate(self.steps)
            if hasattr(step, "std")
        }
        self.normalises = bool(self._norms)

    def check(self, channels: int) -> None:
        for mean, std in self._norms.values():
            check_channels("Normalize", mean, std, channels)

    def fold(self, dtype: torch.dtype) -> tuple[list[Any], Recipe | None]:
        """For images of this type: the steps that torchvision must run, and a recipe for those after them."""
        unfused: list[Any] = []
        fused: list[Any] = []
        recipe = None
        for i, step in enumerate(self.steps):
            if i in self._norms:
                if not dtype.is_floating_point:
                    raise OptionError(
                        f"Normalize needs float images, and gets {dtype}. "
                        "Put v2.ToDtype(torch.float32, scale=True) before it."
                    )
                if dtype not in FLOATS:
                    unfused.append(step)
                    continue
                if recipe is not None and (recipe.mean, recipe.std) != ((0,), (1,)):
                    unfused, fused, recipe = unfused + fused, [], None
                mean, std = self._norms[i]
                recipe = (recipe or Recipe(dtype))._replace(mean=mean, std=std)
            elif step.dtype == dtype:
                continue
            # Rounding to half and widening again loses bits that one pass would keep.
            elif step.dtype in FLOATS and (dtype in FULL_SCALE or dtype == torch.float32):
                scale = 1 / FULL_SCALE.get(dtype, 1) if step.scale else 1.0
                dtype = step.dtype
                recipe = (recipe or Recipe(dtype, scale))._replace(dtype=dtype)
            else:
                unfused, fused, recipe, dtype = [*unfused, *fused, step], [], None, step.dtype
                continue
            fused.append(step)
        return unfused, recipe
