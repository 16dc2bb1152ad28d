import numpy as np
import pytest
import torch

import shardkit as sk
from shardkit.cli import main
from tests.sources.exports import coco, column, make, notes, problems
from tests.sources.internals import open_source

IMAGES = "a.jpg b.jpg c.jpg"
VECTORS = {"a.jpg": [1, 0, 1], "b.jpg": [0, 1, 0], "c.jpg": [0, 0, 0]}


def vectors(source, split=""):
    return {name: vector.tolist() for name, vector in column(source, "multi_hot", split).items()}


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("t.csv", "image_name,tags\na,ash oak\nb,elm\nc,\n"),
        ("t.csv", "file,labels\r\na.jpg,oak|ash\r\nb.jpg,elm\r\nc.jpg,\r\n".encode("utf-8-sig")),
        ("t.csv", 'file,labels\na.jpg,"ash, oak"\nb.jpg,elm\nc.jpg,\n'),
        ("t.csv", "file;label\na.jpg;ash,oak\nb.jpg;elm\nc.jpg;\n"),
        ("t.csv", "file,labels\na.jpg,\"['ash', 'oak']\"\nb.jpg,['elm']\nc.jpg,[]\n"),
        ("t.csv", "file,labels\na.jpg,['ash' 'oak']\nb.jpg,['elm']\nc.jpg,[]\n"),
        ("t.csv", "file,label\na.jpg,ash\nb.jpg,elm\na.jpg,oak\nc.jpg,\n"),
        ("_classes.csv", "filename, ash, elm, oak\na.jpg, 1, 0, 1\nb.jpg, 0, 1, 0\nc.jpg, 0, 0, 0\n"),
        ("t.json", [{"file": f"{n}.jpg", "labels": v} for n, v in zip("abc", (["ash", "oak"], ["elm"], []))]),
        ("t.txt", "a.jpg ash oak\nb.jpg elm\nc.jpg\n"),
    ],
    ids=range(10),
)
def test_every_spelling(tmp_path, file, content):
    source = open_source(make(tmp_path, IMAGES, {file: content}), annotations=file, multi_label=True)
    assert (source.classes, vectors(source)) == (["ash", "elm", "oak"], VECTORS)
    assert source.fields == {"image": "image", "filename": "text", "multi_hot": "tensor"}


def test_names_with_spaces_and_given_classes(tmp_path):
    make(tmp_path, "a.jpg b.jpg", {"t.csv": "file,kinds\na.jpg,red oak;ash\nb.jpg,red oak\n"})
    options = {"multi_label": True, "label_column": "kinds"}
    source = open_source(tmp_path, classes=["red oak", "elm", "ash"], **options)
    assert vectors(source) == {"a.jpg": [1, 0, 1], "b.jpg": [1, 0, 0]}
    assert "'ash' is not among" in problems(open_source(tmp_path, classes=["red oak"], **options))[0]


@pytest.mark.parametrize("labels", [[[0, 2], [1], []], list(map(torch.tensor, VECTORS.values()))])
def test_python_rows_of_numbers_or_of_vectors(tmp_path, labels):
    rows = [
        {"image": np.zeros((8, 8), np.uint8), "filename": n, "labels": v} for n, v in zip(VECTORS, labels)
    ]
    assert vectors(open_source(rows, tmp_path, multi_label=True)) == VECTORS


def test_the_loader_stacks_them_and_a_test_split_goes_without(tmp_path):
    files = {"train.csv": "id,tags\na,ash oak\nb,elm\nc,\n"}
    root = make(tmp_path / "in", "train/a.jpg train/b.jpg train/c.jpg test/d.jpg", files)
    assert "--multi-label" in notes(open_source(root))
    assert main(["write", str(root), str(tmp_path / "out"), "--multi-label"]) == 0
    with sk.WebLoader(tmp_path / "out/train", 3, fields=("filename", "multi_hot"), num_workers=0) as loader:
        [(filenames, batch)] = loader
    assert batch.dtype == torch.float32 and dict(zip(filenames, batch.tolist())) == VECTORS
    assert "multi_hot" not in sk.Dataset(tmp_path / "out/test").fields
    with pytest.raises(sk.ShardkitError, match="cannot reorder"):
        sk.write(tmp_path / "out/train", tmp_path / "again", classes=["oak", "elm", "ash"])


@pytest.mark.parametrize("files", [{}, {"c.json": coco(["a.jpg"])}, {"t.csv": "file,x\na.jpg,3"}])
def test_sources_with_no_such_labels(tmp_path, files):
    with pytest.raises(sk.ShardkitError, match="--multi-label"):
        open_source(make(tmp_path, "a.jpg", files), multi_label=True)
