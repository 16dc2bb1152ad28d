"""Keypoints are read from each format, and stored on the upright image."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import shardkit as sk
from shardkit.cli import main
from shardkit.fields.legend import flip_by_names

COCO_FLIP = [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]


def manifest(dest):
    return json.loads((dest / "shardkit.json").read_text())


def put(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        Image.new("RGB", (200, 100)).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))


def test_real_coco_keypoints_are_pycocotools_own(shared, tmp_path):
    source = shared / "annotated/coco-keypoints"
    coco = COCO(source / "annotations/person_keypoints_train2017.json")
    assert main(["write", str(source), str(tmp_path / "a"), "--keypoints"]) == 0
    sk.write(tmp_path / "a", tmp_path / "b", resize=(100, 200))
    for folder in "ab":
        data, seen = sk.Dataset(tmp_path / folder), 0
        assert data.keypoint_names == coco.cats[1]["keypoints"]
        assert data.category_ids == sorted(coco.cats)
        assert manifest(tmp_path / folder)["keypoints"]["flip"] == COCO_FLIP
        assert manifest(tmp_path / folder)["format_version"] == 2
        for sample in data:
            image = coco.imgs[sample["image_id"]]
            scale = (1, 1, 1) if folder == "a" else (200 / image["width"], 100 / image["height"], 1)
            objects = coco.loadAnns(sample["annotation_id"].tolist())
            expected = np.reshape([own["keypoints"] for own in objects], (-1, 17, 3)) * scale
            np.testing.assert_allclose(sample["keypoints"], expected, atol=1e-3)
            seen += len(objects)
        assert seen == len(coco.anns)


def test_they_move_unasked_unless_they_are_given_a_type(shared, dest):
    source = shared / "annotated/coco-keypoints"
    assert sk.write(source, dest.with_name("plain")).fields["keypoints"] == "keypoints"
    assert sk.write(source, dest, field_types={"keypoints": "value"}).fields["keypoints"] == "object_value"
    with pytest.raises(sk.ShardkitError, match='"keypoints" would not follow the resize'):
        sk.write(dest, dest.with_name("small"), resize=32)
    with pytest.raises(sk.ShardkitError, match="from its source again"):
        sk.write(dest, dest.with_name("again"), keypoints=True)


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("lefteye_x,lefteye_y,righteye_x,righteye_y", ["lefteye", "righteye"]),
        ("Nose X,Nose Y,Chin X,Chin Y", ["Nose", "Chin"]),
        ("x3,y3,x4,y4", ["3", "4"]),
        ("noseX,noseY,chinX,chinY", ["nose", "chin"]),
    ],
)
def test_columns_of_points_move_or_refuse_a_resize(tmp_path, dest, header, names):
    put(tmp_path / "in/a.png")
    put(tmp_path / "in/t.csv", f"file,{header},index\na.png,40,20,120,60,7\n")
    with pytest.raises(sk.ShardkitError, match=r"would not follow the resize.*--keypoints.*--field"):
        sk.write(tmp_path / "in", dest, resize=50)
    sk.write(tmp_path / "in", dest, resize=50, keypoints=True)
    data, first = sk.Dataset(dest), header.partition(",")[0]
    assert data.keypoint_names == names and data[0]["keypoints"].tolist() == [[[20, 10, 2], [60, 30, 2]]]
    sk.write(tmp_path / "in", tmp_path / "kept", resize=50, field_types={first: "float"})
    assert sk.Dataset(tmp_path / "kept")[0][first] == 40


def test_four_corners_are_not_a_box_of_the_first_two(tmp_path, dest):
    put(tmp_path / "in/a.png")
    put(tmp_path / "in/t.csv", "file,x1,y1,x2,y2,x3,y3,x4,y4\na.png,10,10,90,12,88,60,8,58\n")
    assert "boxes" not in sk.write(tmp_path / "in", dest).fields
    sk.write(tmp_path / "in", tmp_path / "moved", keypoints=True)
    assert sk.Dataset(tmp_path / "moved")[0]["boxes"].tolist() == [[8, 10, 91, 61]]


@pytest.mark.parametrize(
    ("values", "is_refused"),
    [
        ({"landmarks": np.array([[4.0, 5], [20, 9]])}, True),
        ({"meta": {"regions": [{"x": 4, "y": 20}]}}, True),
        ({"heat": np.zeros((30, 40), np.float32)}, True),
        ({"embedding": np.zeros((77, 64), np.float32)}, False),
        ({"viewpoint": "left", "checkpoint": 300, "landmarks": [[0.2, 0.5]]}, False),
    ],
)
def test_a_resize_strands_no_coordinates(dest, values, is_refused):
    rows = [{"image": np.zeros((30, 40, 3), np.uint8), **values}]
    if is_refused:
        with pytest.raises(sk.ShardkitError, match="would not follow the resize") as error:
            sk.write(rows, dest, resize=15)
        types = dict(re.findall(r"--field (\w+):(\w+)", str(error.value)))
    assert sk.write(rows, dest, resize=15, field_types=types if is_refused else None).samples == 1


def test_labelme_dots_are_objects_of_their_own(tmp_path, dest):
    dots = [{"label": "cell", "points": [[x, 9]], "shape_type": "point"} for x in (10, 50)]
    put(tmp_path / "in/a.png")
    put(tmp_path / "in/a.json", {"version": "5.4", "imagePath": "a.png", "shapes": dots})
    assert sk.write(tmp_path / "in", dest, resize=50).classes == ["cell"]
    assert sk.Dataset(dest)[0]["keypoints"].tolist() == [[[5, 4.5, 2]], [[25, 4.5, 2]]]


def test_coco_categories_with_different_keypoints_share_one_list(tmp_path, dest):
    put(tmp_path / "in/0.png")
    categories = [
        {"id": 9, "name": "fish", "keypoints": ["nose", "tail"]},
        {"id": 4, "name": "owl", "keypoints": ["left_wing", "right_wing", "tail"]},
    ]
    objects = [
        {"category_id": 9, "keypoints": [1, 2, 2, 3, 4, 1]},
        {"category_id": 4, "keypoints": [5, 6, 2, 7, 8, 2, 900, 9, 2]},
        {"category_id": 4},
    ]
    objects = [{"id": n, "image_id": 1, "bbox": [0, 0, 50, 50], **own} for n, own in enumerate(objects)]
    images = [{"id": 1, "file_name": "0.png"}]
    put(tmp_path / "in/a.json", {"images": images, "categories": categories, "annotations": objects})
    summary = sk.write(tmp_path / "in", dest, keypoints=True, classes=["fish", "cat", "owl"])
    data, none = sk.Dataset(dest), [0, 0, 0]
    assert data.keypoint_names == ["nose", "tail", "left_wing", "right_wing"]
    assert data.category_ids == [9, None, 4]
    assert summary.counts["hidden_keypoints"] == 1
    assert data[0]["keypoints"].tolist() == [
        [[1, 2, 2], [3, 4, 1], none, none],
        [none, none, [5, 6, 2], [7, 8, 2]],
        [none] * 4,
    ]


@pytest.mark.parametrize(("each", "points"), [(3, ".25 .5 2 .5 .2 2 0 0 0"), (2, ".25 .5 .5 .2 0 0")])
def test_yolo_poses(tmp_path, dest, each, points):
    put(tmp_path / "in/images/a.png")
    put(tmp_path / "in/images/empty.png")
    put(tmp_path / "in/labels/a.txt", f"0 0.5 0.5 0.8 0.8 {points}\n")
    put(tmp_path / "in/data.yaml", f"names: [ant]\nkpt_shape: [3, {each}]\nflip_idx: [0, 2, 2]\n")
    with pytest.raises(sk.ShardkitError, match="flip_idx must list"):
        sk.write(tmp_path / "in", dest, keypoints=True)
    put(tmp_path / "in/data.yaml", f"names: [ant]\nkpt_shape: [3, {each}]\nflip_idx: [0, 2, 1]\n")
    sk.write(tmp_path / "in", dest, keypoints=True)
    found = {sample["filename"]: sample["keypoints"] for sample in sk.Dataset(dest)}
    assert found["a.png"].tolist() == [[[50, 50, 2], [100, 20, 2], [0, 0, 0]]]
    assert found["empty.png"].shape == (0, 3, 3)
    assert manifest(dest)["keypoints"]["flip"] == [0, 2, 1]


def test_labelme_points_join_their_shapes(tmp_path, dest):
    def shape(label, points, group=None):
        kind = "point" if len(points) == 1 else "rectangle"
        return {"label": label, "points": points, "group_id": group, "shape_type": kind, "flags": {}}

    shapes = [
        shape("cat", [[0, 0], [50, 50]], 1),
        shape("dog", [[100, 0], [150, 50]]),
        shape("left_ear", [[60, 10]], 1),
        shape("right_ear", [[110, 20]]),
        shape("left_ear", [[170, 70]], 2),
        shape("right_ear", [[180, 80]], 2),
    ]
    put(tmp_path / "in/a.png")
    put(tmp_path / "in/a.json", {"version": "5.4", "imagePath": "a.png", "shapes": shapes})
    sk.write(tmp_path / "in", dest, keypoints=True)
    sample = (data := sk.Dataset(dest))[0]
    assert [data.classes[label] for label in sample["labels"]] == ["cat", "dog", "object"]
    assert sample["keypoints"].tolist() == [
        [[60, 10, 2], [0, 0, 0]],
        [[0, 0, 0], [110, 20, 2]],
        [[170, 70, 2], [180, 80, 2]],
    ]
    stray = [*shapes, shape("left_ear", [[75, 90]])]
    put(tmp_path / "in/a.json", {"version": "5.4", "imagePath": "a.png", "shapes": stray})
    with pytest.raises(sk.ShardkitError, match="lies in 0 of its shapes"):
        sk.write(tmp_path / "in", tmp_path / "other", keypoints=True)


def test_landmarks_with_no_boxes_get_one(dest):
    rows = [{"image": np.zeros((30, 30, 3), np.uint8), "keypoints": np.array([[4.0, 5], [20, 9]])}]
    assert "a flip swaps none" in str(sk.write(rows, dest, keypoints=True))
    assert sk.Dataset(dest)[0]["keypoints"].tolist() == [[[4, 5, 2], [20, 9, 2]]]
    assert sk.Dataset(dest)[0]["boxes"].tolist() == [[4, 5, 21, 10]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"label": 1}, 'has no "keypoints"'),
        ({"keypoints": [4, 5, 6, 7, 8, 9]}, "nothing says how many"),
        ({"keypoints": [[0.2, 0.5], [0.4, 0.1]]}, "between 0 and 1"),
        ({"keypoints": [[[2, 5]], [[3, 5]]], "boxes": [[0, 0, 9, 9]] * 3}, "No object|keypoints for 2"),
    ],
)
def test_keypoints_that_cannot_be_read_are_refused(dest, values, message):
    with pytest.raises(sk.ShardkitError, match=message):
        sk.write([{"image": np.zeros((30, 30, 3), np.uint8), **values}], dest, keypoints=True)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_keypoints_turn_with_the_pixels(tmp_path, dest, orientation):
    pixels, exif = np.zeros((20, 30, 3), np.uint8), Image.Exif()
    pixels[3, 5, 0] = pixels[19, 29, 1] = 255
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(tmp_path / "0.png", exif=exif)
    rows = [{"image": tmp_path / "0.png", "keypoints": [[5, 3], [29, 19]]}]
    sk.write(rows, dest, keypoints=["left", "right"], annotated_on="stored")
    sample = sk.Dataset(dest)[0]
    dots = [[*sample["image"][channel].nonzero()[0].tolist()[::-1], 2] for channel in range(2)]
    assert sample["keypoints"].tolist() == [dots[::-1] if orientation in (2, 4, 5, 7) else dots]


@pytest.mark.parametrize(
    ("names", "flip"),
    [
        ("nose left_eye right_eye", (0, 2, 1)),
        ("RHip LHip Neck", (1, 0, 2)),
        ("ear.L tail ear.R", (2, 1, 0)),
        ("leftear rightear", (1, 0)),
        ("top_left top_right", (1, 0)),
        ("lankle rankle Lsho Rsho", (1, 0, 3, 2)),
        ("LEFTEYE eyeleft RIGHTEYE eyeright", (2, 3, 0, 1)),
        ("TL TR BR BL", (1, 0, 3, 2)),
        ("LFPaw RFPaw wrist_lt wrist_rt left_hand", (1, 0, 3, 2, 4)),
        ("left_eye nose", None),
        ("p1 p2", None),
    ],
)
def test_sides_are_found_in_names(names, flip):
    assert flip_by_names(names.split()) == flip
