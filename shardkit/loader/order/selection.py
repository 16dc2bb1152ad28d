"""Decides how often each sample comes in an epoch, and lays those occurrences out as runs.

Saved states depend on these results never changing.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardkit.draws import hashes, permutation
from shardkit.errors import OptionError
from shardkit.loader.order.runs import SAMPLE_BITS, SCATTERED, Ints, Runs, stored_runs
from shardkit.loader.order.schedule import Rounds

_CHUNK = 1 << 18  # samples at a time, so that planning needs little memory
_FRACTION_BITS = 40  # Expected counts are summed in fixed point, where the total is exact.
_MOST_REPEATS = 1 << 24
_GOLDEN = 0x9E3779B9  # of a turn of 2**32
_RUNS_A_ROUND = 1 << 18  # or one for each sample of the data, if that is more
_RUNS_A_RANK = 256  # at least, under weights, so that a rank's share has the weighted mix
_LONGEST_RUN = 256  # under weights, so that a window of short runs holds several long ones too


class Selection:
    """What each epoch holds.

    Args:
        counts: The samples in each block of the catalog.
        samples: The catalog's numbers of those that may come, in any order and with repeats. By default all.
        weights: A number for each of `samples`; or, with `groups`, one for each group.
        groups: The group of each of `samples`. A group's total is kept close to its expected count too.
        size: The samples in an epoch. By default as many as `samples`.
        shuffle: Whether each epoch has a new order. With weights, it always has.
    """

    def __init__(
        self,
        counts: Ints,
        samples: Ints | None = None,
        weights: NDArray[Any] | None = None,
        groups: NDArray[Any] | None = None,
        size: int | None = None,
        shuffle: bool = False,
    ) -> None:
        self.counts, self._firsts, stored = counts, np.cumsum(counts) - counts, int(counts.sum())
        self._weighted, self._rounds = weights is not None, 1
        self.shuffles = shuffle or self._weighted
        self.listed: Ints | None = (
            None  # an unshuffled subset's samples, if their order is not the stored one
        )
        self._ordinary = stored if samples is None else len(samples)
        self.size = size or self._ordinary
        self._samples, self._groups = samples, groups
        self._weights: NDArray[Any] | None = weights if groups is None else None
        self._group_weights: NDArray[Any] | None = None if groups is None else weights
        if samples is not None and (np.diff(samples) <= 0).any():
            self._merge_repeats(samples)
            if not self.shuffles and self.size == len(samples):
                self.listed = _with_occurrences(samples)
        if self._samples is not None and len(self._samples) == stored:
            self._samples = None
        self._length = stored if self._samples is None else len(self._samples)
        self.digest: str | None = None  # None if an epoch is every sample once
        if (
            self._samples is not None
            or self.size != stored
            or self._weights is not None
            or groups is not None
        ):
            self._survey(stored)
        # States of versions 1 and 2 hold `digest` alone, and had another order in these cases.
        self.order: str | None = None
        if self.listed is not None:
            self.order = xxhash.xxh3_64_hexdigest(self.listed.data)
        elif self._weighted and (self.digest or not shuffle):
            self.order = "weighted"
        elif self._rounds > 1:
            self.order = "rounds"

    def rounds(self, seed: int, epoch: int, ranks: int = 1) -> Rounds:
        """The whole epoch. If all its occurrences lay end to end, each round would take every n-th."""
        sizes = (self.size - np.arange(self._rounds) + self._rounds - 1) // self._rounds
        return Rounds(np.append(0, sizes.cumsum()), functools.partial(self._runs, seed, epoch, ranks))

    def _runs(self, seed: int, epoch: int, ranks: int, number: int) -> Runs:
        """One round. The k-th occurrences of a cell's samples are one run."""
        if self.digest is None:
            runs = stored_runs(self.counts)
            return runs[permutation(seed, epoch, "blocks", len(runs))] if self.shuffles else runs
        firsts, full = self._cells(ranks)
        cell, start, count, table = self._gather(self._draw(seed, epoch * self.shuffles, number), firsts)
        cells = permutation(seed, epoch, f"blocks {number}" if number else "blocks", len(firsts))
        order = self._places(cell, start, cells)
        start = start[order]
        if self._rounds > 1:
            start += _occurrences(start) * (self._rounds - 1) + number << SAMPLE_BITS
        numbers = np.broadcast_to(np.int64(0), len(order))
        return Runs(start, count[order], full[cell[order]], numbers, table, self._weighted)

    def _cells(self, ranks: int) -> tuple[Ints, NDArray[Any]]:
        """The first sample of each cell, and the samples in its block. A cell is a block, or under weights a piece."""
        full = self.counts.astype(np.min_scalar_type(-1 - int(self.counts.max())))
        if not self._weighted:
            return self._firsts, full
        longest = min(max(self.size // (ranks * _RUNS_A_RANK), 1), _LONGEST_RUN)
        cuts = -(-self.counts // longest)
        within = np.arange(cuts.sum()) - (cuts.cumsum() - cuts).repeat(cuts)
        return self._firsts.repeat(cuts) + within * full.repeat(cuts) // cuts.repeat(cuts), full.repeat(cuts)

    def _merge_repeats(self, samples: Ints) -> None:
        """Put the samples in stored order. One that is listed several times gets the sum of its weights."""
        self._samples, first, inverse = np.unique(samples, return_index=True, return_inverse=True)
        if len(first) < len(samples):
            self._weights = np.bincount(inverse, self._weights_of(slice(0, len(samples))))
        elif self._weights is not None:
            self._weights = self._weights[first]
        if self._groups is not None:
            self._groups = self._groups[first]

    def _weights_of(self, span: slice) -> NDArray[np.float64]:
        if self._weights is not None:
            return self._weights[span].astype(np.float64, copy=False)
        if self._groups is not None and self._group_weights is not None:
            return self._group_weights[self._groups[span]]
        return np.ones(span.stop - span.start)

    def _numbers(self, span: slice) -> Ints:
        return np.arange(span.start, span.stop) if self._samples is None else self._samples[span]

    @functools.cached_property
    def _spans(self) -> list[slice]:
        """Pieces of about _CHUNK samples that end where blocks do."""
        starts = self._firsts if self._samples is None else self._samples.searchsorted(self._firsts)
        cuts = np.unique(
            starts[starts.searchsorted(np.arange(0, self._length, _CHUNK), "right") - 1]
        ).tolist()
        return [slice(*pair) for pair in zip(cuts, [*cuts[1:], self._length])]

    def _survey(self, stored: int) -> None:
        digest, low, high = xxhash.xxh3_128(b"%d" % self.size), math.inf, 0.0
        for span in self._spans:
            weights = self._weights_of(span)
            low, high = min(low, weights.min()), max(high, weights.max())
            for column in (
                self._numbers(span),
                weights,
                *([] if self._groups is None else [self._groups[span]]),
            ):
                digest.update(np.ascontiguousarray(column).data)
        if low == high and self._length == self.size == stored:
            return
        self.digest, self._largest = digest.hexdigest(), high  # Dividing by it keeps the sum finite.
        self._scale = self.size / math.fsum((self._weights_of(span) / high).sum() for span in self._spans)
        if self._scale > _MOST_REPEATS:
            raise OptionError(
                f"One sample would come {self._scale:,.0f} times an epoch, and the most is {_MOST_REPEATS:,}. "
                "Lower epoch_size."
            )
        blocks = len(self.counts) if self._samples is None else min(len(self.counts), self._length)
        runs = max(blocks * math.ceil(self._scale), self._weighted * self.size // _LONGEST_RUN)
        self._rounds = -(-min(runs, self.size) // max(self._ordinary, _RUNS_A_ROUND))
        self._rounding = -self.size << _FRACTION_BITS
        for span in self._spans:
            whole, fraction = self._expected(span)
            self._rounding += (int(whole.sum()) << _FRACTION_BITS) + int(fraction.sum())

    def _expected(self, span: slice) -> tuple[Ints, Ints]:
        expected = self._weights_of(span) / self._largest * self._scale
        whole = np.floor(expected)
        return whole.astype(np.int64), np.rint((expected - whole) * 2.0**_FRACTION_BITS).astype(np.int64)

    def _draw(self, seed: int, epoch: int, number: int) -> Iterator[tuple[Ints, Ints]]:
        """Samples, and how often each comes in one round, by systematic sampling.

        The fractions of the expected counts lie end to end, and a sample comes once more if its fraction covers
        one of a row of evenly spaced points. They lie in a random order, or every tenth sample would always
        come together.
        """
        one = 1 << _FRACTION_BITS
        carry = int(hashes(seed, epoch, "selection", [0])[0]) % one
        carry = min(max(carry, -self._rounding), one - 1 - self._rounding)  # so that the total is `size`
        shuffled = permutation(seed, epoch, "fractions", max(span.stop - span.start for span in self._spans))
        laid = self._rounds - 1 - number
        for span in self._spans:
            times, fraction = self._expected(span)
            order = shuffled[shuffled < len(times)]
            if self._groups is not None:
                order = order[np.argsort(self._groups[span][order], kind="stable")]
            ends = np.cumsum(fraction[order]) + carry
            times[order] += np.diff(ends >> _FRACTION_BITS, prepend=0)
            carry = int(ends[-1]) % one
            if self._rounds > 1:
                ends = np.append(0, times.cumsum()) + laid
                times, laid = np.diff(ends // self._rounds), int(ends[-1])
            if len(chosen := np.flatnonzero(times)):
                yield self._numbers(span)[chosen], times[chosen]

    def _gather(self, drawn: Iterator[tuple[Ints, Ints]], firsts: Ints) -> list[NDArray[Any]]:
        """The runs' cells, starts and counts, in stored order, and the table of samples that they point into.

        Within a cell the table has the most frequent samples first, so that each run is a prefix of the one
        before, and all share it. The narrow types keep an epoch of 100 million within a few gigabytes.
        """
        count_type = np.min_scalar_type(-1 - int(self.counts.max()))
        table = np.empty(min(self._length, self.size), np.min_scalar_type(-int(self.counts.sum())))
        columns: list[Any] = [[], [], []]
        filled = 0
        for samples, times in drawn:
            low, high = firsts.searchsorted(samples[[0, -1]], "right")
            heads = samples.searchsorted(firsts[low - 1 : high])
            sizes = np.diff(heads, append=len(samples))
            cells, head = np.repeat(np.arange(low - 1, high), sizes), np.repeat(heads, sizes)
            order = np.argsort(cells * (times.max() + 1) - times, kind="stable")
            table[filled : filled + len(samples)], times = samples[order], times[order]
            fewer = np.append(times[1:] * (cells[1:] == cells[:-1]), 0)  # the next one's, in the same cell
            last = np.repeat(np.arange(len(times)), times - fewer)  # each run's last sample
            occurrence = times[last] - 1 - (np.arange(len(last)) - last.searchsorted(last))
            columns[0].append(cells[last].astype(np.int32))
            columns[1].append(SCATTERED + (occurrence << SAMPLE_BITS) + filled + head[last])
            columns[2].append((last - head[last] + 1).astype(count_type))
            filled += len(samples)
        for number in range(len(columns)):
            columns[number] = np.concatenate(columns[number])
        return [*columns, table[:filled]]

    def _places(self, cell: NDArray[Any], start: Ints, shuffled: NDArray[np.intp]) -> Ints:
        """The order of the runs.

        The cells stand evenly around a circle, and each further run of a cell lies a golden angle on from the
        one before. However many runs a sample is in, they are then spread evenly over the epoch.
        """
        used = np.zeros(len(shuffled), bool)
        used[cell] = True
        cells = shuffled[used[shuffled]]
        angles = np.zeros(len(used), np.int64)
        angles[cells] = (np.arange(len(cells)) << 32) // len(cells)
        keys = np.arange(len(cell), dtype=np.uint64)
        for first in range(0, len(keys), _CHUNK):
            span = slice(first, first + _CHUNK)
            occurrence = _occurrences(start[span])
            place = angles[cell[span]] + occurrence * _GOLDEN if self.shuffles else occurrence
            keys[span] |= place.astype(np.uint64) << np.uint64(32)
        keys.sort()
        keys &= np.uint64(0xFFFFFFFF)
        return keys.view(np.int64)


def _occurrences(start: Ints) -> Ints:
    return (start & (SCATTERED - 1)) >> SAMPLE_BITS


def _with_occurrences(samples: Ints) -> Ints:
    order = samples.argsort(kind="stable")
    numbered = samples.astype(np.int64)
    numbered[order] += np.arange(len(order)) - samples[order].searchsorted(samples[order]) << SAMPLE_BITS
    return numbered
