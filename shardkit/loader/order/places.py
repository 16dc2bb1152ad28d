"""The places where a stream of batches can start, and the schedules that a coordinator works through from each."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardkit.loader.order.batching import Batching, batch_sizes, unserved_span
from shardkit.loader.order.runs import Ints, Runs
from shardkit.loader.order.schedule import Listed, Rounds, Schedule, in_order
from shardkit.loader.order.selection import Selection
from shardkit.loader.order.state import Position

_BLOCKS_TOGETHER = 8  # A subset's order is searched for neighbours over this many blocks' worth of samples.


class InEpochs(NamedTuple):
    """The rest of one rank's epoch, and then every later one."""

    seed: int  # of the draws, and of the order within the rank's share
    common_seed: int  # of what each share holds, so all ranks must have the same
    selection: Selection
    position: Position
    rank: int
    batching: Batching

    def schedules(self) -> Iterator[Schedule | Listed]:
        selection, batching = self.selection, self.batching
        earlier, done = self.position.under(batching)
        for epoch in itertools.count(self.position.epoch):
            if (samples := selection.listed) is not None:
                for old, count in earlier:
                    spans = (unserved_span(len(samples), old, rank, count) for rank in range(old.ranks))
                    samples = np.concatenate([samples[span.start : span.stop] for span in spans])
                share = len(samples), batching, self.rank, done
                together = _BLOCKS_TOGETHER * int(selection.counts.mean())
                yield from in_order(
                    samples[unserved_span(*share).start :], epoch, batch_sizes(*share), together
                )
            else:
                rounds = selection.rounds(
                    self.common_seed, epoch, (earlier[0][0] if earlier else batching).ranks
                )
                for old, count in earlier:
                    rounds = rounds.unserved(self.seed, epoch, old, count)
                yield rounds.schedule(self.seed, epoch, batching, self.rank, done)
            earlier, done = (), 0


class InSampler(NamedTuple):
    """A batch of one pass over a user's sampler. The training process sends the samples as it draws them."""

    seed: int
    pass_number: int
    done: int

    def schedules(self) -> Iterator[Schedule]:
        return iter(())


class InRuns(NamedTuple):
    """Some runs in their own order, less the first batches."""

    seed: int
    runs: Runs
    batch_size: int
    done: int

    def schedules(self) -> Iterator[Schedule]:
        yield Rounds.of(self.runs).schedule(0, 0, Batching(1, self.batch_size, 0, False), 0, self.done)


Place = InEpochs | InSampler | InRuns


class Due(NamedTuple):
    """The batch that a pass is to hand out next."""

    place: Place
    then: Place  # where the stream stands after it
    following: Position = Position()
    epoch: int = 0
    rank: int = 0
    upcoming: Sequence[Ints] = ()  # from a sampler: its samples, and those of the batches after it

    def largest_batch(self) -> int:
        if isinstance(self.place, InEpochs):
            return min(self.place.batching.batch_size, self.place.selection.size)
        return self.place.batch_size if isinstance(self.place, InRuns) else max(map(len, self.upcoming))
