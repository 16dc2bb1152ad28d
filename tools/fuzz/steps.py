"""Fuzz targets for the native steps. Each returns whether its input was accepted, and raises on a finding."""

import functools
import math

import numpy as np

from shardkit import native
from tools.fuzz.mutate import integer

_ODD = (
    math.nan,
    math.inf,
    -math.inf,
    -1.0,
    0.0,
    -0.0,
    1e-300,
    1e-9,
    1e6,
    1e9,
    -1e9,
    1e30,
    1e300,
    32.0,
    255.5,
)


def targets():
    if not native.BUILT:
        return {}
    return {"colour": functools.partial(_run, _colour), "blur": functools.partial(_run, _blur), "warp": _warp}


def _colour(rng):
    steps = [(integer(rng, rng.randrange(4)), _number(rng, 0, 0.5)) for _ in range(rng.choice((0, 1, 4, 9)))]
    order = [integer(rng, rng.randrange(3)) for _ in range(3)]
    plain = [(step,) for step in (native.autocontrast, native.equalize, native.grayscale)]
    moves = [(native.permute, order), (native.interleave,), (native.repack,)]
    return rng.choice([*plain, *moves, *[(native.jitter, steps)] * 3])


def _blur(rng):
    sizes = [integer(rng, rng.choice((1, 3, 5, 23, 63))) for _ in range(2)]
    sigma = [_number(rng, 0, rng.choice((2, 33))) for _ in range(2)]
    return rng.choice(
        [
            (native.sharpness, _number(rng, 0, 2)),
            (native.gaussian_blur, sizes, sigma),
            (native.pillow_blur, sigma),
        ]
    )


def _run(choose, rng):
    step, *args = choose(rng)
    shape = out_shape = _shape(rng)
    if step is native.interleave:
        shape = (shape[2], *shape[:2])
    elif step is native.grayscale:
        out_shape = (*shape[:2], rng.choice((1, 3)))
    elif step is native.repack:
        shape, out_shape = ((*shape[:2], channels) for channels in rng.sample((3, 4), 2))
    return _call(rng, step, shape, out_shape, args)


def _warp(rng):
    shape = _shape(rng)
    matrix = [_number(rng, -side, side, odds=0.03) for side in (2, 2, 40) * 2]
    if rng.random() < 0.6:  # Shifts and shears have paths of their own, and put sources on the very edge.
        wild, matrix = matrix, [1, 0, rng.randint(-9, 9) / 2, 0, 1, rng.randint(-9, 9) / 2]
        for at in rng.sample(range(6), rng.randrange(2)):
            matrix[at] = rng.choice((wild[at], rng.choice(_ODD)))
    out_shape = rng.choice((shape, (*_shape(rng)[:2], shape[2])))
    flags = [rng.random() < 0.5 for _ in range(3)]
    fill = [integer(rng, rng.randrange(256), odds=0.01) for _ in range(3)]
    if rng.random() < 0.5:
        return _call(rng, native.pillow_warp, shape, out_shape, (matrix, flags[0], fill))
    fill[0] = rng.choice((fill[0], _number(rng, 0, 255)))
    return _call(rng, native.warp, shape, out_shape, (matrix, flags[0], fill, *flags[1:]))


def _call(rng, step, shape, out_shape, args):
    """A step leaves its image alone, and writes all of its result, whatever was there."""
    pixels = np.frombuffer(rng.randbytes(math.prod(shape)), np.uint8).reshape(shape).copy()
    if rng.random() < 0.2:
        pixels = pixels // 255 * 255 if rng.random() < 0.5 else pixels | 254
    outs = [np.full(out_shape, level, np.uint8) for level in (0, 255)]
    if rng.random() < 0.1:
        outs[0] = _spoiled(rng, rng.choice((outs[0], pixels)))
    elif rng.random() < 0.05:
        pixels = _spoiled(rng, pixels)
    before = pixels.copy()
    try:
        for out in outs:
            step(pixels, out, *args)
    except (ValueError, TypeError, OverflowError, MemoryError):
        return False
    assert np.array_equal(pixels, before), "the image changed"
    assert outs[0].shape != outs[1].shape or np.array_equal(*outs), "the result depends on what it replaced"
    return True


def _spoiled(rng, array):
    unaligned = np.zeros(array.size + 1, np.uint8)[1:].reshape(array.shape)
    others = (
        array[1:],
        array[:, ::2],
        array.ravel(),
        array[None],
        array.astype(np.uint16),
        array.view(np.int8),
    )
    return rng.choice((array, unaligned, np.zeros(_shape(rng), np.uint8), *others))


def _shape(rng):
    height = rng.choice((1, 2, 3, 4, 12, 33, 70))
    width = rng.choice((1, 2, 3, 7, 8, 9, 21, 32, 64, 129, 256, 259, 771, rng.randint(1, 300)))
    return height, width, rng.choice((1, 3, 3)) if rng.random() < 0.97 else rng.randrange(6)


def _number(rng, low, high, odds=0.1):
    return rng.choice(_ODD) if rng.random() < odds else rng.uniform(low, high)
