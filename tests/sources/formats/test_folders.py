import os

import pytest

from shardkit.errors import ShardkitError
from tests.sources.exports import column, make, names, notes
from tests.sources.internals import find_images, open_source


def test_labels_are_those_of_imagefolder(tmp_path, shared):
    from torchvision.datasets import ImageFolder

    odd = make(tmp_path, "b/1.jpg B/x/2.jpg 10/1.jpg 9/1.png a-b/1.jpg a/1.jpg é/1.JPG")
    for root in (odd, shared / "photos"):
        expected, source = ImageFolder(root), open_source(root)
        assert source.classes == expected.classes
        assert {s.image: s.values["label"] for s in source.splits[""]} == dict(expected.samples)


def test_litter_is_neither_image_nor_class(tmp_path):
    litter = "a/._1.jpg a/.h.jpg __MACOSX/a/1.jpg .ipynb_checkpoints/1.jpg a/.ipynb_checkpoints/1.jpg"
    make(tmp_path, "a/1.jpg b/1.jpg " + litter, {"a/Thumbs.db": "x", "docs/README.md": "x", "b/notes": "x"})
    source = open_source(tmp_path)
    assert (source.classes, names(source)) == (["a", "b"], {"": ["a/1.jpg", "b/1.jpg"]})


def test_images_are_told_by_content(tmp_path):
    make(tmp_path, "bare scan.001 a.jpg", {"text.001": "hello", "broken.jpg": "x", "run": "%!PS-Adobe-3.0\n"})
    assert find_images(tmp_path) == ["a.jpg", "bare", "broken.jpg", "scan.001"]


@pytest.mark.skipif(os.name != "posix", reason="needs links, pipes and names that are not UTF-8")
def test_odd_entries_neither_hang_nor_break_names(tmp_path):
    make(tmp_path, ["a/1.jpg", os.fsdecode(b"a/caf\xe9.jpg")])
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "b").symlink_to(tmp_path / "a")
    os.mkfifo(tmp_path / "a/pipe")
    assert names(open_source(tmp_path))[""] == ["a/1.jpg", "a/caf\\xe9.jpg", "b/1.jpg", "b/caf\\xe9.jpg"]


def test_an_empty_class_keeps_its_number(tmp_path):
    make(tmp_path, "a/1.jpg c/1.jpg", {"b/.DS_Store": "x"})
    assert open_source(tmp_path).classes == ["a", "b", "c"]


@pytest.mark.parametrize("folder", ["", "images/"])
def test_a_flat_folder_has_no_labels(tmp_path, folder):
    source = open_source(make(tmp_path, f"{folder}1.jpg {folder}2.png"))
    assert (list(source.fields), names(source)) == (["image", "filename"], {"": ["1.jpg", "2.png"]})


@pytest.mark.parametrize(
    ("train", "val", "name"),
    [
        ("train", "val", "val"),
        ("train", "valid", "valid"),
        ("Train", "Test", "test"),
        ("train", "test1", "test"),
        ("train", "evaluation", "evaluation"),
        ("data/train", "data/val", "val"),
        ("seg_train/seg_train", "seg_test/seg_test", "test"),
        ("images/train2017", "images/val2017", "val"),
        ("cars_train/cars_train", "cars_test/cars_test", "test"),
        ("ILSVRC2012_img_train", "ILSVRC2012_img_val", "val"),
        ("data/FinalTraining", "data/FinalTest", "test"),
    ],
)
def test_splits_share_one_class_list(tmp_path, train, val, name):
    source = open_source(
        make(tmp_path, f"{train}/ant/1.jpg {train}/bee/1.jpg {val}/bee/2.jpg {val}/cow/1.jpg")
    )
    assert source.classes == ["ant", "bee", "cow"]
    assert column(source, "label", "training" if "Training" in train else "train") == {
        "ant/1.jpg": "ant",
        "bee/1.jpg": "bee",
    }
    assert column(source, "label", name) == {"bee/2.jpg": "bee", "cow/1.jpg": "cow"}


def test_splits_with_a_prefix_under_a_table(tmp_path):
    files = {"cars_train.csv": "file,label\n1.jpg,van\n", "cars_test.csv": "file,label\n1.jpg,bus\n"}
    source = open_source(make(tmp_path, "cars_train/1.jpg cars_test/1.jpg", files))
    assert source.splits["test"][0].image == str(tmp_path / "cars_test/1.jpg")
    assert column(source, "label", "train") == {"1.jpg": "van"}


@pytest.mark.parametrize("layout", ["{name}/{split}/1.jpg", "{split}{name}/1.jpg", "{name}_{split}/1.jpg"])
def test_splits_inside_or_joined_to_the_classes(tmp_path, layout):
    images = [layout.format(name=name, split=split) for name in ("Cat", "Dog") for split in ("train", "test")]
    source = open_source(make(tmp_path, images))
    assert list(column(source, "label", "test").values()) == source.classes == ["Cat", "Dog"]
    assert names(source)["train"] == images[::2]


@pytest.mark.parametrize(
    ("images", "files"),
    [
        ("cat/train/1.jpg cat/test/2.jpg dog/3.jpg", {}),
        ("cars_train/a/1.jpg test_v2/a/2.jpg", {}),
        ("train/1.jpg test/2.jpg more/3.jpg", {"t.csv": "file\n1.jpg\n2.jpg\n3.jpg\n"}),
    ],
)
def test_splits_are_never_joined_unasked(tmp_path, images, files):
    with pytest.raises(ShardkitError, match=r"splits.*--(format folders|annotations)"):
        open_source(make(tmp_path, images, files))
    options = {"annotations": "t.csv"} if files else {"format": "folders"}
    assert list(open_source(tmp_path, **options).splits) == [""]


def test_a_split_word_in_a_class_name_is_no_split(tmp_path):
    classes = ["ant", "bullet_train", "test_tube"]
    assert open_source(make(tmp_path, [f"{name}/1.jpg" for name in classes])).classes == classes


def test_a_second_copy_inside_the_download_is_left_out(tmp_path):
    images = [f"{split}/{name}/1.jpg" for split in ("train", "test") for name in ("ill", "well")]
    source = open_source(
        make(tmp_path, [f"{top}/{image}" for top in ("xray", "xray/xray") for image in images])
    )
    assert names(source) == {"test": ["ill/1.jpg", "well/1.jpg"], "train": ["ill/1.jpg", "well/1.jpg"]}
    assert "Left out 4 images in no split's folder" in notes(source)


def test_flat_splits_are_not_classes(tmp_path):
    source = open_source(make(tmp_path, "train/1.jpg test/1.jpg"))
    assert (source.classes, names(source)) == ([], {"test": ["1.jpg"], "train": ["1.jpg"]})


def test_a_test_split_without_classes_has_no_label(tmp_path):
    source = open_source(make(tmp_path, "train/a/1.jpg train/b/1.jpg test/1.jpg"))
    assert "label" in source.fields_of("train")
    assert "label" not in source.fields_of("test")


def test_train_among_vehicles_is_a_class(tmp_path):
    assert open_source(make(tmp_path, "bus/1.jpg car/1.jpg train/1.jpg")).classes == ["bus", "car", "train"]


@pytest.mark.parametrize("images", ["train/1.jpg extra/1.jpg", "1.jpg 2.jpg thumbs/1.jpg"])
def test_two_readings_are_both_named(tmp_path, images):
    make(tmp_path, images)
    with pytest.raises(ShardkitError, match=r"(?=.*--format flat)(?=.*--format folders)"):
        open_source(tmp_path)
    assert open_source(tmp_path, format="folders").classes
    assert not open_source(tmp_path, format="flat").classes


def test_loose_images_are_counted(tmp_path):
    assert "1 image in no class folder: x.jpg" in notes(open_source(make(tmp_path, "a/1.jpg b/1.jpg x.jpg")))


def test_a_missing_or_empty_folder(tmp_path):
    with pytest.raises(ShardkitError, match="does not exist"):
        open_source(tmp_path / "gone")
    with pytest.raises(ShardkitError, match="no images under"):
        open_source(make(tmp_path, "", {"a/README.md": "x"}))
