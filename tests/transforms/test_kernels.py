"""v2's steps on a recorded tensor, against the same steps on an ordinary one."""

import random
import re
from functools import partial

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import shardkit as sk
from shardkit import native
from shardkit.device.levels import finished
from shardkit.images.source import Original, render_all
from shardkit.images.unconverted import Unconverted
from shardkit.transforms.annotations import Annotations
from shardkit.transforms.prefix import split
from shardkit.transforms.run import UserSteps
from tests.extension import needs_uint8_resize
from tests.pictures import assert_only_ties_differ, pictures

NEAREST, BILINEAR, BICUBIC = (v2.InterpolationMode[name] for name in ("NEAREST", "BILINEAR", "BICUBIC"))
x86 = pytest.mark.skipif(
    not native.has_avx2() or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="torch's rounding is known only with AVX2",
)
FILL = {tv_tensors.Image: 123, "others": 0}
POLICIES = [
    v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
    v2.RandAugment(),
    v2.RandAugment(3, 15, interpolation=BILINEAR, fill=128),
    v2.TrivialAugmentWide(interpolation=BILINEAR),
    v2.AutoAugment(fill=FILL),
    v2.AugMix(fill=FILL),
    v2.RandomPhotometricDistort(p=0.8),
    v2.RandomZoomOut(fill=FILL, p=0.9),
    v2.RandomAffine(30, (0.2, 0.2), (0.5, 2), 10, BILINEAR),
    v2.RandomRotation(180, expand=True),
    v2.RandomResizedCrop(24, interpolation=BICUBIC),
    v2.Compose([v2.Resize(30, max_size=33), v2.RandomApply([v2.Pad([1, 2], FILL)]), v2.RandomGrayscale(0.5)]),
    v2.Compose(
        [v2.RandomHorizontalFlip(), v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, True)]
    ),
]


def tensor(pixels):
    return tv_tensors.Image(torch.from_numpy(pixels).permute(2, 0, 1))


def recorded(step, pixels, seed=0):
    """What a worker makes of a step behind `ToImage`. The lambda keeps it from the decoder."""
    plan = split([v2.ToImage(), lambda image: step(image)], annotated=False, wide=False)
    steps = UserSteps(plan, None, Annotations({}))
    with steps.batch():
        render_all(sample := steps.record({"image": Original(pixels).program()}, 0, seed))
    return finished(image, False) if type(image := sample["image"]) is Unconverted else image


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.mark.usefixtures("either_build")
@pytest.mark.parametrize("how", [NEAREST, BILINEAR])
def test_warps_match_torchvision_even_where_sources_lie_between_pixels(how):
    rng, pairs = random.Random(0), []
    for pixels in pictures():
        image = tensor(pixels)
        for _ in range(3):
            options = {
                "interpolation": how,
                "fill": rng.choice([None, 0, 127.5, [200], [9, 99, 255][: len(image)]]),
                "center": rng.choice([None, None, [0, 0], [2.5, 1.25]]),
            }
            angle = rng.choice([0, 0, 0, 30, 45, 90, -180, rng.uniform(-400, 400)])
            move = rng.choice([[0, 0], [3, -2], [-1, 900], [0.5, 0], [rng.uniform(-9, 9), 1.5]])
            shear = rng.choice([0, 0, [45, 0], [0, 16.69924423399362], [rng.uniform(-40, 40), 7]])
            for step, args in (
                (F.affine, {"translate": move, "scale": rng.choice([1, 1, 2, 0.7]), "shear": shear}),
                (F.rotate, {"expand": rng.random() < 0.5}),
            ):
                warp = partial(step, angle=angle, **args, **options)
                pairs.append([recorded(warp, pixels).numpy(), warp(image).numpy()])
    assert_only_ties_differ(pairs)


@pytest.mark.usefixtures("either_build")
@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: type(policy).__name__)
def test_a_seed_gives_the_bytes_that_it_gives_on_an_ordinary_image(policy):
    images = list(pictures([(40, 48)]))
    for seed in range(24):
        pixels = images[seed % len(images)]
        torch.manual_seed(seed)
        wanted = policy(tensor(before := pixels.copy()))
        out = recorded(policy, pixels, seed)
        assert out.dtype == wanted.dtype and torch.equal(out, wanted), seed
        assert np.array_equal(pixels, before)


@x86
@pytest.mark.parametrize(
    "policy", [*POLICIES[:-1], v2.GaussianBlur(23)], ids=lambda policy: type(policy).__name__
)
@needs_uint8_resize
def test_policies_leave_no_slow_step_to_torchvision(policy):
    def twenty_samples():
        for seed in range(20):
            recorded(policy, noise(37, 50, 3), seed)

    twenty_samples()  # Each kind of operation is compared with torch's before its first use.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        twenty_samples()
    slow = re.compile("grid_sampler|conv2d|gather|clamp|upsample|pad|where|amin$|aten::index$")
    assert [event.key for event in profile.key_averages() if slow.search(event.key)] == []


ODD = {
    "plain": lambda image: image,
    "a batch": lambda image: image[None],
    "four channels": lambda image: torch.cat([image, image[:1]]),
    "grey": F.rgb_to_grayscale,
    "empty": lambda image: image[:, :0],
    "floats": lambda image: F.to_dtype(image, scale=True),
    "int16": lambda image: image.to(torch.int16),
    "a slice": lambda image: image[:, 1:8, 2:7],
    "expanded": lambda image: image[:1].expand(3, 9, 8),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_images_and_parameters_get_torchvisions_results_and_errors(name):
    calls = [
        *((F.adjust_brightness, factor) for factor in (2, -1.0, 1e9, torch.tensor(0.5), "x", 1.5)),
        *((F.adjust_hue, factor) for factor in (0.7, float("nan"), 0.2)),
        (F.adjust_contrast, -0.1),
        (F.adjust_saturation, 2),
        (F.adjust_sharpness, -1),
        (F.rgb_to_grayscale, 2),
        *((F.posterize, bits) for bits in (9, 2.0, 3)),
        *((F.solarize, threshold) for threshold in (256, -1.0, 0.5)),
        (F.equalize,),
        (F.autocontrast,),
        (F.invert,),
        (F.horizontal_flip,),
        *((F.permute_channels, order) for order in ([0, 1], [-1, 0, 0], [2, 2, 0], [0, 1, 3])),
        *((F.gaussian_blur, *args) for args in ([4], [[3]], [23], [3, -1.0], [3, "x"], [1], [[1, 1], [2]])),
        *(
            (F.pad, *args)
            for args in (
                [-1],
                [[1, 2, 3]],
                [1, 300],
                [1, [1, 2]],
                [[1, 2, 0, 3], [1, 2, 3]],
                [2, 7.9],
                [2, 0, "edge"],
                [1.5],
            )
        ),
        *(
            (F.rotate, *args)
            for args in ([9, BICUBIC], ["x"], [9, NEAREST, False, None, [1, 2]], [9, 2], [270])
        ),
        *((F.affine, 0, *args) for args in ([[1], 1, 0], [[1, 1], 0, 0], [[1, 1], 1, 0, NEAREST, "x"])),
        *(
            (F.resize, *args)
            for args in ([[0, 3]], [[5], NEAREST], [5, BILINEAR, 4], [5, BILINEAR, None, False])
        ),
        *(
            (F.resized_crop, *box, [5, 6])
            for box in ([-1, 0, 4, 4], [1, 1, 99, 3], [1, 1, 0, 3], [1, 2, 5, 6])
        ),
    ]
    for step, *args in calls:

        def call(image, step=step, args=args):
            return step(ODD[name](image), *args)

        try:
            wanted = call(tensor(noise(9, 8, 3)))
        except Exception as error:
            with pytest.raises(sk.ShardkitError, match=re.escape(f"{type(error).__name__}: {error}")):
                recorded(call, noise(9, 8, 3))
        else:
            out = recorded(call, noise(9, 8, 3))
            torch.testing.assert_close(out, wanted, rtol=0, atol=0, msg=f"{step} {args}")
