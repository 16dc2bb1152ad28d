"""Describes one pass over a batch's pixels: the steps for the batch, and a row of draws for each image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardkit.errors import OptionError

# Columns of the float32 table of draws. An image's i-th jitter is ORDER + i, and its strength FACTOR + i.
TOP, LEFT, FLIP, GRAY, ORDER, FACTOR, COLUMNS = 0, 1, 2, 3, 4, 7, 10
BRIGHTNESS, CONTRAST, SATURATION = range(3)
LUMA = (0.2989, 0.587, 0.114)  # torchvision's weights

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FULL_SCALE = {torch.uint8: 255, torch.uint16: 65535}


class FusedOps(NamedTuple):
    """Crop, flip, multiply by `scale`, jitter, turn grey, subtract `mean`, divide by `std`, and round."""

    dtype: torch.dtype
    scale: float = 1.0
    crop: tuple[int, int] | None = None
    flips: bool = False
    jitters: tuple[int, ...] = ()
    grays: bool = False
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @property
    def is_random(self) -> bool:
        """Whether any step reads the draws."""
        return bool(self.crop or self.flips or self.jitters or self.grays)

    def affine(self, channels: int) -> tuple[list[float], list[float]]:
        """The normalisation as a gain and a bias for each channel."""
        mean, std = (values * (channels // len(values)) for values in (self.mean, self.std))
        return [1 / s for s in std], [-m / s for m, s in zip(mean, std)]


def normalisation(owner: str, mean: Any, std: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """A user's mean and std as tuples of floats, or the reason that they cannot be right."""
    checked = []
    for name, given in (("mean", mean), ("std", std)):
        try:
            values = torch.as_tensor(given, dtype=torch.float64, device="cpu").flatten()
        except (TypeError, ValueError, RuntimeError, OverflowError):
            values = torch.empty(0, device="cpu")
        if not len(values) or not values.isfinite().all():
            raise OptionError(f"{owner}'s {name} must be a finite number for each channel, not {given!r}.")
        checked.append(tuple(values.tolist()))
    mean, std = checked
    if 0 in std:
        raise OptionError(
            f"{owner}'s std is {list(std)}, and it divides by that. Use 1 for a constant channel."
        )
    if len(mean) != len(std) and 1 not in (len(mean), len(std)):
        raise OptionError(
            f"{owner} has {len(mean)} values for mean and {len(std)} for std. Give one a channel."
        )
    if max(1, *map(abs, mean)) / min(1, *map(abs, std)) > 1e30:
        raise OptionError(
            f"{owner}'s mean {list(mean)} and std {list(std)} give values too large for float32."
        )
    return mean, std


def check_channels(owner: str, mean: Sequence[float], std: Sequence[float], channels: int) -> None:
    for name, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, channels):
            raise OptionError(
                f"{owner}'s {name} has {len(values)} values, and the images have {channels} "
                f"channel{'s' * (channels != 1)}. Give one value a channel, or one for all."
            )
