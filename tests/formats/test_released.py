"""What a release wrote must open for ever. Never regenerate these fixtures: add a folder for a new version."""

import functools
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import shardkit as sk
from shardkit.cli import main

V1 = Path(__file__).with_name("v1")


def sample(number):
    """What the fixture was written from: one field of each kind."""
    rows, columns = np.mgrid[:48, :64]
    inside = (rows >= 8) & (rows < 20 + number) & (columns >= 4) & (columns < 30)
    return {
        "image": np.stack([rows * 5, columns * 3 + number * 9, inside * 200], 2).astype(np.uint8),
        "filename": f"{number}.jpg",
        "label": number % 2,
        "text": f"sample {number} ü",
        "count": 2**40 + number,
        "weight": number / 8 + 0.5,
        "flag": number == 3,
        "notes": {"tags": ["x"] * number},
        "vector": np.arange(3, dtype=np.float32) + number,
        "ragged": np.arange(number + 2, dtype=np.int16),
        "mask": inside.astype(np.uint8) * 7,
        "boxes": [[4, 8, 30, 20 + number]],
        "labels": [1],
        "masks": inside[None],
        "iscrowd": [number],
        "area": [number + 0.25],
        "names": [f"object {number}"],
    }


def make_loader(batch_size):
    transform = v2.Compose([v2.RandomResizedCrop(16), v2.RandomHorizontalFlip()])
    return sk.WebLoader(V1 / "shards", batch_size, shuffle=True, seed=5, transform=transform, num_workers=0)


def lossless_images():
    return np.arange(60, dtype=np.uint8).reshape(4, 5, 3), np.arange(20, dtype=np.uint16).reshape(4, 5) * 3001


def foreign_loader():
    return sk.WebLoader(V1 / "foreign", 1, shuffle=True, fields=("filename", "label"), num_workers=0)


def epoch_of(batches):
    """The boxes show the crops, whatever this machine's decoder and resize do to the pixels."""
    return [[b["filename"], [boxes.round(decimals=2).tolist() for boxes in b["boxes"]]] for b in batches]


def test_version_1_shards_give_every_field():
    assert main(["verify", str(V1 / "shards")]) == 0
    batches = list(sk.WebLoader(V1 / "shards", 1, num_workers=0))
    assert sorted(batch["filename"][0] for batch in batches) == [f"{number}.jpg" for number in range(6)]
    for batch in batches:
        expected = sample(int(batch["filename"][0][0]))
        assert batch.keys() == expected.keys()
        assert (
            np.abs(batch.pop("image")[0].permute(1, 2, 0).numpy() - expected["image"].astype(int)).mean() < 6
        )
        for name, (value,) in batch.items():
            assert (
                np.array_equal(value, expected[name]) if torch.is_tensor(value) else value == expected[name]
            ), name


def test_version_1_seek_indexes_still_splice():
    whole = []
    for shard in sorted(V1.glob("shards/*.tar")):
        with tarfile.open(shard) as tar:
            assert all(member.size for member in tar if member.name.endswith(".seek"))
            whole += [tar.extractfile(member).read() for member in tar if member.name.endswith(".jpg")]
    (images,) = next(
        iter(sk.WebLoader(V1 / "shards", 6, fields=("image",), transform=v2.CenterCrop(8), num_workers=0))
    )
    expected = [np.asarray(Image.open(io.BytesIO(jpeg)))[20:28, 28:36] for jpeg in whole]
    assert np.array_equal(images.permute(0, 2, 3, 1), expected)


def test_version_1_state_resumes_with_the_same_order_and_crops():
    saved, loader = json.loads((V1 / "state.json").read_text()), make_loader(1)
    loader.load_state_dict(saved["state"])
    assert epoch_of(loader) == saved["rest"] and epoch_of(loader) == saved["next"]


@pytest.mark.parametrize("encoding", ["raw", "png"])
def test_version_1_lossless_shards_give_their_pixels(encoding):
    colour, grey = lossless_images()
    for mode, name, expected in (("RGB", "colour", colour), ("I;16", "grey", grey[:, :, None])):
        loader = sk.WebLoader(V1 / encoding, 1, fields=("filename", "image"), mode=mode, num_workers=0)
        images = {names[0]: image[0] for names, image in loader}
        assert np.array_equal(images[name].permute(1, 2, 0), expected)


def test_version_1_index_of_a_foreign_tar_is_used_and_its_state_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    saved, loader = json.loads((V1 / "foreign-state.json").read_text()), foreign_loader()
    loader.load_state_dict(saved["state"])
    assert [[names[0], int(label)] for names, label in loader] == saved["rest"]
    assert not any(tmp_path.iterdir())  # A scan would have left its own index there.


def selecting_loaders():
    data, options = sk.Dataset(V1 / "shards"), {"shuffle": True, "seed": 5, "num_workers": 0}
    options["transform"] = v2.Compose([v2.RandomResizedCrop(16), v2.RandomHorizontalFlip()])
    subset = torch.utils.data.Subset(data, [4, 0, 1, 2, 4])
    return {
        "weights": sk.WebLoader(data, 2, weights=[3, 0, 1, 0.5, 2, 1], epoch_size=9, **options),
        "balanced": sk.WebLoader(subset, 2, weights="balanced", epoch_size=9, **options),
    }


def test_version_2_state_with_weights_finishes_its_epoch_and_says_that_the_order_is_new():
    saved = json.loads((V1.parent / "v2/selection-state.json").read_text())
    for name, loader in selecting_loaders().items():
        with pytest.warns(match="new order") as warnings:
            loader.load_state_dict(saved[name]["state"])
            steps = len(list(loader)), len(list(loader))
        assert len(warnings) == 1 and steps == (len(saved[name]["rest"]), len(saved[name]["next"]))


def choosing_loaders():
    """Those that the fixtures' subset-state.json were saved from, by name, as functions."""
    data, options = sk.Dataset(V1 / "shards"), {"seed": 5, "num_workers": 0}
    options["transform"] = v2.Compose([v2.RandomResizedCrop(16), v2.RandomHorizontalFlip()])
    subset = torch.utils.data.Subset(data, [4, 0, 1, 2, 4, 5, 0])
    cases = {
        "shuffled subset": (subset, {"shuffle": True}),
        "long epoch": (data, {"shuffle": True, "epoch_size": 17, "window": 2}),
        "short epoch": (data, {"epoch_size": 5}),
        "unshuffled subset": (subset, {}),
        "weights": (data, {"weights": [3, 0, 1, 0.5, 2, 1], "epoch_size": 9, "window": 1}),
        "sampler": (data, {"sampler": [3, 3, 1, 0, 5, 2, 4]}),
    }
    return {name: functools.partial(sk.WebLoader, x, 2, **own, **options) for name, (x, own) in cases.items()}


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_states_of_subsets_resume_exactly_unless_their_order_is_new(version):
    for name, saved in json.loads((V1.parent / version / "subset-state.json").read_text()).items():
        loader = choosing_loaders()[name]()
        if version == "v2" and name in ("unshuffled subset", "weights"):
            with pytest.warns(match="new order"):
                loader.load_state_dict(saved["state"])
            assert len(list(loader)) == len(saved["rest"])
        else:
            loader.load_state_dict(saved["state"])
            assert epoch_of(loader) == saved["rest"] and epoch_of(loader) == saved["next"]
