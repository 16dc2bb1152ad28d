"""`collate_fn`, against `DataLoader` over the same files."""

import dataclasses
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as T
from torchvision import tv_tensors

import shardkit as sk
from tests.loader import internals
from tests.loader.conftest import as_pillow
from tests.loader.test_webloader import make

TO_FLOAT = T.Compose([T.ToTensor(), T.Normalize([0.5] * 3, [0.2] * 3)])


@dataclasses.dataclass
class Padded:
    images: torch.Tensor
    padding: tv_tensors.Mask
    labels: list[int]


def pad(samples):
    images, labels = zip(*samples)
    out = torch.zeros(len(images), *np.max([image.shape for image in images], 0))
    padding = torch.ones(len(images), *out.shape[2:], dtype=torch.bool)
    for row, image in enumerate(images):
        out[row, :, : image.shape[1], : image.shape[2]] = image
        padding[row, : image.shape[1], : image.shape[2]] = False
    return Padded(out, tv_tensors.Mask(padding), list(labels))


@pytest.mark.parametrize("how", ["inline", "fork", "spawn", "portions"])
def test_padded_batches_are_dataloaders(folder, shards, how, start_method, monkeypatch):
    data = sk.Dataset(shards)
    rows = [(TO_FLOAT(as_pillow(folder / row["filename"])), row["label"]) for row in data]
    start_method("spawn" if how == "spawn" else "fork")
    joins = internals.cut_into_portions(monkeypatch, 20_000) if how == "portions" else [1]
    options = {
        "transform": TO_FLOAT,
        "fields": ("image", "label"),
        "num_workers": int(how in ("fork", "spawn")),
    }
    with sk.WebLoader(data, 16, collate_fn=pad, **options) as loader:
        for got, expected in zip(list(loader), DataLoader(rows, 16, collate_fn=pad), strict=True):
            assert (
                type(got) is Padded and type(got.padding) is tv_tensors.Mask and got.labels == expected.labels
            )
            assert torch.equal(got.images, expected.images) and got.images.is_contiguous()
            assert torch.equal(got.padding, expected.padding)
    assert joins


def test_samples_are_the_datasets_own_and_a_detectors_targets_are_the_batches(tmp_path):
    rows = [
        {
            "image": np.full((8 + n, 9, 3), n, np.uint8),
            "mask": np.full((8 + n, 9), n, np.uint8),
            "boxes": [[1, 1, 5, 5]] * n,
            "labels": [0] * n,
            "text": f"number {n}",
            "time": 1e9 + n / 2,
        }
        for n in range(4)
    ]
    sk.write(rows, tmp_path / "data", encoding="png", classes=["a"])
    data = sk.Dataset(tmp_path / "data")
    (samples,) = sk.WebLoader(data, 4, collate_fn=list, num_workers=0)
    for got, expected in zip(samples, data, strict=True):
        assert got.keys() == expected.keys()
        for name, value in expected.items():
            assert type(got[name]) is type(value), name
            assert np.array_equal(got[name], value) and getattr(got[name], "dtype", 0) == getattr(
                value, "dtype", 0
            )
    options = {"fields": ("image", "target", "index"), "num_workers": 0}
    (expected,), (got,) = (
        sk.WebLoader(data, 4, collate_fn=f, **options) for f in (None, lambda x: tuple(zip(*x)))
    )
    torch.testing.assert_close(
        [list(got[0]), list(got[1]), torch.tensor(got[2])], list(expected), rtol=0, atol=0
    )


def test_default_collate_gives_the_usual_batches_from_a_worker(shards):
    def collate(samples):
        return os.getpid(), default_collate(samples)

    with make(shards, collate_fn=collate, num_workers=1) as loader:
        for (pid, got), expected in zip(loader, make(shards), strict=True):
            assert pid != os.getpid() and got.pop("filename") == expected.pop("filename")
            torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_its_draws_are_fresh_and_repeatable_and_a_change_is_followed(shards):
    own, settings = random.Random(0), {"scale": 1}

    def collate(samples):
        return settings["scale"], random.random(), own.random()

    with make(shards, collate_fn=collate, fields=("label",), num_workers=2) as loader:
        first = list(loader)
        assert first == list(make(shards, collate_fn=collate, fields=("label",)))
        assert len({draw for batch in first for draw in batch[1:]}) == 2 * len(first)
        settings["scale"] = 2
        assert {batch[0] for batch in loader} == {2}


def test_its_faults_are_explained(shards):
    with pytest.raises(sk.ShardkitError, match=r"(?s)collate_fn failed with KeyError.*Traceback"):
        next(iter(make(shards, collate_fn=lambda samples: samples[0]["caption"])))
    with pytest.raises(sk.ShardkitError, match="batch_transform instead"):
        make(shards, collate_fn=list, augment=sk.Augment())


def test_timms_switch_for_mixup_reaches_the_collate_fn(shards):
    from timm.data import FastCollateMixup

    mixup = FastCollateMixup(mixup_alpha=50.0, label_smoothing=0, num_classes=3)
    options = {"transform": T.Resize((8, 8)), "fields": ("image", "label"), "num_workers": 1}
    with make(shards, 30, collate_fn=mixup, drop_last=True, **options) as loader:
        assert all(labels.amax(1).min() < 1 for _, labels in loader)
        loader.collate_fn.mixup_enabled = False
        assert all(labels.amax(1).min() == 1 for _, labels in loader)
