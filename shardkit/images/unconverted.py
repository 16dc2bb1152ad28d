"""uint8 images whose conversion to float is left to the device, so that fewer bytes travel."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Patch(NamedTuple):
    """A rectangle that `RandomErasing` overwrites after the conversion."""

    row: int  # of the batch
    top: int
    left: int
    height: int
    width: int
    shape: tuple[int, ...]  # of its values, which are broadcast over the rectangle


@dataclass(frozen=True, slots=True)
class Unconverted:
    """One image in a worker, and a batch of them after that."""

    images: Any
    ops: Any  # the `FusedOps` that convert them
    patches: tuple[Patch, ...] = ()
    values: Any = None  # every patch's values, one after another, in the type of the result
