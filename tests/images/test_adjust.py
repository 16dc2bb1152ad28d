import random

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as F

from shardkit import native
from shardkit.images import adjust
from shardkit.transforms.kernels import native_steps_are_exact
from tests.pictures import assert_only_ties_differ, pictures

pytestmark = pytest.mark.usefixtures("either_build", "one_thread")
fused = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512") and not native_steps_are_exact(),
    reason="this torch does not fuse its multiply-adds",
)
JITTERS = [F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue]


def theirs(step, pixels, *args):
    return step(torch.from_numpy(pixels).permute(2, 0, 1), *args).permute(1, 2, 0).numpy()


def in_vectors(values):
    """torch's contrast does not fuse the multiply-adds of some values past its last pair of vectors."""
    return values.ravel()[: values.size // 32 * 32]


def factor(rng, kind):
    if kind == adjust.HUE:
        return rng.choice([-0.5, 0.0, 0.5, 1 / 6, -1e-9, *(rng.uniform(-0.5, 0.5) for _ in range(5))])
    return rng.choice([0.0, 0.3, 1.0, 1.1, 300.0, *(rng.uniform(0, 2) for _ in range(5))])


@fused
def test_any_sequence_of_jitters_gives_torchvisions_bytes():
    rng = random.Random(0)
    for pixels in pictures():
        for length in (0, 1, 1, 4, 7):
            steps = [(kind, factor(rng, kind)) for kind in rng.choices(range(4), k=length)]
            done, before = pixels, pixels.copy()
            for kind, amount in steps:
                wanted, done = theirs(JITTERS[kind], done, amount), adjust.jitter(done, [(kind, amount)])
                gaps = np.abs(done.astype(int) - wanted).ravel()
                assert not (in_vectors(gaps) if kind == adjust.CONTRAST else gaps).any(), steps
                assert gaps.max() <= 1
            ours = adjust.jitter(pixels, steps)
            assert np.array_equal(ours, done), (pixels.shape, steps)
            assert np.array_equal(pixels, before)
            assert not np.shares_memory(ours, pixels)


@fused
def test_hue_saturation_and_grey_hold_across_the_colour_cube():
    levels = np.r_[0:256:5, 1, 254].astype(np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(len(levels), -1, 3)
    for kind, amount in [
        (adjust.HUE, 0.0),
        (adjust.HUE, -1 / 3),
        (adjust.HUE, 0.07),
        (adjust.SATURATION, 0.7),
    ]:
        assert np.array_equal(adjust.jitter(cube, [(kind, amount)]), theirs(JITTERS[kind], cube, amount))
    assert np.array_equal(adjust.grayscale(cube, 1), theirs(F.rgb_to_grayscale, cube))


@fused
def test_contrast_rounds_a_large_images_mean_as_torch_does():
    """A factor this large turns the last bit of the mean into several levels."""
    for seed in range(8):
        pixels = np.full((601 + seed, 703, 1), 201, np.uint8)
        pixels.flat[np.random.default_rng(seed).integers(0, pixels.size, 50)] = 202
        ours, wanted = adjust.jitter(pixels, [(adjust.CONTRAST, 5e5)]), theirs(F.adjust_contrast, pixels, 5e5)
        assert np.array_equal(in_vectors(ours), in_vectors(wanted))


@pytest.mark.parametrize(
    ("ours", "step", "cases"),
    [
        pytest.param(adjust.grayscale, F.rgb_to_grayscale, [(1,), (3,)], marks=fused),
        pytest.param(adjust.sharpness, F.adjust_sharpness, [(0.0,), (0.37,), (1.9,), (40,)], marks=fused),
        (adjust.invert, F.invert, [()]),
        (adjust.posterize, F.posterize, [(bits,) for bits in range(9)]),
        (adjust.solarize, F.solarize, [(0,), (92.5,), (93.000000001,), (128,), (255.0,)]),
        (adjust.autocontrast, F.autocontrast, [()]),
        (adjust.equalize, F.equalize, [()]),
    ],
)
def test_a_step_gives_torchvisions_bytes_in_a_new_array(ours, step, cases):
    for pixels in pictures():
        pixels.flags.writeable = False
        for args in cases:
            out = ours(pixels, *args)
            assert np.array_equal(out, theirs(step, pixels.copy(), *args)), (pixels.shape, args)
            assert out.flags.c_contiguous and out.flags.writeable and not np.shares_memory(out, pixels)


def test_blur_differs_from_torchvisions_by_ties_alone():
    rng, pairs = random.Random(0), []
    for pixels in pictures():
        for _ in range(2):
            sizes = [min(rng.choice([1, 3, 9, 23]), 2 * side - 1) for side in pixels.shape[1::-1]]
            sigma = [rng.choice([0.1, rng.uniform(0.1, 2), rng.uniform(2, 9)]) for _ in range(2)]
            pairs.append(
                (adjust.gaussian_blur(pixels, sizes, sigma), theirs(F.gaussian_blur, pixels, sizes, sigma))
            )
    assert_only_ties_differ(pairs)


def test_any_layout_becomes_contiguous():
    for pixels in pictures():
        planar = np.ascontiguousarray(pixels.transpose(2, 0, 1)).transpose(1, 2, 0)
        for view in (pixels, planar, planar[::-1, ::2], pixels[:, ::-1], pixels[::2], pixels[..., ::-1]):
            out = adjust.contiguous(view)
            assert out.flags.c_contiguous and np.array_equal(out, view)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda p: adjust.jitter(p, [(4, 1.0)]), "kind"),
        (lambda p: adjust.jitter(p, [(adjust.HUE, 0.6)]), "hue"),
        (lambda p: adjust.jitter(p, [(adjust.CONTRAST, float("nan"))]), "factor"),
        (lambda p: adjust.jitter(p[:, ::2], []), "contiguous"),
        (lambda p: adjust.equalize(p.astype(np.int8)), "uint8"),
        (lambda p: adjust.equalize(p[:0]), "empty"),
        (lambda p: adjust.equalize(p[..., :2].copy()), "channels"),
        (lambda p: adjust.gaussian_blur(p, (3, 9), (1, 1)), "too large"),
        (lambda p: adjust.gaussian_blur(p, (3, 2), (1, 1)), "odd"),
        (lambda p: adjust.gaussian_blur(p, (3, 3), (1, 0)), "sigma"),
        (lambda p: adjust.warp(p, [1, 0, float("inf"), 0, 1, 0]), "matrix"),
        (lambda p: adjust.warp(p, [1, 0, 0, 0, 1, 0], fill=256), "fill"),
        (lambda p: adjust.permute_channels(p, [0, 1, 3]), "channel"),
        (lambda p: native.equalize(p, p), "overlaps"),
        (lambda p: native.equalize(p, p[1:].copy()), "shape"),
    ],
)
def test_bad_arguments_are_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call(np.zeros((4, 6, 3), np.uint8))
