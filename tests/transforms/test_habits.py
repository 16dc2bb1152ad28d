"""Habits of real training code that depend on the form of the image, or on where a step is kept."""

import collections
import types

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from cv2 import randu
from torchvision import transforms as T
from torchvision.transforms import functional as F
from torchvision.transforms import v2

import shardkit as sk
from tests.transforms.test_recipes import CROP, FLOATS, NEAREST, assert_alike, blur, both


class Holder:
    def __init__(self, call, **held):
        vars(self).update(held, call=call)

    def __call__(self, image):
        return self.call(self, image)


def erase_a_copy(self, image):
    copy = self.to_tensor(image)
    copy[:, :20] = 0
    return copy, self.to_tensor(image)


def shrink(image):
    return F.resize(image, [31, 33], NEAREST)


FOR_PILLOW = {
    "a nearest functional": [shrink, *FLOATS],
    "a nearest functional in a container": [T.RandomApply([shrink], 1.0), v2.ToImage()],
    "a nearest functional in a class": [Holder(lambda self, x: self.end(shrink(x)), end=T.ToTensor())],
    "two images for one v2 step": [Holder(lambda self, x: self.crop(x, x), crop=v2.RandomCrop(20))],
    "a change to a copy": [Holder(erase_a_copy, to_tensor=T.PILToTensor())],
    "a tensor of the class's own": [
        Holder(lambda self, x: self.resize(F.pil_to_tensor(x)), resize=T.Resize((31, 33), NEAREST))
    ],
    "a dict between steps": [lambda x: {"img": x, "n": 1}, lambda d: np.array(d["img"]), T.ToTensor()],
    "a label between steps": [lambda x: (x, 1), lambda pair: blur(pair[0]), T.ToTensor()],
    "the length of a pipeline": [
        Holder(lambda self, x: (self.steps(x), len(self.steps)), steps=torch.nn.Sequential(CROP))
    ],
    "the truth of a pipeline": [
        Holder(lambda self, x: self.end(x) if self.end else x, end=T.Compose(FLOATS))
    ],
}


@pytest.mark.parametrize("name", FOR_PILLOW)
def test_a_habit_gives_imagefolders_result(shards, folder, name):
    got, wanted, _ = both(shards, folder, T.Compose([CROP, *FOR_PILLOW[name]]), batch_size=6)
    assert_alike(got, wanted)


@pytest.fixture
def square(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    sk.write([{"image": pixels, "weights": np.ones(3, np.float32)}] * 4, tmp_path / "square")
    return tmp_path / "square"


def first_batch(shards, **options):
    return next(iter(sk.WebLoader(shards, 4, num_workers=0, **{"seed": 0} | options)))


def noise():
    return A.Compose([A.GaussNoise(p=1)], seed=1)


class Slots:
    __slots__ = ("pipeline",)

    def __init__(self):
        self.pipeline = noise()

    def __call__(self, image):
        return self.pipeline(image=np.array(image))["image"]


settings = types.ModuleType("settings")
settings.pipeline = noise()
HIDDEN = {
    "slots": Slots(),
    "a module": lambda x: settings.pipeline(image=np.array(x))["image"],
    "an ordered dict": Holder(lambda self, x: self.steps["a"](x), steps=collections.OrderedDict(a=Slots())),
    "a container in a closure": (lambda steps: lambda x: steps(x))(T.RandomApply([Slots()], 1.0)),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_albumentations_follows_the_seed_wherever_it_is_kept(square, name):
    one, again, other = (first_batch(square, transform=HIDDEN[name], seed=s)["image"] for s in (0, 0, 1))
    assert torch.equal(one, again) and not torch.equal(one, other)


@pytest.mark.parametrize(
    "step",
    [lambda x: cv2.randn(np.zeros(9), 0, 1), lambda x: randu(np.zeros(9), 0, 1)],
    ids=["an attribute", "an imported name"],
)
def test_opencvs_generator_follows_the_seed_and_the_sample(square, step):
    one, again, other = (first_batch(square, transform=step, seed=s)["image"] for s in (0, 0, 1))
    assert torch.equal(one, again) and len(torch.cat([one, other]).unique(dim=0)) == 8


def test_opencvs_generator_is_left_alone_if_no_step_draws_from_it(square):
    cv2.setRNGSeed(5)
    wanted = cv2.randn(np.zeros(9), 0, 1)
    cv2.setRNGSeed(5)
    first_batch(
        square, transform=[lambda x: cv2.flip(np.array(x), 1), T.ToTensor(), lambda x: x * torch.rand(1)]
    )
    assert np.array_equal(cv2.randn(np.zeros(9), 0, 1), wanted)


def test_a_rename_that_changes_a_field_in_place_changes_it_once(square):
    def rename(sample):
        sample["weights"] *= 2
        return {"pixel_values": sample["image"].flip(-1), "weights": sample["weights"]}

    batch = first_batch(square, transform=T.ToTensor(), sample_transform=rename)
    assert all(weights.tolist() == [2, 2, 2] for weights in batch["weights"])


def test_every_view_that_a_rename_makes_is_converted(square):
    def rename(sample):
        return {"left": sample["image"], "right": sample["image"].flip(-1)}

    batch = first_batch(square, transform=T.Compose(FLOATS), sample_transform=rename)
    assert batch["left"].dtype == torch.float32
    torch.testing.assert_close(batch["right"], batch["left"].flip(-1))
