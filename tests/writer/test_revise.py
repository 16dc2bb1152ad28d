"""Annotations over a dataset that is already written."""

import json
import math
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageFile

import shardkit as sk
from shardkit.cli import main
from tests.shards.tars import pack
from tests.sources.exports import make
from tests.writer.samples import by_name, class_map, contents, encoded, manifest, picture, stored

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def revise(tmp_path, dest):
    """Call it with the annotations' text, or with files by name. It gives the new dataset's folder."""

    def run(files, name="fix.csv", source=dest, **options):
        make(tmp_path / "new", files=files if isinstance(files, dict) else {name: files})
        run.summary = sk.write(
            source,
            tmp_path / "fixed",
            annotations=tmp_path / "new" / name,
            workers=0,
            overwrite=True,
            **options,
        )
        return tmp_path / "fixed"

    return run


def write_table(tmp_path, dest, text, **options):
    names = sorted({line.split(",")[0] for line in text.splitlines()[1:]})
    files = {name: encoded(picture(at)) for at, name in enumerate(names)} | {"labels.csv": text}
    sk.write(make(tmp_path / "photos", files=files), dest, workers=0, **options)
    shutil.rmtree(tmp_path / "photos")


def labels(folder):
    classes = manifest(folder)["classes"]
    return {name: classes[int(sample["cls"])] for name, sample in by_name(folder).items()}


def test_a_few_rows_change_their_samples_and_nothing_else(photos, dest, tmp_path, capsys):
    sk.write(photos, dest, shard_size="30kB")
    shutil.rmtree(photos)
    before = contents(dest)
    (table := tmp_path / "fix.csv").write_text("filename,label\ncat/000.jpg,dog\n004.jpg,ant\n")
    assert main(["write", str(dest), str(fixed := tmp_path / "fixed"), "--annotations", str(table)]) == 0
    assert "name 2 of 24 samples, and change label in 2" in capsys.readouterr().out
    assert manifest(fixed)["classes"] == ["cat", "dog", "émeu", "ant"]
    assert manifest(fixed)["class_counts"] == [7, 8, 8, 1]
    new = {"cat/000.jpg": b"1", "dog/004.jpg": b"3"}
    assert stored(fixed) == [s | {"cls": new.get(s["filename"], s["cls"])} for s in stored(dest)]
    assert sk.Dataset(fixed).column("label").tolist() == [int(s["cls"]) for s in stored(fixed)]
    assert contents(dest) == before


@pytest.mark.parametrize("name", ["v1/shards", "v1/png", "v1/raw", "v2/shards"])
def test_every_released_format_keeps_its_samples(revise, name):
    old = stored(FORMATS / name)
    fixed = revise(f"filename,remark\n{old[0]['filename']},odd\n", source=FORMATS / name)
    assert [sample["remark"] for sample in stored(fixed)] == ["odd"] + [None] * (len(old) - 1)
    for before, after in zip(old, stored(fixed), strict=True):
        assert all(after[key] == value for key, value in before.items() if key != "mp")
    assert manifest(fixed).get("keypoints") == manifest(FORMATS / name).get("keypoints")


def test_nothing_is_decoded_or_indexed_again(revise, dest, monkeypatch):
    pixels = np.asarray(picture(0))
    images = [encoded(picture(0), *how) for how in (["JPEG"], ["PNG"], ["WEBP"])]
    depth = pixels[:, :, 0] * np.uint16(200)
    rows = [
        {
            "image": data,
            "filename": f"{at}.img",
            "label": "a",
            "mask": pixels[:, :, 0] // 64,
            "z": depth,
            "twin": images[0],
        }
        for at, data in enumerate(images)
    ]
    sk.write(rows, dest, pairs={"z": "z", "twin": "twin"})
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    monkeypatch.setattr("shardkit.writer.image.build_index", None)
    monkeypatch.setattr("simplejpeg.decode_jpeg", None)
    fixed = revise("filename,label\n0.img,a\n")
    assert contents(fixed) == contents(dest)


def test_columns_keep_their_types_and_blank_cells_their_values(revise, tmp_path, dest):
    table = "filename,label,age,code,weight\na.jpg,cat,1,007,0.5\nb.jpg,dog,2,x,1.5\nc.jpg,dog,3,y,2.5\n"
    write_table(tmp_path, dest, table, field_types={"age": "int"})
    fixed = revise("filename,label,age,code,weight,score,seen\na.jpg,,10,12,,0.25,true\nb.jpg,cat,,,NaN,,\n")
    rows = [by_name(fixed)[name] for name in ("a.jpg", "b.jpg", "c.jpg")]
    assert labels(fixed) == {"a.jpg": "cat", "b.jpg": "cat", "c.jpg": "dog"}
    assert [(row["age"], row["code"], row["seen"]) for row in rows] == [
        (10, "12", True),
        (2, "x", None),
        (3, "y", None),
    ]
    np.testing.assert_equal([row["weight"] for row in rows], [0.5, math.nan, 2.5])
    np.testing.assert_equal([row["score"] for row in rows], [0.25, math.nan, math.nan])
    assert manifest(fixed)["fields"] == manifest(dest)["fields"] | {"score": "float", "seen": "value"}
    assert len(next(iter(sk.WebLoader(fixed, 3, num_workers=0)))["seen"]) == 3
    with pytest.raises(sk.ShardkitError, match="'age' is text in the annotations and int in the dataset"):
        revise("filename,age\na.jpg,old\n", field_types={"age": "text"})


def test_rows_that_match_nothing_or_disagree_are_refused_or_skipped(revise, photos, dest):
    sk.write(photos, dest)
    table = "filename,label\n000.jpg,dog\n999.jpg,dog\ndog/003.jpg,dog\n001.jpg,cat\n001.jpg,émeu\n"
    with pytest.raises(
        sk.ShardkitError, match=r"(?s)3 problems.*line 3: no image .999.jpg. under .*shards.*twice"
    ):
        revise(table)
    with pytest.warns(UserWarning, match="Skipped 3"):
        assert labels(revise(table, on_error="skip")) == labels(dest) | {"cat/000.jpg": "dog"}


@pytest.mark.parametrize(
    ("first", "then", "options", "classes", "number"),
    [
        (("cat", "dog"), "1", {}, ["cat", "dog"], 1),
        (("0", "2"), "5", {}, list("012345"), 5),
        (("1001", "2002"), "2002", {}, ["1001", "2002"], 1),
        (("1001", "2002"), "1", {}, ["1001", "2002", "1"], 2),
        (("0", "1"), "dog", {"classes": ["cat", "dog"]}, ["cat", "dog"], 1),
        (("typo", "dog"), "cat", {"classes": ["dog", "cat"]}, ["dog", "cat"], 1),
        (("cat", "dog"), "Cat", {"classes": ["cat", "dog", "Cat"]}, ["cat", "dog", "Cat"], 2),
    ],
)
def test_class_numbers_keep_their_meaning(revise, tmp_path, dest, first, then, options, classes, number):
    write_table(tmp_path, dest, f"filename,label\na.jpg,{first[0]}\nb.jpg,{first[1]}\n")
    fixed = revise(f"filename,label\na.jpg,{then}\n", **options)
    assert manifest(fixed)["classes"] == classes
    assert int(by_name(fixed)["a.jpg"]["cls"]) == number
    assert labels(fixed)["b.jpg"] == ("dog" if "classes" in options else first[1])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("filename,label\na.jpg,2\n", "numbered from 0 to 1"),
        ("filename,label\na.jpg,Cat\n", "Spell them alike"),
        ("filename,species\na.jpg,dog\n", "--label-column species"),
        ("filename,label,split\na.jpg,dog,test\n", "samples keep their splits"),
        ("filename,label,Age\na.jpg,dog,3\n", "the dataset has 'age'"),
    ],
)
def test_a_label_with_another_likely_meaning_is_refused(revise, tmp_path, dest, table, message):
    write_table(tmp_path, dest, "filename,label,age\na.jpg,cat,1\nb.jpg,dog,2\n")
    with pytest.raises(sk.ShardkitError, match=message):
        revise(table)


def test_splits_stay_apart_and_an_unlabelled_one_can_gain_labels(revise, tmp_path, dest):
    sk.write(
        make(
            tmp_path / "in",
            "train/cat/1.jpg train/dog/2.jpg val/cat/1.jpg val/dog/3.jpg test/4.jpg test/5.jpg",
        ),
        dest,
    )
    with pytest.raises(sk.ShardkitError, match=r"could be train/cat/1\.jpg or val/cat/1\.jpg"):
        revise("filename,label\ncat/1.jpg,dog\n")
    with pytest.raises(sk.ShardkitError, match=r"5\.jpg: the annotations give it no .label"):
        revise("filename,label\n4.jpg,dog\n")
    fixed = revise("filename,label\nval/cat/1.jpg,dog\n3.jpg,bee\n", "train.csv")
    assert labels(fixed / "train") == labels(dest / "train")
    assert labels(fixed / "val") == {"cat/1.jpg": "dog", "dog/3.jpg": "bee"}
    assert manifest(fixed / "train")["classes"] == ["cat", "dog", "bee"]
    assert stored(fixed / "test") == stored(dest / "test")
    assert labels(revise("filename,label\n4.jpg,dog\n5.jpg,cat\n") / "test") == {
        "4.jpg": "dog",
        "5.jpg": "cat",
    }


def test_indexes_are_not_taken_for_filenames(revise, dest):
    sk.write([{"image": picture(n), "label": "cat"} for n in range(3)], dest)
    with pytest.raises(sk.ShardkitError, match="not the samples' indexes"):
        revise("index,label\n1,dog\n")
    assert labels(revise("index,label\n1,dog\n", image_column="index")) == {
        "0": "cat",
        "1": "dog",
        "2": "cat",
    }


def test_one_name_for_two_images_is_refused(revise, dest):
    sk.write([{"image": picture(n), "filename": "a.jpg", "label": n} for n in range(2)], dest)
    with pytest.raises(sk.ShardkitError, match="2 different images have this filename"):
        revise("filename,label\na.jpg,1\n")


def test_vectors_of_labels_grow_with_their_classes(revise, tmp_path, dest):
    write_table(tmp_path, dest, "filename,labels\na.jpg,cat;dog\nb.jpg,dog\n", multi_label=True)

    def vectors(folder):
        return {sample["filename"]: sample["multi_hot"].tolist() for sample in sk.Dataset(folder)}

    with pytest.raises(sk.ShardkitError, match="--multi-label"):
        revise("filename,labels\na.jpg,ant;cat\n")
    assert vectors(revise("filename,labels\na.jpg,ant;cat\n", multi_label=True)) == {
        "a.jpg": [1, 0, 1],
        "b.jpg": [0, 1, 0],
    }
    assert vectors(revise("filename,cat,ant\na.jpg,0,1\n", multi_label=True)) == {
        "a.jpg": [0, 1, 1],
        "b.jpg": [0, 1, 0],
    }


def test_uncertain_flags_stay_uncertain(revise, tmp_path, dest):
    write_table(tmp_path, dest, "filename,x,y,z\na.jpg,1,-1,0\nb.jpg,-1,0,-1\n", multi_label=True)
    fixed = revise("filename,w,y\na.jpg,-1,1\n", multi_label=True)
    assert {s["filename"]: [s["multi_hot"].tolist(), s["uncertain"].tolist()] for s in sk.Dataset(fixed)} == {
        "a.jpg": [[1, 1, 0, 0], [0, 0, 0, 1]],
        "b.jpg": [[0, 0, 0, 0], [1, 0, 1, 0]],
    }


def test_attributes_change_in_their_columns_and_in_the_vector(revise, tmp_path, dest):
    write_table(tmp_path, dest, "filename,x,y,z\na.jpg,1,-1,1\nb.jpg,-1,1,-1\n")
    with pytest.raises(sk.ShardkitError, match="--multi-label"):
        revise("filename,x,y\na.jpg,-1,1\n")
    [sample] = (
        s
        for s in sk.Dataset(revise("filename,x,y\na.jpg,-1,1\n", multi_label=True))
        if s["filename"] == "a.jpg"
    )
    assert (sample["multi_hot"].tolist(), [sample[name] for name in "xyz"]) == ([0, 1, 1], [-1, 1, 1])


def test_a_resize_cannot_leave_old_coordinates_behind(revise, tmp_path, dest):
    write_table(tmp_path, dest, "filename,label,nose_x,nose_y\na.jpg,cat,20,30\n")
    with pytest.raises(sk.ShardkitError, match="would not follow the resize"):
        revise("filename,label\na.jpg,dog\n", resize=24)


def test_an_image_with_no_new_mask_keeps_its_own(tmp_path, dest):
    ones = np.ones((48, 64), np.uint8)
    sk.write(
        [{"image": picture(0), "filename": f"{name}.png", "mask": ones} for name in ("good/a", "bad/b")], dest
    )
    sk.write(dest, tmp_path / "fixed", masks=make(tmp_path / "masks", files={"b.png": ones * 2}))
    assert {name: class_map(s).min() for name, s in by_name(tmp_path / "fixed").items()} == {
        "good/a.png": 1,
        "bad/b.png": 2,
    }


def test_a_data_frame_revises_a_subset(tmp_path, dest):
    sk.write([{"image": picture(n), "label": "a", "soft": np.zeros(2, "f4")} for n in range(3)], dest)
    dataset = sk.Dataset(dest)
    frame = pd.DataFrame(
        {"filename": [dataset[2]["filename"]], "label": ["b"], "soft": [np.array([0.25, 0.75])]}
    )
    sk.write(
        torch.utils.data.Subset(dataset, [0, 2]),
        tmp_path / "fixed",
        annotations=frame,
        image_column="filename",
    )
    batch = next(iter(sk.WebLoader(tmp_path / "fixed", 2, num_workers=0)))
    assert (batch["label"].tolist(), batch["soft"].tolist()) == ([0, 1], [[0, 0], [0.25, 0.75]])


def test_members_that_a_repack_kept_for_other_readers_change_too(revise, tmp_path, dest):
    record = json.dumps({"label": "cat", "score": 1, "url": "x"}).encode()
    sk.write(
        pack(tmp_path / "a.tar", [("k.jpg", encoded(picture(0))), ("k.json", record), ("k.alt.txt", b"old")]),
        dest,
    )
    with tarfile.open(revise("filename,label,score,alt.txt\nk.jpg,dog,2,new\n") / "shard-000000.tar") as tar:
        assert json.load(tar.extractfile("000000000.json")) == {"label": "dog", "score": 2, "url": "x"}
        assert tar.extractfile("000000000.alt.txt").read() == b"new"


def test_a_bucket_is_revised_as_a_folder_is(revise, photos, dest, bucket):
    for place in (dest, f"{bucket}/old"):
        sk.write(photos, place, split={"val": 0.25}, resize=32)
    table = "filename,label\n" + "".join(f"{number:03d}.jpg,fox\n" for number in range(12))
    local = contents(revise(table))
    assert contents(revise(table, source=f"{bucket}/old")) == local


@pytest.mark.parametrize("overwrite", [False, True])
def test_the_source_is_never_the_destination(photos, dest, tmp_path, overwrite):
    sk.write(photos, dest)
    before, frame = contents(dest), pd.DataFrame({"filename": ["000.jpg"], "label": ["dog"]})
    with pytest.raises(sk.ShardkitError, match="is the source, which a write never changes"):
        sk.write(f"{dest}/", tmp_path / "photos" / ".." / "shards", annotations=frame, overwrite=overwrite)
    with pytest.raises(sk.ShardkitError):
        sk.write(sk.Dataset(dest), dest, annotations=frame, overwrite=overwrite)
    assert contents(dest) == before


BOXES = "filename,xmin,ymin,xmax,ymax,label\n"


@pytest.fixture
def shrunk(tmp_path, dest):
    """Two photos at half their size. EXIF turns the second, so it is 24 wide and 32 high."""
    files = {"a.jpg": encoded(picture(0)), "b.jpg": encoded(picture(1), orientation=6)}
    files["boxes.csv"] = BOXES + "a.jpg,0,0,8,8,cat\nb.jpg,0,0,16,16,dog\n"
    sk.write(make(tmp_path / "in", files=files), dest, resize=24, annotated_on="upright")


@pytest.mark.parametrize(
    ("annotated_on", "box"),
    [("shards", [4, 8, 12, 20]), ("upright", [2, 4, 6, 10]), ("stored", [14, 2, 20, 6])],
)
@pytest.mark.parametrize("repacked", [False, True])
def test_boxes_are_measured_on_the_image_that_is_named(revise, shrunk, dest, annotated_on, box, repacked):
    if repacked:
        sk.write(dest, dest := dest.with_name("repacked"), seed=1)
    with pytest.raises(sk.ShardkitError, match=r"b\.jpg was resized or turned.*--annotated-on shards"):
        revise(BOXES + "b.jpg,4,8,12,20,cat\n", source=dest)
    fixed = by_name(revise(BOXES + "b.jpg,4,8,12,20,cat\n", source=dest, annotated_on=annotated_on))
    assert (fixed["b.jpg"]["boxes"], fixed["b.jpg"]["labels"]) == ([box], [0])
    assert fixed["a.jpg"]["boxes"] == [[0, 0, 4, 4]]


@pytest.mark.parametrize(
    ("size", "box"),
    [("24,32", [4, 8, 12, 20]), ("48,64", [2, 4, 6, 10]), ("64,48", [14, 2, 20, 6]), ("99,99", None)],
)
def test_a_stated_size_says_which_image_was_annotated(revise, shrunk, size, box):
    table = f"filename,width,height,xmin,ymin,xmax,ymax,label\nb.jpg,{size},4,8,12,20,cat\n"
    if box:
        assert by_name(revise(table))["b.jpg"]["boxes"] == [box]
    else:
        with pytest.raises(sk.ShardkitError, match="are for a 99x99 image"):
            revise(table)


def test_a_dataset_that_records_no_origins_is_not_guessed_at(revise, shrunk, dest):
    (dest / "columns.index").unlink()
    sk.write(dest, repacked := dest.with_name("repacked"))
    for source in (dest, repacked):
        with pytest.raises(sk.ShardkitError, match="does not record whether its images"):
            revise(BOXES + "a.jpg,4,8,12,20,cat\n", source=source)
    assert by_name(revise(BOXES + "a.jpg,4,8,12,20,cat\n", annotated_on="shards"))["a.jpg"]["boxes"] == [
        [4, 8, 12, 20]
    ]
    sized = "filename,width,height,xmin,ymin,xmax,ymax,label\n{},64,48,4,8,12,20,cat\n"
    assert by_name(revise(sized.format("a.jpg")))["a.jpg"]["boxes"] == [[2, 4, 6, 10]]
    with pytest.raises(sk.ShardkitError, match="are for a 48x64 image"):
        revise(sized.format("b.jpg"))


@pytest.mark.parametrize(("annotated_on", "columns"), [("shards", 4), ("upright", 1)])
def test_runs_of_pixels_need_their_image_named(revise, dest, annotated_on, columns):
    sk.write([{"image": picture(0), "filename": "a.jpg"}], dest, resize=24)
    table = "filename,EncodedPixels\na.jpg,1 96\n"
    with pytest.raises(sk.ShardkitError, match="--annotated-on shards"):
        revise(table)
    mask = class_map(by_name(revise(table, annotated_on=annotated_on))["a.jpg"])
    assert mask[:, :columns].all() and not mask[:, columns:].any()


def test_an_image_with_no_yolo_file_keeps_its_objects(revise, shrunk, dest):
    fixed = by_name(revise({"labels/a.txt": "1 0.5 0.5 0.5 0.5\n"}, "labels"))
    assert (fixed["a.jpg"]["boxes"], fixed["a.jpg"]["labels"]) == ([[8, 6, 24, 18]], [1])
    assert fixed["b.jpg"] == by_name(dest)["b.jpg"]


def test_masks_of_either_size_join_the_boxes_that_are_there(shrunk, dest, tmp_path):
    large, small = np.zeros((48, 64), np.uint8), np.zeros((32, 24), np.uint8)
    large[:24], small[:, :6] = 1, 2
    make(tmp_path / "masks", files={"a.png": large, "b.png": small})
    sk.write(dest, tmp_path / "fixed", masks=tmp_path / "masks")
    fixed = by_name(tmp_path / "fixed")
    assert np.array_equal(class_map(fixed["a.jpg"]), large[::2, ::2])
    assert np.array_equal(class_map(fixed["b.jpg"]), small)
    assert (fixed["a.jpg"]["boxes"], fixed["b.jpg"]["boxes"]) == ([[0, 0, 4, 4]], [[0, 0, 8, 8]])
    make(tmp_path / "colour", files={"a.png": Image.new("RGB", (64, 48), "red")})
    with pytest.raises(sk.ShardkitError, match="masks are in colour"):
        sk.write(tmp_path / "fixed", tmp_path / "again", masks=tmp_path / "colour")


def test_new_objects_must_be_as_complete_as_those_that_stay(revise, tmp_path, dest):
    document = {
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in (1, 2)],
        "categories": [{"id": 7, "name": "cat"}],
        "annotations": [{"image_id": n, "category_id": 7, "bbox": [1, 1, 9, 9]} for n in (1, 2)],
    }
    sk.write(make(tmp_path / "in", "1.jpg 2.jpg", {"coco.json": json.dumps(document)}), dest)
    with pytest.raises(sk.ShardkitError, match="new objects lack the iscrowd"):
        revise(BOXES + "1.jpg,4,8,12,20,cat\n")
    with pytest.raises(sk.ShardkitError, match="or an id"):
        revise(BOXES + "1.jpg,4,8,12,20,7\n")
    fixed = revise(BOXES + "1.jpg,4,8,12,20,cat\n2.jpg,4,8,12,20,dog\n")
    assert manifest(fixed)["fields"].keys() == manifest(dest)["fields"].keys() - {"iscrowd"}
    assert manifest(fixed)["category_ids"] == [7, None]


@pytest.mark.parametrize(
    ("folder", "annotations", "options"),
    [
        ("coco", "annotations", {}),
        ("coco-keypoints", "annotations", {"keypoints": True}),
        ("voc-bccd", "Annotations", {}),
        ("yolo", "config.yaml", {}),
        ("labelme/instance_segmentation", ".", {}),
        ("roboflow-csv", "test/_classes.csv", {}),
        ("hf-imagefolder", "train/metadata.jsonl", {}),
    ],
)
def test_a_real_sources_own_annotations_change_nothing(shared, tmp_path, dest, folder, annotations, options):
    source = shared / "annotated" / folder
    sk.write(source, dest, resize=96, draft=True, **options)
    sk.write(dest, tmp_path / "fixed", annotations=source / annotations, annotated_on="upright", **options)
    assert contents(tmp_path / "fixed") == contents(dest)
