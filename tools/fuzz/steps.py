"""Fuzz targets for image programs. Each returns whether its input was accepted, and raises on a finding."""

import math

import numpy as np

from shardkit import native
from tools.fuzz.mutate import integer

_ODD = (math.nan, math.inf, -math.inf, -1.0, 0.0, -0.0, 1e-300, 1e-9, 32.0, 255.5)
_ODD += (31999.0, 1e6, 1e9, -1e9, 1e30, 3e38, 1e300)
_REFUSALS = (ValueError, TypeError, OverflowError, MemoryError)
_VIEW, _PAD, _TRANSPOSE, _WARP, _TABLE = range(5)
_HUE, _GREY, _PERMUTE, _BLUR, _TORCH_GREY, _TORCH_BLUR, _TORCH_WARP = 9, 10, 13, 14, 20, 22, 23
_BARE = (11, 12, 21)


def targets():
    if not native.BUILT:
        return {}
    return {"program": program, "resize": resize, "warp": warp, "lookup": lookup}


def program(rng):
    codes = range(24) if rng.random() < 0.7 else (*range(4, 8), *range(9, 14))  # Those share passes.
    return _run(rng, rng.choices(codes, k=rng.choice((0, 1, 1, 2, 3, 5, 12))))


def warp(rng):
    return _run(rng, [rng.choice((_WARP, _WARP, _TORCH_WARP))])


def resize(rng):
    shape, level = _shape(rng), rng.randrange(256)
    op, out_shape = _op(rng, _VIEW, shape)
    out = np.empty(_small(out_shape), np.uint8)
    try:
        native.run(np.full(shape, level, np.uint8), [op], out)
    except _REFUSALS:
        return False
    assert np.abs(out.astype(int) - level).max() <= 2, "a flat image did not stay flat"
    return True


def lookup(rng):
    pixels, planar = _noise(rng, (rng.randrange(4), *_shape(rng))), rng.random() < 0.5
    item, channels = rng.choice((1, 2, 4, 4, 4, 8)), pixels.shape[3]
    table = _noise(rng, (channels, 256 * item)).view(f"u{item}")
    wanted = table[np.arange(channels), pixels].transpose((0, 3, 1, 2) if planar else range(4))
    arrays = [pixels, table, np.empty(wanted.shape, table.dtype)]
    if spoiled := rng.random() < 0.2:
        at = rng.randrange(3)
        arrays[at] = _spoiled(rng, arrays[at])
    try:
        native.lookup(*arrays, planar)
    except _REFUSALS:
        return False
    assert spoiled or np.array_equal(arrays[2], wanted), "the items are not the table's"
    return True


def _run(rng, codes):
    """A program leaves its image alone, writes all of its result, and equals its operations run singly."""
    ops, shapes = [], [_shape(rng)]
    for code in codes:
        op, shape = _op(rng, code, shapes[-1])
        ops.append(_damaged(rng, op) if rng.random() < 0.02 else op)
        shapes.append(_small(shape))
    pixels = _noise(rng, shapes[0])
    if rng.random() < 0.2:
        pixels = pixels // 255 * 255 if rng.random() < 0.5 else pixels | 254
    out = np.zeros(shapes[-1], np.uint8)
    if spoiled := rng.random() < 0.1:
        pixels, out = rng.choice(
            ((pixels, _spoiled(rng, rng.choice((out, pixels)))), (_spoiled(rng, pixels), out))
        )
    before = singly = pixels.copy()
    try:
        native.run(pixels, ops, out)
        for op, shape in zip(ops, shapes[1:], strict=True):
            native.run(singly, [op], singly := np.full(shape, 255, np.uint8))
    except _REFUSALS:
        return False
    assert np.array_equal(pixels, before), "the image changed"
    assert spoiled or np.array_equal(out, singly), "the program differs from its operations"
    return True


def _op(rng, code, shape):
    """An operation that is usually valid, and the shape of its result if it is."""
    height, width, channels = shape
    fill = [integer(rng, rng.randrange(256), odds=0.01) for _ in range(3)]
    flags = [rng.random() < 0.5 for _ in range(3)]
    sigma = [_number(rng, 0, rng.choice((2, 33))) for _ in range(2)]
    if code == _VIEW:
        rows, columns = _axis(rng, height), (*_axis(rng, width), *flags[:2])
        args, height, width = (rows, columns, flags[2], integer(rng, rng.randrange(3))), rows[4], columns[4]
    elif code == _PAD:
        top, left = rng.randrange(5), rng.randrange(5)
        height, width = height + top + rng.randrange(5), width + left + rng.randrange(5)
        args = (*(integer(rng, usual, odds=0.02) for usual in (top, left, height, width)), fill)
    elif code == _TRANSPOSE:
        args = (integer(rng, rng.randrange(7)),)
        height, width = (width, height) if args[0] in (2, 4, 5, 6) else (height, width)
    elif code in (_WARP, _TORCH_WARP):
        height, width = (integer(rng, side, odds=0.01) for side in rng.choice((shape, _shape(rng)))[:2])
        fill[0] = rng.choice((fill[0], _number(rng, 0, 255)))
        how = (integer(rng, rng.choice((0, 2, 3))), fill) if code == _WARP else (flags[0], fill, *flags[1:])
        args = (height, width, _matrix(rng), *how)
    elif code in (_GREY, _TORCH_GREY):
        args = (channels := integer(rng, rng.choice((1, 3))),)
    else:
        args = {
            _TABLE: (rng.randbytes(256 * rng.choice((channels,) * 30 + (0, 1, 3, 4))),),
            _HUE: (integer(rng, rng.randrange(256)),),
            _PERMUTE: ([integer(rng, rng.randrange(3), odds=0.02) for _ in range(3)],),
            _BLUR: sigma,
            _TORCH_BLUR: ([integer(rng, rng.choice((1, 3, 5, 23, 63))) for _ in range(2)], sigma),
        }.get(code, () if code in _BARE else (_number(rng, 0, rng.choice((0.5, 0.5, 2))),))
    return (code, *args), (height, width, channels)


def _axis(rng, side):
    start = rng.choice((0, rng.randrange(side), rng.uniform(0, side)))
    extent = rng.choice((side - start, side - start, rng.uniform(0, side - start)))
    if rng.random() < 0.1:
        odd = rng.choice((*_ODD[:10], 0.0625, 1e300, side + 0.5, rng.uniform(-side, 3 * side)))
        start, extent = rng.choice(((odd, extent), (start, odd)))
    resized = integer(rng, rng.choice((1, 2, 3, 9, side, 40, 100)))
    first = rng.randrange(min(max(resized, 1), 200)) * rng.randrange(2)
    count = rng.randint(1, min(max(resized - first, 1), 120))
    return (start, extent, resized, integer(rng, first, odds=0.02), integer(rng, count, odds=0.02))


def _matrix(rng):
    matrix = [_number(rng, -side, side, odds=0.03) for side in (2, 2, 40) * 2]
    if rng.random() < 0.6:  # Shifts and shears have paths of their own, and put sources on the very edge.
        wild, matrix = matrix, [1, 0, rng.randint(-9, 9) / 2, 0, 1, rng.randint(-9, 9) / 2]
        for at in rng.sample(range(6), rng.randrange(3)):
            matrix[at] = rng.choice((wild[at], wild[at], rng.choice(_ODD)))
    return matrix


def _damaged(rng, op):
    at, odd = rng.randrange(len(op)), rng.choice((None, "x", (), b"", 1 << 70, -1, 24, 0.5))
    return rng.choice((op[:at], (*op, 0), list(op), None, (*op[:at], odd, *op[at + 1 :])))


def _spoiled(rng, array):
    unaligned = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    others = (
        array[1:],
        array[:, ::2],
        array.ravel(),
        array[None],
        array.astype(np.uint16),
        array.view(np.int8),
    )
    return rng.choice((array, unaligned, np.zeros(_shape(rng), np.uint8), *others))


def _noise(rng, shape):
    return np.frombuffer(rng.randbytes(math.prod(shape)), np.uint8).reshape(shape).copy()


def _shape(rng):
    height = rng.choice((1, 2, 3, 4, 12, 33, 70, 150))
    width = rng.choice((1, 2, 3, 5, 7, 8, 9, 21, 32, 64, 129, 256, 259, 771, rng.randint(1, 300)))
    return height, width, rng.choice((1, 3, 3)) if rng.random() < 0.97 else rng.randrange(6)


def _small(shape):
    return shape if min(shape) > 0 and shape[2] < 6 and math.prod(shape) < 1 << 20 else (1, 1, 1)


def _number(rng, low, high, odds=0.1):
    return rng.choice(_ODD) if rng.random() < odds else rng.uniform(low, high)
