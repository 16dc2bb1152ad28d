"""Sources whose annotations could be lost or misread without a word."""

import io
import json
import tarfile

import numpy as np
import pytest
from PIL import Image

import shardkit as sk
from shardkit.errors import ShardkitError
from tests.sources.exports import coco, column, ids, make, notes
from tests.sources.internals import open_source

B = [40, 30, 60, 45]
TRIANGLE = [40, 30, 60, 30, 60, 45]
PICTURE = Image.new("RGB", (64, 48))


def frames(root, *records):
    return make(
        root, [f"{i}.jpg" for i in range(len(records))], {f"{i}.json": r for i, r in enumerate(records)}
    )


def said(source, root, **options):
    return str(sk.write(source, root / "out", **options))


def tar(path, record):
    image = io.BytesIO()
    PICTURE.save(image, "JPEG")
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as file:
        for name, data in (("a.jpg", image.getvalue()), ("a.json", json.dumps(record).encode())):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            file.addfile(member, io.BytesIO(data))


@pytest.mark.parametrize(
    ("other", "labels"),
    [([], []), ({"boxes": [B], "labels": ["b"]}, ["b"]), ({"things": [{"box": B, "class": "b"}]}, ["b"])],
)
def test_files_may_differ_in_their_keys(tmp_path, other, labels):
    source = open_source(frames(tmp_path, other, [{"bbox": B, "label": "a"}]))
    assert column(source, "labels") == {"0.jpg": labels, "1.jpg": ["a"]}
    assert set(source.fields) == {"image", "filename", "boxes", "labels"}


def test_a_second_set_of_boxes_is_named(tmp_path):
    source = frames(tmp_path / "in", {"bboxes": [B], "ignored": [{"bbox": B}]})
    assert '"ignored" is stored as it is' in said(source, tmp_path)


@pytest.mark.parametrize("mask", [ids(0, 1).tolist(), ids(0, 255).tolist(), [TRIANGLE]])
def test_a_lone_box_has_its_mask_read_like_the_others(tmp_path, mask):
    source = open_source(frames(tmp_path, *({"bboxes": [B] * n, "mask": [mask] * n} for n in (1, 0, 2))))
    one, none, two = (masks(48, 64) for masks in column(source, "masks").values())
    assert (none, two) == ([], one * 2) and len(one[0]) > 1
    assert set(source.fields) == {"image", "filename", "boxes", "labels", "masks"}


def test_no_polygons_and_polygons_outside(tmp_path):
    source = frames(tmp_path / "in", *({"mask": m} for m in ([], [TRIANGLE], [[v * 10 for v in TRIANGLE]])))
    assert not column(open_source(source), "mask")["0.jpg"](48, 64).any()
    counts = sk.write(source, tmp_path / "out").counts
    assert (counts["no_mask"], counts["outside_masks"]) == (0, 1)


@pytest.mark.parametrize(
    "size",
    [
        {"imageWidth": 64, "imageHeight": 48},
        {"size": {"width": 64, "height": 48}},
        {"img_w": 64, "img_h": 48},
    ],
)
@pytest.mark.parametrize("boxes", [{"bboxes": [B]}, {"objects": [{"bbox": B}]}])
def test_spellings_of_the_size(tmp_path, size, boxes):
    assert open_source(frames(tmp_path, boxes | size)).splits[""][0].stated_size == (48, 64)


def test_a_table_states_the_size_of_the_image_and_not_of_the_box(tmp_path):
    table = "filename,width,height,xmin,ymin,xmax,ymax\na.jpg,64,48,1,2,11,22\nb.jpg,10,20,1,2,11,22\n"
    samples = open_source(make(tmp_path, "a.jpg b.jpg", {"t.csv": table})).splits[""]
    assert [sample.stated_size for sample in samples] == [(48, 64), None]


def test_hugging_face_objects(tmp_path):
    rows = [{"image": PICTURE, "objects": {"bbox": [[1, 2, 3, 4]] * n, "category": [1] * n}} for n in (1, 0)]
    with pytest.raises(ShardkitError, match="box_format="):
        said(rows, tmp_path)
    source = open_source(rows, scratch=tmp_path, box_format="xywh")
    assert [s.values for s in source.splits[""]] == [
        {"boxes": [[1, 2, 4, 6]], "labels": [1]},
        {"boxes": [], "labels": []},
    ]
    assert "objects (value)" in said(rows, tmp_path, field_types={"objects": "value"})


def test_coco_detection(tmp_path):
    from torchvision.datasets import CocoDetection

    document = coco(["a.jpg", "b.jpg"], segmentation=[TRIANGLE])
    document["annotations"].pop()
    root = make(tmp_path / "in", "a.jpg b.jpg", {"c.json": document})
    dataset = CocoDetection(root, root / "c.json")
    assert column(open_source(dataset, scratch=tmp_path), "boxes") == {"0": [[1, 2, 11, 22]], "1": []}
    fields = sk.write(dataset, tmp_path / "out", resize=24).fields
    assert {"boxes", "labels", "masks"} <= fields.keys() and "label" not in fields


def test_pillow_masks_and_other_grids(tmp_path):
    rows = [{"image": PICTURE, "annotation": Image.fromarray(ids(0, 3)), "depth": np.zeros((48, 64))}]
    with pytest.raises(ShardkitError, match=r'"depth" would not follow.*--pair depth=depth'):
        sk.write(rows, tmp_path / "out", resize=24)
    summary = sk.write(rows, tmp_path / "out")
    assert "mask" in summary.fields and '"depth" is stored as it is' in str(summary)


def test_tars_named_after_splits(tmp_path):
    for name in ("train-0.tar", "val-0.tar"):
        tar(tmp_path / "in" / name, {"bboxes": [B]})
    summary = sk.write(tmp_path / "in", tmp_path / "apart")
    assert summary.splits == {"train": 1, "val": 1} and "is stored as it is" in str(summary)
    assert sk.write(str(tmp_path / "in/*.tar"), tmp_path / "wild").splits == summary.splits


@pytest.mark.parametrize(
    ("images", "note"),
    [
        ("a/train/1.jpg a/test/1.jpg b/train/1.jpg b/test/1.jpg", "splits   test 2, train 2"),
        (
            "train/Cat/1.jpg train/Dog/1.jpg val/cat/1.jpg val/Dog/1.jpg",
            "val has 1 class that train lacks: cat",
        ),
    ],
)
def test_doubtful_splits(tmp_path, images, note):
    assert note in said(make(tmp_path / "in", images), tmp_path)


def test_one_bit_masks_among_black_and_white(tmp_path):
    masks = {"masks/1.png": ids(0, 1, dtype=bool), "masks/2.png": ids(0, 255)}
    source = open_source(make(tmp_path, "images/1.jpg images/2.jpg", masks))
    assert "0 and 1 (1.png) and others 0 and 255 (2.png)" in notes(source)


def test_timestamps_keep_every_digit(tmp_path):
    sk.write(make(tmp_path / "in", "a.jpg", {"t.csv": "filename,t\na.jpg,1700000000.25\n"}), tmp_path / "out")
    [batch] = sk.WebLoader(tmp_path / "out", 1, num_workers=0)
    assert batch["t"].tolist() == [1700000000.25]
