import numpy as np
import pytest

from shardkit.errors import ShardkitError
from tests.sources.exports import column, make, names, notes, problems
from tests.sources.internals import open_source

BOX = "1 0.5 0.5 0.5 0.25\n"
CORNERS = [[0.25, 0.375, 0.75, 0.625]]


def test_real_boxes_and_polygons_are_the_same_objects(shared):
    root = shared / "annotated/yolo"
    plain = open_source(root)
    for sample in plain.splits[""]:
        rows = np.loadtxt(root / "labels/train2017" / sample.filename.replace(".jpg", ".txt"), ndmin=2)
        assert sample.relative_boxes and sample.values["labels"] == rows[:, 0].tolist()
        centre, size = rows[:, 1:3], rows[:, 3:]
        assert np.allclose(sample.values["boxes"], np.hstack([centre - size / 2, centre + size / 2]))
    for drawn in (open_source(root, annotations=root / "labels-seg"), open_source(root / "config-seg.yaml")):
        assert "masks" in drawn.fields
        for name, labels in column(plain, "labels").items():
            assert sorted(column(drawn, "labels")[name]) == sorted(labels)


@pytest.mark.parametrize(
    ("layout", "val", "config"),
    [
        ("{kind}/{split}", "val", "path: ../datasets/pets\ntrain: images/train\nval: images/val\ntest:\n"),
        ("{split}/{kind}", "valid", "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"),
        ("{split}/{kind}", "val", "train: [C:\\pets\\train\\images]\nval: /content/pets/val/images/\n"),
        ("{split}", "val", ""),
    ],
)
@pytest.mark.parametrize("classes", ["names: ['007', no]\nnc: 2", "names:\n  1: no\n  0: 007"])
def test_layouts(tmp_path, layout, val, config, classes):
    images = [layout.format(kind="images", split=split) + "/1.jpg" for split in ("train", val)]
    files = {layout.format(kind="labels", split=s) + "/1.txt": BOX * n for s, n in (("train", 1), (val, 2))}
    make(tmp_path, images, files | {"data.yaml": config + classes, "README.roboflow.txt": "Pets"})
    for source in (open_source(tmp_path), open_source(tmp_path / "data.yaml")):
        assert source.classes == ["007", "no"]
        assert column(source, "boxes", "train") == {"1.jpg": CORNERS}
        assert column(source, "labels", val) == {"1.jpg": ["no", "no"]}


@pytest.mark.parametrize(
    "config", [{"obj.names": "a\nb\n"}, {"d.yaml": "train: train.txt\nval: val.txt\nnames: [a, b]"}]
)
def test_splits_from_lists(tmp_path, config):
    files = {
        "obj/1.txt": BOX,
        "obj/2.txt": "",
        "train.txt": "data/obj/1.jpg\n./obj/3.jpg\n",
        "val.txt": "obj/2.jpg",
    }
    source = open_source(make(tmp_path, "obj/1.jpg obj/2.jpg obj/3.jpg", files | config))
    assert column(source, "labels", "train") == {"1.jpg": ["b"], "3.jpg": []}
    assert column(source, "labels", "val") == {"2.jpg": []}
    assert "1 image with no label file" in notes(source)


def test_a_split_with_no_labels_is_not_called_empty(tmp_path):
    files = {
        "labels/train/1.txt": BOX,
        "data.yaml": "train: images/train\nval: images/train\ntest: images/test\nnc: 2",
    }
    source = open_source(make(tmp_path, "images/train/1.jpg images/test/2.jpg", files))
    assert names(source) == {"test": ["2.jpg"], "train": ["1.jpg"]}
    assert "boxes" not in source.fields_of("test")


def test_ids_are_positions_in_the_given_classes(tmp_path):
    source = open_source(make(tmp_path, "1.jpg", {"1.txt": BOX}), classes=["z", "y", "x"])
    assert column(source, "labels") == {"1.jpg": ["y"]}


def test_pose(tmp_path):
    files = {"1.txt": BOX.strip() + " 0.1 0.2 2 0.3 0.4 1", "data.yaml": "kpt_shape: [2, 3]\nnames: [a, b]"}
    source = open_source(make(tmp_path, "1.jpg", files))
    assert column(source, "boxes") == {"1.jpg": CORNERS}
    assert column(source, "keypoints")["1.jpg"].tolist() == [[[0.1, 0.2, 2], [0.3, 0.4, 1]]]


@pytest.mark.parametrize("flip_idx", ["", "flip_idx: [0, 1, 2]"])
def test_kpt_names_name_the_points_and_their_sides(tmp_path, flip_idx):
    config = f"kpt_shape: [3, 2]\nnames: [a, b]\nkpt_names:\n  1: [left_eye, nose, right_eye]\n{flip_idx}"
    source = open_source(make(tmp_path, "1.jpg", {"1.txt": BOX.strip() + " .5" * 6, "data.yaml": config}))
    assert (source.keypoint_names, source.flip) == (("left_eye", "nose", "right_eye"), (2, 1, 0))
    with pytest.raises(ShardkitError, match="kpt_names must name the 3 points"):
        open_source(make(tmp_path, "", {"data.yaml": config.replace("nose, ", "")}))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 0.5 0.5 0.5", "3 numbers after the class"),
        ("2 0.5 0.5 0.5 0.5", "class 2 is not among"),
        ("1 30 20 10 10", "not in fractions"),
        ("1 0.5 0.5 nan 0.5", "not in fractions"),
        ("cat 0.5 0.5 0.5 0.5", "not a class number"),
    ],
)
def test_a_bad_line_costs_its_image(tmp_path, line, cause):
    source = open_source(
        make(tmp_path, "1.jpg 2.jpg", {"1.txt": BOX, "2.txt": BOX + line, "classes.txt": "a\nb"})
    )
    [problem] = problems(source)
    assert "2.txt, line 2" in problem and cause in problem
    assert names(source) == {"": ["1.jpg"]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data.yaml": "names: [a, b"}, "not valid YAML"),
        ({"data.yaml": "names: " + "[" * 100 + "]" * 100}, "64 levels"),
        ({"data.yaml": "names: !!python/object/apply:os.getcwd [[a]]"}, "neither a list nor a mapping"),
        ({"x.yaml": "names: [a, b]", "y.yaml": "names: [b, a]"}, r"x\.yaml and .*y\.yaml"),
    ],
)
def test_bad_data_files(tmp_path, files, message):
    with pytest.raises(ShardkitError, match=message):
        open_source(make(tmp_path, "1.jpg", files | {"1.txt": BOX}))
