"""Parquet as pandas and Hugging Face save it."""

import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import shardkit as sk
from tests.sources.exports import column, ids, make
from tests.sources.internals import open_source
from tests.writer.samples import by_name, encoded, picture

JPEGS = [encoded(picture(n), "JPEG") for n in range(2)]


def test_paths_in_a_file_beside_the_images(tmp_path):
    frame = pd.DataFrame({"file": ["a.jpg", "b.jpg"], "label": ["oak", "elm"], "n": [1, 2]})
    frame.to_parquet(make(tmp_path, "a.jpg b.jpg") / "metadata.parquet")
    for source in (
        open_source(tmp_path),
        open_source(tmp_path, format="parquet"),
        open_source(tmp_path, annotations="metadata.parquet"),
        open_source(tmp_path / "metadata.parquet"),
    ):
        assert column(source, "label") == {"a.jpg": "oak", "b.jpg": "elm"} and source.fields["n"] == "int"


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_embedded_images_keep_their_bytes(tmp_path, monkeypatch, wrapped, as_file):
    monkeypatch.chdir(tmp_path)
    cells = [{"bytes": data, "path": f"gone/{n}.jpg"} if wrapped else data for n, data in enumerate(JPEGS)]
    frame = pd.DataFrame({"photo": cells, "label": [1, 0]})
    frame.to_parquet("t.parquet")
    sk.write("t.parquet" if as_file else frame, "out")
    found = by_name(tmp_path / "out")
    assert [found[f"{n}.jpg" if wrapped else str(n)]["jpg"] for n in range(2)] == JPEGS


def test_a_hugging_face_repository(tmp_path):
    import datasets

    kinds = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["oak", "ash", "elm"])}
    features = datasets.Features(kinds | {"annotation": datasets.Image()})
    for split, labels in (("train", [2, 0]), ("test", [-1, -1])):
        images = [{"bytes": data, "path": f"{n}.jpg"} for n, data in enumerate(JPEGS)]
        rows = {"image": images, "label": labels, "annotation": [Image.fromarray(ids(0, 3))] * 2}
        datasets.Dataset.from_dict(rows, features).to_parquet(
            tmp_path / f"in/data/{split}-00000-of-00001.parquet"
        )
    summary = sk.write(tmp_path / "in", tmp_path / "out")
    assert (summary.splits, summary.classes) == ({"test": 2, "train": 2}, ["oak", "ash", "elm"])
    train = sk.Dataset(tmp_path / "out/train")
    assert {train[n]["filename"]: int(train[n]["label"]) for n in range(2)} == {"0.jpg": 2, "1.jpg": 0}
    assert np.array_equal(train[0]["mask"], ids(0, 3))
    assert "label" not in sk.Dataset(tmp_path / "out/test").fields


def test_embedded_images_with_objects(tmp_path):
    objects = {"bbox": [[1.0, 2, 3, 4]], "category": [1]}
    pd.DataFrame({"image": JPEGS, "objects": [objects] * 2}).to_parquet(tmp_path / "t.parquet")
    source = open_source(tmp_path / "t.parquet", tmp_path, box_format="xywh")
    assert column(source, "boxes") == {"0": [[1, 2, 4, 6]], "1": [[1, 2, 4, 6]]}


def test_a_file_about_something_else_can_be_passed_over(tmp_path):
    pd.DataFrame({"x": [0.5]}).to_parquet(make(tmp_path, "a.jpg") / "scores.parquet")
    with pytest.raises(sk.ShardkitError, match=r"names images.*--format flat"):
        open_source(tmp_path)


def test_errors_name_the_fix(tmp_path, monkeypatch):
    pd.DataFrame({"left": JPEGS, "right": JPEGS}).to_parquet(tmp_path / "two.parquet")
    with pytest.raises(sk.ShardkitError, match=r"left, right.*--image-column"):
        open_source(tmp_path / "two.parquet", tmp_path)
    with pytest.raises(sk.ShardkitError, match=r"cut\.parquet: it cannot be read as Parquet"):
        open_source(make(tmp_path, "", {"cut.parquet": "PAR1"}) / "cut.parquet", tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(sk.ShardkitError, match="pip install pyarrow"):
        open_source(tmp_path / "two.parquet", tmp_path)
