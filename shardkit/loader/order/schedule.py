"""Decides which samples each rank serves, and when. Saved states depend on these results never changing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.draws import hashes, permutation

Ints = NDArray[np.int64]
# A sample's number here has its occurrence in the epoch in the bits above these, so each repeat has its own draws.
SAMPLE_BITS = 36
SAMPLE_MASK = (1 << SAMPLE_BITS) - 1
SCATTERED = 1 << 62
_KEY_BITS = 24
_RUNS_A_STEP = 32


class Batching(NamedTuple):
    """Everything besides the seed and the epoch that decides which samples a batch holds."""

    ranks: int
    batch_size: int
    window: int  # in blocks; 0 keeps the stored order
    drop_last: bool


@dataclass(frozen=True)
class Runs:
    """A sequence of reads, each of some samples of one block."""

    block: Ints
    start: Ints  # the first sample's number, or SCATTERED plus an occurrence and an index into `scattered`
    count: Ints
    number: Ints  # where the run stands in its rank's epoch
    scattered: Ints  # the numbers of samples that are not neighbours, as a selection or a resume leaves them

    def __len__(self) -> int:
        return len(self.block)

    def __getitem__(self, which: slice | NDArray[np.intp]) -> "Runs":
        return Runs(
            self.block[which], self.start[which], self.count[which], self.number[which], self.scattered
        )

    @property
    def total(self) -> int:
        return int(self.count.sum())

    def samples(self) -> Ints:
        numbers = np.repeat(self.start - np.cumsum(self.count) + self.count, self.count) + np.arange(
            self.total
        )
        if len(self.scattered):
            indirect = numbers >= SCATTERED
            entries = numbers[indirect] - SCATTERED
            numbers[indirect] = self.scattered[entries & SAMPLE_MASK] + (entries & ~SAMPLE_MASK)
        return numbers

    def pieces(self, spans: Sequence[range]) -> Iterator["Runs"]:
        """The runs that hold each span of positions. A run on a boundary is split."""
        ends = np.cumsum(self.count)
        for span in spans:
            if not span:
                yield self[:0]
                continue
            first, last = ends.searchsorted([span.start, span.stop - 1], "right")
            runs = self[first : last + 1]
            start, count = runs.start, runs.count.copy()
            if before := span.start - (ends[first] - count[0]):
                start = start.copy()  # Only where needed, since a weighted epoch can have very many runs.
                start[0] += before
            count[0] -= before
            count[-1] -= ends[last] - span.stop
            yield replace(runs, start=start, count=count, number=np.arange(len(runs)))


def stored_runs(counts: Ints) -> Runs:
    numbers = np.arange(len(counts))
    return Runs(numbers, np.cumsum(counts) - counts, counts, numbers, numbers[:0])


def join(parts: Sequence[Runs]) -> Runs:
    starts, tables, offsets, size = [], [], {}, 0
    for part in parts:
        if id(part.scattered) not in offsets:
            offsets[id(part.scattered)] = size
            tables.append(part.scattered)
            size += len(part.scattered)
        starts.append(part.start + (part.start >= SCATTERED) * offsets[id(part.scattered)])
    block, count, number = (
        np.concatenate(column) for column in zip(*((p.block, p.count, p.number) for p in parts))
    )
    return Runs(block, np.concatenate(starts), count, number, np.concatenate(tables))


def deal(samples: int, rank: int, ranks: int) -> range:
    return range(samples * rank // ranks, samples * (rank + 1) // ranks)


def batch_count(samples: int, batching: Batching) -> int:
    step = batching.ranks * batching.batch_size
    return samples // step if batching.drop_last else -(-samples // step)


def fills_every_batch(samples: int, batching: Batching) -> bool:
    """Whether even the rank with the fewest samples has one for each batch."""
    return samples // batching.ranks >= batch_count(samples, batching)


def served(own: int, batches: int, batch_size: int, done: int) -> int:
    """How many of a rank's `own` samples its first `done` of `batches` hold."""
    if done == batches - 1 > 0 and own == done * batch_size:
        return own - batch_size // 2  # The last batch would be empty, so it takes half of the one before.
    return min(own, done * batch_size)


class Shuffle:
    """A rank's samples in order. Each gets a random key within `window` of its run's number."""

    def __init__(self, runs: Runs, seed: int, epoch: int, window: int) -> None:
        window = min(window, 1 << 63 - _KEY_BITS)  # A wider one gives the same order, but its keys overflow.
        self._runs, self._seed, self._epoch, self._window = runs, seed, epoch, window
        # So few blocks would all be read for the first batch anyway, so they get a full permutation.
        self._stride = 0 if len(runs) <= window // 4 else 1 << _KEY_BITS

    def remaining(self, consumed: int) -> Runs:
        """What is left after `consumed` samples. Only the runs within a window of that point need keys."""
        runs = self._runs
        if not consumed:
            return runs
        middle = int(np.cumsum(runs.count).searchsorted(consumed))
        low, high = max(middle - self._window, 0), middle + self._window + 1
        near = runs[low:high]
        samples, owners, keys = self._keyed(near)
        left = np.sort(np.lexsort((samples, keys))[consumed - runs[:low].total :])
        counts = np.bincount(owners[left], minlength=len(near))
        partial = Runs(near.block, SCATTERED + np.cumsum(counts) - counts, counts, near.number, samples[left])
        return join([partial[np.flatnonzero(counts)], runs[high:]])

    def stream(self, runs: Runs) -> Iterator[tuple[Ints, Ints]]:
        """The samples of `remaining(...)` in order, and the run of each, some at a time."""
        held = [np.empty(0, np.int64)] * 3
        for first in range(0, len(runs), _RUNS_A_STEP):
            stop = first + _RUNS_A_STEP
            samples, owners, keys = self._keyed(runs[first:stop])
            merged = [np.concatenate(pair) for pair in zip(held, (samples, owners + first, keys))]
            order = np.lexsort((merged[0], merged[2]))
            samples, owners, keys = (column[order] for column in merged)
            final = len(keys) if stop >= len(runs) else keys.searchsorted(runs.number[stop] * self._stride)
            yield samples[:final], owners[:final]
            held = [samples[final:], owners[final:], keys[final:]]

    def _keyed(self, runs: Runs) -> tuple[Ints, Ints, Ints]:
        samples, owners = runs.samples(), np.repeat(np.arange(len(runs)), runs.count)
        noise = hashes(self._seed, self._epoch, "window", samples) >> np.uint64(64 - _KEY_BITS)
        return samples, owners, runs.number[owners] * self._stride + noise.astype(np.int64) * self._window


class Schedule(NamedTuple):
    """The rest of one rank's epoch."""

    epoch: int
    runs: Runs  # what to read, in order
    batches: Iterator[tuple[Ints, Ints]]  # each batch's samples, and the run of each
    reach: int = 1  # how many times further than usual to read ahead


Progress = Sequence[tuple[Batching, int]]  # the batches that each rank handed out, batching by batching


def undealt(counts: Ints, seed: int, epoch: int, shuffle: bool, progress: Progress) -> Runs:
    """The runs that no rank has served, of an epoch that is every sample once."""
    runs = stored_runs(counts)
    if shuffle:
        runs = runs[permutation(seed, epoch, "blocks", len(runs))]
    return unserved(runs, seed, epoch, progress)


def unserved(runs: Runs, seed: int, epoch: int, progress: Progress) -> Runs:
    """What `progress` leaves of an epoch's runs."""
    for batching, done in progress:
        total, batches = runs.total, batch_count(runs.total, batching)
        spans = [deal(total, rank, batching.ranks) for rank in range(batching.ranks)]
        left = []
        for span, piece in zip(spans, runs.pieces(spans)):
            consumed = served(len(span), batches, batching.batch_size, done)
            left.append(Shuffle(piece, seed, epoch, batching.window).remaining(consumed))
        runs = join(left)
    return runs


def samples_left(samples: int, progress: Progress) -> int:
    """`undealt(...).total`, without the work."""
    for batching, done in progress:
        batches = batch_count(samples, batching)
        fewer, with_more = divmod(samples, batching.ranks)
        samples -= with_more * served(fewer + 1, batches, batching.batch_size, done)
        samples -= (batching.ranks - with_more) * served(fewer, batches, batching.batch_size, done)
    return samples


def schedule(runs: Runs, seed: int, epoch: int, batching: Batching, rank: int, done: int) -> Schedule:
    """A rank's share of `runs`, from its batch `done` on."""
    span, batches = deal(runs.total, rank, batching.ranks), batch_count(runs.total, batching)
    shuffle = Shuffle(next(runs.pieces([span])), seed, epoch, batching.window)

    def mark(batch: int) -> int:
        return served(len(span), batches, batching.batch_size, batch)

    left = shuffle.remaining(mark(done))
    sizes = (mark(batch + 1) - mark(batch) for batch in range(done, batches))
    return Schedule(epoch, left, _cut(shuffle.stream(left), sizes))


def _cut(chunks: Iterator[tuple[Ints, Ints]], sizes: Iterator[int]) -> Iterator[tuple[Ints, Ints]]:
    samples = owners = np.empty(0, np.int64)
    for size in sizes:
        while len(samples) < size:
            more_samples, more_owners = next(chunks)
            samples, owners = np.concatenate([samples, more_samples]), np.concatenate([owners, more_owners])
        yield samples[:size], owners[:size]
        samples, owners = samples[size:], owners[size:]
