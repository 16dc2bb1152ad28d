"""Tracks how far a loader has come, and saves that as plain JSON."""

import copy
import functools
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from shardkit.errors import ShardkitError
from shardkit.loader.order.schedule import Batching, batch_count, samples_left

# Only a state with a selection says 2, so that release 0.1.0 refuses those and still loads the others.
STATE_VERSION = 2


class Position(NamedTuple):
    """An epoch, and the batches of it that were handed out. It is the same on all ranks.

    A resume with another batch size or number of ranks adds an entry to `progress`, which then counts batches
    of the samples that the earlier entries left.
    """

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
    """The dataset, seed, shuffle and selection that a saved position belongs to."""

    fingerprint: str
    seed: int
    shuffle: bool
    selection: str | None = None  # its digest


class Pass(Protocol):
    """One `for` loop over a loader."""

    position: Position


class _Ended:
    position = Position()


class Cursor:
    """Where a loader stands, given what its passes have done.

    | The last event                        | `current`       | `next_start`    |
    |---------------------------------------|-----------------|-----------------|
    | `set_epoch` or `load_state_dict`      | that position   | that position   |
    | A pass handed out one batch (a peek)  | after it, while | as before it    |
    |                                       | the pass lives  |                 |
    | A pass handed out more, or ended      | after them      | the next epoch  |
    """

    def __init__(self) -> None:
        self._position = Position()
        self._mover: weakref.ref[Pass] | None = None  # the pass that brought the position here, if one did
        self._peeker: weakref.ref[Pass] | None = None
        self.peeks = 0  # since the position last changed
        self.advances = 0  # how often a pass has moved the position

    def copy(self) -> "Cursor":
        """It stands where this one does, with no pass under way."""
        other = Cursor()
        other.move(self._position)
        if self._mover is not None:
            other.move(self._position, _Ended())
        return other

    @property
    def current(self) -> Position:
        peeker = self._live_peeker()
        return self._position if peeker is None else peeker.position

    @property
    def next_start(self) -> Position:
        left_part_way = self._mover is not None and self._position.progress
        return Position(self._position.epoch + 1) if left_part_way else self._position

    @property
    def was_advanced(self) -> bool:
        """Whether a pass has handed out batches since the position was last set."""
        return self._mover is not None or self._live_peeker() is not None

    @property
    def pass_was_abandoned(self) -> bool:
        """Whether the pass that brought the position here is gone, so that no batch can follow on from it."""
        return self._mover is not None and self._mover() is None and self._live_peeker() is None

    def set_epoch(self, epoch: int) -> None:
        """A position in that epoch that was just loaded is kept."""
        loaded = self._mover is None and self._position.epoch == epoch
        self.move(self._position if loaded else Position(epoch))

    def move(self, position: Position, by: Pass | None = None) -> None:
        self._position, self._peeker, self.peeks = position, None, 0
        self.advances += by is not None
        self._mover = None if by is None else weakref.ref(by)

    def peek(self, by: Pass) -> None:
        self._peeker = weakref.ref(by)
        self.peeks += 1

    def _live_peeker(self) -> Pass | None:
        return self._peeker() if self._peeker else None


class _State(dict[str, Any]):
    """A dict whose `items` gives its list as a tuple.

    torch.distributed.checkpoint walks `items`, and needs the same keys at every step. It takes a tuple whole,
    but would flatten the list of progress into keys that come and go.
    """

    def items(self) -> Any:
        return {key: tuple(x) if isinstance(x, list) else x for key, x in super().items()}.items()

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(super().items())  # `torch.load` refuses a class of ours.

    def __deepcopy__(self, memo: dict[int, Any]) -> "_State":
        return _State(copy.deepcopy(dict(self), memo))


@functools.cache
def _teach_yaml() -> None:
    """PyYAML goes by the exact type, and programs save the state with it."""
    import yaml

    for representer in yaml.representer.SafeRepresenter, yaml.SafeDumper, yaml.Dumper:
        representer.add_representer(_State, lambda dumper, state: dumper.represent_dict(dict(state)))


def to_state(position: Position, identity: Identity) -> dict[str, Any]:
    _teach_yaml()
    return _State(
        version=STATE_VERSION if identity.selection else 1,
        **{name: value for name, value in identity._asdict().items() if value is not None},
        epoch=position.epoch,
        progress=[{**batching._asdict(), "batches": done} for batching, done in position.progress],
    )


def from_state(state: Mapping[str, Any], identity: Identity, samples: int) -> Position:
    try:
        if (version := _number(state["version"], 1)) > STATE_VERSION:
            raise ShardkitError(
                f"The saved loader state has version {version}, and this shardkit reads up to {STATE_VERSION}. "
                "Upgrade shardkit."
            )
        for name in ("fingerprint", "seed", "shuffle"):
            if state[name] != (current := getattr(identity, name)):
                what = (
                    "another dataset, with fingerprint "
                    if name == "fingerprint"
                    else f"a loader with {name}="
                )
                raise ShardkitError(
                    f"The saved state is from {what}{state[name]}, and this loader has {current}. Resume with "
                    "the same data, seed and shuffle, or call set_epoch to start an epoch afresh."
                )
        if (version > 1) != bool(identity.selection) or state.get("selection") != identity.selection:
            raise ShardkitError(
                "The saved state is from a loader with another selection. Resume with the same subset, weights, "
                "mix and epoch_size (random_split needs a seeded generator), or call set_epoch to start afresh."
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
