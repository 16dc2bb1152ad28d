"""A transform's trailing ToDtype and Normalize steps, folded into `Augment`'s pass, or into one for 16-bit images."""

from collections.abc import Sequence
from typing import Any

import torch

from shardkit.device.ops import FLOATS, FULL_SCALE, FusedOps, check_channels, normalisation
from shardkit.errors import OptionError


class Conversion:
    def __init__(self, steps: Sequence[Any]) -> None:
        self.steps = list(steps)
        self._norms = {
            i: normalisation("Normalize", step.mean, step.std)
            for i, step in enumerate(self.steps)
            if hasattr(step, "std")
        }

    def check(self, channels: int) -> None:
        for mean, std in self._norms.values():
            check_channels("Normalize", mean, std, channels)

    def fold(self, dtype: torch.dtype) -> tuple[list[Any], FusedOps | None]:
        """For images of this type: the steps that torchvision must run, and the fused pass for the rest."""
        unfused: list[Any] = []
        fused: list[Any] = []
        fused_ops = None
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
                if fused_ops is not None and (fused_ops.mean, fused_ops.std) != ((0,), (1,)):
                    unfused, fused, fused_ops = unfused + fused, [], None
                mean, std = self._norms[i]
                fused_ops = (fused_ops or FusedOps(dtype))._replace(mean=mean, std=std)
            elif step.dtype == dtype:
                continue
            # Rounding to half and widening again loses bits that one pass would keep.
            elif step.dtype in FLOATS and (dtype in FULL_SCALE or dtype == torch.float32):
                scale = 1 / FULL_SCALE.get(dtype, 1) if step.scale else 1.0
                dtype = step.dtype
                fused_ops = (fused_ops or FusedOps(dtype, scale))._replace(dtype=dtype)
            else:
                unfused, fused, fused_ops, dtype = [*unfused, *fused, step], [], None, step.dtype
                continue
            fused.append(step)
        return unfused, fused_ops


def describe_conversion(steps: Sequence[Any]) -> list[str]:
    return [repr(s) if hasattr(s, "std") else f"ToDtype({s.dtype}, scale={s.scale})" for s in steps]
