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
    sk.write(tmp_path / "out/train", tmp_path / "again", classes=["elm", "fir", "oak", "ash"])
    found = {sample["filename"]: sample["multi_hot"].tolist() for sample in sk.Dataset(tmp_path / "again")}
    assert found == {"a.jpg": [0, 0, 1, 1], "b.jpg": [1, 0, 0, 0], "c.jpg": [0, 0, 0, 0]}


@pytest.mark.parametrize("files", [{}, {"c.json": coco(["a.jpg"])}, {"t.csv": "file,x\na.jpg,3"}])
def test_sources_with_no_such_labels(tmp_path, files):
    with pytest.raises(sk.ShardkitError, match="--multi-label"):
        open_source(make(tmp_path, "a.jpg", files), multi_label=True)


SIGNED = ["a.jpg  1 -1  1", "b.jpg -1  1 -1", "c.jpg -1 -1 -1"]


@pytest.mark.parametrize("options", [{}, {"multi_label": True}])
@pytest.mark.parametrize(
    ("file", "lines", "classes"),
    [
        ("list_attr_celeba.txt", ["3", "Bald Male Young ", *SIGNED], ["Bald", "Male", "Young"]),
        (
            "t.csv",
            ["image_id,Bald,Male,Young", *(",".join(x.split()) for x in SIGNED)],
            ["Bald", "Male", "Young"],
        ),
        ("bare.txt", SIGNED, None),
    ],
)
def test_attributes_of_one_and_minus_one(tmp_path, file, lines, classes, options):
    make(tmp_path, [f"img_align_celeba/{name}" for name in VECTORS], {file: "\r".join(lines)})
    source = open_source(tmp_path, annotations=file, **options)
    assert vectors(source) == VECTORS and "uncertain" not in source.fields
    assert source.classes == classes or (classes is None and len(source.classes) == 3)


def test_chexpert(tmp_path):
    header = "Path,Sex,Age,AP/PA,No Finding,Edema,Fracture"
    paths = [f"{split}/patient{n}/study1/view1.jpg" for n, split in enumerate(("train", "train", "valid"))]
    cells = ["Female,68,AP,1.0,,", "Male,41,,NaN,−1.0,1.0E+00", "Male,7,PA,0.0,1.0,0.0"]
    rows = [f"CheXpert-v1.0-small/{path},{rest}" for path, rest in zip(paths, cells)]
    make(tmp_path, paths, {"train.csv": "\n".join([header, *rows[:2]]), "valid.csv": f"{header}\n{rows[2]}"})
    with pytest.raises(sk.ShardkitError, match=r"blanks.*--multi-label"):
        open_source(tmp_path)
    source = open_source(tmp_path, multi_label=True)
    assert source.classes == ["No Finding", "Edema", "Fracture"] and source.fields["Age"] == "float"
    samples = [sample.values for own in source.splits.values() for sample in own]
    assert [values["multi_hot"].tolist() for values in samples] == [[1, 0, 0], [0, 0, 1], [0, 1, 0]]
    assert [values["uncertain"].tolist() for values in samples] == [[0, 0, 0], [0, 1, 0], [0, 0, 0]]
