import numpy as np
import pytest

from shardkit.errors import ShardkitError
from tests.sources.exports import coco, column, make, names, notes, problems, voc
from tests.sources.internals import from_runs, open_source


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
@pytest.mark.parametrize(
    ("folder", "file", "split"),
    [
        ("coco", "annotations/instances_train2017.json", ""),
        ("coco-dali", "instances.json", ""),
        ("roboflow-coco", "test/_annotations.coco.json", "test"),
    ],
)
def test_real_exports_match_pycocotools(shared, folder, file, split):
    from pycocotools.coco import COCO

    root = shared / "annotated" / folder
    oracle, source = COCO(root / file), open_source(root)
    assert source.classes == [oracle.cats[key]["name"] for key in sorted(oracle.cats)]
    assert len(source.splits[split]) == len(oracle.imgs)
    for sample in source.splits[split]:
        image, values = oracle.imgs[sample.values["image_id"]], sample.values
        objects, size = oracle.imgToAnns[image["id"]], (image["height"], image["width"])
        assert (sample.filename, sample.stated_size) == (image["file_name"], size)
        assert values["boxes"] == [[x, y, x + w, y + h] for x, y, w, h in (o["bbox"] for o in objects)]
        assert [source.classes[n] for n in values["labels"]] == [
            oracle.cats[o["category_id"]]["name"] for o in objects
        ]
        assert values["iscrowd"] == [o.get("iscrowd", 0) for o in objects]
        assert ("masks" in values) == (folder != "roboflow-coco")
        for runs, expected in zip(values["masks"](*size), objects, strict=True) if "masks" in values else ():
            assert np.array_equal(from_runs(runs, *size), oracle.annToMask(expected))


def test_the_official_download(tmp_path):
    captions = coco(["1.jpg"]) | {
        "categories": [],
        "annotations": [{"image_id": 0, "caption": c} for c in "xy"],
    }
    files = {
        "annotations/instances_train2017.json": coco(["1.jpg"]),
        "annotations/instances_val2017.json": coco(["2.jpg"]),
        "annotations/captions_train2017.json": captions,
        "annotations/person_keypoints_train2017.json": coco(["1.jpg"], ["person"], keypoints=[1, 2, 2]),
        "annotations/image_info_test2017.json": coco(["3.jpg"]) | {"annotations": []},
        "annotations/image_info_test-dev2017.json": coco(["3.jpg"]) | {"annotations": []},
    }
    source = open_source(make(tmp_path, "train2017/1.jpg val2017/2.jpg test2017/3.jpg", files))
    assert names(source) == {"test": ["3.jpg"], "train": ["1.jpg"], "val": ["2.jpg"]}
    assert column(source, "captions", "train") == {"1.jpg": ["x", "y"]}
    assert column(source, "labels", "val") == {"2.jpg": ["dog"]}
    assert list(source.fields_of("test")) == ["image", "filename"]
    assert "person_keypoints_train2017.json" in notes(source)

    source = open_source(tmp_path / "annotations/person_keypoints_train2017.json")
    assert column(source, "keypoints")["1.jpg"].tolist() == [[[1, 2, 2]]]


def test_splits_are_joined_by_class_name(tmp_path):
    files = {
        "train/_annotations.coco.json": coco(["1.jpg"], ["cat", "dog"]),
        "valid/_annotations.coco.json": coco(["1.jpg", "2.jpg"], ["dog", "cat"]),
    }
    source = open_source(make(tmp_path, "train/1.jpg train/2.jpg valid/1.jpg", files))
    assert source.classes == ["cat", "dog"]
    assert [(s.image, s.values["labels"]) for s in source.splits["valid"]] == [
        (str(tmp_path / "valid/1.jpg"), [0])
    ]
    assert "image 1: no image '2.jpg'" in problems(source)[0]


def test_a_broken_split_is_not_taken_for_an_unlabelled_one(tmp_path):
    files = {"train/_annotations.coco.json": coco(["1.jpg"]), "valid/_annotations.coco.json": '{"images": ['}
    with pytest.raises(ShardkitError, match=r"valid.*line 1: it is not valid JSON"):
        open_source(make(tmp_path, "train/1.jpg valid/1.jpg", files))


def test_a_broken_file_is_not_taken_for_no_annotations(tmp_path):
    with pytest.raises(ShardkitError, match=r"instances\.json, line 2: it is not valid JSON"):
        open_source(make(tmp_path, "images/1.jpg", {"instances.json": '{"images":\n [}'}))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bbox": [1, 2, 3]}, "not four numbers"),
        ({"bbox": [1, 2, -3, 4]}, "negative width"),
        ({"category_id": 9}, "category_id 9"),
        ({"segmentation": [[1, 2, 3]]}, "polygon"),
        ({"segmentation": {"size": [2, 2], "counts": [4]}}, "2x2 and its image is 48x64"),
    ],
)
def test_a_bad_object_costs_its_image(tmp_path, change, cause):
    document = coco(["1.jpg", "2.jpg"])
    document["annotations"][1] |= change
    source = open_source(make(tmp_path, "1.jpg 2.jpg", {"a.json": document}))
    [problem] = problems(source)
    assert "a.json, annotation 101" in problem and cause in problem
    assert names(source) == {"": ["1.jpg"]}


def test_ids_that_repeat_or_lead_nowhere(tmp_path):
    document = coco(["1.jpg", "2.jpg", "3.jpg"])
    document["images"][1]["id"] = 0
    document["images"][2]["id"] = "2"
    source = open_source(make(tmp_path, "1.jpg 2.jpg 3.jpg", {"a.json": document}))
    assert (
        "two images have this id" in problems(source)[0] and "image_id 1 is not among" in problems(source)[1]
    )
    assert names(source) == {"": ["3.jpg"]}


def test_a_missing_box_comes_from_the_mask(tmp_path):
    document = coco(["1.jpg"], bbox=[], segmentation=[[1, 2, 9, 2, 5, 8]], is_crowd=1)
    source = open_source(make(tmp_path, "1.jpg", {"a.json": document}))
    assert (column(source, "boxes"), column(source, "iscrowd")) == ({"1.jpg": [[1, 2, 9, 8]]}, {"1.jpg": [1]})


def test_annotations_without_boxes_are_labels(tmp_path):
    source = open_source(make(tmp_path, "1.jpg", {"a.json": coco(["1.jpg"], bbox=None)}))
    assert column(source, "label") == {"1.jpg": "dog"}


def test_two_formats_are_both_named(tmp_path):
    make(tmp_path, "1.jpg", {"a.json": coco(["1.jpg"]), "1.xml": voc(("ant", 1, 2, 3, 4))})
    with pytest.raises(ShardkitError, match=r"(?=.*COCO \(a\.json\))(?=.*VOC \(1\.xml\))(?=.*--format)"):
        open_source(tmp_path)
    assert open_source(tmp_path, format="voc").classes == ["ant"]
    assert open_source(tmp_path, annotations=tmp_path / "a.json").classes == ["cat", "dog"]
