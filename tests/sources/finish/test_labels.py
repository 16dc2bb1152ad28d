"""A label, and a mask's id, keeps its meaning under any class list."""

import numpy as np
import pytest

import shardkit as sk
from tests.sources.exports import HEIGHT, WIDTH, column, ids, make, voc
from tests.sources.internals import open_source


def birds(root, listed, *labels, **options):
    images = [f"bird{at}.jpg" for at in range(len(labels))]
    table = "file,label\n" + "".join(f"{image},{label}\n" for image, label in zip(images, labels))
    return list(
        column(open_source(make(root, images, {"t.csv": table, **listed}), **options), "label").values()
    )


@pytest.mark.parametrize(
    "text",
    [
        "1 finch\n2 heron\n3 wren\n",
        "3,wren\n1,finch\n2,heron",
        "finch 1\nheron 2\nwren 3",
        "1: finch\n2: heron",
    ],
)
def test_a_list_that_numbers_its_classes(tmp_path, text):
    assert birds(tmp_path / "own", {"classes.txt": text}, 2, 1) == ["heron", "finch"]
    assert birds(tmp_path / "given", {"../x.txt": text}, 2, 1, classes=tmp_path / "x.txt") == [
        "heron",
        "finch",
    ]


def test_numbers_in_names_are_not_ids(tmp_path):
    assert birds(tmp_path, {"classes.txt": "1 dollar\n5 dollar\n"}, 0, 1) == ["1 dollar", "5 dollar"]


def test_a_plain_list_counts_from_one_only_where_the_labels_show_it(tmp_path):
    listed = {"classes.txt": "finch\nheron\nwren\n"}
    with pytest.raises(sk.ShardkitError, match="from 0 or from 1"):
        birds(tmp_path, listed, 1, 2)
    assert birds(tmp_path, listed, 1, 2, classes=tmp_path / "classes.txt") == ["heron", "wren"]
    assert birds(tmp_path, listed, 0, 2) == ["finch", "wren"]
    assert birds(tmp_path, listed, 3, 1, 2) == ["wren", "finch", "heron"]
    with pytest.raises(sk.ShardkitError, match=r"run to 3.*count from 0"):
        birds(tmp_path / "bare", {}, 3, 1, 2, classes=["finch", "heron", "wren"])


def test_given_classes_reorder_a_sources_own_list_by_name(tmp_path):
    assert birds(tmp_path / "a", {"classes.txt": "finch\nheron"}, 0, classes=["heron", "finch"]) == ["finch"]
    make(tmp_path / "b", "a.jpg", {"a.txt": "0 .5 .5 .2 .2", "classes.txt": "finch\nheron"})
    assert column(open_source(tmp_path / "b", classes=["heron", "finch"]), "labels") == {"a.jpg": ["finch"]}


def test_mask_ids_follow_their_names_into_another_list(tmp_path):
    root = make(
        tmp_path / "in", "images/1.jpg", {"masks/1.png": ids(0, 1, 2, 255), "classes.txt": "sky\nroad\ncar"}
    )
    sk.write(root, tmp_path / "first")
    for number, source in enumerate((root, tmp_path / "first")):
        sk.write(source, tmp_path / str(number), classes=["car", "bus", "sky", "road"])
        assert np.array_equal(sk.Dataset(tmp_path / str(number))[0]["mask"], ids(2, 3, 0, 255))
    with pytest.raises(sk.ShardkitError, match="the id 1, whose class is not in --classes"):
        sk.write(root, tmp_path / "fewer", classes=["car", "sky"])


@pytest.mark.parametrize(("cat", "dog", "count"), [(8, 12, 21), (1, 2, 3)])
def test_masks_get_the_names_of_pascal_voc_only_if_they_have_its_ids(tmp_path, cat, dog, count):
    files = {
        "Annotations/1.xml": voc(("cat", 1, 2, 9, 9), ("dog", 1, 2, 9, 9)),
        "SegmentationClass/1.png": ids(0, cat, dog),
    }
    classes = open_source(make(tmp_path, "JPEGImages/1.jpg", files)).classes
    assert (classes[cat], classes[dog], len(classes)) == ("cat", "dog", count)


def test_colours_that_were_numbered_get_no_names(tmp_path):
    files = {
        "masks/1.png": np.dstack([ids(200, 0), ids(0, 9), ids(0)]),
        "classes.txt": "background\ncat\ndog",
    }
    source = open_source(make(tmp_path, "images/1.jpg", files))
    assert source.classes == [] and column(source, "mask")["1.jpg"](HEIGHT, WIDTH).max() == 2
