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
from shardkit.loader.order.schedule import SAMPLE_BITS, SCATTERED, Ints, Runs, undealt

_CHUNK = 1 << 18  # samples at a time, so that planning needs little memory
_FRACTION_BITS = 40  # Expected counts are summed in fixed point, where the total is exact.
_MOST_REPEATS = 1 << 24
_GOLDEN = 0x9E3779B9  # of a turn of 2**32
_MOST_REACH = 16


class Selection:
    """What each epoch holds.

    Args:
        counts: The samples in each block of the catalog.
        samples: The catalog's numbers of those that may come, in any order and with repeats. By default all.
        weights: A number for each of `samples`; or, with `groups`, one for each group.
        groups: The group of each of `samples`. A group's total is kept close to its expected count too.
        size: The samples in an epoch. By default as many as `samples`.
    """

    def __init__(
        self,
        counts: Ints,
        samples: Ints | None = None,
        weights: NDArray[Any] | None = None,
        groups: NDArray[Any] | None = None,
        size: int | None = None,
    ) -> None:
        self._counts, self._firsts, stored = counts, np.cumsum(counts) - counts, int(counts.sum())
        self.size = size or (stored if samples is None else len(samples))
        self._samples, self._groups = samples, groups
        self._weights: NDArray[Any] | None = weights if groups is None else None
        self._group_weights: NDArray[Any] | None = None if groups is None else weights
        if samples is not None and (np.diff(samples) <= 0).any():
            self._merge_repeats(samples)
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

    def runs(self, seed: int, epoch: int, shuffle: bool) -> Runs:
        """The whole epoch. The k-th occurrences of a block's samples are one run."""
        if self.digest is None:
            return undealt(self._counts, seed, epoch, shuffle, ())
        block, start, count, table = self._gather(seed, epoch if shuffle else 0)
        order = self._places(block, start, seed, epoch, shuffle)
        start = start[order]
        return Runs(block[order], start, count[order], np.broadcast_to(np.int64(0), len(order)), table)

    def reach(self, runs: Runs) -> int:
        """How many times further than usual to read ahead, where short runs of repeats crowd out the others."""
        if self.digest is None or not len(runs):
            return 1
        some = runs[:: len(runs) // _CHUNK + 1]
        crowding = len(some) / max(int((_occurrences(some.start) == 0).sum()), 1)
        return max(1, round(min(crowding, self._counts.mean() / some.count.mean(), _MOST_REACH)))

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
        self._rounding = -self.size << _FRACTION_BITS
        for span in self._spans:
            whole, fraction = self._expected(span)
            self._rounding += (int(whole.sum()) << _FRACTION_BITS) + int(fraction.sum())

    def _expected(self, span: slice) -> tuple[Ints, Ints]:
        expected = self._weights_of(span) / self._largest * self._scale
        whole = np.floor(expected)
        return whole.astype(np.int64), np.rint((expected - whole) * 2.0**_FRACTION_BITS).astype(np.int64)

    def _draw(self, seed: int, epoch: int) -> Iterator[tuple[Ints, Ints]]:
        """Samples, and how often each comes, by systematic sampling.

        The fractions of the expected counts lie end to end, and a sample comes once more if its fraction covers
        one of a row of evenly spaced points. They lie in a random order, or every tenth sample would always
        come together.
        """
        one = 1 << _FRACTION_BITS
        carry = int(hashes(seed, epoch, "selection", [0])[0]) % one
        carry = min(max(carry, -self._rounding), one - 1 - self._rounding)  # so that the total is `size`
        shuffled = permutation(seed, epoch, "fractions", max(span.stop - span.start for span in self._spans))
        for span in self._spans:
            times, fraction = self._expected(span)
            order = shuffled[shuffled < len(times)]
            if self._groups is not None:
                order = order[np.argsort(self._groups[span][order], kind="stable")]
            ends = np.cumsum(fraction[order]) + carry
            times[order] += np.diff(ends >> _FRACTION_BITS, prepend=0)
            carry, chosen = int(ends[-1]) % one, np.flatnonzero(times)
            if len(chosen):
                yield self._numbers(span)[chosen], times[chosen]

    def _gather(self, seed: int, epoch: int) -> list[NDArray[Any]]:
        """The runs' blocks, starts and counts, in stored order, and the table of samples that they point into.

        Within a block the table has the most frequent samples first, so that each run is a prefix of the one
        before, and all share it. The narrow types keep an epoch of 100 million within a few gigabytes.
        """
        count_type = np.min_scalar_type(-1 - int(self._counts.max()))
        table = np.empty(min(self._length, self.size), np.min_scalar_type(-int(self._counts.sum())))
        columns: list[Any] = [[], [], []]
        filled = 0
        for samples, times in self._draw(seed, epoch):
            low, high = self._firsts.searchsorted(samples[[0, -1]], "right")
            heads = samples.searchsorted(self._firsts[low - 1 : high])
            sizes = np.diff(heads, append=len(samples))
            blocks, head = np.repeat(np.arange(low - 1, high), sizes), np.repeat(heads, sizes)
            order = np.argsort(blocks * (times.max() + 1) - times, kind="stable")
            table[filled : filled + len(samples)], times = samples[order], times[order]
            fewer = np.append(times[1:] * (blocks[1:] == blocks[:-1]), 0)  # the next one's, in the same block
            last = np.repeat(np.arange(len(times)), times - fewer)  # each run's last sample
            occurrence = times[last] - 1 - (np.arange(len(last)) - last.searchsorted(last))
            columns[0].append(blocks[last].astype(np.int32))
            columns[1].append(SCATTERED + (occurrence << SAMPLE_BITS) + filled + head[last])
            columns[2].append((last - head[last] + 1).astype(count_type))
            filled += len(samples)
        for number in range(len(columns)):
            columns[number] = np.concatenate(columns[number])
        return [*columns, table[:filled]]

    def _places(self, block: NDArray[Any], start: Ints, seed: int, epoch: int, shuffle: bool) -> Ints:
        """The order of the runs.

        The blocks stand evenly around a circle, and each further run of a block lies a golden angle on from the
        one before. However many runs a sample is in, they are then spread evenly over the epoch.
        """
        used = np.zeros(len(self._counts), bool)
        used[block] = True
        blocks = permutation(seed, epoch, "blocks", len(used))
        blocks = blocks[used[blocks]]
        angles = np.zeros(len(used), np.int64)
        angles[blocks] = (np.arange(len(blocks)) << 32) // len(blocks)
        keys = np.arange(len(block), dtype=np.uint64)
        for first in range(0, len(keys), _CHUNK):
            span = slice(first, first + _CHUNK)
            occurrence = _occurrences(start[span])
            place = angles[block[span]] + occurrence * _GOLDEN if shuffle else occurrence
            keys[span] |= place.astype(np.uint64) << np.uint64(32)
        keys.sort()
        keys &= np.uint64(0xFFFFFFFF)
        return keys.view(np.int64)


def _occurrences(start: Ints) -> Ints:
    return (start & (SCATTERED - 1)) >> SAMPLE_BITS
