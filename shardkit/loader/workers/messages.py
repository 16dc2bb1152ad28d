"""The messages that pass between the coordinator and a worker."""

import enum
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# A batch's samples, at the head of its slot. The message that points there stays tiny at any batch size,
# so that sending it can never block.
TASK_ROW = struct.Struct(
    "<5Q"
)  # the offset and length in the read buffer, the checksum, the sample, the part
TaskRows = NDArray[np.uint64]  # the same, with a line for each sample

ON_GPU = ""


class Job(enum.IntEnum):
    BATCH = 0
    PORTION = 1  # some of a batch's samples, left unjoined in a slot of the read buffer
    JOIN = 2  # a batch from its portions. Each has two rows: its slot, and its pickled samples.


class Task(NamedTuple):
    offset: int  # of the batch's slot
    size: int
    samples: int
    seed: int
    epoch: int
    job: int
    on_gpu: bool = False  # whether to pack the programs for the GPU, and not to run them


class Placed(NamedTuple):
    """A tensor's bytes in the batch's slot, or in this message if the slot was too small."""

    where: int | NDArray[np.uint8]
    shape: tuple[int, ...]
    dtype: str
    channels_last: bool  # whether the last axis is the channels, which go before the height


class PackedView(NamedTuple):
    """One view of a sample, for the GPU to make."""

    photo: Any
    number: int
    shape: tuple[int, ...]


class BatchFailure(NamedTuple):
    row: int | None  # the sample at fault, if it is one
    message: str


@dataclass
class Result:
    batch: Any = field(default_factory=dict)  # Arrays and `Placed` stand for tensors. It travels pickled.
    damage: list[tuple[int, str]] = field(default_factory=list)  # rows that are not in the batch, and why
    failure: BatchFailure | None = None  # why there is no batch
    slot_size: int = 0  # what the slot had to hold
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    step_seconds: dict[str, float] = field(default_factory=dict)  # by the name of each of the user's steps
    # By step: the images that it looked at, those of them that it needed whole, and the seconds that this took.
    looks: dict[str, Any] = field(default_factory=dict)
    routes: dict[str, int] = field(default_factory=dict)  # the samples ON_GPU, and the others by why not
    notices: list[str] = field(default_factory=list)  # warnings, which every worker may repeat


class Slot:
    """A worker's side of a batch's slot. Large arrays are built in place, one after another."""

    def __init__(self, memory: NDArray[np.uint8], start: int) -> None:
        self._memory = memory
        self.used = start
        self.stacks: list[tuple[Placed, list[NDArray[np.uint8]]]] = []  # views that are built row by row

    def take(self, size: int) -> tuple[int | NDArray[np.uint8], NDArray[np.uint8]]:
        """A `Placed.where`, and the bytes to fill."""
        start = -(-self.used // 64) * 64
        self.used = start + size
        if self.used <= len(self._memory):
            return start, self._memory[start : self.used]
        spilled = np.empty(size, np.uint8)
        return spilled, spilled
