"""A batch that is decoded in portions is the batch that one worker would make."""

import shutil
import warnings

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import shardkit as sk
from tests.loader import internals
from tests.loader.conftest import jpeg
from tests.loader.test_damage import contents, flip
from tests.loader.test_webloader import CROP, make

TO_FLOAT = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.2] * 3)]
CASES = {
    "crops": {},
    "labels alone": {"fields": ("label",)},
    "steps": {"transform": [v2.ColorJitter(0.5), v2.CenterCrop(20), *TO_FLOAT, v2.RandomErasing()]},
    "views": {"transform": [CROP, lambda image: {"views": [image, image], "number": 3}]},
    "new fields": {"sample_transform": lambda s: {**s, "corner": s["image"][:, :2, :2], "odd": [np.ones(2)]}},
    "augment": {"augment": sk.Augment(crop=16, flip=0.5, brightness=0.3)},
}


def assert_same(one, other):
    assert type(one) is type(other)
    if isinstance(one, dict):
        assert list(one) == list(other)
        one, other = list(one.values()), list(other.values())
    if isinstance(one, list | tuple):
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    elif isinstance(one, torch.Tensor):
        assert one.dtype == other.dtype and one.stride() == other.stride() and torch.equal(one, other)
    else:
        assert np.array_equal(one, other)


@pytest.mark.parametrize("case", CASES)
def test_batches_are_the_same(shards, monkeypatch, case):
    whole = list(make(shards, 16, **CASES[case]))
    joins = internals.cut_into_portions(monkeypatch, 12_000)
    assert_same(list(make(shards, 16, **CASES[case])), whole)
    assert len(joins) == 4


def test_workers_share_batches_over_epochs(shards, monkeypatch, tmp_path):
    whole = [list(loader) for loader in [make(shards, 16)] * 3]
    internals.cut_into_portions(monkeypatch, 12_000)
    made = internals.Batches(monkeypatch, tmp_path)
    with make(shards, 16, num_workers=2) as loader:
        assert_same([list(loader) for _ in whole], whole)
    assert sum(count > 1 for count in made.portions()) >= 12


@pytest.mark.parametrize("transform", [None, CROP])
def test_boxes_and_masks_are_the_same(dest, monkeypatch, transform):
    def sample(n):
        masks = np.random.default_rng(n).integers(0, 2, (2, 140, 140 + n), np.uint8)
        boxes = [[0, 0, 90, 90], [20, 30, 120, 130]]
        return {"image": jpeg(n, 140, 140 + n), "boxes": boxes, "masks": masks, "mask": masks[0]}

    sk.write(map(sample, range(6)), dest, box_format="xyxy")
    whole = list(make(dest, 6, transform=transform))
    joins = internals.cut_into_portions(monkeypatch, 12_000)
    assert_same(list(make(dest, 6, transform=transform)), whole)
    assert joins


def test_statistics_are_the_same(shards, monkeypatch):
    whole = sk.compute_stats(shards, num_workers=0)
    joins = internals.cut_into_portions(monkeypatch, 12_000)
    assert sk.compute_stats(shards, num_workers=0).std == whole.std and joins


def test_errors_and_skips_name_the_same_samples(shards, tmp_path, monkeypatch):
    data = shutil.copytree(shards, tmp_path / "data")
    for member, _ in contents(data / "shard-000001.tar")[2:4]:
        flip(data / "shard-000001.tar", member.offset_data + member.size // 2)
    (data / "shard-000002.tar").unlink()

    def outcome(**options):
        with warnings.catch_warnings(record=True, action="always") as warned:
            try:
                return list(make(data, 32, **options)), [str(warning.message) for warning in warned]
            except sk.ShardkitError as error:
                return str(error).partition("Traceback")[0]

    def fussy(sample):
        return {**sample, "inverse": 1 / (sample["label"] != 2)}

    skip = {"on_error": "skip"}
    cases = [
        {},
        skip,
        {**skip, "epoch_size": 150},
        {**skip, "transform": v2.Resize(30)},
        {**skip, "sample_transform": fussy},
    ]
    whole = [outcome(**case) for case in cases]
    assert [type(result) for result in whole] == [str, tuple, tuple, str, str]
    internals.cut_into_portions(monkeypatch, 12_000)
    assert_same([outcome(**case) for case in cases], whole)
