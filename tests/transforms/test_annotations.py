"""Boxes and masks stay on their objects."""

import random

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision
from torchvision import transforms as classic
from torchvision import tv_tensors
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

import shardkit as sk
from tests.transforms.test_pixels import random_steps, replay


def scene(number):
    """Up to three rectangles, each in its own channel, so that the pixels say where an object is."""
    rng = random.Random(number)
    height, width = rng.randint(60, 100), rng.randint(60, 100)
    image, boxes = np.zeros((height, width, 3), np.uint8), []
    for channel in range(number % 4):
        x, y = rng.randint(0, width - 20), rng.randint(0, height - 20)
        boxes.append([x, y, x + rng.randint(10, 20), y + rng.randint(10, 20)])
        image[y : boxes[-1][3], x : boxes[-1][2], channel] = 255
    masks = image.transpose(2, 0, 1)[: len(boxes)] // 255
    return {
        "image": image,
        "filename": f"{number}.png",
        "boxes": np.array(boxes, np.float32).reshape(-1, 4),
        "labels": list(range(len(boxes))),
        "masks": masks,
        "mask": (image // 255 @ [1, 2, 4]).astype(np.uint8),
        "area": [10.0 * channel for channel in range(len(boxes))],
    }


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    dest = tmp_path_factory.mktemp("scenes") / "data"
    sk.write(map(scene, range(24)), dest, classes=["red", "green", "blue"], encoding="png")
    return dest


def rows(data, **options):
    for batch in sk.WebLoader(data, 5, num_workers=0, **{"seed": 0} | options):
        yield from (dict(zip(batch, row)) for row in zip(*batch.values(), strict=True))


@pytest.mark.parametrize("seed", range(30))
def test_the_decoder_moves_boxes_and_masks_as_v2_does(scenes, seed):
    steps = random_steps(random.Random(seed))
    for position, row in enumerate(rows(scenes, transform=v2.Compose(steps))):
        source = scene(int(row["filename"].removesuffix(".png")))
        size = source["mask"].shape
        boxes = replay(
            steps, tv_tensors.BoundingBoxes(source["boxes"], format="XYXY", canvas_size=size), position
        )
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
        torch.testing.assert_close(row["boxes"], boxes[kept], atol=1e-3, rtol=0)
        assert row["labels"].tolist() == kept.nonzero().ravel().tolist()
        assert row["area"].tolist() == (10 * row["labels"]).tolist()
        assert torch.equal(row["masks"], replay(steps, tv_tensors.Mask(source["masks"]), position)[kept])
        assert torch.equal(row["mask"], replay(steps, tv_tensors.Mask(source["mask"]), position).long())


class Preset:
    def __init__(self, *steps):
        self.steps = v2.Compose(steps)

    def __call__(self, image):
        return self.steps(image)


class Wrapper:
    def __init__(self, *steps):
        self.pipeline = A.Compose(steps)

    def __call__(self, image):
        return self.pipeline(image=np.array(image))["image"]


WORKER_STEPS = {
    "classic turns": [
        classic.RandomApply([classic.RandomVerticalFlip(), classic.RandomRotation((90, 90), expand=True)]),
        classic.RandomCrop(40),
    ],
    "a user's class": [Preset(v2.RandomHorizontalFlip(), v2.RandomCrop(40)), Preset(v2.RandomVerticalFlip())],
    "Albumentations": [A.Compose([A.HorizontalFlip(), A.RandomCrop(40, 40), A.RandomRotate90()])],
    "Albumentations for boxes": [
        A.Compose([A.RandomCrop(40, 40), A.VerticalFlip()], A.BboxParams("yolo", label_fields=["names"]))
    ],
    "wrapped Albumentations": [
        Wrapper(A.HorizontalFlip(), A.RandomCrop(40, 40)),
        v2.ToImage(),
        v2.RandomVerticalFlip(),
    ],
    "classic behind a worker step": [
        classic.GaussianBlur(1),
        classic.RandomCrop(40),
        classic.RandomHorizontalFlip(),
    ],
    "containers": [
        classic.RandomApply([classic.RandomHorizontalFlip(1.0), lambda image: image.copy()]),
        v2.RandomChoice([v2.RandomVerticalFlip(1.0), v2.RandomRotation((90, 90), expand=True)]),
        v2.RandomCrop(40),
    ],
    "zoom and sanitize": [v2.RandomZoomOut(), v2.RandomCrop(55), v2.SanitizeBoundingBoxes(min_size=12)],
}


@pytest.mark.filterwarnings("error::shardkit.errors.ShardkitWarning")
@pytest.mark.parametrize("name", WORKER_STEPS)
def test_worker_steps_keep_everything_on_its_object(scenes, name):
    objects = 0
    for row in rows(scenes, transform=v2.Compose(WORKER_STEPS[name])):
        painted = (row["image"] > 127).to(torch.uint8)
        assert torch.equal(row["masks"], painted[row["labels"]])
        assert torch.equal(row["mask"], painted[0].long() + 2 * painted[1] + 4 * painted[2])
        assert row["area"].tolist() == (10 * row["labels"]).tolist()
        if len(row["boxes"]):
            torch.testing.assert_close(
                row["boxes"], masks_to_boxes(row["masks"]) + torch.tensor([0, 0, 1, 1])
            )
        objects += len(row["boxes"])
    assert 0 < objects < sum(number % 4 for number in range(24))


def test_images_are_a_list_until_a_step_fixes_the_size(scenes):
    for transform, stacked in ((None, False), (v2.Resize(32), False), (v2.Resize((32, 32)), True)):
        batch = next(iter(sk.WebLoader(scenes, 1, transform=transform, num_workers=0)))
        assert isinstance(batch["image"], torch.Tensor) == isinstance(batch["mask"], torch.Tensor) == stacked
        assert isinstance(batch["boxes"], list) and batch["mask"][0].dtype == torch.int64


def test_a_classic_elastic_step_is_refused_unless_the_image_comes_alone(scenes):
    step = v2.RandomApply([classic.ElasticTransform()], 1.0)
    with pytest.raises(sk.ShardkitError, match=r"ElasticTransform.*sample_transform"):
        next(rows(scenes, transform=step))
    assert next(iter(sk.WebLoader(scenes, transform=step, fields=("image",), num_workers=0)))


@pytest.mark.filterwarnings("error")
def test_a_step_that_only_converts_is_neither_refused_nor_named(scenes):
    steps = [lambda image: image.convert("RGB"), v2.ToImage(), lambda image: image.float() / 255]
    assert len(list(rows(scenes, transform=steps))) == 24


def test_a_sample_transform_that_changes_nothing_leaves_sanitized_samples_as_they_are(scenes):
    steps = [v2.RandomCrop(40), v2.ToDtype(torch.float32, scale=True), v2.SanitizeBoundingBoxes(min_size=9)]
    in_worker = rows(scenes, transform=steps, sample_transform=dict)
    for row, wanted in zip(rows(scenes, transform=steps), in_worker, strict=True):
        assert row.pop("filename") == wanted.pop("filename")
        torch.testing.assert_close(row, wanted)


def test_a_detection_transform_also_serves_the_images_alone(scenes):
    steps = [v2.RandomCrop(40), v2.SanitizeBoundingBoxes()]
    [(images,)] = sk.WebLoader(scenes, 24, fields=("image",), transform=steps, seed=0, num_workers=0)
    assert torch.equal(images, torch.stack([row["image"] for row in rows(scenes, transform=steps)]))


def test_target_goes_straight_into_a_detector(scenes):
    scale = v2.ToDtype(torch.float32, scale=True)
    images, targets = next(
        iter(sk.WebLoader(scenes, 4, fields=("image", "target"), transform=scale, num_workers=1))
    )
    assert all(t["labels"].tolist() == list(range(1, len(t["boxes"]) + 1)) for t in targets)
    detection = torchvision.models.detection
    backbone = torch.nn.Conv2d(3, 8, 4, 4)
    backbone.out_channels = 8
    anchors = detection.rpn.AnchorGenerator(((16,),), ((1.0,),))
    model = detection.MaskRCNN(
        backbone, 4, min_size=64, max_size=96, rpn_anchor_generator=anchors, box_batch_size_per_image=8
    )
    assert all(loss.isfinite() for loss in model(images, targets).values())


def test_mask_goes_straight_into_cross_entropy(scenes):
    transform = v2.Compose([v2.RandomCrop(48), v2.ToDtype(torch.float32, scale=True)])
    images, masks = next(
        iter(sk.WebLoader(scenes, 4, fields=("image", "mask"), transform=transform, num_workers=0))
    )
    assert torch.nn.functional.cross_entropy(torch.nn.Conv2d(3, 8, 1)(images), masks).isfinite()


def test_sample_transform_may_give_boxes_another_format(scenes):
    def relative(sample):
        return {**sample, "boxes": torchvision.ops.box_convert(sample["boxes"], "xyxy", "cxcywh") / 40}

    options = {"transform": v2.RandomCrop(40)}
    for row, plain in zip(
        rows(scenes, sample_transform=relative, **options), rows(scenes, **options), strict=True
    ):
        assert torch.equal(row["boxes"], relative(plain)["boxes"]) and torch.equal(
            row["labels"], plain["labels"]
        )
