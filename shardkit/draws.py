"""Counter-based random numbers: a draw depends on what it is for, never on what was drawn before.

Shard bytes and saved loader state rest on these exact values, so they can never change.
"""

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def hashes(seed: int, epoch: int, purpose: str, items: ArrayLike) -> NDArray[np.uint64]:
    """One 64-bit hash for each of a list of item numbers; distinct items get distinct hashes."""
    base = np.uint64(xxhash.xxh3_64_intdigest(f"{seed}/{epoch}/{purpose}".encode()))
    return _mix(np.asarray(items).astype(np.uint64) * _GOLDEN + base)


def uniforms(seeds: NDArray[np.uint64], count: int) -> NDArray[np.float64]:
    """`count` numbers in [0, 1) for each seed, one row a seed."""
    steps = np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN
    return (_mix(seeds[:, None] + steps) >> np.uint64(11)) * 2.0**-53


def permutation(seed: int, epoch: int, purpose: str, count: int) -> NDArray[np.intp]:
    return np.argsort(hashes(seed, epoch, purpose, np.arange(count)))
