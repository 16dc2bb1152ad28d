"""Accumulates per-channel statistics of any number of images, in any order, on any device."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import OptionError, ShardkitError
from shardkit.stats import moments
from shardkit.stats.moments import ONE, PIXELS, SQUARES, STD, SUM, Moments

if TYPE_CHECKING:
    from shardkit.stats.sums import Summer

_FOLD_AT = 4096  # images; a fold has a fixed cost of about a millisecond


class Stats:
    """Accumulates per-channel statistics. Integer pixels count as 0 to 1, and floats as they are.

    For integer pixels the sums are exact, so any split of the images, merged in any order with `+`, gives
    the same answer to the last bit. Results are lists with one float a channel.
    """

    def __init__(self) -> None:
        self._moments: Moments | None = None
        self._channels: int | None = None
        self._rows: list[NDArray[Any]] = []  # per-image results that are not folded yet
        self._waiting = 0
        self._summer: Summer | None = None

    def update(self, batch: Any) -> "Stats":
        """Add a `batch`: (N, C, H, W), one (C, H, W) image, or a list of those, as uint8, uint16 or floats.

        The work is done on the batch's own device, and nothing waits for it until a result is read.
        """
        from shardkit.stats.sums import Summer, as_batches

        batches = as_batches(batch)
        self._expect(*(images.shape[1] for images in batches))
        self._summer = self._summer or Summer()
        for images in batches:
            self._summer.add(images)
        self._collect(wait=False)
        return self

    def __add__(self, other: "Stats") -> "Stats":
        """The statistics of these images and of `other`'s together."""
        if not isinstance(other, Stats):
            return NotImplemented
        total = Stats()
        total._merge(self._folded())
        total._merge(other._folded())
        return total

    def __radd__(self, other: int) -> "Stats":
        return self + Stats() if other == 0 else NotImplemented  # sum() starts from 0

    def all_reduce(self) -> "Stats":
        """Replace each rank's statistics with those of all ranks. Every rank must call it, and only once.

        With no process group, it changes nothing.
        """
        import torch.distributed as dist

        if dist.is_available() and dist.is_initialized():
            parts: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(parts, self._folded())
            total = Stats()
            for part in parts:
                total._merge(part)
            self._moments, self._channels = total._moments, total._channels
        return self

    @property
    def count(self) -> int:
        """The number of images."""
        return self._total(ONE)

    @property
    def pixels(self) -> int:
        """The number of pixels, which is the number of values in each channel."""
        return self._total(PIXELS)

    @property
    def mean(self) -> list[float]:
        """The mean of all pixels."""
        return self._by_channel(lambda m: float(_mean(m)))

    @property
    def std(self) -> list[float]:
        """The standard deviation of all pixels pooled, which is what `Normalize` needs for unit variance."""
        return self._by_channel(lambda m: math.sqrt(_variance(m)))

    @property
    def mean_image_std(self) -> list[float]:
        """The mean of each image's own standard deviation. ImageNet's familiar 0.229 is this figure."""
        return self._by_channel(lambda m: float(m[ONE, STD] / m[ONE, ONE]))

    @property
    def min(self) -> list[float]:
        """The lowest value."""
        return self._result().low.tolist()

    @property
    def max(self) -> list[float]:
        """The highest value."""
        return self._result().high.tolist()

    def __repr__(self) -> str:
        if not self.count:
            return "Stats(count=0)"
        mean, std = (", ".join(f"{value:.4f}" for value in values) for values in (self.mean, self.std))
        return f"Stats(count={self.count}, mean=[{mean}], std=[{std}])"

    def __reduce__(self) -> tuple[Any, ...]:
        return Stats, (), {"_moments": self._folded(), "_channels": self._channels}

    def _standard_errors(self) -> tuple[list[float], list[float]]:
        """Those of `mean` and of `std`, for a random sample of a far larger set. NaN for one image."""

        def error(m: NDArray[Any], weights: list[Any]) -> float:
            # The weights give an image's pull on the estimate, from its pixels, sum and sum of squares.
            count, pull = m[ONE, ONE], np.array([0, *weights, 0], object) / m[ONE, PIXELS]
            return math.sqrt(max(pull @ m @ pull, 0) * count / (count - 1)) if count > 1 else math.nan

        def of_std(m: NDArray[Any]) -> float:
            mean, variance = _mean(m), _variance(m)
            return error(m, [mean * mean - variance, -2 * mean, 1]) / (2 * math.sqrt(variance) or 1)

        return self._by_channel(lambda m: error(m, [-_mean(m), 1, 0])), self._by_channel(of_std)

    def _add_sums(self, sums: NDArray[np.int64], full_scale: int) -> None:
        """Add images by their (N, C, 5) pixels, sum, sum of squares, min and max, out of 255 or 65535."""
        if len(sums):
            self._expect(sums.shape[1])
            self._add_rows(moments.widen(sums, full_scale))

    def _expect(self, *counts: int) -> None:
        expected = self._channels
        for channels in counts:
            expected = expected or channels
            if channels != expected:
                raise OptionError(
                    f"Stats cannot join images of {channels} channels to images of {expected}. "
                    "Convert them to one mode; a batch is (N, C, H, W)."
                )
        self._channels = expected

    def _add_rows(self, rows: NDArray[Any]) -> None:
        self._rows.append(rows)
        self._waiting += len(rows)
        if self._waiting >= _FOLD_AT:
            self._fold_rows()

    def _collect(self, *, wait: bool) -> None:
        for rows, full_scale in self._summer.take(wait=wait) if self._summer else ():
            self._add_rows(moments.widen(rows, full_scale) if full_scale else rows)

    def _fold_rows(self) -> None:
        waiting, self._rows, self._waiting = self._rows, [], 0
        if integers := [rows for rows in waiting if rows.dtype.kind != "f"]:
            self._merge(moments.of_integers(np.concatenate(integers)))
        if floats := [rows for rows in waiting if rows.dtype.kind == "f"]:
            self._merge(moments.of_floats(np.concatenate(floats)))

    def _merge(self, part: Moments | None) -> None:
        if part is not None:
            self._expect(len(part.products))
            self._moments = part if self._moments is None else self._moments.merge(part)

    def _folded(self) -> Moments | None:
        self._collect(wait=True)
        self._fold_rows()
        return self._moments

    def _total(self, which: int) -> int:
        folded = self._folded()
        return 0 if folded is None else int(folded.products[0, ONE, which])

    def _result(self) -> Moments:
        folded = self._folded()
        if folded is None:
            raise ShardkitError("Stats has seen no images yet. Call update(batch) first.")
        return folded

    def _by_channel(self, statistic: Callable[[NDArray[Any]], float]) -> list[float]:
        products, low, high = self._result()
        finite = np.isfinite(low) & np.isfinite(high)
        return [statistic(m) if ok else math.nan for m, ok in zip(products, finite)]


def _mean(m: NDArray[Any]) -> Fraction:
    return m[ONE, SUM] / m[ONE, PIXELS]


def _variance(m: NDArray[Any]) -> Fraction:
    return max(m[ONE, SQUARES] / m[ONE, PIXELS] - _mean(m) ** 2, Fraction(0))
