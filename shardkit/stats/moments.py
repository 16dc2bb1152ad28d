"""Per-image results, summed into exact fractions so that no split or order of a dataset changes the total.

For each channel an image is a vector of five numbers, on the 0 to 1 scale: one, its pixels, their sum, their
sum of squares, and their std. The moments are the sum of its outer products, a 5 x 5 matrix a channel. The
first row holds the plain totals, and the rest is what standard errors need.
"""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ONE, PIXELS, SUM, SQUARES, STD = range(5)

_FULL = 65535
_STD_STEPS = 2**40  # An image's std is rounded to this many steps a level, and from there on is an integer.
_UNITS = np.array([1, 1, _FULL, _FULL**2, _FULL * _STD_STEPS], object)
_LIMBS = np.array([1 << 16 * i for i in range(4)], object)
_EXACT_ROWS = 1 << 16  # float64 adds this many products of 16-bit numbers with bits to spare.
# The limbs of this many fit in the CPU cache, and their product is too small for BLAS to start threads.
_CACHED_ROWS = 512
_fraction = np.frompyfunc(Fraction, 1, 1)
_ratio = np.frompyfunc(Fraction, 2, 1)


class Moments(NamedTuple):
    products: NDArray[Any]  # (C, 5, 5) fractions
    low: NDArray[np.float64]  # (C,)
    high: NDArray[np.float64]

    def merge(self, other: "Moments") -> "Moments":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Moments(self.products + other.products, low, high)


def widen(sums: NDArray[np.int64], full_scale: int) -> NDArray[np.int64]:
    """Rows of (pixels, sum, sum of squares, min, max) in 16-bit levels, of which an 8-bit one is 257."""
    step = _FULL // full_scale
    return sums * np.array([1, step, step * step, step, step])


def of_integers(rows: NDArray[np.int64]) -> Moments:
    """From (N, C, 5) rows that `widen` made."""
    columns = np.ascontiguousarray(rows.transpose(2, 1, 0))
    products: Any = 0
    for start in range(0, len(rows), _EXACT_ROWS):
        part = columns[..., start : start + _EXACT_ROWS]
        pieces = (part[..., i : i + _CACHED_ROWS] for i in range(0, part.shape[-1], _CACHED_ROWS))
        products += (
            np.sum([_limb_products(*piece[:3]) for piece in pieces], 0).astype(np.int64).astype(object)
        )
    products = (products.reshape(-1, 5, 4, 5, 4) @ _LIMBS).swapaxes(2, 3) @ _LIMBS
    low, high = columns[3].min(1) / _FULL, columns[4].max(1) / _FULL
    return Moments(_ratio(products, np.outer(_UNITS, _UNITS)), low, high)


def _limb_products(pixels: NDArray[Any], total: NDArray[Any], squares: NDArray[Any]) -> NDArray[np.float64]:
    """The summed outer products of the images' vectors, with each number cut into four 16-bit limbs."""
    # The squares about the mean's whole part are exact in 64 bits, and leave floats nothing to cancel.
    whole, rest = np.divmod(total, pixels)
    variance = (squares - whole * (total + rest)) / pixels - (rest / pixels) ** 2
    vectors = np.ones((*pixels.shape, 5), "<u8")
    vectors[..., PIXELS], vectors[..., SUM], vectors[..., SQUARES] = pixels, total, squares
    vectors[..., STD] = np.rint(np.sqrt(np.maximum(variance, 0)) * _STD_STEPS)
    limbs = vectors.view("<u2").astype(np.float64)
    return limbs.transpose(0, 2, 1) @ limbs


def of_floats(rows: NDArray[np.float64]) -> Moments:
    """From (N, C, 5) rows of (pixels, mean, variance, min, max). A NaN or an infinity shows in the range."""
    pixels, mean, variance, low, high = rows.transpose(2, 1, 0)
    finite = np.isfinite(mean) & np.isfinite(variance)
    low = np.where(~finite & np.isfinite(low) & np.isfinite(high), np.nan, low)
    mean, variance = np.where(finite, mean, 0), np.where(finite, variance, 0)
    # Floats sum the small deviations from a centre, in a unit that keeps their fourth powers in range.
    # Fractions then put both back, which loses nothing.
    centre = (mean * (pixels / pixels.sum(1, keepdims=True))).sum(1, keepdims=True)
    unit = np.ldexp(1.0, np.frexp(np.maximum(abs(mean - centre), np.sqrt(variance)).max(1, keepdims=True))[1])
    offset, std = (mean - centre) / unit, np.sqrt(variance) / unit
    vectors = np.stack(
        [np.ones_like(pixels), pixels, pixels * offset, pixels * (std**2 + offset**2), std], -1
    )
    products = _fraction(vectors.transpose(0, 2, 1) @ vectors)
    for channel, (c, u) in enumerate(zip(_fraction(centre[:, 0]), _fraction(unit[:, 0]))):
        back = np.diag(np.array([1, 1, u, u * u, u], object))
        back[SUM, PIXELS], back[SQUARES, PIXELS], back[SQUARES, SUM] = c, c * c, 2 * c * u
        products[channel] = back @ products[channel] @ back.T
    return Moments(products, low.min(1), high.max(1))
