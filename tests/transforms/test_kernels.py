import copy
import pickle
import random
import re

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from shardkit import native
from shardkit.transforms import kernels
from shardkit.transforms.kernels import NativeImage, admit, mark, native_steps_are_exact
from tests.extension import needs_uint8_resize, switch_off
from tests.pictures import assert_only_ties_differ, pictures

NEAREST, BILINEAR, BICUBIC = (v2.InterpolationMode[name] for name in ("NEAREST", "BILINEAR", "BICUBIC"))
pytestmark = pytest.mark.usefixtures("one_thread")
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
    return torch.from_numpy(pixels).permute(2, 0, 1)


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.usefixtures("either_build")
@pytest.mark.parametrize("how", [NEAREST, BILINEAR])
def test_warps_match_torchvision_even_where_sources_lie_between_pixels(how):
    rng, pairs = random.Random(0), []
    for image in map(tensor, pictures()):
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
                pairs.append([step(x, angle, **args, **options).numpy() for x in (mark(image), image)])
    assert_only_ties_differ(pairs)


@pytest.mark.usefixtures("either_build")
@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: type(policy).__name__)
def test_a_seed_gives_the_bytes_that_it_gives_on_an_ordinary_image(policy):
    admit(ours := copy.deepcopy(policy))
    images = [tensor(pixels) for pixels in pictures([(40, 48)])]
    for seed in range(40):
        image = images[seed % len(images)]
        image = image.contiguous() if seed % 3 == 0 else image
        before = image.clone()
        torch.manual_seed(seed)
        wanted = policy(tv_tensors.Image(image))
        torch.manual_seed(seed)
        out = ours(mark(image))
        assert type(out) is NativeImage
        assert out.dtype == wanted.dtype and torch.equal(out, wanted), seed
        assert torch.equal(image, before)


@x86
@pytest.mark.parametrize(
    "policy", [*POLICIES[:-1], v2.GaussianBlur(23)], ids=lambda policy: type(policy).__name__
)
@needs_uint8_resize
def test_policies_leave_no_slow_step_to_torchvision(policy):
    image = mark(noise(37, 50, 3).permute(2, 0, 1))
    policy(image), F.rotate(image, 5.0), F.resize(image, [9])
    assert native_steps_are_exact()
    torch.manual_seed(0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(20):
            policy(image)
    slow = re.compile("grid_sampler|conv2d|gather|clamp|upsample|pad|where|amin$|aten::index$")
    assert [event.key for event in profile.key_averages() if slow.search(event.key)] == []


@pytest.mark.parametrize(
    "image",
    [
        noise(3, 9, 8),
        noise(1, 3, 9, 8),
        noise(2, 3, 9, 8),
        noise(4, 9, 8),
        noise(3, 0, 8),
        noise(3, 9, 8) / 255,
        noise(3, 9, 8).to(torch.int16),
        noise(20, 20, 3).permute(2, 0, 1)[:, 3:12, 5:13],
        noise(1, 9, 8).expand(3, 9, 8),
    ],
)
def test_odd_images_and_parameters_get_torchvisions_results_and_errors(image):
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
        try:
            wanted = step(image, *args)
        except Exception as error:
            with pytest.raises(type(error), match=re.escape(str(error))):
                step(mark(image), *args)
        else:
            out = step(mark(image), *args)
            assert type(out) is NativeImage
            torch.testing.assert_close(
                out.as_subclass(torch.Tensor), wanted, rtol=0, atol=0, msg=f"{step} {args}"
            )


def test_steps_go_to_a_torch_that_rounds_another_way(monkeypatch):
    image, add = noise(31, 37, 3).permute(2, 0, 1), torch.Tensor.add_
    monkeypatch.setattr(torch.Tensor, "add_", lambda self, other, alpha=1: add(self, other * alpha))
    kernels._blends_are_exact.cache_clear()
    try:
        assert not native_steps_are_exact()
        assert torch.equal(F.adjust_saturation(mark(image), 0.3), F.adjust_saturation(image, 0.3))
    finally:
        kernels._blends_are_exact.cache_clear()


def test_the_checks_draw_nothing():
    state = torch.get_rng_state()
    kernels._blends_are_exact.__wrapped__(), kernels._fused_grid.__wrapped__()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_marked_image_shares_memory_and_pickles():
    image = noise(3, 4, 5)
    assert np.shares_memory(mark(image).numpy(), image.numpy())
    assert torch.equal(pickle.loads(pickle.dumps(mark(image))), image)
    assert type(mark(image).reshape(-1)) is torch.Tensor


def test_without_the_extension_an_image_is_an_ordinary_one(monkeypatch):
    marked = mark(image := noise(3, 9, 8))
    switch_off(monkeypatch)
    assert type(mark(image)) is tv_tensors.Image
    assert not native_steps_are_exact()
    assert torch.equal(F.equalize(marked), F.equalize(image))
