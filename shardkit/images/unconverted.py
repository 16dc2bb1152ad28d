"""uint8 images whose conversion to floats is left to the device, so that fewer bytes travel."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Levels(NamedTuple):
    """The float that each of a channel's 256 levels becomes. torch itself computes these, so they are exact."""

    table: bytes  # (channels, 256)
    dtype: str


class Patch(NamedTuple):
    """A rectangle that `RandomErasing` overwrites after the conversion."""

    row: int  # of the batch
    top: int
    left: int
    height: int
    width: int
    shape: tuple[int, ...]  # of its values, which are broadcast over the rectangle


@dataclass(slots=True)
class Unconverted:
    images: Any  # a `Program`, then its (H, W, C) pixels, and at last a batch of those
    levels: Levels | None = None  # None if they stay uint8
    patches: tuple[Patch, ...] = ()
    values: Any = None  # every patch's values, one after another, in the type of the result
