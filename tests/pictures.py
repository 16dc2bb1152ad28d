"""Seeded pixels of many shapes and kinds, for tests that compare a step with another library's."""

import numpy as np

SIZES = [(1, 1), (1, 9), (7, 1), (2, 2), (3, 3), (5, 8), (17, 33), (32, 32), (64, 47), (4, 700), (150, 131)]


def pictures(sizes=SIZES):
    """Noise, a narrow range, ramps with flat parts, and one colour; each in grey and in RGB."""
    rng = np.random.default_rng(0)
    for height, width in sizes:
        for channels in (1, 3):
            shape = (height, width, channels)
            yield rng.integers(0, 256, shape, np.uint8)
            yield rng.integers(90, 97, shape, np.uint8)
            ramps = np.indices((height, width)).transpose(1, 2, 0) @ rng.uniform(-4, 9, (2, channels))
            yield ramps.clip(0, 255).astype(np.uint8)
            yield np.full(shape, rng.choice([0, 77, 255], channels), np.uint8)


def assert_only_ties_differ(pairs):
    """No value is more than one level off, and at most one in a thousand differs at all."""
    gaps = []
    for ours, theirs in pairs:
        assert ours.shape == theirs.shape
        gaps.append(np.abs(np.asarray(ours).astype(int) - np.asarray(theirs)).ravel())
        assert np.count_nonzero(gaps[-1]) <= max(gaps[-1].size // 1000, 2)
    every = np.concatenate(gaps)
    assert every.max() <= 1
    assert np.count_nonzero(every) <= every.size // 1000
