import random

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as F

from shardkit import native
from tests.extension import needs_uint8_resize
from tests.native import references as ref
from tests.native.references import draw, theirs
from tests.pictures import assert_only_ties_differ, pictures

pytestmark = pytest.mark.usefixtures("either_build", "one_thread")
_FUSES = torch.full((64,), -1.0).add(torch.full((64,), 1 + 2**-12), alpha=1 + 2**-12)[0] != 2**-11
fused = pytest.mark.skipif(not _FUSES, reason="this torch does not fuse its multiply-adds")
PILLOWS = [code for code in range(ref.BLUR + 1) if code != ref.WARP]
JITTERS = [ref.TORCH_BRIGHTNESS, ref.TORCH_CONTRAST, ref.TORCH_SATURATION, ref.TORCH_HUE]
TORCHS = [*JITTERS, ref.TORCH_SHARPNESS, ref.TORCH_GREY]
BLACK, STILL = (0, 0, 0), (1, 0, 0, 0, 1, 0)


def ours(pixels, ops, shape=None):
    pixels = pixels.copy()
    pixels.flags.writeable, before = False, pixels.copy()
    native.run(pixels, ops, out := np.full(shape or pixels.shape, 99, np.uint8))
    assert np.array_equal(pixels, before)
    return out


def assert_same(pixels, ops):
    wanted = theirs(pixels, ops)
    assert np.array_equal(ours(pixels, ops, wanted.shape), wanted), (pixels.shape, ops)


def is_refused(pixels, op):
    """Only a contrast may be, and only if some level has one result when fused and another when not."""
    if op[0] != ref.TORCH_CONTRAST:
        return False
    grey = pixels if pixels.shape[2] == 1 else theirs(pixels, [(ref.TORCH_GREY, 1)])
    mean, rest = torch.from_numpy(grey.copy()).float().mean().numpy(), np.float32(1 - op[1])
    own = np.unique(pixels) * np.float32(op[1])
    both = own + mean * rest, (own + np.float64(mean) * np.float64(rest)).astype(np.float32)
    if np.array_equal(*(values.clip(0, 255).astype(int) for values in both)):
        return False
    with pytest.raises(ValueError, match="fuses"):
        ours(pixels, [op])
    return True


@pytest.mark.parametrize(
    "code", [*PILLOWS, ref.TORCH_AUTOCONTRAST, *(pytest.param(code, marks=fused) for code in TORCHS)]
)
def test_an_operation_gives_its_librarys_bytes(code):
    rng = random.Random(code)
    for pixels in pictures():
        for _ in range(12 if code == ref.VIEW else 4):
            if not is_refused(pixels, op := draw(rng, code, pixels.shape)):
                assert_same(pixels, [op])


@pytest.mark.parametrize(
    "codes",
    [
        PILLOWS + [ref.WARP] * ref.UNFUSED,
        [ref.TABLE, ref.BRIGHTNESS, ref.BRIGHTNESS, ref.SATURATION, ref.HUE, ref.GREY, ref.PERMUTE],
        [ref.TABLE, ref.BRIGHTNESS, ref.CONTRAST, ref.AUTOCONTRAST, ref.EQUALIZE, ref.TORCH_AUTOCONTRAST],
        pytest.param(JITTERS, marks=fused),
        pytest.param(PILLOWS + TORCHS, marks=fused),
    ],
)
def test_a_chain_gives_the_bytes_of_its_operations_in_turn(codes):
    rng = random.Random(0)
    for pixels in pictures():
        for length in (0, 2, 4, rng.choice([7, 7, 20])):
            ops, wanted = [], pixels
            for code in rng.choices(codes, k=length):
                if not is_refused(wanted, op := draw(rng, code, wanted.shape)):
                    ops.append(op)
                    wanted = theirs(wanted, [op])
            assert np.array_equal(ours(pixels, ops, wanted.shape), wanted), (pixels.shape, ops)


@needs_uint8_resize
@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="this torch resizes in floats"
)
def test_a_view_can_round_as_torch_does():
    rng = random.Random(0)
    for pixels in pictures():
        for _ in range(6):
            assert_same(pixels, [ref.draw_view(rng, pixels.shape, ref.TORCH_ROUNDING)])


@pytest.mark.parametrize("rounding", [ref.ACROSS_FIRST, ref.DOWN_FIRST])
@pytest.mark.parametrize("bicubic", [False, True])
def test_photos_resize_as_in_pillow_at_any_scale(bicubic, rounding):
    noise = np.random.default_rng(0).integers(0, 256, (700, 900, 3), np.uint8)
    for pixels in (noise, noise // 128 * 255):
        for tall, wide, side in [
            (300, 350, 224),
            (170, 150, 224),
            (150, 170, 96),
            (697, 895, 65),
            (697, 895, 2),
        ]:
            rows, columns = (3, tall, side, 0, side), (5, wide, side, 0, side, False, bicubic)
            assert_same(pixels, [(ref.VIEW, rows, columns, bicubic, rounding)])


def test_a_view_needs_only_the_pixels_that_its_window_reads():
    pixels = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
    wanted = theirs(pixels, [(ref.VIEW, (0, 90, 60, 20, 20), (0, 120, 80, 30, 20, False, False), True, 0)])
    op = (ref.VIEW, (-25, 90, 60, 20, 20), (-40, 120, 80, 30, 20, False, False), True, 0)
    assert np.array_equal(ours(pixels[25:65, 40:80], [op], wanted.shape), wanted)
    with pytest.raises(ValueError, match="outside"):
        ours(pixels[25:60, 40:80], [op], wanted.shape)


@pytest.mark.parametrize("how", [ref.NEAREST, ref.BILINEAR, ref.BICUBIC])
def test_affine_transforms_give_pillows_bytes(how):
    rng, pairs = random.Random(0), []
    for pixels in pictures():
        for matrix in ref.matrices(rng):
            size = rng.choice([pixels.shape[:2], (rng.randint(1, 9), rng.randint(1, 300))])
            ops = [(ref.WARP, *size, matrix, how, rng.choice([BLACK, (9, 99, 199)]))]
            pairs.append((ours(pixels, ops, (*size, pixels.shape[2])), theirs(pixels, ops)))
    assert_only_ties_differ(pairs)
    assert not ref.UNFUSED or all(np.array_equal(*pair) for pair in pairs)


@pytest.mark.parametrize(
    "ops",
    [
        [(ref.HUE, shift) for shift in (0, 1, 25, 231)] + [(ref.SATURATION, 0.7), (ref.GREY, 1)],
        pytest.param(
            [(ref.TORCH_HUE, turn) for turn in (0.0, -1 / 3, 0.07)]
            + [(ref.TORCH_SATURATION, 0.7), (ref.TORCH_GREY, 1)],
            marks=fused,
        ),
    ],
)
def test_hue_saturation_and_grey_hold_across_the_colour_cube(ops):
    levels = np.r_[0:256:5, 1, 254].astype(np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(len(levels), -1, 3)
    for op in ops:
        assert_same(cube, [op])


@fused
def test_torchs_contrast_rounds_a_large_images_mean_as_torch_does():
    """A factor this large turns the last bit of the mean into several levels."""
    compared = 0
    for seed in range(8):
        pixels = np.full((601 + seed, 703, 1), 201, np.uint8)
        pixels.flat[np.random.default_rng(seed).integers(0, pixels.size, 50)] = 202
        for op in ((ref.TORCH_CONTRAST, 5e5), (ref.TORCH_CONTRAST, 2**19 + 1)):
            if not is_refused(pixels, op):
                assert_same(pixels, [op])
                compared += 1
    assert compared >= 8


def test_torchs_blur_differs_by_ties_alone():
    rng, pairs = random.Random(0), []
    for pixels in pictures():
        for _ in range(2):
            sizes = [min(rng.choice([1, 3, 9, 23]), 2 * side - 1) for side in pixels.shape[1::-1]]
            sigma = [rng.choice([0.1, rng.uniform(0.1, 2), rng.uniform(2, 9)]) for _ in range(2)]
            ops = [(ref.TORCH_BLUR, sizes, sigma)]
            pairs.append((ours(pixels, ops), theirs(pixels, ops)))
    assert_only_ties_differ(pairs)


@pytest.mark.parametrize("bilinear", [False, True])
def test_torchs_warp_differs_by_ties_alone(bilinear):
    rng, pairs = random.Random(0), []
    for pixels in pictures():
        for angle in (0.0, rng.uniform(-180, 180)):
            shift, fill = [rng.randint(-9, 9), rng.randint(-9, 9)], rng.choice([None, [9.0, 99.0, 199.0]])
            matrix = F._geometry._get_inverse_affine_matrix([0, 0], angle, shift, 1.0, [0, 0])
            op = (ref.TORCH_WARP, *pixels.shape[:2], matrix, bilinear, fill or BLACK, bool(fill), False)
            how, fill = ref.BILINEAR if bilinear else ref.NEAREST, fill and fill[: pixels.shape[2]]
            wanted = ref.on_tensor(F.affine, pixels, angle, shift, 1.0, [0.0, 0.0], how, fill)
            pairs.append((ours(pixels, [op]), wanted))
    assert_only_ties_differ(pairs)


@pytest.mark.parametrize(
    ("op", "words"),
    [
        ((24,), "code"),
        ((-1,), "code"),
        ((), "code"),
        ([ref.EQUALIZE], "tuple"),
        ((ref.VIEW, (0, 4, 4, 0, 4), (1, 6, 6, 0, 6, False, False), False, 0), "outside"),
        ((ref.VIEW, (0, 9, 4, 0, 4), (0, 6, 6, 0, 6, False, False), False, 0), "outside"),
        ((ref.VIEW, (0, np.nan, 4, 0, 4), (0, 6, 6, 0, 6, False, False), False, 0), "range"),
        ((ref.VIEW, (0, 4, 4, 1, 4), (0, 6, 6, 0, 6, False, False), False, 0), "range"),
        ((ref.VIEW, (0, 4, 4, 0, 4), (0, 6, 6, 0, 6, False, False), False, 3), "rounding"),
        ((ref.PAD, 1, 0, 4, 6, BLACK), "inside"),
        ((ref.PAD, 0, -1, 4, 6, BLACK), "inside"),
        ((ref.PAD, 0, 0, 1 << 20, 1 << 20, BLACK), "too large"),
        ((ref.TRANSPOSE, 7), "transposition"),
        ((ref.TRANSPOSE, 2), "shape"),
        ((ref.WARP, 4, 6, STILL, 1, BLACK), "resampling"),
        ((ref.WARP, 4, 6, (1, 0, np.nan, 0, 1, 0), ref.BICUBIC, BLACK), "matrix"),
        ((ref.WARP, 4, 6, (1, 0.1, 4e4, 0, 1, 0), ref.NEAREST, BLACK), "too far"),
        ((ref.WARP, 4, 6, STILL, ref.NEAREST, (0, 256, 0)), "fill"),
        ((ref.TABLE, bytes(256)), "table"),
        ((ref.TABLE, bytes(1024)), "table"),
        ((ref.CONTRAST, np.nan), "factor"),
        ((ref.SHARPNESS, np.inf), "factor"),
        ((ref.HUE, 256), "hue"),
        ((ref.GREY, 2), "channels"),
        ((ref.PERMUTE, (0, 1, 3)), "channel"),
        ((ref.BLUR, 1, 33), "radius"),
        ((ref.TORCH_HUE, 0.6), "hue"),
        ((ref.TORCH_CONTRAST, np.nan), "factor"),
        ((ref.TORCH_SHARPNESS, -1), "factor"),
        ((ref.TORCH_BLUR, (3, 9), (1, 1)), "too large"),
        ((ref.TORCH_BLUR, (3, 2), (1, 1)), "odd"),
        ((ref.TORCH_BLUR, (3, 3), (1, 0)), "sigma"),
        ((ref.TORCH_WARP, 4, 6, (1, 0, np.inf, 0, 1, 0), False, BLACK, False, False), "matrix"),
        ((ref.TORCH_WARP, 4, 6, STILL, False, (256, 0, 0), True, False), "fill"),
    ],
)
def test_a_bad_operation_is_refused(op, words):
    for ops in ([op], [(ref.BLUR, 1, 1), op, (ref.EQUALIZE,)]):
        with pytest.raises(ValueError, match=words):
            ours(np.zeros((4, 6, 3), np.uint8), ops)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda p: native.run(p[:, ::2], [], p[:, ::2].copy()), "contiguous"),
        (lambda p: native.run(p, [], np.frombuffer(p.tobytes(), np.uint8).reshape(p.shape)), "read-only"),
        (lambda p: ours(p.astype(np.int8), []), "uint8"),
        (lambda p: ours(p[:0], []), "empty"),
        (lambda p: ours(p[..., :2], []), "channels"),
        (lambda p: ours(p[..., :1], [(ref.HUE, 1)]), "channels"),
        (lambda p: native.run(p, [], p), "overlaps"),
        (lambda p: native.run(p, [], p[1:].copy()), "shape"),
    ],
)
def test_a_bad_array_is_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call(np.zeros((4, 6, 3), np.uint8))
