"""Fuzz targets for the C extension. Each returns whether its input was accepted, and raises on a finding."""

import contextlib
import functools
import io
import itertools

import numpy as np
import simplejpeg
from PIL import Image

from shardkit import native
from tools.fuzz.mutate import integer, mutate

_LARGEST_SEED = 300_000


def targets(images):
    if not native.BUILT:
        print("The C extension is not built, so its targets are left out.")
        return {}
    jpegs = list(_generated())
    for path in sorted(images.rglob("*")) if images else ():
        if path.suffix.lower() in (".jpg", ".jpeg") and path.stat().st_size < _LARGEST_SEED:
            jpegs.append(path.read_bytes())
    jpegs = jpegs[:300]
    return {
        "build_index": functools.partial(build_index, jpegs),
        "splice": functools.partial(splice, [jpeg for jpeg in jpegs if _index(jpeg, 0)]),
        "sums": sums,
    }


def build_index(jpegs, rng):
    """A damaged JPEG is refused, or else its crops are those of its full decode."""
    jpeg = _damaged(rng, rng.choice(jpegs))
    if (index := _index(jpeg, integer(rng, rng.choice((0, 1, 2, 5))))) is None:
        return False
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(jpeg)
        whole = simplejpeg.decode_jpeg(jpeg) if height * width < 1 << 22 else None
    except (ValueError, KeyError):
        whole = None
    if whole is None:
        _splice(jpeg, index, _region(rng, 100, 100))
        return True
    assert native.jpeg_size(_exact(jpeg)) == (height, width)
    top, left, bottom, right = _region(rng, height, width)
    small, y, x, *_ = native.splice(_exact(jpeg), _exact(index), top, left, bottom, right)
    crop = simplejpeg.decode_jpeg(small)[top - y : bottom - y, left - x : right - x]
    assert np.array_equal(crop, whole[top:bottom, left:right]), "the crop differs from the full decode"
    return True


def splice(jpegs, rng):
    """The JPEG, its index and the region need not agree."""
    jpeg = rng.choice(jpegs)
    index = _index(jpeg if rng.random() < 0.9 else rng.choice(jpegs), rng.choice((0, 1, 2)))
    size = Image.open(io.BytesIO(jpeg)).size[::-1]
    if rng.random() < 0.6:
        index = mutate(rng, index, stop=rng.choice((None, 24)), resize=rng.random() < 0.3)
    if rng.random() < 0.5:
        jpeg = _damaged(rng, jpeg)
    return _splice(jpeg, index, [integer(rng, edge, odds=0.03) for edge in _region(rng, *size)])


def sums(rng):
    data, channels = (
        rng.randbytes(rng.choice((0, 1, 12, 95, 96, 1200, 70_008))),
        integer(rng, rng.randint(1, 4)),
    )
    try:
        found = native.channel_sums(_exact(data), channels)
    except ValueError:
        return False
    columns = np.frombuffer(data, np.uint8).reshape(-1, channels).T.astype(np.int64)
    assert [row[:2] for row in found] == [(column.sum(), (column * column).sum()) for column in columns]
    return True


def _generated():
    noise = np.random.default_rng(0)
    sizes = itertools.cycle([(1, 1), (17, 33), (64, 48), (40, 200), (130, 75)])
    restarts = ({}, {"restart_marker_blocks": 1}, {"restart_marker_blocks": 3}, {"restart_marker_rows": 1})
    for sampling, optimize, extra in itertools.product((0, 1, 2, None), (False, True), restarts):
        coarse = Image.fromarray(noise.integers(0, 256, (6, 6, 3), np.uint8)).resize(next(sizes))
        grain = noise.integers(0, noise.choice((1, 8, 120)), (coarse.height, coarse.width, 3), np.uint8)
        image, file = Image.fromarray(np.asarray(coarse) ^ grain), io.BytesIO()
        options = {"optimize": optimize, "quality": int(noise.choice((30, 90, 100))), **extra}
        (image.convert("L") if sampling is None else image).save(
            file, "JPEG", subsampling=sampling or 0, **options
        )
        yield file.getvalue()
    for sampling in ("440", "411"):
        yield simplejpeg.encode_jpeg(noise.integers(0, 256, (50, 70, 3), np.uint8), colorsubsampling=sampling)
    for mode, progressive in (("RGB", True), ("CMYK", False)):
        image.convert(mode).save(file := io.BytesIO(), "JPEG", progressive=progressive)
        yield file.getvalue()


def _damaged(rng, jpeg):
    """Most of the branches are in the few bytes after a marker, so aim there."""
    at = jpeg.find(bytes((0xFF, rng.choice(b"\xc0\xc4\xda\xdd\xdb\xd0"))), rng.choice((0, 0, 200, 400)))
    if at < 0 or rng.random() < 0.4:
        return mutate(rng, jpeg)
    return mutate(rng, jpeg, start=at, stop=at + rng.choice((12, 20, 40)), resize=rng.random() < 0.3)


def _exact(data):
    """A bytes object has a spare byte at its end, which would hide a read one too far."""
    return np.frombuffer(data, np.uint8).copy()


def _index(jpeg, tile):
    try:
        return native.build_index(_exact(jpeg), tile)
    except (ValueError, MemoryError):
        return None


def _splice(jpeg, index, region):
    with contextlib.suppress(ValueError):
        native.jpeg_size(_exact(jpeg))
    try:
        native.splice(_exact(jpeg), _exact(index), *region)
    except (ValueError, MemoryError):
        return False
    return True


def _region(rng, height, width):
    top, left = rng.randrange(height), rng.randrange(width)
    return top, left, rng.randint(top + 1, height), rng.randint(left + 1, width)
