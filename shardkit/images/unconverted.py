"""uint8 images whose conversion to floats, or whose whole making, is left to the device, so that fewer bytes travel."""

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
    images: Any  # a `Program`, then its (H, W, C) pixels, and at last a batch of those or a `Planned`
    levels: Levels | None = None  # None if they stay uint8
    patches: tuple[Patch, ...] = ()
    values: Any = None  # every patch's values, one after another, in the type of the result


@dataclass(slots=True)
class Packed:
    """The programs of a batch, and the bytes that they read, as the GPU's kernels take them."""

    plan: Any
    data: Any


@dataclass(slots=True)
class Planned:
    """Images that the GPU is to make: one output of a `Packed`."""

    shape: tuple[int, ...]  # of each, (H, W, C)
    stacked: bool  # Otherwise it is one image of a list.
    rows: list[Any]  # until they are packed
    packed: Any = None
    number: int = 0


class Unstacked(list[Any]):
    """Images that are converted in different ways, and so can only be stacked after that, on the device."""
