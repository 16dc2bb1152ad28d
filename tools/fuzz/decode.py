"""Fuzz targets for the JPEG decoder. Each returns whether its input was accepted, and raises on a finding."""

import functools

import numpy as np
import simplejpeg

from shardkit import native
from tools.fuzz.mutate import integer, mutate
from tools.fuzz.native import _damaged, _exact, _generated, _index, _region


def targets():
    if not native.BUILT:
        return {}
    jpegs = [jpeg for jpeg in _generated() if _index(jpeg, 0)]
    return {"decode": functools.partial(decode, jpegs), "mismatch": functools.partial(mismatch, jpegs)}


def decode(jpegs, rng):
    """A damaged JPEG with an index of its own is refused, or else its pixels are simplejpeg's."""
    jpeg = _damaged(rng, rng.choice(jpegs))
    if (index := _index(jpeg, rng.choice((0, 1, 2, 5)))) is None:
        return False
    top, left, bottom, right = region = _region(rng, *native.jpeg_size(jpeg))
    if (pixels := _decode(jpeg, index, region)) is None:
        return False
    try:
        whole = simplejpeg.decode_jpeg(jpeg)
    except (ValueError, KeyError):  # The writer gives such a file no index.
        return True
    assert np.array_equal(pixels, whole[top:bottom, left:right]), "the pixels differ from simplejpeg's"
    return True


def mismatch(jpegs, rng):
    """The JPEG, its index and the region need not agree."""
    jpeg = rng.choice(jpegs)
    index = _index(jpeg if rng.random() < 0.9 else rng.choice(jpegs), rng.choice((0, 1, 2)))
    top, left, bottom, right = _region(rng, *native.jpeg_size(jpeg))
    if rng.random() < 0.5:
        index = mutate(rng, index, stop=rng.choice((None, 24)), resize=rng.random() < 0.1)
    if rng.random() < 0.5:
        jpeg = _damaged(rng, jpeg)
    y, x = integer(rng, top, odds=0.03), integer(rng, left, odds=0.03)
    return _decode(jpeg, index, (y, x, y + bottom - top, x + right - left)) is not None


def _decode(jpeg, index, region):
    top, left, bottom, right = region
    out = np.empty((bottom - top, right - left, 3), np.uint8)
    try:
        native.decode(_exact(jpeg), _exact(index), top, left, out)
    except (ValueError, MemoryError):
        return None
    return out
