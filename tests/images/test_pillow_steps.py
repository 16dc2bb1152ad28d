import copy
import io
import pickle
import platform
import random
import re

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from shardkit.images.pillow_steps import NativePillow, adopt, from_pillow, to_pillow
from tests.extension import switch_off
from tests.pictures import assert_only_ties_differ, pictures

AFFINE, BILINEAR, BICUBIC = Image.Transform.AFFINE, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 53, 3), np.uint8)
# Pillow's builds for Arm fuse multiply-adds, which decides the many ties of a round shear another way.
UNFUSED = platform.machine() in ("x86_64", "AMD64")


def plain(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


@pytest.fixture
def natively(monkeypatch):
    """Calls a method on both kinds of image, and fails if ours passes it on to Pillow."""
    to_pillow(PIXELS).filter(ImageFilter.SMOOTH)

    def call(name, pixels, *args, **kwargs):
        with monkeypatch.context() as patch:
            patch.delattr(Image.Image, name)
            ours = getattr(to_pillow(pixels), name)(*args, **kwargs)
        return np.asarray(ours), np.asarray(getattr(plain(pixels), name)(*args, **kwargs))

    return call


@pytest.mark.usefixtures("either_build")
def test_conversions_copy_the_pixels_both_ways():
    for pixels in (*pictures(), PIXELS[::2, ::-1], PIXELS[:0]):
        image = to_pillow(pixels)
        assert np.array_equal(np.asarray(image).reshape(pixels.shape), pixels)
        for source in (image, Image.frombytes(image.mode, image.size, pixels.tobytes())):
            back = from_pillow(source)
            assert np.array_equal(back, pixels) and back.flags.writeable and back.flags.c_contiguous
        before = pixels.copy()
        image.paste(1, (0, 0, 1, 1))
        assert np.array_equal(pixels, before)
    with pytest.raises(ValueError, match="RGBA"):
        from_pillow(Image.new("RGBA", (2, 2)))
    with pytest.raises(ValueError, match="uint16"):
        to_pillow(PIXELS.astype(np.uint16))


@pytest.mark.usefixtures("either_build")
def test_filters_give_pillows_bytes(natively):
    rng = random.Random(0)
    for pixels in pictures():
        radii = [
            0,
            rng.uniform(0.1, 2),
            rng.uniform(0.1, 2),
            rng.randint(1, 32),
            (0, 3.3),
            [rng.uniform(0, 9), 0],
        ]
        for how in (*map(ImageFilter.GaussianBlur, radii), ImageFilter.GaussianBlur, ImageFilter.SMOOTH):
            assert np.array_equal(*natively("filter", pixels, how)), (pixels.shape, vars(how))


@pytest.mark.usefixtures("either_build")
@pytest.mark.parametrize("how", [BILINEAR, BICUBIC])
def test_affine_transforms_give_pillows_bytes(natively, how):
    rng, pairs = random.Random(0), []
    for pixels in pictures():
        shift, shear = rng.uniform(-9, 9), rng.choice([0.3, -0.2]) if UNFUSED else 0.25
        for matrix in (
            (1, shear, 0, 0, 1, 0),
            (1, 0, 0, shear, 1, 0),
            (1, 0, shift, 0, 1, 0),
            (1, 0, 2, 0, 1, shift),
            (-0.5, 0, 9, 0, 1, -1),
            (0.5, 0, 0, 0, 2, 0, 7, 7),
            [rng.uniform(-1.5, 1.5) * scale for scale in (1, 1, 20) * 2],
        ):
            size = rng.choice([pixels.shape[1::-1], (rng.randint(1, 300), rng.randint(1, 9))])
            colour = rng.choice([None, 200, "teal", (9, 99, 199)[: pixels.shape[2]]])
            pairs.append(natively("transform", pixels, size, AFFINE, matrix, how, fillcolor=colour))
    assert_only_ties_differ(pairs)
    assert not UNFUSED or all(np.array_equal(*pair) for pair in pairs)


@pytest.mark.skipif(not UNFUSED, reason="a tie in one step grows in the next")
@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", "original", "augmix-m5-w4-d2"])
def test_timms_policies_give_the_same_bytes(policy):
    steps = pytest.importorskip("timm.data").create_transform(
        32, is_training=True, auto_augment=policy, interpolation="random", separate=True
    )[1]
    for seed in range(60):
        results = []
        for image in (to_pillow(PIXELS), plain(PIXELS)):
            random.seed(seed), np.random.seed(seed)
            results.append(np.asarray(steps(image)))
        assert np.array_equal(*results), seed


@pytest.mark.parametrize(
    "step",
    [
        lambda image: image.rotate(33, BICUBIC, expand=True, fillcolor="red"),
        lambda image: image.rotate(33),
        lambda image: image.crop((1, 2, 30, 20)).resize((9, 9)).transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        lambda image: image.convert("RGBA").rotate(9, BILINEAR).filter(ImageFilter.GaussianBlur(1)),
        lambda image: image.convert("P").rotate(9, BICUBIC),
        lambda image: image.filter(ImageFilter.MedianFilter).filter(ImageFilter.GaussianBlur(40)),
        lambda image: image.transform((9, 9), Image.Transform.EXTENT, (0, 0, 20, 20), BICUBIC),
        lambda image: image.transform((0, 9), AFFINE, (1, 0, 0, 0, 1, 0), BICUBIC),
        lambda image: ImageOps.autocontrast(ImageOps.solarize(image)),
        lambda image: ImageEnhance.Sharpness(ImageEnhance.Color(image).enhance(0.5)).enhance(1.7),
        lambda image: pickle.loads(pickle.dumps(image)),
        lambda image: image.point([level * 1.7 - 9 for level in range(256)] * 3).point(
            lambda level: level // 2
        ),
        copy.copy,
        copy.deepcopy,
    ],
)
@pytest.mark.parametrize("built", [True, False])
def test_the_class_and_the_info_last_through_pillows_operations(step, built, monkeypatch):
    if not built:
        switch_off(monkeypatch)
    images = to_pillow(PIXELS), plain(PIXELS)
    for image in images:
        image.info["dpi"] = (72, 72)
    ours, theirs = map(step, images)
    assert isinstance(ours, NativePillow) and type(theirs) is Image.Image
    assert ours == theirs and theirs == ours
    assert ours != plain(PIXELS[1:])


@pytest.mark.parametrize(
    "step",
    [
        lambda image: image.transform((9, 9), AFFINE, None, BICUBIC),
        lambda image: image.transform((9, 9), AFFINE, (1, 0, 0), BICUBIC),
        lambda image: image.transform((-1, 9), AFFINE, (1, 0, 0, 0, 1, 0), BICUBIC),
        lambda image: image.rotate(9, BICUBIC, fillcolor="no colour"),
        lambda image: image.filter(ImageFilter.GaussianBlur("x")),
        lambda image: image.filter(3),
        lambda image: image.point([1, 2]),
    ],
)
def test_errors_are_pillows_own(step):
    with pytest.raises((TypeError, ValueError)) as caught:
        step(plain(PIXELS))
    with pytest.raises(caught.type, match=re.escape(str(caught.value))):
        step(to_pillow(PIXELS))


def test_an_image_that_lost_the_class_gets_it_back():
    ours, theirs = (
        ImageEnhance.Brightness(image).enhance(0.5) for image in (to_pillow(PIXELS), plain(PIXELS))
    )
    assert isinstance(adopt(ours), NativePillow) and ours == theirs


def test_it_saves():
    to_pillow(PIXELS).save(file := io.BytesIO(), "PNG")
    assert np.array_equal(from_pillow(Image.open(file)), PIXELS)
