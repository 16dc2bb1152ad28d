"""From an export to a batch, against the export's own files."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import shardkit as sk
from tests.sources.exports import HEIGHT, WIDTH, coco, make, voc


def rows(data, **options):
    loader = sk.WebLoader(data, 1, num_workers=0, **options)
    return {batch["filename"][0]: {name: values[0] for name, values in batch.items()} for batch in loader}


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
@pytest.mark.parametrize(
    ("folder", "file"), [("coco", "annotations/instances_train2017.json"), ("coco-dali", "instances.json")]
)
def test_coco_batches_match_pycocotools(shared, tmp_path, folder, file):
    from pycocotools.coco import COCO

    root = shared / "annotated" / folder
    sk.write(root, tmp_path / "out")
    oracle, classes, found = COCO(root / file), sk.Dataset(tmp_path / "out").classes, rows(tmp_path / "out")
    assert len(found) == len(oracle.imgs)
    for image in oracle.imgs.values():
        row, objects = found[image["file_name"]], oracle.imgToAnns[image["id"]]
        assert [classes[n] for n in row["labels"]] == [oracle.cats[o["category_id"]]["name"] for o in objects]
        for box, mask, expected in zip(row["boxes"], row["masks"], objects, strict=True):
            x, y, w, h = expected["bbox"]
            assert box.tolist() == pytest.approx([x, y, x + w, y + h], abs=0.02)
            assert np.array_equal(mask, oracle.annToMask(expected))


def test_real_voc(shared, tmp_path):
    sk.write(shared / "annotated/voc-bccd", tmp_path / "cells")
    assert sum(len(row["boxes"]) for row in rows(tmp_path / "cells").values()) == 169 - 2  # two have no area
    sk.write(shared / "annotated/voc-masks", tmp_path / "buses")
    expected = np.array(Image.open(shared / "annotated/voc-masks/SegmentationClass/2011_000025.png"))
    assert np.array_equal(rows(tmp_path / "buses")["2011_000025.jpg"]["mask"], expected)


OUTLINE = [1, 2, 11, 2, 11, 22, 1, 22]
FRACTIONS = " ".join(str(value / (WIDTH, HEIGHT)[at % 2]) for at, value in enumerate(OUTLINE))
ONE_OBJECT = {
    "coco": {"c.json": coco(["1.png"], ["dog"], segmentation=[OUTLINE])},
    "voc": {"1.xml": voc(("dog", 1, 2, 11, 22))},
    "yolo": {"1.txt": f"0 {6 / WIDTH} {12 / HEIGHT} {10 / WIDTH} {20 / HEIGHT}", "classes.txt": "dog"},
    "yolo polygons": {"1.txt": f"0 {FRACTIONS}", "classes.txt": "dog"},
    "labelme": {
        "1.json": {
            "version": "5",
            "shapes": [{"label": "dog", "points": np.reshape(OUTLINE, (4, 2)).tolist()}],
        }
    },
    "json": {
        "1.json": {"bboxes": [{"x1": 1, "y1": 2, "x2": 11, "y2": 22}], "labels": ["dog"], "mask": OUTLINE}
    },
    "table": {"t.csv": "filename,class,xmin,ymin,xmax,ymax\n1.png,dog,1,2,11,22"},
    "hugging face": {
        "metadata.csv": 'file_name,objects\n1.png,"'
        + json.dumps(
            {"bbox": [{"left": 1, "top": 2, "width": 10, "height": 20}], "category": ["dog"]}
        ).replace('"', "'")
        + '"'
    },
}


@pytest.mark.parametrize("name", ONE_OBJECT)
def test_every_format_puts_its_object_on_the_same_pixels(tmp_path, name):
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[2:22, 1:11] = 255
    sk.write(make(tmp_path / "in", "", {"1.png": pixels} | ONE_OBJECT[name]), tmp_path / "out")
    [row] = rows(tmp_path / "out", transform=v2.RandomHorizontalFlip(1)).values()
    assert sk.Dataset(tmp_path / "out").classes == ["dog"] and row["labels"].tolist() == [0]
    assert row["boxes"][0].tolist() == pytest.approx([WIDTH - 11, 2, WIDTH - 1, 22], abs=1e-4)
    assert {"mask", "masks"}.isdisjoint(row) == (name in ("voc", "yolo", "table", "hugging face"))
    for key in row.keys() & {"mask", "masks"}:
        assert torch.equal(row[key].reshape(HEIGHT, WIDTH) == 1, row["image"][0] == 255)


def test_kaggle_splits_load_with_their_own_fields(tmp_path):
    make(
        tmp_path / "in",
        "train/1.jpg train/2.jpg test/3.jpg",
        {"train.csv": "id;extent;plot\n1;0,5;007\n2;3;12\n"},
    )
    sk.write(tmp_path / "in", tmp_path / "out")
    train = rows(tmp_path / "out/train")
    assert {name: (row["extent"].item(), row["plot"]) for name, row in train.items()} == {
        "1.jpg": (0.5, "007"),
        "2.jpg": (3.0, "12"),
    }
    assert train["1.jpg"]["extent"].dtype == torch.float64
    assert set(rows(tmp_path / "out/test")["3.jpg"]) == {"image", "filename"}


def test_every_problem_is_reported_before_anything_is_written(tmp_path):
    make(tmp_path / "in", "1.jpg 2.jpg", {"t.csv": "filename,x\n1.jpg,1\n2.jpg,\n3.jpg,3\n"})
    with pytest.raises(sk.ShardkitError, match=r"(?s)(?=.*t\.csv, line 3)(?=.*t\.csv, line 4)"):
        sk.write(tmp_path / "in", tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))
