"""Other libraries' readers open what we write."""

import json
from collections import Counter

import numpy as np
import pytest

import shardkit as sk
from tests.writer.samples import by_name, encoded, make_photos, opened, picture, stored

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def shards(photos, dest):
    sk.write(photos, dest, shard_size="30kB")
    return dest


@pytest.fixture
def annotated(tmp_path):
    def row(number):
        mask = np.zeros((48, 64), np.uint8)
        mask[4:20, 8 : 10 + number] = 3
        return {
            "image": encoded(picture(number)),
            "filename": str(number),
            "boxes": [[8, 4, 10 + number, 20]][: number % 4],
            "labels": [1][: number % 4],
            "masks": mask[None][: number % 4],
            "mask": mask,
            "caption": f"numéro {number}",
            "score": number / 2,
            "extra": {7: "seven"},
            "vector": np.arange(3.0),
        }

    sk.write(map(row, range(12)), tmp_path / "annotated", shard_size="30kB")
    return tmp_path / "annotated"


def tars(folder):
    return sorted(map(str, folder.glob("*.tar")))


def expected(folder):
    return [(int(s["cls"]), opened(s).convert("RGB").tobytes()) for s in stored(folder)]


@pytest.mark.parametrize("encoding", ["keep", "png", "raw"])
def test_webdataset_decodes_every_shard(photos, dest, encoding):
    import webdataset as wds
    from PIL import Image

    sk.write(photos, dest, encoding=encoding, shard_size="60kB", resize=None)
    dataset = (
        wds.WebDataset(tars(dest), shardshuffle=False).decode("rgb8").to_tuple("jpg;png;npy", "cls", "mp")
    )
    seen = 0
    for image, label, values in wds.WebLoader(dataset, batch_size=None, num_workers=0):
        assert np.array_equal(image, Image.open(photos / values["filename"]))
        assert values["filename"].startswith(["cat", "dog", "émeu"][label])
        seen += 1
    assert seen == 24


def test_webdataset_decodes_annotations(annotated):
    import webdataset as wds

    samples = {
        s["mp"]["filename"]: s for s in wds.WebDataset(tars(annotated), shardshuffle=False).decode("l8")
    }
    assert len(samples) == 12
    assert (samples["5"]["txt"], samples["5"]["mp"]["boxes"]) == ("numéro 5", [[8, 4, 15, 20]])
    assert Counter(samples["5"]["mask.png"].ravel().tolist())[3] == 16 * 7


def test_wids_takes_the_manifest_as_its_index(shards, tmp_path):
    import wids

    dataset = wids.ShardListDataset(str(shards / "shardkit.json"), cache_dir=str(tmp_path / "cache"))
    samples = [dataset[number] for number in range(len(dataset))]
    assert [(sample[".cls"], sample[".jpg"].tobytes()) for sample in samples] == expected(shards)


def test_timm_finds_lengths_and_splits(shards, tmp_path):
    from timm.data import create_dataset

    make_photos(tmp_path / "more", 12)
    sk.write(tmp_path / "more", tmp_path / "splits", split={"val": 0.25})
    for root, split, folder in [
        (shards, "train", shards),
        (tmp_path / "splits", "val", tmp_path / "splits" / "val"),
        (tmp_path / "splits" / "train", "train", tmp_path / "splits" / "train"),
    ]:
        dataset = create_dataset("wds/", root=str(root), split=split)
        assert len(dataset) == len(stored(folder))
        assert [(label, image.tobytes()) for image, label in dataset] == expected(folder)


def test_hugging_face_datasets_loads_them(shards, annotated, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def load(folder):
        cache = str(tmp_path / "cache")
        return datasets.load_dataset(str(folder), cache_dir=cache)

    assert [(row["cls"], row["jpg"].tobytes()) for row in load(shards)["train"]] == expected(shards)
    rows = {row["mp"]["filename"]: row for row in load(annotated)["train"]}
    for name, sample in by_name(annotated).items():
        assert (rows[name]["mp"]["boxes"], rows[name]["txt"]) == (sample["boxes"], sample["caption"])
        assert np.asarray(rows[name]["mask.png"]).max() == 3
    sk.write(shards, tmp_path / "splits", split={"held-out": 0.25})
    assert load(tmp_path / "splits").num_rows == {"train": 18, "held_out": 6}
    assert load(tmp_path / "splits" / "train").num_rows == {"train": 18}


def test_open_clips_sizes_count_each_shard(shards):
    import webdataset as wds

    counted = Counter(
        s["__url__"].rpartition("/")[2] for s in wds.WebDataset(tars(shards), shardshuffle=False)
    )
    assert json.loads((shards / "sizes.json").read_text()) == counted
