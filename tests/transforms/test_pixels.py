"""The loader's pixels against the same steps on the fully decoded Pillow image."""

import random
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as classic
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F

import shardkit as sk
from shardkit.draws import hashes, uniforms
from shardkit.images.view import View
from shardkit.transforms import crops
from shardkit.transforms.prefix import split
from tests.loader import internals
from tests.loader.conftest import COUNT, as_pillow, same
from tests.transforms.oracle import assert_identical, finished

SCALE = v2.ToDtype(torch.float32, scale=True)


def replay(steps, image, position, seed=0, epoch=0):
    """torchvision's own functions, given the parameters that the loader draws for a sample."""
    draws = uniforms(hashes(seed, epoch, "sample", [position]), 100)[0].tolist()
    for step in steps:
        (taken,) = split(step, annotated=False, wide=False).decoder
        view = taken.apply(moves := [], View.whole(*F.get_size(image)), draws)
        del draws[: taken.draws]
        if isinstance(step, v2.RandomResizedCrop):
            image = F.resized_crop(image, *view[:4], step.size, step.interpolation)
        elif isinstance(step, v2.RandomCrop):
            if moves:
                (_, (top, left, height, width, _)), (rows, columns) = moves, F.get_size(image)
                sides = [left, top, width - columns - left, height - rows - top]
                assert sides == step.make_params([image])["padding"]
                image = v2.Pad(sides, step.fill, step.padding_mode)(image)
            image = F.crop(image, *view[:4])
        elif isinstance(step, v2.RandomVerticalFlip):
            image = F.vertical_flip(image) if moves else image
        elif isinstance(step, v2.RandomHorizontalFlip):
            image = F.horizontal_flip(image) if view.mirror_before else image
        elif isinstance(step, v2.CenterCrop) and isinstance(image, tv_tensors.BoundingBoxes):
            # Where CenterCrop pads, torchvision can put boxes a pixel off its own image. Pad as it pads images.
            rows, columns = (max(want - have, 0) for want, have in zip(step.size, image.canvas_size))
            image = step(F.pad(image, [columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2]))
        else:
            image = step(image)
    return image


def random_steps(rng):
    def size():
        return rng.randint(30, 130), rng.randint(30, 130)

    how = [InterpolationMode.BILINEAR, InterpolationMode.BICUBIC]
    makers = [
        lambda: v2.Resize(size(), rng.choice(how)),
        lambda: v2.Resize(rng.randint(40, 90), max_size=rng.choice([None, 95])),
        lambda: v2.Resize(None, max_size=rng.randint(100, 130)),
        lambda: v2.CenterCrop(size()),
        lambda: v2.RandomResizedCrop(size(), interpolation=rng.choice(how)),
        lambda: v2.RandomHorizontalFlip(),
        lambda: v2.RandomVerticalFlip(),
        lambda: v2.Pad([rng.randint(0, 9) for _ in range(rng.choice([1, 2, 4]))], rng.randint(0, 9)),
        lambda: v2.RandomCrop(
            size(), rng.choice([None, 4, (3, 70)]), True, {tv_tensors.Mask: 7, "others": 99}
        ),
    ]
    last = [v2.RandomCrop((5, 7)), v2.RandomHorizontalFlip(), v2.RandomHorizontalFlip(1.0)]
    return [*(rng.choice(makers)() for _ in range(rng.randint(0, 3))), rng.choice(last)]


def check(shards, folder, transform, oracle, batch_size=16, **options):
    seen = 0
    for batch in sk.WebLoader(
        shards, batch_size, transform=transform, num_workers=0, **{"seed": 0} | options
    ):
        for image, name in zip(batch["image"], batch["filename"], strict=True):
            expected = finished(oracle(as_pillow(folder / name), seen))
            assert_identical(image, expected.as_subclass(torch.Tensor), name)
            seen += 1
    assert seen == len(sk.Dataset(shards))


@pytest.mark.parametrize("seed", range(50))
def test_any_run_of_decoder_steps_is_exact(shards, folder, seed):
    steps, first = random_steps(random.Random(seed)), v2.Identity() if seed % 3 else v2.ToImage()
    transform = v2.Compose([first, *steps])
    check(shards, folder, transform, lambda image, n: replay(steps, first(image), n), batch_size=1)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_a_crop_that_pads_is_exact_in_every_mode(shards, folder, mode):
    steps = [
        v2.RandomCrop(60, 9, fill=(1, 2, 3) if mode == "constant" else 0, padding_mode=mode),
        v2.RandomVerticalFlip(),
    ]
    assert "worker: -" in str(sk.WebLoader(shards, transform=steps))
    check(shards, folder, steps, lambda image, n: replay(steps, image, n))


@pytest.mark.parametrize("encoding", ["keep", "raw"])
def test_real_photos_are_exact_and_labelled_as_imagefolder_does(shared, tmp_path, encoding):
    sk.write(shared / "photos", tmp_path / "s", encoding=encoding, workers=0)
    for steps in (
        [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()],
        [v2.Resize(256), v2.CenterCrop(224)],
    ):
        check(tmp_path / "s", shared / "photos", v2.Compose(steps), lambda x, n, s=steps: replay(s, x, n))
    reference = ImageFolder(shared / "photos")
    loader = sk.WebLoader(tmp_path / "s", 50, fields=("filename", "label"), num_workers=0)
    got = {
        str(shared / "photos" / n): label for ns, labels in loader for n, label in zip(ns, labels.tolist())
    }
    assert got == dict(reference.samples) and loader.classes == reference.classes


UNCOVERED = {
    "nearest": [v2.Resize((40, 50), InterpolationMode.NEAREST)],
    "no antialias": [v2.Resize((40, 50), antialias=False)],
    "padding": [v2.Resize((20, 20)), v2.RandomInvert(0), v2.RandomCrop(28, padding=4, fill=9)],
    "colour first": [v2.RandomInvert(1.0), v2.Resize((40, 50))],
    "nested": [v2.Compose([v2.ToImage(), v2.Resize((40, 50))]), v2.RandomApply([v2.Grayscale(3)], 1.0)],
    "function": [v2.Resize((40, 50)), v2.ToImage(), lambda image: image.flip(0), v2.Lambda(lambda x: x // 2)],
}


@pytest.mark.filterwarnings("ignore:Anti-alias option is always applied")
@pytest.mark.parametrize("name", UNCOVERED)
def test_what_the_decoder_does_not_cover_is_torchvisions_too(shards, folder, name):
    transform = v2.Compose(UNCOVERED[name])
    check(shards, folder, transform, lambda image, _: transform(image))


def test_sixteen_bits_load_on_request_and_are_scaled_otherwise(tmp_path):
    values = np.random.default_rng(0).integers(0, 65536, (20, 30), np.uint16)
    (tmp_path / "in").mkdir()
    Image.fromarray(values).save(tmp_path / "in" / "a.png")
    sk.write(tmp_path / "in", tmp_path / "s")

    def load(**options):
        return next(iter(sk.WebLoader(tmp_path / "s", num_workers=0, **options)))["image"][0]

    assert np.array_equal(load(mode="I;16").numpy()[0], values)
    assert np.array_equal(load().numpy()[2], np.rint(values / 257))
    expected = F.resize(torch.from_numpy(values / 65535)[None].float(), [10, 10])
    scaled = load(mode="I;16", transform=v2.Compose([v2.Resize((10, 10)), SCALE]))
    torch.testing.assert_close(scaled, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("through_a_step", [False, True])
def test_sixteen_bit_steps_get_a_uint16_tensor_that_totensor_scales(tmp_path, through_a_step):
    values, seen = np.random.default_rng(0).integers(0, 65536, (20, 30), np.uint16), []
    (tmp_path / "in").mkdir()
    Image.fromarray(values).save(tmp_path / "in" / "a.png")
    sk.write(tmp_path / "in", tmp_path / "s")
    steps = [*[lambda image: seen.append(image) or image] * through_a_step, classic.ToTensor()]
    [batch] = sk.WebLoader(tmp_path / "s", mode="I;16", transform=classic.Compose(steps), num_workers=0)
    assert [(x.dtype, x.shape) for x in seen] == [(torch.uint16, (1, 20, 30))] * through_a_step
    torch.testing.assert_close(
        batch["image"][0, 0], torch.from_numpy(values / 65535).float(), atol=1e-7, rtol=0
    )


@pytest.mark.parametrize("size", [(375, 500), (100, 900)])
def test_crops_follow_torchvisions_distribution(size):
    count, step = 4000, v2.RandomResizedCrop(8)
    torch.manual_seed(0)
    theirs = np.array([list(step.make_params([torch.empty(3, *size)]).values()) for _ in range(count)])
    steps = split(step, annotated=False, wide=False).decoder
    draws = uniforms(hashes(0, 0, "sample", np.arange(count)), 22).tolist()
    ours = np.array([crops.fold(steps, *size, row)[0][:4] for row in draws])
    for a, b in zip(ours.T, theirs.T):  # Kolmogorov-Smirnov, at about one chance in 10,000.
        points = np.union1d(a, b)
        gap = np.abs(np.sort(a).searchsorted(points, "right") - np.sort(b).searchsorted(points, "right"))
        assert gap.max() / count < 0.05


def test_randomcrop_reaches_every_position_and_a_flip_keeps_its_odds():
    steps = [crops.RandomCrop((8, 8)), crops.HorizontalFlip(0.25)]
    draws = uniforms(hashes(0, 0, "sample", np.arange(4000)), 3).tolist()
    views = [crops.fold(steps, 10, 11, row)[0] for row in draws]
    assert {view[:2] for view in views} == {(top, left) for top in range(3) for left in range(4)}
    assert np.mean([view.mirror_before for view in views]) == pytest.approx(0.25, abs=0.03)


def test_without_the_c_resize_pixels_are_the_same(shards, monkeypatch):
    def epoch():
        transform = v2.Compose([v2.RandomResizedCrop(40), v2.RandomHorizontalFlip(), v2.CenterCrop(30)])
        return list(sk.WebLoader(shards, COUNT, transform=transform, seed=0, num_workers=0))

    fast = epoch()
    internals.distrust_native_resize(monkeypatch)
    assert same(fast, epoch())


@pytest.mark.parametrize("maker", ["torchvision", "timm"])
def test_a_models_own_preset_takes_the_fast_path(shards, folder, maker):
    from timm.data import create_transform
    from torchvision.models import ResNet18_Weights

    preset = ResNet18_Weights.DEFAULT.transforms() if maker == "torchvision" else create_transform(224)
    loader = sk.WebLoader(shards, 4, transform=preset, num_workers=0)
    assert "decoder: Resize(256), CenterCrop(224x224)" in str(loader) and "worker: -" in str(loader)
    batch = next(iter(loader))
    expected = torch.stack([preset(Image.open(folder / name)) for name in batch["filename"]])
    torch.testing.assert_close(batch["image"], expected, atol=0, rtol=0)


def test_a_batch_of_large_jpegs_is_spliced_a_few_at_a_time(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (1000, 1000, 3), np.uint8)
    Image.fromarray(noise).save(photo := tmp_path / "noise.jpg", quality=95, subsampling=0)
    sk.write([{"image": photo}] * 40, tmp_path / "shards")
    steps = [v2.CenterCrop(900), v2.Resize(32)]
    with sk.WebLoader(tmp_path / "shards", 40, fields=("image",), transform=steps, num_workers=0) as loader:
        tracemalloc.start()
        try:
            ((images,),) = loader
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert torch.equal(images, finished(v2.Compose(steps)(as_pillow(photo))).expand(40, -1, -1, -1))
    assert peak < 40 * photo.stat().st_size / 3


def test_a_whole_image_is_let_go_once_the_workers_steps_have_shrunk_it(tmp_path):
    Image.new("RGB", (1000, 1000), "teal").save(photo := tmp_path / "flat.jpg")
    sk.write([{"image": photo}] * 40, tmp_path / "shards")
    steps = [v2.RandomInvert(), v2.Resize(32)]
    with sk.WebLoader(tmp_path / "shards", 40, fields=("image",), transform=steps, num_workers=0) as loader:
        tracemalloc.start()
        try:
            ((images,),) = loader
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert images.shape == (40, 3, 32, 32) and peak < 10 * 3_000_000
