import pickle

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as F

import shardkit as sk
from shardkit.device import ops
from tests.device.backends import no_waiting, noise

NORM = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
JITTER = {"brightness": 0.6, "contrast": 0.6, "saturation": 0.9}
EVERYTHING = {"crop": (33, 37), "flip": 0.5, "grayscale": 0.3, **JITTER, **NORM}
ADJUST = {
    ops.BRIGHTNESS: F.adjust_brightness,
    ops.CONTRAST: F.adjust_contrast,
    ops.SATURATION: F.adjust_saturation,
}


def by_torchvision(image, draw, options):
    image = F.to_dtype(image.cpu(), torch.float32, scale=True)
    if "crop" in options:
        image = F.crop(image, int(draw[ops.TOP]), int(draw[ops.LEFT]), *options["crop"])
    if draw[ops.FLIP]:
        image = F.horizontal_flip(image)
    for i in range(len(JITTER.keys() & options.keys())):
        image = ADJUST[draw[ops.ORDER + i]](image, float(draw[ops.FACTOR + i]))
    if draw[ops.GRAY]:
        image = F.rgb_to_grayscale(image, len(image))
    return F.normalize(image, options.get("mean", [0]), options.get("std", [1]))


def run(images, options):
    """Augment's result, and torchvision's for the parameters that Augment drew."""
    augment = sk.Augment(**options)
    torch.manual_seed(1)
    uniforms = torch.rand(len(images), ops.COLUMNS, dtype=torch.float64).numpy()
    draws = augment._draw(uniforms, np.array([image.shape[1:] for image in images]))
    torch.manual_seed(1)
    return augment(images), [by_torchvision(image, draw, options) for image, draw in zip(images, draws)]


def assert_matches(images, options, tolerance=1e-4):
    got, expected = run(images, options)
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected):
        torch.testing.assert_close(ours.cpu().float(), theirs, atol=tolerance, rtol=0)
    return got


@pytest.mark.parametrize(
    "options",
    [{}, NORM, {"crop": (7, 40)}, {"flip": 0.5}, {"grayscale": 0.5}, *({k: v} for k, v in JITTER.items())],
    ids=lambda options: "-".join(options) or "nothing",
)
def test_each_step_matches_torchvision(device, options):
    got = assert_matches(noise(4, 3, 19, 40).to(device), options)
    assert got.dtype == torch.float32
    assert got.device.type == device.type
    assert got.is_contiguous(memory_format=torch.channels_last)


def test_all_steps_together_match_torchvision_in_every_order(device):
    assert_matches(noise(24, 3, 40, 45).to(device), EVERYTHING)


def test_crops_of_word_aligned_rows(device):
    assert_matches(noise(12, 3, 12, 268).to(device), {**EVERYTHING, "crop": (9, 261)})


@pytest.mark.parametrize(
    ("dtype", "step"), [(torch.float32, 1e-4), (torch.float16, 2**-9), (torch.bfloat16, 2**-6)]
)
@pytest.mark.parametrize(("size", "crop"), [((40, 45), (33, 36)), ((4, 7), (1, 4)), ((9, 300), (9, 300))])
def test_widths_that_are_whole_quads(device, dtype, step, size, crop):
    images = noise(8, 3, *size).to(device)
    assert_matches(images, {**EVERYTHING, "crop": crop, "dtype": dtype}, step)
    assert_matches(images[..., : crop[1]], {**NORM, "dtype": dtype}, step)
    assert_matches(images[..., -crop[1] :], {"flip": 0.5, "dtype": dtype}, step)


def test_batches_of_one_shape_at_any_alignment(device):
    memory = noise(4 * 8 * 12 * 3 + 17).to(device)
    for offset in 0, 0, 4, 1, 16, 4, 17:
        images = memory[offset:][: 4 * 8 * 12 * 3].view(4, 8, 12, 3).permute(0, 3, 1, 2)
        assert_matches(images, {**EVERYTHING, "crop": (5, 8)})
        assert sk.Stats().update(images).std == sk.Stats().update(images.cpu().contiguous()).std


@pytest.mark.parametrize("size", [(1, 1), (1, 600), (300, 1), (31, 290)])
def test_odd_sizes(device, size):
    assert_matches(noise(3, 3, *size).to(device), {**EVERYTHING, "crop": size})


@pytest.mark.parametrize("options", [NORM, EVERYTHING], ids=["plain", "everything"])
def test_any_layout_of_the_input(device, options):
    assert_matches(noise(3, 3, 40, 45, channels_last=False).to(device), options)
    assert_matches(noise(6, 4, 50, 91).to(device)[::2, 1:, 3:, 1::2], options)
    assert_matches(noise(3, 1, 40, 45).to(device).expand(-1, 3, -1, -1), options)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float32, torch.float64])
def test_other_input_types(device, dtype):
    images = noise(3, 3, 40, 45, dtype=dtype).to(device)
    kept = images.clone()
    got = assert_matches(images, EVERYTHING)
    assert got.dtype == (dtype if dtype.is_floating_point else torch.float32)
    assert torch.equal(images.cpu(), kept.cpu())


@pytest.mark.parametrize(("dtype", "step"), [(torch.float16, 2**-9), (torch.bfloat16, 2**-6)])
def test_half_types_are_within_one_step(device, dtype, step):
    assert assert_matches(noise(3, 3, 40, 45).to(device), {**EVERYTHING, "dtype": dtype}, step).dtype == dtype


def test_one_channel_and_many(device):
    assert_matches(noise(8, 1, 40, 45).to(device), {**EVERYTHING, "mean": [0.4], "std": [0.2]})
    assert_matches(
        noise(3, 5, 9, 9).to(device), {"crop": (4, 5), "flip": 0.5, "mean": [0.1, 0.2, 0.3, 0.4, 0.5]}
    )


def test_lists_single_images_and_empty_batches(device):
    images = [noise(3, 35 + i, 50 - i, seed=i).to(device) for i in range(3)]
    assert assert_matches(images, EVERYTHING).shape == (3, 3, 33, 37)
    assert isinstance(assert_matches(images, {"flip": 0.5, **JITTER}), list)
    assert sk.Augment(crop=8)(images[0]).shape == (3, 8, 8)
    assert sk.Augment(**EVERYTHING)(noise(0, 3, 40, 40).to(device)).shape == (0, 3, 33, 37)


def test_a_nan_stays_a_nan(device):
    images = noise(1, 3, 5, 5, dtype=torch.float32)
    images[0, 1, 2, 2] = torch.nan
    assert sk.Augment(brightness=0.5)(images.to(device))[0, 1, 2, 2].isnan()


def test_gradients_reach_a_float_batch(device):
    images = noise(4, 3, 40, 45, dtype=torch.float32).to(device).requires_grad_()
    got, expected = run(images, EVERYTHING)
    (ours,), (theirs,) = (torch.autograd.grad(x.sum(), images) for x in (got, torch.stack(expected)))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_a_batch_large_enough_for_threads():
    assert_matches(noise(16, 3, 256, 256), {**EVERYTHING, "crop": (224, 224)})


def test_draws_follow_torchvisions_distributions():
    augment = sk.Augment(
        crop=(8, 9), flip=0.25, brightness=1.5, contrast=(0.5, 0.6), saturation=0.2, grayscale=0.1
    )
    draws = augment._draw(np.random.default_rng(0).random((30_000, ops.COLUMNS)), np.array([[10, 12]]))
    assert np.bincount(draws[:, ops.TOP].astype(int)) / 30_000 == pytest.approx([1 / 3] * 3, abs=0.01)
    assert np.bincount(draws[:, ops.LEFT].astype(int)) / 30_000 == pytest.approx([1 / 4] * 4, abs=0.01)
    assert draws[:, [ops.FLIP, ops.GRAY]].mean(0) == pytest.approx([0.25, 0.1], abs=0.01)
    orders, factors = draws[:, ops.ORDER : ops.FACTOR], draws[:, ops.FACTOR :]
    assert np.unique(orders, axis=0, return_counts=True)[1] / 30_000 == pytest.approx([1 / 6] * 6, abs=0.01)
    for kind, (low, high) in {
        ops.BRIGHTNESS: (0, 2.5),
        ops.CONTRAST: (0.5, 0.6),
        ops.SATURATION: (0.8, 1.2),
    }.items():
        quartiles = np.quantile(factors[orders == kind], [0, 0.25, 0.5, 0.75, 1])
        assert quartiles == pytest.approx(np.linspace(low, high, 5), abs=(high - low) / 50)


def test_each_call_draws_anew_and_a_copy_draws_the_same():
    images, augment = noise(4, 3, 40, 45), sk.Augment(**EVERYTHING)
    torch.manual_seed(0)
    first, second = augment(images), augment(images)
    torch.manual_seed(0)
    assert torch.equal(pickle.loads(pickle.dumps(augment))(images), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": 0}, "crop must be"),
        ({"crop": (3, 4, 5)}, "crop must be"),
        ({"crop": 0.5}, "crop must be"),
        ({"flip": True}, "probability"),
        ({"grayscale": 1.5}, "probability"),
        ({"brightness": -1}, "brightness must be"),
        ({"contrast": (2, 1)}, "contrast must be"),
        ({"saturation": float("nan")}, "saturation must be"),
        ({"std": [1, 0, 1]}, "divides by"),
        ({"mean": "grey"}, "finite number"),
        ({"mean": [0, 0, 0], "std": [1, 1]}, "3 values for mean and 2"),
        ({"dtype": torch.uint8}, "dtype must be"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(sk.ShardkitError, match=message):
        sk.Augment(**options)


@pytest.mark.parametrize(
    ("options", "images", "message"),
    [
        ({"crop": (8, 11)}, noise(2, 3, 10, 10), "8x11 does not fit in an image of 10x10"),
        ({"crop": 8}, [noise(3, 9, 9), noise(3, 20, 7)], "20x7"),
        (NORM, noise(2, 1, 10, 10), "3 values, and the images have 1 channel"),
        (JITTER, noise(2, 10, 10, 3), "1 or 3 channels"),
        ({}, noise(10, 10), r"shape \(10, 10\)"),
        ({}, np.zeros((2, 3, 4, 4)), "ndarray"),
        ({}, noise(2, 3, 4, 4).long(), "int64"),
        ({}, [noise(3, 4, 4), noise(1, 4, 4)], "agree"),
    ],
)
def test_bad_batches_are_refused(options, images, message):
    with pytest.raises(sk.ShardkitError, match=message):
        sk.Augment(**options)(images)


@pytest.mark.gpu
def test_a_full_batch_on_the_gpu_is_right_and_waits_for_nothing():
    images, options = noise(256, 3, 256, 256).cuda(), {**EVERYTHING, "crop": (224, 224)}
    assert_matches(images, options)
    with no_waiting():
        for _ in range(3):
            sk.Augment(**options)(images)
