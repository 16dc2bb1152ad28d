"""What a loader tells its workers, once."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from shardkit.fields.kinds import Kind
from shardkit.fields.legend import Flip
from shardkit.images.codecs import MODES
from shardkit.images.settings import PillowSettings
from shardkit.loader.workers.outputs import Output
from shardkit.shards.format.record import Layout
from shardkit.transforms import crops

if TYPE_CHECKING:
    from shardkit.loader.workers.collator import Collator
    from shardkit.loader.workers.init import WorkerInit
    from shardkit.transforms.run import UserSteps

_PLANES = {Kind.MASK: 1, Kind.OBJECT_MASKS: 12, Kind.PAIR: 4}  # how many a sample is likely to have


@dataclass(frozen=True)
class WorkerSpec:
    """Everything that a worker knows. It holds no storage and no secret."""

    layouts: list[tuple[Layout, bool]]  # for each part, and whether its samples have checksums
    reads: Mapping[str, Kind]  # the fields to take from a sample
    gives: frozenset[str] | None  # the fields to put in a batch; None for all that the user's steps leave
    steps: list[crops.DecoderStep]
    user_steps: "UserSteps | None"
    output: type[Output]
    mode: str
    stack: bool  # whether images and masks are stacked, or listed
    empty_size: tuple[int, int]  # for a batch whose samples were all skipped
    draft: bool
    variants: Mapping[Any, bool | None]  # what images/run.py has found, since finding it may take torch
    skip: bool  # whether damaged samples are left out
    flip: Flip = None
    whites: Mapping[int, int] = field(default_factory=dict)  # by part, the 16-bit value that becomes 255
    collator: "Collator | None" = None
    init: "WorkerInit | None" = None
    pillow: PillowSettings = field(default_factory=PillowSettings)

    def likely_bytes(self) -> int:
        """A guess at one sample's share of a batch. It may be generous: only what is written takes memory."""
        height, width = self.empty_size
        for step in self.steps:
            if isinstance(step, crops.Resize) and len(step.size) == 1:  # Few photos are longer than 2:1.
                height, width = step.size[0], 2 * step.size[0]
        channels, dtype = MODES[self.mode]
        pixel = channels * np.dtype(dtype).itemsize * self.output.holds_pixels
        for name, kind in self.reads.items():
            pixel += _PLANES.get(kind, 0) * (self.gives is None or name in self.gives)
        return min(height * width * pixel, 32 << 20)
