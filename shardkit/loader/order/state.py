"""Tracks how far a loader has come, and saves that as plain JSON."""

import copy
import functools
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from shardkit.errors import ShardkitError, warn
from shardkit.loader.order.batching import Batching, batch_count, samples_left

STATE_VERSION = 3


class Drawn(NamedTuple):
    """What one rank's sampler has given in an epoch."""

    rank: int
    epoch: int | None  # the sampler's own, if that is known
    digest: str | None  # of the batches that were handed out, if that is known


class Position(NamedTuple):
    """An epoch, and the batches of it that were handed out. It is the same on all ranks.

    A resume with another batch size or number of ranks adds an entry to `progress`, which then counts batches
    of the samples that the earlier entries left.
    """

    epoch: int = 0
    progress: tuple[tuple[Batching, int], ...] = ()
    drawn: Drawn | None = None

    def under(self, batching: Batching) -> tuple[tuple[tuple[Batching, int], ...], int]:
        """The progress under earlier batchings, and the batches that were handed out under this one."""
        if self.progress and self.progress[-1][0] == batching:
            return self.progress[:-1], self.progress[-1][1]
        return self.progress, 0

    def batches_left(self, samples: int, batching: Batching) -> int:
        earlier, done = self.under(batching)
        return batch_count(samples_left(samples, earlier), batching) - done

    def after_batch(self, batching: Batching, *, last: bool) -> "Position":
        earlier, done = self.under(batching)
        return Position(self.epoch + 1) if last else Position(self.epoch, (*earlier, (batching, done + 1)))


class Identity(NamedTuple):
    """The dataset, seed, shuffle and selection that a saved position belongs to."""

    fingerprint: str
    seed: int
    shuffle: bool
    selection: str | None  # its digest
    order: str | None  # as `Selection` has it
    sampler: bool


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
    | A pass handed out more, failed, ended | after them      | the next epoch  |
    | or was a lone rank's second peek      |                 |                 |
    """

    def __init__(self) -> None:
        self._position = Position()
        self._mover: weakref.ref[Pass] | None = None  # the pass that brought the position here, if one did
        self._peeker: weakref.ref[Pass] | None = None
        self.peeks = 0  # the passes in a row that have handed out one batch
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

    def peek(self, by: Pass, *, alone: bool) -> None:
        """On several ranks no peek counts, since the others may not have made it."""
        if (peeks := self.peeks) and alone and self._live_peeker() is None:
            self.move(by.position, by)
        else:
            self._peeker = weakref.ref(by)
        self.peeks = peeks + 1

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
    """torch.distributed.checkpoint loads only the keys that this gives, and needs each in the checkpoint.

    So a loader's keys are those that it had in earlier versions, and the fingerprint names the optional ones.
    """
    _teach_yaml()
    state = _State(version=STATE_VERSION, fingerprint=identity.fingerprint, seed=identity.seed)
    state.update(shuffle=identity.shuffle, epoch=position.epoch)
    state.update(progress=[{**batching._asdict(), "batches": done} for batching, done in position.progress])
    if selection := _selection(identity):
        state["selection"] = selection
    if identity.sampler:
        state["sampler"] = list(position.drawn or ())
    state["fingerprint"] += "".join(f" {key}" for key in ("selection", "sampler") if key in state)
    return state


def saved_seed(state: Mapping[str, Any]) -> int | None:
    seed = state.get("seed") if isinstance(state, Mapping) else None
    return seed if type(seed) is int else None


def from_state(state: Mapping[str, Any], identity: Identity, samples: int) -> Position:
    try:
        if (version := _number(state["version"], 1)) > STATE_VERSION:
            raise ShardkitError(
                f"The saved loader state has version {version}, and this shardkit reads up to {STATE_VERSION}. "
                "Upgrade shardkit."
            )
        _check_identity(state, identity, version)
        progress: list[tuple[Batching, int]] = []
        for step in state["progress"]:
            sizes = _number(step["ranks"], 1), _number(step["batch_size"], 1), _number(step["window"], 0)
            batching, done = Batching(*sizes, bool(step["drop_last"])), _number(step["batches"], 1)
            if not identity.sampler and done >= batch_count(samples_left(samples, progress), batching):
                raise ValueError(f"{done} batches are past the end of the epoch")
            progress.append((batching, done))
        drawn = Drawn(*state["sampler"]) if state.get("sampler") else None
        position = Position(_number(state["epoch"], 0), tuple(progress), drawn)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ShardkitError(f"This is not a state that WebLoader.state_dict returned: {cause}.") from None
    if version < 3 and identity.order:
        warn(
            "This state is from an earlier release, which had another order for these weights, this epoch_size or "
            "this unshuffled subset. The run goes on in the new order, with the same number of steps."
            + " So the rest of this epoch may repeat some samples, and miss others."
            * bool(progress)
        )
    return position


def _check_identity(state: Mapping[str, Any], identity: Identity, version: int) -> None:
    fingerprint, *optional = str(state["fingerprint"]).split(" ")
    state = {**state, "fingerprint": fingerprint}
    for name in ("fingerprint", "seed", "shuffle"):
        if state[name] != (current := getattr(identity, name)):
            what = "another dataset, with fingerprint " if name == "fingerprint" else f"a loader with {name}="
            raise ShardkitError(
                f"The saved state is from {what}{state[name]}, and this loader has {current}. Resume with "
                "the same data, seed and shuffle, or call set_epoch to start an epoch afresh."
            )
    if ("sampler" in optional) != identity.sampler:
        raise ShardkitError(
            f"The saved state is from a loader with {'no' if identity.sampler else 'a'} sampler. Resume with the "
            "same arguments, or call set_epoch to start an epoch afresh."
        )
    selection = identity.selection if version < 3 else _selection(identity)
    if state.get("selection") != selection or (version == 2 or "selection" in optional) != bool(selection):
        raise ShardkitError(
            "The saved state is from a loader with another selection. Resume with the same subset, weights, "
            "mix and epoch_size (random_split needs a seeded generator), or call set_epoch to start afresh."
        )


def _selection(identity: Identity) -> str | None:
    return " ".join(filter(None, (identity.selection, identity.order))) or None


def _number(value: Any, least: int) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"{value!r} is not a whole number of at least {least}")
    return value
