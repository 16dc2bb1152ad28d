"""How far a run has come, and its form as plain JSON."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardkit.errors import ShardkitError
from shardkit.loader.order.schedule import ORDER_VERSION, Batching, batch_count, samples_left


class Position(NamedTuple):
    """The same on all ranks. Batches under the last batching count within what the earlier ones left."""

    epoch: int = 0
    progress: tuple[tuple[Batching, int], ...] = ()

    def under(self, batching: Batching) -> tuple[tuple[tuple[Batching, int], ...], int]:
        """The progress under earlier batchings, and the batches that were handed out under this one."""
        if self.progress and self.progress[-1][0] == batching:
            return self.progress[:-1], self.progress[-1][1]
        return self.progress, 0

    def batches_left(self, samples: int, batching: Batching) -> int:
        earlier, done = self.under(batching)
        return batch_count(samples_left(samples, earlier), batching) - done

    def after_batch(self, samples: int, batching: Batching) -> "Position":
        if self.batches_left(samples, batching) <= 1:
            return Position(self.epoch + 1)
        earlier, done = self.under(batching)
        return Position(self.epoch, (*earlier, (batching, done + 1)))


class Identity(NamedTuple):
    """What a position means nothing without."""

    fingerprint: str
    seed: int
    shuffle: bool


def to_state(position: Position, identity: Identity) -> dict[str, Any]:
    return {
        "version": ORDER_VERSION,
        **identity._asdict(),
        "epoch": position.epoch,
        "progress": [{**batching._asdict(), "batches": done} for batching, done in position.progress],
    }


def from_state(state: Mapping[str, Any], identity: Identity, samples: int) -> Position:
    try:
        if (version := _number(state["version"], 1)) > ORDER_VERSION:
            raise ShardkitError(
                f"The saved loader state has version {version}, and this shardkit reads up to {ORDER_VERSION}. "
                "Upgrade shardkit."
            )
        for name, current in identity._asdict().items():
            if state[name] != current:
                what = (
                    "another dataset, with fingerprint "
                    if name == "fingerprint"
                    else f"a loader with {name}="
                )
                raise ShardkitError(
                    f"The saved state is from {what}{state[name]}, and this loader has {current}. Resume with "
                    "the same data, seed and shuffle, or call set_epoch to start an epoch afresh."
                )
        progress: list[tuple[Batching, int]] = []
        for step in state["progress"]:
            sizes = _number(step["ranks"], 1), _number(step["batch_size"], 1), _number(step["window"], 0)
            batching, done = Batching(*sizes, bool(step["drop_last"])), _number(step["batches"], 1)
            if done >= batch_count(samples_left(samples, progress), batching):
                raise ValueError(f"{done} batches are past the end of the epoch")
            progress.append((batching, done))
        return Position(_number(state["epoch"], 0), tuple(progress))
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ShardkitError(f"This is not a state that WebLoader.state_dict returned: {cause}.") from None


def _number(value: Any, least: int) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"{value!r} is not a whole number of at least {least}")
    return value
