"""What a loader tells its workers, once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardkit.fields.kinds import Kind
from shardkit.loader.workers.outputs import Output
from shardkit.shards.format.record import Layout
from shardkit.transforms import crops

if TYPE_CHECKING:
    from shardkit.transforms.per_sample import UserSteps


@dataclass(frozen=True)
class WorkerSpec:
    """Everything that a worker knows. It holds no storage and no secret."""

    seed: int
    layouts: list[tuple[Layout, bool]]  # for each part, and whether its samples have checksums
    reads: Mapping[str, Kind]  # the fields to take from a sample
    gives: frozenset[str] | None  # the fields to put in a batch; None for all that the user's steps leave
    steps: list[crops.Step]
    user_steps: "UserSteps | None"
    output: type[Output]
    mode: str
    stack: bool  # whether images and masks are stacked, or listed
    empty_size: tuple[int, int]  # for a batch whose samples were all skipped
    draft: bool
    native_resize: bool
    skip: bool  # whether damaged samples are left out
