import json
import re

import numpy as np
import pytest

import shardkit as sk
from shardkit.cli import main
from tests.writer.samples import make_photos, picture


@pytest.fixture
def photos(tmp_path):
    return make_photos(tmp_path / "photos", 12)


def info(capsys, *arguments):
    assert main(["info", *map(str, arguments)]) == 0
    out = capsys.readouterr().out
    return json.loads(out) if "--json" in arguments else out


def test_it_tells_samples_size_classes_fields_and_image_sizes(photos, tmp_path, capsys):
    sk.write(photos, tmp_path / "shards", shard_size="20kB")
    tars = list((tmp_path / "shards").glob("*.tar"))
    facts = info(capsys, tmp_path / "shards", "--json")
    assert (facts["samples"], facts["shards"]) == (12, len(tars))
    assert facts["bytes"] == sum(tar.stat().st_size for tar in tars)
    assert (facts["classes"], facts["class_counts"]) == (["cat", "dog", "émeu"], [4, 4, 4])
    assert facts["fields"] == {"image": "image", "filename": "text", "label": "class"}
    text = info(capsys, tmp_path / "shards")
    assert "height 48 to 52, width 64 to 64" in text
    assert re.search(r"2 +émeu +4", text)


def test_a_folder_of_splits_shows_each_and_a_list_adds_up(photos, tmp_path, capsys):
    sk.write(photos, tmp_path / "shards", split={"val": 0.25})
    facts = info(capsys, tmp_path / "shards", "--json")
    assert {name: split["samples"] for name, split in facts["splits"].items()} == {"train": 9, "val": 3}
    assert (facts["samples"], facts["shards"]) == (12, 2)
    assert re.findall(r"samples +(\d+)", info(capsys, tmp_path / "shards")) == ["9", "3"]
    joined = info(capsys, tmp_path / "shards" / "train", tmp_path / "shards" / "val", "--json")
    assert joined["class_counts"] == [4, 4, 4]


def test_it_takes_other_peoples_tars(shared, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tar = shared / "foreign-shards" / "clip-retrieval" / "image1.tar"
    facts = info(capsys, tar, "--json")
    assert (facts["samples"], facts["shards"], facts["bytes"]) == (4, 1, tar.stat().st_size)
    assert "samples    4" in info(capsys, tar)


def test_class_names_cannot_drive_the_terminal(tmp_path, capsys):
    sk.write([(picture(0), "\x1b[2Jcat")], tmp_path / "shards")
    assert "\\x1b[2Jcat" in info(capsys, tmp_path / "shards")


def test_a_folder_of_images_is_pointed_to_write(photos, capsys):
    assert main(["info", str(photos)]) == 1
    assert "shardkit write" in capsys.readouterr().err


def test_several_datasets_list_only_the_sizes_whose_count_is_known(tmp_path, capsys):
    widths = {"many": [8] * 4 + [9, 9, 10, 10, 11, 11, 12, 12, 13], "few": [8, 13, 13, 13]}
    for name, sides in widths.items():
        sk.write([{"image": np.zeros((8, side, 3), np.uint8)} for side in sides], tmp_path / name)
    common = info(capsys, tmp_path / "many", tmp_path / "few", "--json")["images"]["common"]
    assert common == [[8, 8, 5], [8, 9, 2], [8, 10, 2], [8, 11, 2], [8, 12, 2]]


def test_a_folder_of_splits_may_have_brackets_in_its_name(photos, tmp_path, capsys):
    sk.write(photos, tmp_path / "shards [v1]", split={"val": 0.25})
    assert list(info(capsys, tmp_path / "shards [v1]", "--json")["splits"]) == ["train", "val"]
