from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from tests.sources.exports import column, ids, make, names, notes, problems, voc
from tests.sources.internals import from_runs, open_source

CAT = voc(("cat", 1, 2, 30, 40))


def test_real_boxes(shared):
    from torchvision.datasets import VOCDetection

    root = shared / "annotated/voc-bccd"
    source = open_source(root)
    boxes, labels = column(source, "boxes"), column(source, "labels")
    assert sum(map(len, boxes.values())) == 169 and source.fields["difficult"] == "object_int"
    for file in (root / "Annotations").iterdir():
        objects = VOCDetection.parse_voc_xml(ElementTree.parse(file).getroot())["annotation"]["object"]
        assert boxes[file.stem + ".jpg"] == [list(map(float, o["bndbox"].values())) for o in objects]
        assert labels[file.stem + ".jpg"] == [o["name"] for o in objects]


def test_real_palette_masks(shared):
    root = shared / "annotated/voc-masks"
    [sample] = open_source(root).splits[""]
    classes, objects = (
        np.array(Image.open(root / f"Segmentation{n}/2011_000025.png")) for n in ("Class", "Object")
    )
    assert np.array_equal(sample.values["mask"](375, 500), classes)
    for number, (runs, label) in enumerate(zip(sample.values["masks"](375, 500), sample.values["labels"]), 1):
        assert np.array_equal(from_runs(runs, 375, 500), objects == number)
        assert set(classes[objects == number]) == {label}


def test_the_devkit(tmp_path):
    top = "VOCdevkit/VOC2012/"
    files = {f"{top}Annotations/{name}.xml": CAT for name in "abcd"} | {
        f"{top}ImageSets/Main/train.txt": "a\nb\n",
        f"{top}ImageSets/Main/val.txt": "c\r\n",
        f"{top}ImageSets/Main/trainval.txt": "a\nb\nc\n",
        f"{top}ImageSets/Main/cat_train.txt": "a 1\nb -1\n",
        f"{top}ImageSets/Segmentation/train.txt": "a\n",
        f"{top}SegmentationClass/a.png": ids(0, 8, 255),
        f"{top}SegmentationObject/a.png": ids(0, 1, 255),
    }
    source = open_source(make(tmp_path, [f"{top}JPEGImages/{name}.jpg" for name in "abcd"], files))
    assert names(source) == {"train": ["a.jpg", "b.jpg"], "val": ["c.jpg"]}
    assert source.splits["val"][0].values["labels"] == [8] and source.classes[8] == "cat"
    assert [mask is None for mask in column(source, "mask", "train").values()] == [False, True]
    assert "1 image that no image set names" in notes(source) and "SegmentationObject" in notes(source)
    assert names(open_source(tmp_path, masks=tmp_path / top / "SegmentationClass")) == {"": ["a.jpg"]}


def test_xml_beside_the_images_of_each_split(tmp_path):
    files = {
        "train/1.xml": CAT,
        "valid/1.xml": voc(("ant", 1, 2, 3, 4)),
        "valid/x.xml": voc(filename="2.jpg"),
    }
    source = open_source(make(tmp_path, "train/1.jpg valid/1.jpg valid/2.jpg", files))
    assert column(source, "labels", "train") == {"1.jpg": ["cat"]}
    assert column(source, "labels", "valid") == {"1.jpg": ["ant"], "2.jpg": []}


def test_parts_are_not_objects(tmp_path):
    part = "<part><name>head</name><bndbox><xmin>7</xmin></bndbox></part><difficult>1</difficult>"
    source = open_source(make(tmp_path, "1.jpg", {"1.xml": CAT.replace("<name>", part + "<name>")}))
    assert (column(source, "boxes"), column(source, "difficult")) == (
        {"1.jpg": [[1, 2, 30, 40]]},
        {"1.jpg": [1]},
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "gbk"])
def test_declared_encodings(tmp_path, encoding):
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + voc(("猫", 1, 2, 3, 4))
    assert open_source(make(tmp_path, "1.jpg", {"1.xml": text.encode(encoding)})).classes == ["猫"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CAT[:-5], "line 1: it is not valid XML"),
        (CAT.replace("30", "wide"), "object 1: the box"),
        (CAT.replace("cat", ""), "object 1: it has no <name>"),
        ('<!DOCTYPE a [<!ENTITY x "y">]>' + CAT.replace("cat", "&x;"), "entities"),
        ("<annotation>" + "<a>" * 70 + "</a>" * 70 + "</annotation>", "64 levels"),
    ],
    ids=range(5),
)
def test_a_bad_file_costs_one_sample(tmp_path, text, cause):
    source = open_source(make(tmp_path, "1.jpg 2.jpg", {"1.xml": CAT, "2.xml": text}))
    [problem] = problems(source)
    assert "2.xml" in problem and cause in problem
    assert names(source) == {"": ["1.jpg"]}
