"""Transforms that run under ImageFolder, against what they give there from the same random state."""

import collections
import random

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps
from timm.data import create_transform
from torch.utils.data import default_collate
from torchvision import transforms as T
from torchvision.transforms import InterpolationMode, v2

import shardkit as sk
from shardkit.device.generators import seed_all
from shardkit.draws import hashes
from shardkit.nested import leaves, map_leaves
from tests.loader.conftest import as_pillow
from tests.pictures import assert_only_ties_differ

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
FLOATS = [T.ToTensor(), T.Normalize(MEAN, STD)]
V2_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
CROP = T.CenterCrop((48, 56))  # It draws nothing and is exact, so the steps after it see what they would.
BICUBIC, NEAREST = InterpolationMode.BICUBIC, InterpolationMode.NEAREST
Pair = collections.namedtuple("Pair", "weak strong")


def both(shards, folder, transform, *, batch_size=30, **options):
    """The loader's first batch, and the batch that a DataLoader would make of the same files."""
    loader = sk.WebLoader(shards, batch_size, transform=transform, **{"seed": 0, "num_workers": 0} | options)
    with loader:
        batch = next(iter(loader))
    samples = []
    for name, seed in zip(batch["filename"], hashes(0, 0, "sample", range(batch_size)).tolist()):
        seed_all(seed)
        result = transform(as_pillow(folder / name))
        samples.append(map_leaves(lambda x: T.PILToTensor()(x) if isinstance(x, Image.Image) else x, result))
    return batch["image"], default_collate(samples), str(loader)


def layout(batch):
    return map_leaves(lambda x: f"{x.dtype} {tuple(x.shape)}" if torch.is_tensor(x) else x, batch)


def assert_alike(got, wanted):
    assert layout(got) == layout(wanted)
    for ours, theirs in zip(leaves(got), leaves(wanted), strict=True):
        if torch.is_tensor(ours):
            torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def blur(image):
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2))) if random.random() < 0.5 else image


def rarely_solarize(image):
    return ImageOps.solarize(image) if 0.3 < random.random() < 0.31 else image


def to_tensor_if_needed(image):
    return image if torch.is_tensor(image) else T.functional.to_tensor(image)


class Cutout:
    def __call__(self, image):
        pixels, top = np.array(image), np.random.randint(30)
        pixels[top : top + 9, 5:20] = 0
        return Image.fromarray(pixels)


FOR_PILLOW = {
    "a filter": [blur, *FLOATS],
    "two filters and a flip": [blur, Cutout(), T.RandomVerticalFlip(), blur, *FLOATS],
    "np.array": [lambda image: torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255],
    "np.array in two steps": [np.array, lambda array: torch.from_numpy(array).permute(2, 0, 1)],
    "a tensor in two steps": [lambda image: torch.tensor(np.array(image)), lambda x: x.permute(2, 0, 1)],
    "an array for ToTensor": [lambda image: np.array(image)[::-1].copy(), *FLOATS],
    "channels first": [lambda image: np.array(image).transpose(2, 0, 1) / 255],
    "flattened": [lambda image: np.array(image).reshape(-1)],
    "a view of ToTensor's": [T.ToTensor(), T.Lambda(lambda x: x.view(-1))],
    "a test for a tensor": [to_tensor_if_needed],
    "convert": [T.Lambda(lambda image: image.convert("L")), T.ToTensor()],
    "in a container": [T.RandomApply([blur, Cutout()]), T.ToTensor()],
    "nearest": [T.Resize((31, 33), NEAREST), T.ToTensor()],
    "nearest in v2": [v2.Resize((31, 33), NEAREST), *V2_FLOATS],
    "no antialias behind a step": [T.RandomInvert(), T.Resize((21, 23), antialias=False), T.ToTensor()],
    "lanczos": [T.Resize((31, 33), InterpolationMode.BOX), T.ToTensor()],
    "a bicubic rotation": [T.RandomRotation(30, BICUBIC), T.ToTensor()],
    "a bicubic policy": [v2.TrivialAugmentWide(interpolation=BICUBIC), *V2_FLOATS],
    "a colour to pad with": [T.Pad(2, fill=(124, 116, 104)), T.ToTensor()],
    "five crops": [v2.FiveCrop(20), *V2_FLOATS],
    "erasing": [*FLOATS, T.RandomErasing(0.7, value="random"), T.RandomErasing(value=(1, 2, 3))],
    "an image and a mask": [lambda image: (T.ToTensor()(image), np.random.rand(14, 14) > 0.5, 3, 0.5, "a")],
    "a dict": [lambda image: {"x": T.ToTensor()(image), "more": [np.arange(5), {"flag": True}]}],
    "a named tuple": [lambda image: Pair(image, blur(image))],
}


@pytest.mark.parametrize("name", FOR_PILLOW)
def test_a_transform_gives_what_it_gives_under_imagefolder(shards, folder, name):
    got, wanted, _ = both(shards, folder, T.Compose([CROP, *FOR_PILLOW[name]]))
    if name == "an image and a mask":
        wanted[-1] = list(wanted[-1])
    assert_alike(
        got,
        wanted,
    )


def test_a_rare_branch_is_taken_as_often_as_ever(shards, folder):
    got, wanted, _ = both(shards, folder, T.Compose([CROP, *[rarely_solarize] * 4]), batch_size=61)
    assert_alike(got, wanted)
    assert not torch.equal(got, both(shards, folder, CROP, batch_size=61)[0])


def test_a_classic_resize_with_no_antialias_is_pillows_and_stays_in_the_decoder(shards, folder):
    got, wanted, shown = both(shards, folder, T.Resize((20, 20), antialias=False))
    assert "worker: -" in shown and torch.equal(got, wanted)


class Views:
    def __init__(self, *pipelines, join=list):
        self.pipelines, self.join = pipelines, join

    def __call__(self, image):
        return self.join([pipeline(image) for pipeline in self.pipelines])


class Preset(torch.nn.Module):
    def __init__(self, *steps):
        super().__init__()
        self.steps = v2.Compose(steps)

    def forward(self, image):
        return self.steps(image)


class SameCrop:
    """Seeds two calls alike, as code for pairs of images does."""

    def __init__(self):
        self.crop = v2.Compose([v2.RandomResizedCrop(30), v2.RandomHorizontalFlip()])

    def __call__(self, image):
        views, seed = [], random.getrandbits(20)
        for _ in range(2):
            torch.manual_seed(seed)
            views.append(self.crop(image))
        return views


class ChangesItsSize:
    def __init__(self):
        self.resize = v2.Resize((9, 9))

    def __call__(self, image):
        views = []
        for side in 20, 30:
            self.resize.size = (side, side)
            views.append(self.resize(image))
        return views


class Halves:
    def __init__(self):
        self.first, self.second = v2.Compose([v2.RandomCrop(30), *V2_FLOATS[:2]]), V2_FLOATS[2]

    def __call__(self, image):
        return self.second(self.first(image))


def simclr():
    colours = [v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8), v2.RandomGrayscale(0.2)]
    crops = [v2.RandomResizedCrop(40), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]
    return v2.Compose([*crops, *colours, *V2_FLOATS, v2.RandomErasing()])


def turned():
    return v2.Compose([v2.RandomCrop(20), v2.RandomRotation(20), *V2_FLOATS])


CLASSES = {
    "views of two sizes": Views(simclr(), turned(), simclr()),
    "one view twice": Views(simclr(), join=lambda views: views * 2),
    "stacked views": Views(simclr(), simclr(), join=torch.stack),
    "a module": Preset(v2.RandomCrop(70, 8), *V2_FLOATS),
    "two halves": Halves(),
    "one crop twice": SameCrop(),
    "a change between calls": ChangesItsSize(),
    "its own look at the image": Views(simclr(), lambda image: np.array(image)[:9, :9]),
}


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_that_holds_pipelines_gives_torchvisions_result(shards, folder, name):
    assert_alike(*both(shards, folder, CLASSES[name])[:2])


def test_classic_views_with_pillow_steps_in_workers(shards, folder):
    def view(side):
        return T.Compose([T.RandomResizedCrop(side, interpolation=BICUBIC), blur, rarely_solarize, *FLOATS])

    dino = Views(view(40), view(40), view(16), view(16))
    assert_alike(*both(shards, folder, dino, num_workers=2)[:2])


def test_a_step_that_fails_on_a_views_pixels_is_named(shards):
    rare = v2.RandomApply([v2.GaussianBlur(31)], 0.05)  # too large for the crop
    views = Views(*[v2.Compose([v2.RandomCrop(8), rare, *V2_FLOATS])] * 2)
    loader = sk.WebLoader(shards, 30, transform=views, num_workers=0)
    with pytest.raises(sk.ShardkitError, match="step Views failed with RuntimeError"):
        list(loader)


TIMM = {
    "rand": {
        "auto_augment": "rand-m9-mstd0.5-inc1",
        "interpolation": "bicubic",
        "re_prob": 0.5,
        "re_mode": "pixel",
    },
    "auto": {"auto_augment": "original", "re_prob": 0.9, "re_count": 3, "re_mode": "rand"},
    "augmix": {"auto_augment": "augmix-m5-w4-d2", "vflip": 0.5},
    "three": {"auto_augment": "3a", "grayscale_prob": 0.3, "gaussian_blur_prob": 0.3},
    "centred": {"train_crop_mode": "rkrc"},
    "anywhere": {"train_crop_mode": "rkrr", "color_jitter_prob": 0.5},
    "bytes": {"use_prefetcher": True},
    "squash": {"is_training": False, "crop_mode": "squash"},
    "border": {"is_training": False, "crop_mode": "border", "crop_border_pixels": 2},
}


@pytest.mark.parametrize("name", TIMM)
def test_timms_transforms(shards, folder, name):
    transform = create_transform(48, **{"is_training": True} | TIMM[name])
    got, wanted, _ = both(shards, folder, transform, batch_size=61)
    assert layout(got) == layout(wanted)
    scale = float(wanted.float().std())
    assert float(got.float().mean()) == pytest.approx(float(wanted.float().mean()), abs=0.2 * scale)
    assert float(got.float().std()) == pytest.approx(scale, rel=0.15)
    # Inside a class the crop takes torchvision's or timm's own draws, so each image can be compared.
    got, wanted, _ = both(shards, folder, Views(transform))
    if name == "three":  # Its blur is torch's, which may round a tie the other way.
        std, mean = (torch.tensor(values).view(3, 1, 1) for values in (STD, MEAN))
        assert_only_ties_differ([[((x * std + mean) * 255).round() for [x] in (got, wanted)]])
    else:
        assert_alike(got, wanted)


def test_timms_crop_goes_to_the_decoder_and_no_later_step_looks(shards):
    transform = create_transform(48, is_training=True, **TIMM["rand"])
    with sk.WebLoader(shards, 30, transform=transform, num_workers=0) as loader:
        next(iter(loader))
        assert "decoder: RandomResizedCropAndInterpolation, RandomHorizontalFlip" in str(loader)
        assert loader.report().looks == {}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_erasing_on_the_batch_writes_its_value_in_every_float_type(tmp_path, dtype, layout):
    sk.write([{"image": np.zeros((30, 40, 3), np.uint8)}] * 4, tmp_path / "black")
    value = (0.1, -2.3, 7.7)
    steps = [v2.ToDtype(dtype, scale=True), v2.RandomErasing(1, scale=(0.1, 0.2), value=value)]
    with sk.WebLoader(tmp_path / "black", 4, transform=steps, memory_format=layout, num_workers=0) as loader:
        images = next(iter(loader))["image"]
    erased = images[:, :1] != 0
    assert all(0.08 < share < 0.22 for share in erased.float().mean((1, 2, 3)))
    assert images.dtype == dtype and torch.equal(images, erased * torch.tensor(value).to(dtype).view(3, 1, 1))


SHARED_PIPELINE = A.Compose([A.RandomCrop(20, 20), A.GaussNoise(p=1)], seed=1)


class Wrapper:
    def __init__(self, pipeline):
        self.pipeline = pipeline

    def __call__(self, image):
        return self.pipeline(image=np.array(image))["image"]


def through_a_global(image):
    return SHARED_PIPELINE(image=np.array(image))["image"]


@pytest.mark.parametrize("transform", [SHARED_PIPELINE, Wrapper(SHARED_PIPELINE), through_a_global])
def test_albumentations_draws_by_seed_sample_epoch_and_rank(tmp_path, transform):
    sk.write([{"image": np.full((30, 30, 3), 128, np.uint8)}] * 8, tmp_path / "grey")

    def epochs(**options):
        with sk.WebLoader(
            tmp_path / "grey", 2, transform=transform, **{"seed": 0, "num_workers": 0} | options
        ) as loader:
            return torch.cat([batch["image"] for _ in range(2) for batch in loader])

    images = epochs()
    assert images.shape == ((16, 3, 20, 20) if transform is SHARED_PIPELINE else (16, 20, 20, 3))
    assert torch.equal(images, epochs(num_workers=2))
    everything = torch.cat([epochs(rank=0, world_size=2), epochs(rank=1, world_size=2), epochs(seed=1)])
    assert len(everything.unique(dim=0)) == 32


def test_a_bare_hugging_face_processor_gives_its_own_result(shards, folder):
    from transformers import ViTImageProcessor

    assert_alike(*both(shards, folder, ViTImageProcessor(size={"height": 32, "width": 40}))[:2])


@pytest.mark.parametrize("change", [lambda image: image, lambda image: image.flip(-1)], ids=["same", "new"])
@pytest.mark.parametrize("workers", [0, 1])
def test_the_closing_steps_survive_a_rename(shards, folder, change, workers):
    def rename(sample):
        return {"pixel_values": change(sample["image"]), "labels": sample["label"]}

    transform = T.Compose([CROP, *FLOATS])
    with sk.WebLoader(
        shards, 30, transform=transform, sample_transform=rename, num_workers=workers
    ) as loader:
        torch.testing.assert_close(
            next(iter(loader))["pixel_values"], change(both(shards, folder, transform)[1])
        )


def test_an_error_names_the_step_its_form_and_the_fix(shards):
    def shout(image):
        return image.upper()

    expected = (
        r"(?s)step RandomApply\(shout\) failed with AttributeError.*a Pillow image in mode RGB.*v2\.ToImage"
    )
    with pytest.raises(sk.ShardkitError, match=expected):
        next(iter(sk.WebLoader(shards, transform=T.RandomApply([shout], 1.0), num_workers=0)))


class WithTarget(torch.nn.Module):
    def forward(self, image, target):
        return image, target


ADVICE = {
    "a function of image and target": (
        [lambda image, target: (image, target)],
        "image alone.*sample_transform",
    ),
    "a module of image and target": ([T.RandomApply([WithTarget()], 1.0)], "image alone.*sample_transform"),
    "MixUp": (
        [v2.ToImage(), v2.RandomChoice([v2.MixUp(num_classes=3)])],
        "MixUp mixes a batch.*batch_transform",
    ),
    "Normalize first": (FLOATS[::-1], r"ToTensor\(\) or .* before Normalize"),
    "too few channels": ([T.Grayscale(), *FLOATS], r"tensor of shape \(1, 48, 56\)"),
    "Albumentations": ([A.RandomCrop(99, 99)], "Crop size .* exceeds"),
    "Albumentations on Pillow": ([lambda image: SHARED_PIPELINE(image=image)], "numpy array"),
}


@pytest.mark.parametrize("name", ADVICE)
def test_an_error_that_another_form_would_not_mend_advises_none(shards, name):
    steps, advice = ADVICE[name]
    with pytest.raises(sk.ShardkitError, match=advice) as caught:
        next(iter(sk.WebLoader(shards, transform=[CROP, *steps], num_workers=0)))
    assert "If it was written for" not in str(caught.value)


def test_the_report_names_the_slowest_step(shards, monkeypatch):
    now = [0.0]

    def slow(image):
        now[0] += 1
        return image

    monkeypatch.setattr("shardkit.transforms.run.perf_counter", lambda: now[0])
    list(loader := sk.WebLoader(shards, 8, transform=[CROP, blur, slow, T.RandomInvert()], num_workers=0))
    assert loader.report().slowest_step == "slow" and "workers is slow." in str(loader.report())
