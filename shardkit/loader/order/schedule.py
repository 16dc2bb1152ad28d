"""Decides what one rank reads and serves, and when. Saved states depend on these results never changing."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardkit.loader.order.batching import Batching, batch_sizes, deal, unserved_span
from shardkit.loader.order.runs import SAMPLE_MASK, WHOLE, Ints, Runs, Shuffle, bulk_of, join


class Schedule(NamedTuple):
    """Some of one rank's batches, of one epoch."""

    epoch: int
    reads: Iterator[tuple[Ints, int]]  # the samples of each read, and their bulk, in order
    batches: Iterator[tuple[Ints, Ints]]  # each batch's samples, and the read of each
    counts_repeats: bool = True  # whether a high occurrence means that a sample comes often


class Listed(NamedTuple):
    """Batches whose samples come in just this order."""

    epoch: int
    batches: Sequence[Ints]

    def schedule(self, counts: Ints, firsts: Ints, threads: int) -> Schedule:
        """A block's samples are one read. Several blocks may share one, if each thread still has a read."""
        samples = np.concatenate(self.batches)
        blocks, first, inverse, wanted = np.unique(
            firsts.searchsorted(samples & SAMPLE_MASK, "right") - 1, True, True, True
        )
        order, bulks = first.argsort(), bulk_of(wanted, counts[blocks])
        widths = np.maximum(bulks, -(-WHOLE * threads // max(len(blocks), 1)))[order]
        read_of = np.empty_like(order)
        read_of[order] = np.unique((widths.cumsum() - widths) // WHOLE, return_inverse=True)[1]
        owners = read_of[inverse]
        reads = np.split(samples[owners.argsort(kind="stable")], np.bincount(owners).cumsum()[:-1])
        ends = np.cumsum([len(batch) for batch in self.batches[:-1]], dtype=np.int64)
        return Schedule(
            self.epoch,
            zip(reads, np.bincount(read_of, bulks).astype(np.int64).tolist()),
            zip(self.batches, np.split(owners, ends)),
            counts_repeats=False,
        )


class Rounds(NamedTuple):
    """An epoch over all ranks, in parts that are planned one at a time. Only a huge one has more than one."""

    edges: Ints  # the position at which each round starts, and the end of the last
    runs: Callable[[int], Runs]

    @classmethod
    def of(cls, runs: Runs) -> "Rounds":
        return cls(np.array([0, runs.total]), lambda _: runs)

    @property
    def total(self) -> int:
        return int(self.edges[-1])

    def unserved(self, seed: int, epoch: int, batching: Batching, done: int) -> "Rounds":
        """What is left once each rank has handed out `done` batches."""
        shares = [deal(self.total, rank, batching.ranks) for rank in range(batching.ranks)]
        marks = [unserved_span(self.total, batching, rank, done).start for rank in range(batching.ranks)]
        starts = np.array([share.start for share in shares])
        served, ranks = marks - starts, starts.searchsorted(self.edges, "right") - 1
        before = (served.cumsum() - served)[ranks] + np.minimum(self.edges - starts[ranks], served[ranks])

        def runs(number: int) -> Runs:
            pieces = self.pieces(number, shares, marks)
            return join(
                [x for runs, n in pieces for x in Shuffle(runs, seed, epoch, batching.window).remaining(n)]
            )

        return Rounds(self.edges - before, runs)

    def pieces(self, number: int, shares: list[range], marks: list[int]) -> Iterator[tuple[Runs, int]]:
        """What each share has of one round, and how many of those samples lie before its mark."""
        low, high = self.edges[number : number + 2].tolist()
        spans = [range(max(share.start, low) - low, min(share.stop, high) - low) for share in shares]
        for runs, span, mark in zip(self.runs(number).pieces(spans), spans, marks):
            if span:
                yield runs, min(max(mark - low - span.start, 0), len(span))

    def schedule(self, seed: int, epoch: int, batching: Batching, rank: int, done: int) -> Schedule:
        """A rank's share, from its batch `done` on."""
        share, rest = deal(self.total, rank, batching.ranks), unserved_span(self.total, batching, rank, done)
        numbers = np.flatnonzero(np.diff(self.edges.clip(rest.start, rest.stop))).tolist()

        @functools.lru_cache(2)  # Reading may have reached the next round.
        def planned(number: int) -> tuple[Shuffle, Runs]:
            ((runs, served),) = self.pieces(number, [share], [rest.start])
            shuffle = Shuffle(runs, seed, epoch, batching.window)
            return shuffle, join(shuffle.remaining(served))

        def reads() -> Iterator[tuple[Ints, int]]:
            for _, runs in map(planned, numbers):
                for run, bulk in enumerate(bulk_of(runs.count, runs.full).tolist()):
                    yield runs[run : run + 1].samples(), bulk

        def samples() -> Iterator[tuple[Ints, Ints]]:
            earlier = 0
            for shuffle, runs in map(planned, numbers):
                yield from ((some, owners + earlier) for some, owners in shuffle.stream(runs))
                earlier += len(runs)

        return Schedule(epoch, reads(), _cut(samples(), batch_sizes(self.total, batching, rank, done)))


def in_order(samples: Ints, epoch: int, sizes: Iterator[int], together: int) -> Iterator[Listed]:
    """These samples as batches of these sizes, about `together` samples at a time."""
    batches: list[Ints] = []
    first = 0
    for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
        batches.append(samples[start:stop])
        if stop - first >= together:
            yield Listed(epoch, batches)
            batches, first = [], stop
    if batches:
        yield Listed(epoch, batches)


def _cut(chunks: Iterator[tuple[Ints, Ints]], sizes: Iterator[int]) -> Iterator[tuple[Ints, Ints]]:
    samples = owners = np.empty(0, np.int64)
    for size in sizes:
        while len(samples) < size:
            more_samples, more_owners = next(chunks)
            samples, owners = np.concatenate([samples, more_samples]), np.concatenate([owners, more_owners])
        yield samples[:size], owners[:size]
        samples, owners = samples[size:], owners[size:]
