"""A pair gets what its image gets."""

import random

import albumentations as A
import numpy as np
import pytest
import torch
from torchvision import transforms as classic
from torchvision import tv_tensors
from torchvision.transforms import v2

import shardkit as sk
from tests.transforms.oracle import finished
from tests.transforms.test_annotations import rows
from tests.transforms.test_pixels import random_steps, replay

SAME = ("image", "copy", "depth")
LARGER = ("image", "double", "double_depth")


def scene(number):
    """Smooth, so that a pair of twice the size still matches after a resize."""
    rng = np.random.default_rng(number)
    height, width = rng.integers(60, 90, 2)
    coarse = torch.from_numpy(rng.integers(0, 256, (3, 6, 6), np.uint8))
    image = v2.functional.resize(coarse, [int(height), int(width)]).permute(1, 2, 0).numpy()
    double = image.repeat(2, 0).repeat(2, 1)
    depths = {"depth": image[:, :, 0] * np.uint16(257), "double_depth": double[:, :, 0] * np.uint16(257)}
    return {"image": image, "copy": image, "double": double, **depths}


@pytest.fixture(scope="module", params=["png", "jpeg"])
def scenes(tmp_path_factory, request):
    dest = tmp_path_factory.mktemp("pairs") / "data"
    pairs = {name: name for name in (*SAME[1:], *LARGER[1:])}
    sk.write(map(scene, range(6)), dest, pairs=pairs, encoding=request.param)
    return dest


def samples(data, fields, **options):
    for batch in sk.WebLoader(data, 1, fields=fields, num_workers=0, **{"seed": 0} | options):
        yield [value[0] for value in batch]


def assert_twice(image, double):
    halved = torch.nn.functional.avg_pool2d(double.float(), 2)
    assert halved.shape == image.shape
    assert (halved - image).abs().mean() < 0.03 * (1 if image.is_floating_point() else 255)


@pytest.mark.parametrize("seed", range(20))
def test_the_decoder_treats_a_pair_as_v2_treats_an_image_or_a_mask(scenes, seed):
    steps, stored = random_steps(random.Random(seed)), sk.Dataset(scenes)
    for at, (image, copy, depth, double) in enumerate(samples(scenes, (*SAME, "double"), transform=steps)):
        assert torch.equal(copy, image)
        assert torch.equal(copy, finished(replay(steps, v2.functional.to_pil_image(stored[at]["copy"]), at)))
        assert torch.equal(depth, replay(steps, tv_tensors.Mask(stored[at]["depth"]), at))
        assert_twice(image, double)


class Holder:
    def __init__(self, *steps):
        self.pipeline = v2.Compose(steps)

    def __call__(self, image):
        return self.pipeline(image)


class AlbumentationsHolder:
    def __init__(self, *steps):
        self.pipeline = A.Compose(list(steps))

    def __call__(self, image):
        return self.pipeline(image=np.array(image))["image"]


FLIPS, FLOAT = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()], v2.ToDtype(torch.float32, scale=True)
STAYS = v2.RandomGrayscale(0)  # The steps after it run in the worker.
FOR_ANY_SIZE = {
    "crops": {
        "transform": [STAYS, v2.RandomCrop(70, 3, True, 50), *FLIPS, v2.CenterCrop((41, 75)), v2.Pad(2)]
    },
    "resizes": {"transform": [STAYS, v2.RandomResizedCrop(50), v2.RandomResize(40, 60), FLOAT]},
    "colours": {"transform": [v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.RandomInvert(), v2.RandomRotation(40)]},
    "containers": {
        "transform": v2.RandomOrder([v2.RandomApply(FLIPS), v2.RandomChoice([v2.RandomCrop(30), v2.Pad(3)])])
    },
    "classic": {"transform": [classic.Resize(50, 0), classic.RandomRotation(30, 3), classic.ToTensor()]},
    "a class": {"transform": Holder(v2.RandomCrop(40), *FLIPS, FLOAT)},
    "augment": {"augment": sk.Augment(crop=(30, 41), flip=0.5, brightness=0.4, saturation=0.4)},
    "a mirror on the device": {"transform": FLOAT, "augment": sk.Augment(flip=0.5)},
    "sample_transform": {"transform": [v2.RandomCrop(40), FLOAT], "sample_transform": dict},
}
FOR_ONE_SIZE = {
    "warps": {"transform": [v2.RandomAffine(20, (0.1, 0.1)), v2.RandomPerspective(), v2.RandomZoomOut()]},
    "erasing": {"transform": [FLOAT, v2.Normalize([0.5], [0.2]), v2.RandomErasing(1)]},
    "albumentations": {
        "transform": A.Compose([A.RandomCrop(40, 40), A.D4(), A.ColorJitter(), A.Normalize()])
    },
    "albumentations in a class": {
        "transform": [AlbumentationsHolder(A.RandomCrop(40, 50), A.HorizontalFlip()), v2.ToImage()]
    },
}


@pytest.mark.parametrize("path", [*FOR_ANY_SIZE, *FOR_ONE_SIZE])
def test_a_copy_of_the_image_comes_out_as_the_image_does(scenes, path):
    for image, copy, depth in samples(scenes, SAME, **(FOR_ANY_SIZE | FOR_ONE_SIZE)[path]):
        assert torch.equal(copy, image)
        assert (depth.dtype, depth.shape) == (torch.int32, image.shape[1:])
        assert not (depth % 257)[depth > 255].any()  # No values were blended, and none scaled.
        if path in ("containers", "warps", "a class", "albumentations in a class", "a mirror on the device"):
            assert (depth / 257 - image[0] * (255 if image.is_floating_point() else 1)).abs().mean() < 6


@pytest.mark.parametrize("path", FOR_ANY_SIZE)
def test_a_larger_pair_keeps_its_multiple_and_its_place(scenes, path):
    plain = samples(scenes, SAME, **FOR_ANY_SIZE[path])
    for image, double, double_depth in samples(scenes, LARGER, **FOR_ANY_SIZE[path]):
        alone, _, depth = next(plain)
        assert torch.equal(image, alone)
        assert_twice(image, double)
        assert_twice(depth[None] / 65535, double_depth[None] / 65535)


def test_pairs_are_stacked_by_workers_and_load_without_their_image(scenes):
    options = {"transform": [v2.RandomCrop(32), FLOAT], "seed": 0, "num_workers": 1}
    with sk.WebLoader(scenes, 4, **options) as loader:
        batch = next(iter(loader))
    assert (batch["double"].shape, batch["double"].dtype) == ((4, 3, 64, 64), torch.float32)
    assert batch["double"].is_contiguous(memory_format=torch.channels_last)
    assert batch["double_depth"].shape == (4, 64, 64)
    (alone,) = next(iter(sk.WebLoader(scenes, 4, fields=("double",), **options | {"num_workers": 0})))
    assert torch.equal(alone, batch["double"])


def test_a_pair_that_sample_transform_renames_is_still_converted(scenes):
    def renamed(sample):
        return {"x": sample["image"], "y": sample["copy"]}

    for row in rows(scenes, transform=[v2.CenterCrop(20), FLOAT], sample_transform=renamed):
        assert row["y"].dtype == torch.float32 and torch.equal(row["x"], row["y"])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (v2.RandomAffine(9), 'RandomAffine failed .*the pair "double", which is 2 times as large'),
        (A.HorizontalFlip(), 'the pair "double" is not of its image\'s size'),
    ],
)
def test_a_step_that_cannot_move_a_pair_is_refused(scenes, step, message):
    with pytest.raises(sk.ShardkitError, match=message):
        list(samples(scenes, LARGER, transform=step))
