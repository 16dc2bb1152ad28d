"""Runs of samples, and the shuffle within a window of them. Saved states depend on these results never changing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shardkit.draws import hashes

Ints = NDArray[np.int64]
# A sample's number here has its occurrence in the epoch in the bits above these, so each repeat has its own draws.
SAMPLE_BITS = 36
SAMPLE_MASK = (1 << SAMPLE_BITS) - 1
SCATTERED = 1 << 62
WHOLE = 64  # the bulk of a whole block
_KEY_BITS = 24
_NUMBERS_A_STEP = 32


def bulk_of(count: Ints, full: Ints) -> Ints:
    """How much memory `count` samples take, of a block that holds `full`."""
    return np.maximum(WHOLE * count.astype(np.int64) // full, 1)


@dataclass(frozen=True)
class Runs:
    """A sequence of reads, each of some samples of one block."""

    start: Ints  # the first sample's number, or SCATTERED plus an occurrence and an index into `scattered`
    count: Ints
    full: Ints  # the samples that the run's block holds
    number: Ints  # where the run stands in a rank's shuffle
    scattered: Ints  # the numbers of samples that are not neighbours, as a selection or a resume leaves them
    uneven: bool = False  # whether the window counts their bulk, since their sizes differ widely

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, which: slice | NDArray[np.intp]) -> "Runs":
        columns = self.start[which], self.count[which], self.full[which], self.number[which]
        return Runs(*columns, self.scattered, self.uneven)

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
            yield replace(runs, start=start, count=count)


def stored_runs(counts: Ints) -> Runs:
    return Runs(np.cumsum(counts) - counts, counts, counts, np.zeros_like(counts), counts[:0])


def join(parts: Sequence[Runs]) -> Runs:
    if len(parts) == 1:
        return parts[0]
    starts, tables, offsets, size = [], [], {}, 0
    for part in parts:
        if id(part.scattered) not in offsets:
            offsets[id(part.scattered)] = size
            tables.append(part.scattered)
            size += len(part.scattered)
        starts.append(part.start + (part.start >= SCATTERED) * offsets[id(part.scattered)])
    count, full, number = map(np.concatenate, zip(*((p.count, p.full, p.number) for p in parts)))
    return Runs(np.concatenate(starts), count, full, number, np.concatenate(tables), parts[0].uneven)


class Shuffle:
    """A rank's samples in order. Each gets a random key within `window` of its run's number."""

    def __init__(self, runs: Runs, seed: int, epoch: int, window: int) -> None:
        window = min(window, 1 << 63 - _KEY_BITS)  # A wider one gives the same order, but its keys overflow.
        self._seed, self._epoch, self._window = seed, epoch, window
        if runs.uneven and len(runs):
            # The runs at each end share a number, or the first and last batches would come from only a few.
            number = np.cumsum(bulk_of(runs.count, runs.full)) // WHOLE
            number = number.clip(window // 4, max(int(number[-1]) - window // 4, window // 4)) - window // 4
        else:  # So few blocks would all be read for the first batch anyway, so they get a full permutation.
            number = np.arange(len(runs)) * (len(runs) > window // 4)
        self._runs = replace(runs, number=number)

    def remaining(self, consumed: int) -> list[Runs]:
        """What is left after `consumed` samples, to be joined. Only the runs near that point need keys."""
        runs = self._runs
        if not consumed:
            return [runs]
        middle = runs.number[np.cumsum(runs.count).searchsorted(consumed)]
        low, high = runs.number.searchsorted([middle - self._window, middle + self._window + 1])
        near = runs[low:high]
        samples, owners, keys = self._keyed(near)
        left = np.sort(np.lexsort((samples, keys))[consumed - runs[:low].total :])
        counts = np.bincount(owners[left], minlength=len(near))
        starts = SCATTERED + np.cumsum(counts) - counts
        partial = replace(near, start=starts, count=counts, scattered=samples[left])
        return [partial[np.flatnonzero(counts)], runs[high:]]

    def stream(self, runs: Runs) -> Iterator[tuple[Ints, Ints]]:
        """The samples of `remaining(...)` in order, and the run of each, some at a time."""
        held, stop = [np.empty(0, np.int64)] * 3, 0
        while (first := stop) < len(runs):
            stop = int(runs.number.searchsorted(runs.number[first] + _NUMBERS_A_STEP))
            samples, owners, keys = self._keyed(runs[first:stop])
            merged = [np.concatenate(pair) for pair in zip(held, (samples, owners + first, keys))]
            order = np.lexsort((merged[0], merged[2]))
            samples, owners, keys = (column[order] for column in merged)
            final = len(keys) if stop == len(runs) else keys.searchsorted(runs.number[stop] << _KEY_BITS)
            yield samples[:final], owners[:final]
            held = [samples[final:], owners[final:], keys[final:]]

    def _keyed(self, runs: Runs) -> tuple[Ints, Ints, Ints]:
        samples, owners = runs.samples(), np.repeat(np.arange(len(runs)), runs.count)
        noise = hashes(self._seed, self._epoch, "window", samples) >> np.uint64(64 - _KEY_BITS)
        return samples, owners, (runs.number[owners] << _KEY_BITS) + noise.astype(np.int64) * self._window
