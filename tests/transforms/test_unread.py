"""Instance masks are drawn only for objects that are left, and only if something reads them."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torchvision.transforms import v2

import shardkit as sk
from shardkit.fields.move import MovedRuns
from tests.transforms.test_annotations import scenes  # noqa: F401

TRANSFORMS = {
    "decoder": v2.RandomCrop(40),
    "worker": v2.Compose([v2.RandomCrop(50), v2.RandomZoomOut(), v2.RandomRotation(30), v2.RandomCrop(40)]),
}
READS = {
    "index": lambda sample: sample["masks"],
    "get": lambda sample: sample.get("masks"),
    "pop": lambda sample: sample.copy().pop("masks"),
    "items": lambda sample: dict(sample.items())["masks"],
    "values": lambda sample: list(sample.values())[list(sample).index("masks")],
    "unpacking": lambda sample: {**sample}["masks"],
    "union": lambda sample: (sample | {})["masks"],
    "deepcopy": lambda sample: copy.deepcopy(sample)["masks"],
    "pytree": lambda sample: [leaf for leaf in tree_leaves(sample) if getattr(leaf, "ndim", 0) == 3][1],
}


@pytest.fixture
def drawn(monkeypatch):
    """How many masks each drawing took."""
    counts, render = [], MovedRuns.render
    monkeypatch.setattr(
        MovedRuns, "render", lambda self, *out: counts.append(len(self)) or render(self, *out)
    )
    return counts


def column(data, name, *others, **options):
    loader = sk.WebLoader(data, 5, fields=(name, *others), num_workers=0, **options)
    return [value for batch in loader for value in batch[0]]


def test_masks_of_boxes_that_were_cropped_away_are_not_drawn(scenes, drawn):  # noqa: F811
    kept = sum(map(len, column(scenes, "masks", transform=v2.RandomCrop(20))))
    assert 0 < sum(drawn) == kept < sum(map(len, column(scenes, "boxes")))


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_masks_that_sample_transform_leaves_alone_are_not_drawn(scenes, drawn, transform):  # noqa: F811
    def count(sample):
        sample["count"] = len(sample["boxes"]) * ("masks" in sample)
        return sample

    counts = column(scenes, "count", transform=transform, sample_transform=count)
    assert not drawn
    assert counts == column(scenes, "count", "masks", transform=transform, sample_transform=count)
    assert drawn


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_masks_that_it_reads_late_are_the_same_and_disturb_no_draw(scenes, transform, read):  # noqa: F811
    def late(sample):
        before = torch.rand(1).item()
        sample["boxes"] *= 0
        masks = read(sample) if sample["filename"] >= "3" else torch.zeros(0)
        return {"seen": [before, masks.tolist(), torch.rand(1).item()], "masks": None}

    options = {"transform": transform, "sample_transform": late}
    seen = column(scenes, "seen", **options)
    assert seen == column(scenes, "seen", "masks", **options)
    assert any(masks for _, masks, _ in seen)
