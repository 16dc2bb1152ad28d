"""The JPEG decoder against simplejpeg's decode of the whole file."""

import io
import random

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from shardkit import native
from shardkit.images.jpeg import build_index

pytestmark = pytest.mark.skipif(not (native.BUILT and native.has_avx2()), reason="the decoder needs AVX2")
NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)


def encoded(pixels, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def decoded(jpeg, index, top=0, left=0, bottom=48, right=64):
    native.decode(jpeg, index, top, left, out := np.empty((bottom - top, right - left, 3), np.uint8))
    return out


def check(rng, jpeg, index, rectangles):
    whole = simplejpeg.decode_jpeg(jpeg)
    height, width, _ = whole.shape
    assert np.array_equal(decoded(jpeg, index, 0, 0, height, width), whole)
    for _ in range(rectangles):
        (top, bottom), (left, right) = span(rng, height), span(rng, width)
        assert np.array_equal(decoded(jpeg, index, top, left, bottom, right), whole[top:bottom, left:right])


def span(rng, side):
    """Half of the ends are at or beside the edge of a block, or of the image."""
    ends = [
        rng.choice((rng.randrange(side), rng.randrange(0, side + 8, 8) + rng.randint(-2, 1))) for _ in "ab"
    ]
    first, last = sorted(min(max(end, 0), side - 1) for end in ends)
    return first, last + 1


def made_up(rng, sampling, quality):
    height, width = (rng.randint(1, rng.choice((6, 40, 150))) for _ in "hw")
    noise = np.random.default_rng(rng.getrandbits(32))
    pixels = np.asarray(Image.fromarray(NOISE[: rng.randint(1, 4), :3]).resize((width, height)))
    pixels = pixels ^ noise.integers(0, rng.choice((1, 8, 256)), pixels.shape, np.uint8)
    if rng.random() < 0.2:  # Black against white gives the largest coefficients.
        pixels = (pixels >> 7) * np.uint8(255)
    if sampling == "440":
        return simplejpeg.encode_jpeg(pixels, quality, colorsubsampling=sampling)
    options = {"quality": quality, "optimize": rng.random() < 0.5}
    options |= rng.choice(({}, {"restart_marker_blocks": rng.randint(1, 12)}, {"restart_marker_rows": 1}))
    if sampling == "grey":
        return encoded(pixels[:, :, 0], **options)
    return encoded(pixels, subsampling=":".join(sampling), **options)


@pytest.mark.parametrize("sampling", ["444", "422", "420", "440", "grey"])
def test_made_up_jpegs(sampling):
    rng = random.Random(sampling)
    for quality in [*range(1, 101)] * 2:
        jpeg = made_up(rng, sampling, quality)
        check(rng, jpeg, native.build_index(jpeg, rng.choice((0, 1, 2, 3))), 6)


def test_real_jpegs(shared):
    rng, taken, refused = random.Random(0), 0, []
    for path in sorted(path for path in shared.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg")):
        if index := build_index(jpeg := path.read_bytes()):
            try:
                check(rng, jpeg, index, 2)
                taken += 1
            except ValueError:
                refused.append(path)
    assert len(refused) < taken / 50, refused


def with_steps(jpeg, step):
    at = jpeg.index(b"\xff\xdb") + 5
    return jpeg[:at] + bytes([step]) * 64 + jpeg[at + 64 :]


def test_what_libjpeg_turbo_might_decode_otherwise_is_refused():
    adobe_rgb = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\0"
    for jpeg in (
        b"\xff\xd8" + adobe_rgb + encoded(NOISE)[20:],
        encoded(NOISE, qtables=[[300] * 64]),
        with_steps(encoded(NOISE, quality=100), 255),
        with_steps(encoded(np.zeros_like(NOISE), quality=100), 255),
    ):
        index = native.build_index(jpeg)
        with pytest.raises(ValueError, match="left to libjpeg-turbo"):
            decoded(jpeg, index)


@pytest.mark.parametrize("restart", [0, 3])
@pytest.mark.parametrize(
    "damage", [bytes(200), b"\xff\0" * 100, b"\xff\xd9"], ids=["zeros", "ones", "marker"]
)
def test_damage_is_refused(damage, restart):
    jpeg = encoded(NOISE, restart_marker_blocks=restart)
    with pytest.raises(ValueError, match="does not match"):
        decoded(jpeg[:1000] + damage + jpeg[1000 + len(damage) :], native.build_index(jpeg))


@pytest.mark.parametrize(
    ("top", "left", "shape"),
    [
        (-1, 0, (8, 8, 3)),
        (41, 0, (8, 8, 3)),
        (0, 57, (8, 8, 3)),
        (0, 2**31 - 1, (8, 8, 3)),
        (0, 0, (0, 8, 3)),
        (0, 0, (8, 8, 1)),
        (0, 0, (8, 24)),
    ],
)
def test_a_wrong_rectangle_is_refused(top, left, shape):
    jpeg = encoded(NOISE)
    with pytest.raises(ValueError, match="not inside"):
        native.decode(jpeg, native.build_index(jpeg), top, left, np.empty(shape, np.uint8))
