"""Classes that do more than call the pipelines they hold, against what they give under ImageFolder."""

import contextlib
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision.transforms import v2

import shardkit as sk
from shardkit.errors import ShardkitWarning
from tests.transforms.test_recipes import CROP, NEAREST, V2_FLOATS, Views, assert_alike, both


class Guarded:
    """Does `change` to the image first, which passes by anything but a Pillow image."""

    def __init__(self, change):
        self.change, self.view = change, T.Compose([CROP, T.ToTensor()])

    def __call__(self, image):
        image = self.change(image)
        return self.view(image), self.view(image)


def turned(image):
    return image.transpose(Image.Transpose.ROTATE_180)


def tried(image):
    with contextlib.suppress(Exception):
        return turned(image)
    return image


class Shared:
    """Holds a step, and the list that it is in, both by themselves and in its pipeline."""

    def __init__(self, change):
        self.change, self.invert = change, v2.RandomInvert(0.0)
        self.steps = [self.invert, v2.RandomSolarize(99, 1.0)]
        self.view = v2.Compose([CROP, v2.Compose(self.steps), T.ToTensor()])

    def __call__(self, image):
        views = []
        for strong in False, True:
            self.change(self, strong)
            views.append(self.view(image))
        return views


class ReadsItself:
    def __init__(self):
        self.view = T.Compose([CROP, T.ToTensor(), T.Lambda(lambda image: image * self.gain)])
        self.gain = 1.0

    def __call__(self, image):
        self.draw()
        return self.view(image)

    def draw(self):
        self.gain = random.random()


class Apart:
    def __init__(self):
        self.resize, self.to_tensor = v2.Resize((37, 41), NEAREST), T.ToTensor()

    def __call__(self, image):
        return self.to_tensor(self.resize(image))


def reorder(owner, strong):
    owner.steps[:] = [v2.RandomInvert(1.0), v2.RandomSolarize(99, 1.0)][:: -1 if strong else 1]


CLASSES = {
    "hasattr": Guarded(lambda x: turned(x) if hasattr(x, "transpose") and hasattr(x, "mode") else x),
    "try": Guarded(tried),
    "a branch for small images": Guarded(
        lambda x: turned(x) if isinstance(x, Image.Image) and x.width < 300 else x
    ),
    "a shared step changes": Shared(lambda owner, strong: setattr(owner.invert, "p", float(strong))),
    "a shared list changes": Shared(reorder),
    "a lambda reads the class": ReadsItself(),
    "a resize apart from its ToTensor": Apart(),
}


@pytest.mark.parametrize("name", CLASSES)
def test_the_class_gives_imagefolders_result(shards, folder, name):
    assert_alike(*both(shards, folder, CLASSES[name])[:2])


def test_a_class_that_holds_one_object_twice_and_sets_nothing_is_still_fast(shards):
    views = Views(*[Views(T.Compose([CROP, T.ToTensor()]))] * 2)
    assert "crops in the decoder, converts on the batch" in str(sk.WebLoader(shards, 2, transform=views))


@pytest.mark.filterwarnings("error:draft")
def test_draft_reaches_the_resize_of_a_class(shards):
    views = Views(v2.Resize((8, 8)))
    exact, draft = (
        next(iter(sk.WebLoader(shards, 30, transform=views, draft=draft, num_workers=0)))["image"][0].float()
        for draft in (False, True)
    )
    assert 0 < (exact - draft).abs().mean() < 8


def test_a_class_behind_to_image_gets_a_tensor(shards, folder):
    transform = v2.Compose([v2.ToImage(), Views(*[v2.Compose([v2.RandomCrop(20), *V2_FLOATS])] * 2)])
    assert_alike(*both(shards, folder, transform)[:2])


def test_a_class_takes_sixteen_bit_images(tmp_path):
    sk.write([{"image": np.full((40, 40), 13107, np.uint16)}] * 2, tmp_path / "deep")
    views = Views(*[v2.Compose([v2.RandomCrop(20), *V2_FLOATS[:2]])] * 2)
    (batch,) = sk.WebLoader(tmp_path / "deep", 2, transform=views, mode="I;16", num_workers=0)
    torch.testing.assert_close(batch["image"], [torch.full((2, 1, 20, 20), 0.2)] * 2)


def test_a_view_that_misses_the_conversion_is_named(shards):
    def part(sample):
        return {"image": sample["image"][0], "key": sample["image"][1]}

    transform = v2.Compose([Views(v2.RandomCrop(9), v2.RandomCrop(9)), *V2_FLOATS])
    with pytest.warns(ShardkitWarning, match='moved a view to "key"'):
        next(iter(sk.WebLoader(shards, 4, transform=transform, sample_transform=part, num_workers=0)))


def test_views_of_an_image_with_boxes_are_refused_with_the_fix(tmp_path):
    sk.write(
        [{"image": np.zeros((40, 40, 3), np.uint8), "boxes": [[1, 2, 9, 8]]}],
        tmp_path / "s",
        box_format="xyxy",
    )
    loader = sk.WebLoader(tmp_path / "s", transform=Views(v2.RandomCrop(9), v2.RandomCrop(9)), num_workers=0)
    with pytest.raises(
        sk.ShardkitError, match=r"Views returns several values.*without them: fields="
    ) as error:
        list(loader)
    assert "ToImage" not in str(error.value)
