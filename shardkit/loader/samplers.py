"""Draws batches of indices from a user's `sampler` or `batch_sampler`, in the training process."""

import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import BatchSampler

from shardkit.device.generators import Snapshot, restored, seed_all
from shardkit.draws import hashes
from shardkit.errors import OptionError, ShardkitError
from shardkit.loader.order.batching import Batching
from shardkit.loader.order.places import Due, InSampler
from shardkit.loader.order.runs import SAMPLE_BITS, Ints
from shardkit.loader.order.state import Drawn, Position
from shardkit.shards.subsets import Chosen

_FEWEST_AHEAD = 64  # samples, so that small batches keep the reads going and seldom swap the generators
_OCCURRENCES = 1 << 63 - SAMPLE_BITS
_passes = itertools.count()


class UserSampler:
    def __init__(self, sampler: Any, batch_sampler: Any, batch_size: int, drop_last: bool) -> None:
        self.name = "sampler" if batch_sampler is None else "batch_sampler"
        self.given = sampler if batch_sampler is None else batch_sampler
        if not isinstance(self.given, Iterable) or isinstance(self.given, type | str):
            raise OptionError(f"{self.name} must be something to loop over, not {self.given!r}.")
        self.batches = (
            BatchSampler(sampler, batch_size, drop_last) if batch_sampler is None else batch_sampler
        )
        self._told: int | None = None
        self._seen = self.epoch

    @property
    def rank(self) -> int | None:
        """Its own, or that of a sampler that it holds."""
        return self._number("rank", "_rank", "process_index")

    @property
    def epoch(self) -> int | None:
        own = self._number("epoch", "_epoch") if self._setter() else None
        return self._told if own is None else own

    def set_epoch(self, epoch: int) -> None:
        if setter := self._setter():
            setter(epoch)
            self._told = epoch
        self._seen = self.epoch

    def new_epoch(self) -> int | None:
        """The epoch that the script has given the sampler itself since this was last asked, if any."""
        seen, self._seen = self._seen, self.epoch
        return None if seen == self._seen else self._seen

    def _setter(self) -> Any:
        return next((held.set_epoch for held in _held(self.given) if hasattr(held, "set_epoch")), None)

    def _number(self, *names: str) -> int | None:
        values = (getattr(held, name, None) for held in _held(self.given) for name in names)
        return next((int(x) for x in values if isinstance(x, int | np.integer) and x >= 0), None)


def _held(sampler: Any, depth: int = 4) -> Iterator[Any]:
    """A sampler, and those that it wraps. Unlike lists and datasets, they cannot be indexed."""
    yield sampler
    for value in getattr(sampler, "__dict__", {}).values() if depth else ():
        for item in value[:8] if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Iterable) and not hasattr(item, "__getitem__"):
                yield from _held(item, depth - 1)


class SampledEpoch:
    """One pass over a sampler. It has the global generators to itself, so the model's draws never change its order."""

    def __init__(
        self,
        sampler: UserSampler,
        chosen: Chosen,
        seed: int,
        start: Position,
        share: tuple[int, Batching],
        ahead: int,
    ) -> None:
        """`ahead` is how many batches the loader can work on."""
        self.rank, self.batching = share
        self.seed, self.keeps_empty = seed, self.batching.ranks > 1 or sampler.rank is not None
        self._sampler, self._chosen, self._ahead = sampler, chosen, ahead
        self._number, self._epoch, self._own_epoch = next(_passes), start.epoch, sampler.epoch
        self._upcoming: deque[Ints] = deque()
        self._error: Exception | None = None
        self._digest = xxhash.xxh3_64()  # of the batches before `_upcoming`
        self._indices: deque[Ints] = deque()  # as the sampler gave them
        self._drawn, self._done = 0, start.under(self.batching)[1]
        self._batches: Iterator[Any] | None = self._after(start)
        with restored():
            seed_all(int(hashes(seed, start.epoch, "sampler", [self.rank])[0]))
            self._generators = Snapshot()

    def due(self, position: Position) -> Due | None:
        while self._done < position.under(self.batching)[1]:
            self._upcoming.popleft()
            self._digest.update(self._indices.popleft().data)
            self._done += 1
        if self._batches is not None and self._is_short(self._ahead, _FEWEST_AHEAD):
            self._draw()
        if not self._upcoming:
            error, self._error = self._error, None
            if error is not None:
                raise error
            return None
        last = len(self._upcoming) == 1 and self._error is None
        following, digest = position.after_batch(self.batching, last=last), self._digest.copy()
        if not last:
            digest.update(self._indices[0].data)
            following = following._replace(drawn=Drawn(self.rank, self._own_epoch, digest.hexdigest()))
        place = InSampler(self.seed, self._number, self._done)
        return Due(
            place, place._replace(done=self._done + 1), following, self._epoch, self.rank, self._upcoming
        )

    def _is_short(self, batches: int, samples: int) -> bool:
        return len(self._upcoming) < batches or sum(map(len, self._upcoming)) < samples

    def _draw(self) -> None:
        with restored():
            self._generators.restore()
            try:
                while self._batches is not None and self._is_short(self._ahead, 2 * _FEWEST_AHEAD):
                    self._add(self._checked(next(self._batches)))
            except Exception as error:  # It is raised when its batch is due.
                self._batches, self._error = None, None if isinstance(error, StopIteration) else error
            except BaseException:  # A generator that Ctrl-C has passed through would seem to be at its end.
                self._batches = None
                self._error = ShardkitError(
                    f"The {self._sampler.name} was interrupted, so this pass cannot go on. To finish the epoch, call "
                    "loader.load_state_dict(loader.state_dict()), and start another."
                )
                raise
            self._generators = Snapshot()

    def _add(self, indices: Ints) -> None:
        """Each sample's place and rank stand for its occurrence, so an index that comes again gets other draws."""
        samples = indices if self._chosen.samples is None else self._chosen.samples[indices]
        places = np.arange(self._drawn, self._drawn + len(indices)) + self.rank * 0x9E3779B1
        self._upcoming.append(samples + (places % _OCCURRENCES << SAMPLE_BITS))
        self._indices.append(indices)
        self._drawn += len(indices)

    def _after(self, start: Position) -> Iterator[Any]:
        """The sampler's batches from `start` on. A `sampler` may go on with another batch size."""
        sampler, batching = self._sampler, self.batching
        if any(old.ranks != batching.ranks for old, _ in start.progress):
            raise self._refusal(
                f"there were {start.progress[0][0].ranks} rank(s), and there are {batching.ranks}"
            )
        items: Iterable[Any] = iter(sampler.given)
        served = sum(old.batch_size * done for old, done in start.progress)
        skipped: Iterable[Any] = itertools.islice(items, served)
        if sampler.name == "sampler":
            skipped = BatchSampler(skipped, 1 << 16, False)
            items = BatchSampler(items, batching.batch_size, batching.drop_last)
        for indices in map(self._checked, skipped):
            self._digest.update(indices.data)
            self._drawn += len(indices)
        saved = start.drawn
        if saved and saved.rank == self.rank and saved.digest not in (None, self._digest.hexdigest()):
            raise self._refusal("it gave other indices")
        yield from items

    def _refusal(self, cause: str) -> ShardkitError:
        return ShardkitError(
            f"This epoch of the {self._sampler.name} cannot be resumed: when the state was saved, {cause}. It must "
            "depend only on set_epoch and the global generators, or have its own state restored to that of the "
            "epoch's start. Or call set_epoch with the next epoch, to start that afresh."
        )

    def _checked(self, batch: Any) -> Ints:
        name, size = self._sampler.name, sum(self._chosen.sizes)
        try:
            indices = np.fromiter(map(operator.index, batch), np.int64)
        except (TypeError, OverflowError):
            wanted = "whole numbers" if name == "sampler" else "lists of whole numbers"
            fix = " One that gives lists goes in batch_sampler=." * (name == "sampler")
            shown = batch[0] if name == "sampler" else batch
            raise OptionError(f"{name} must give {wanted}, and not such as {shown!r:.80}.{fix}") from None
        if not len(indices):
            raise OptionError("batch_sampler gave a batch with no indices.")
        if len(wrong := indices[(indices < -size) | (indices >= size)]):
            raise OptionError(f"{name} gave the index {wrong[0]}, and data has {size:,} samples.")
        return indices % size
