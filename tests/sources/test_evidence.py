"""A reading needs evidence. Without it, the source is refused with the flag that settles it."""

import json

import numpy as np
import pytest
from PIL import Image

import shardkit as sk
from shardkit.errors import ShardkitError
from tests.sources.exports import HEIGHT, WIDTH, coco, column, ids, make, names, notes, problems, voc
from tests.sources.internals import open_source

LARGE = Image.new("RGB", (640, 480))


def scene(seed, scale=1, noise=0):
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(40, 216, (4, 4, 3), np.uint8))
    pixels = np.asarray(image.resize((WIDTH * scale, HEIGHT * scale), Image.Resampling.BILINEAR))
    return (pixels + rng.integers(-noise, noise + 1, pixels.shape)).astype(np.uint8)


@pytest.mark.parametrize(
    ("one", "other", "second"),
    [
        ("img_dir/train/{}.jpg", "ann_dir/train/{}.png", lambda n: ids(0, 1)),
        ("leftImg8bit/bonn/b_{}_leftImg8bit.png", "gtFine/bonn/b_{}_gtFine_color.png", scene),
        ("DIV2K_HR/{}.png", "DIV2K_LR/X2/{}x2.png", lambda n: scene(n + 9)),
        ("benign/{}.png", "benign/{}_mask.png", lambda n: ids(0, 1)),
        ("street/blur/{}.png", "street/sharp/{}.png", scene),
        ("training/image_2/00000{}_10.png", "training/image_3/00000{}_10.png", lambda n: scene(n + 9)),
        ("fotos/{}.jpg", "vorlagen/{}.png", lambda n: ids(0, 3)),
        ("training/images/2{}_training.tif", "training/1st_manual/2{}_manual1.gif", lambda n: ids(0, 255)),
        ("train/{}_sat.jpg", "train/{}_mask.png", lambda n: ids(0, 255)),
        ("rgb/rgb_000{}.jpg", "depth/sync_depth_000{}.png", lambda n: np.uint16(scene(n + 9)[..., 0]) * 30),
        ("klein/{}.png", "gross/{}.png", lambda n: scene(n, scale=2)),
        ("A/{}.png", "B/{}.png", lambda n: scene(n, noise=20)),
    ],
)
def test_masks_and_second_halves_are_not_a_class(tmp_path, one, other, second):
    files = {one.format(n): scene(n) for n in range(4)} | {other.format(n): second(n) for n in range(4)}
    with pytest.raises(ShardkitError, match=r"halves of a pair.*--masks.*--format folders"):
        open_source(make(tmp_path, "", files))
    assert sum(map(len, open_source(tmp_path, format="flat").splits.values())) == 8


def test_the_flag_that_the_refusal_names_works(tmp_path):
    make(tmp_path, "img_dir/0.png img_dir/1.png", {f"ann_dir/{n}.png": ids(0, n + 1) for n in range(2)})
    masks = column(open_source(tmp_path, masks=tmp_path / "ann_dir"), "mask")
    assert {name: mask(HEIGHT, WIDTH).max() for name, mask in masks.items()} == {"0.png": 1, "1.png": 2}


def test_masks_may_lie_among_the_images_of_a_subfolder(tmp_path):
    make(
        tmp_path, "train/0_sat.jpg train/1_sat.jpg", {f"train/{n}_mask.png": ids(0, n + 1) for n in range(2)}
    )
    masks = column(open_source(tmp_path, masks=tmp_path / "train"), "mask", "train")
    assert {name: mask(HEIGHT, WIDTH).max() for name, mask in masks.items()} == {
        "0_sat.jpg": 1,
        "1_sat.jpg": 2,
    }


def test_a_table_of_captions_is_not_a_list_of_classes(tmp_path):
    make(tmp_path, "a.jpg b.jpg", {"captions.txt": "image,caption\na.jpg,A dog runs .\nb.jpg,A cat sits .\n"})
    source = open_source(tmp_path)
    assert column(source, "caption") == {"a.jpg": "A dog runs .", "b.jpg": "A cat sits ."}


def test_a_split_file_that_names_no_image_is_named(tmp_path):
    make(tmp_path, "a.jpg b.jpg", {"train.txt": "1 0\n2 1\n"})
    assert "Not read: train.txt" in notes(open_source(tmp_path))


def test_classes_may_number_their_files_alike(tmp_path):
    files = {
        f"{name}/{n}.png": scene(n + 9 * at) for at, name in enumerate(("cat", "left")) for n in range(6)
    }
    assert open_source(make(tmp_path, "", files)).classes == ["cat", "left"]


def test_many_classes_of_like_objects_are_classes(tmp_path):
    files = {f"apple{kind}/{n}.png": scene(n, noise=kind) for kind in range(8) for n in range(3)}
    assert len(open_source(make(tmp_path, "", files)).classes) == 8


def boxes(root, header, rows, **options):
    table = "\n".join([f"file,{header}", *(f"a.jpg,{row}" for row in rows)])
    return open_source(make(root, "", {"a.jpg": LARGE, "t.csv": table}), **options)


@pytest.mark.parametrize("odd", [1, 5])
def test_a_few_boxes_over_the_edge_decide_nothing(tmp_path, odd):
    rows = [f"{100 + n},{100 + n},40,40" for n in range(199)] + ["610,200,40,40"] * odd
    with pytest.raises(ShardkitError, match=rf"xywh or cxcywh.* {odd} as xywh.*--box-format"):
        boxes(tmp_path, "x,y,w,h", rows)
    assert column(boxes(tmp_path, "x,y,w,h", rows[:200] + ["2,2,40,40"] * 25), "boxes")["a.jpg"][0] == [
        100,
        100,
        140,
        140,
    ]


def test_small_boxes_that_fit_exactly_from_a_corner(tmp_path):
    rows = [f"{100 + n},100,40,40" for n in range(95)] + ["2,2,40,40"] * 5
    assert column(boxes(tmp_path, "x,y,w,h", rows), "boxes")["a.jpg"][0] == [100, 100, 140, 140]


def test_what_may_be_percentages_is_asked_about(tmp_path):
    rows = [f"{n}.5,20,{90 + n},80.25" for n in range(5)]
    with pytest.raises(ShardkitError, match=r"percentages.*--box-format"):
        boxes(tmp_path, "xmin,ymin,xmax,ymax", rows)
    source = boxes(tmp_path, "xmin,ymin,xmax,ymax", rows, box_format="xyxy")
    assert column(source, "boxes")["a.jpg"][0] == [0.5, 20, 90, 80.25]


def test_one_box_in_pixels_does_not_make_fractions_pixels(tmp_path):
    table = "file,x1,y1,x2,y2\n1.jpg,.25,.25,.5,.5\n2.jpg,.25,.25,.5,.5\n3.jpg,4,4,30,30"
    source = open_source(make(tmp_path, "1.jpg 2.jpg 3.jpg", {"t.csv": table}))
    assert [sample.relative_boxes for sample in source.splits[""]] == [True, True]
    assert "line 4: it is in pixels" in problems(source)[0]


@pytest.mark.parametrize(
    "files",
    [{"c.json": coco(["a.jpg"], bbox=[0.25, 0.25, 0.25, 0.5])}, {"a.xml": voc(("a", 0.25, 0.25, 0.5, 0.75))}],
)
def test_fractions_in_formats_that_promise_pixels(tmp_path, files):
    sk.write(make(tmp_path / "in", "a.jpg", files), tmp_path / "out")
    assert sk.Dataset(tmp_path / "out")[0]["boxes"].tolist() == [[16, 12, 32, 36]]


@pytest.mark.parametrize("config", [{}, {"data.yaml": "names: [a]"}])
def test_a_pose_with_visibility_gives_its_box(tmp_path, config):
    source = open_source(make(tmp_path, "a.jpg", {"a.txt": "0 .5 .5 .5 .5 .4 .3 2 .6 .3 1"} | config))
    assert column(source, "boxes") == {"a.jpg": [[0.25, 0.25, 0.75, 0.75]]} and "masks" not in source.fields


def test_a_line_that_may_be_a_pose_or_a_polygon(tmp_path):
    with pytest.raises(ShardkitError, match=r"kpt_shape: \[3, 2\]"):
        open_source(make(tmp_path, "a.jpg", {"a.txt": "0 .5 .5 .5 .5 .4 .3 .6 .3 .5 .6"}))
    source = open_source(make(tmp_path, "", {"data.yaml": "names: [a]\nkpt_shape: [3, 2]"}))
    assert column(source, "boxes") == {"a.jpg": [[0.25, 0.25, 0.75, 0.75]]}
    assert "masks" in open_source(make(tmp_path, "", {"data.yaml": "names: [a]"})).fields


def test_backgrounds_in_a_folder_of_their_own(tmp_path):
    files = {"labels/train/a.txt": "0 .5 .5 .2 .2", "data.yaml": "train: images/train\nnames: [thing]"}
    source = open_source(make(tmp_path, "images/train/a.jpg images/train/empty/b.jpg", files))
    assert column(source, "labels", "train") == {"a.jpg": ["thing"], "empty/b.jpg": []}


def test_a_background_does_not_join_the_splits_of_the_label_folders(tmp_path):
    files = {"labels/train/a.txt": "0 .5 .5 .2 .2", "labels/val/b.txt": "0 .5 .5 .2 .2"}
    assert list(open_source(make(tmp_path, "images/a.jpg images/b.jpg images/c.jpg", files)).splits) == [
        "train",
        "val",
    ]


@pytest.mark.parametrize("name", ["LabelName", "animal"])
def test_an_unknown_class_column_is_asked_about(tmp_path, name):
    header, rows = f"{name},XMin,XMax,YMin,YMax", ["cat,.1,.4,.1,.4", "dog,.5,.9,.5,.9"]
    with pytest.raises(ShardkitError, match=f"--label-column {name}.*--field {name}:value"):
        boxes(tmp_path, header, rows)
    assert column(boxes(tmp_path, header, rows, label_column=name), "labels") == {"a.jpg": ["cat", "dog"]}
    assert boxes(tmp_path, header, rows, field_types={name: "value"}).classes == ["object"]


def test_brackets_stay_in_class_names(tmp_path):
    rows = ["\"[[1, 1, 9, 9], [2, 2, 20, 20]]\",\"['crane (bird)', 'dog [toy]']\""]
    assert boxes(tmp_path, "boxes,labels", rows, box_format="xyxy").classes == ["crane (bird)", "dog [toy]"]


def test_a_missing_mask_is_not_all_object(tmp_path):
    source = open_source(make(tmp_path / "in", "images/1.jpg images/2.jpg", {"masks/1.png": ids(0, 255)}))
    assert names(source) == {"": ["1.jpg"]} and "2.jpg: it has no mask" in problems(source)[0]
    rows = [{"image": scene(0), "mask": ids(0, 255)}, {"image": scene(1), "mask": None}]
    with pytest.raises(ShardkitError, match="all object"):
        sk.write(rows, tmp_path / "out")


CAPTIONS = {"0.jpg": '"Sunset over a lake', "1.jpg": "a dog", "2.jpg": 'a record of 12"'}


def test_stray_quotes_swallow_no_rows(tmp_path):
    text = "file\ttitle\n" + "".join(f"{name}\t{caption}\n" for name, caption in CAPTIONS.items())
    assert column(open_source(make(tmp_path / "a", list(CAPTIONS), {"t.tsv": text})), "title") == CAPTIONS
    with pytest.raises(ShardkitError, match="line 2: a quotation mark"):
        open_source(make(tmp_path / "b", list(CAPTIONS), {"t.csv": text.replace("\t", ",")}))
    quoted = make(tmp_path / "c", "0.jpg", {"t.csv": 'file,title\n0.jpg,"one, two\nthree, four"\n'})
    assert column(open_source(quoted), "title") == {"0.jpg": "one, two\nthree, four"}


@pytest.mark.parametrize("rest", ["day0/1.jpg day0/2.jpg day1/3.jpg", "1.jpg 2.jpg 3.jpg"])
def test_one_test_folder_drops_nothing(tmp_path, rest):
    with pytest.raises(ShardkitError, match="test/ could be splits"):
        open_source(make(tmp_path, f"{rest} test/old/9.jpg"))
    assert len(open_source(tmp_path, format="flat").splits[""]) == 4


STUDIO_BOX = {"x": 10, "y": 20, "width": 70, "height": 60, "rotation": 0, "rectanglelabels": ["fox"]}
STUDIO_RESULT = {"from_name": "label", "to_name": "image", "value": STUDIO_BOX}
VIA = {
    "filename": "a.jpg",
    "regions": [{"shape_attributes": {"name": "rect", "x": 1}, "region_attributes": {}}],
}
KITTI = "Car 0.00 0 -1.58 58.01 17.33 61.12 20.12 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"


@pytest.mark.parametrize(
    ("file", "content", "tool"),
    [
        (
            "annotations.xml",
            '<annotations>\n <version>1.1</version><image name="a.jpg"/></annotations>',
            "CVAT",
        ),
        ("min.json", [{"image": "/data/upload/1/a.jpg", "label": [STUDIO_BOX]}], "Label Studio"),
        (
            "full.json",
            [{"data": {"image": "a.jpg"}, "annotations": [{"result": [STUDIO_RESULT]}]}],
            "Label Studio",
        ),
        ("t.csv", 'image,label\na.jpg,"' + json.dumps([STUDIO_BOX]).replace('"', '""') + '"', "Label Studio"),
        ("via.json", {"a.jpg123": VIA}, "VIA"),
        ("via.csv", "filename,region_id,region_shape_attributes\na.jpg,0,{}", "VIA"),
        ("label_2/a.txt", KITTI, "KITTI"),
        ("labelTxt/a.txt", "imagesource:GoogleEarth\ngsd:0.1\n1 1 9 1 9 9 1 9 plane 0\n", "DOTA"),
        ("labelTxt/a.txt", "1.0 1.0 9.0 1.0 9.0 9.0 1.0 9.0 small-vehicle 0\r\n", "DOTA"),
    ],
)
def test_other_tools_are_refused_by_name(tmp_path, file, content, tool):
    make(tmp_path, "a.jpg", {file: content})
    for options, fix in (({}, "--format flat"), ({"annotations": file}, "")):
        with pytest.raises(ShardkitError, match=f"it is .*{tool}.*{fix}"):
            open_source(tmp_path, **options)
    assert names(open_source(tmp_path, format="flat")) == {"": ["a.jpg"]}
    assert file in notes(open_source(make(tmp_path, "", {"coco.json": coco(["a.jpg"])})))


@pytest.mark.parametrize(("file", "step"), [("pets.zip", "unpack it"), ("a.jxl", "pillow-jxl-plugin")])
def test_files_that_hold_images_are_named(tmp_path, file, step):
    for source in (make(tmp_path, "", {file: "x"}), tmp_path / file):
        with pytest.raises(ShardkitError, match=step):
            open_source(source)
    assert step in notes(open_source(make(tmp_path, "b.jpg")))


@pytest.mark.parametrize("file", ["meta.csv", "labels.pkl", "boxes.npz", "labels.xlsx"])
def test_what_may_be_annotations_is_named(tmp_path, file):
    assert file in notes(open_source(make(tmp_path, "a.jpg", {file: "file,label\na.jpg,oak"})))


@pytest.mark.parametrize(
    "classes", [["crane", "ant", "crane"], ["3.0", "3", " a  b", ""], ["10", "20"], ["1", "0", "A"], []]
)
@pytest.mark.parametrize("split", [{}, {"split_by": "site"}])
def test_classes_takes_back_any_datasets_list(tmp_path, classes, split):
    class Rows(list):
        pass

    rows = Rows({"image": scene(0), "site": "north"} | ({"label": n} if classes else {}) for n in range(2))
    rows.classes = classes
    sk.write(rows, tmp_path / "old", **split)
    for number, source in enumerate((rows, list(rows), tmp_path / "old")):
        assert sk.write(source, tmp_path / f"new{number}", classes=tmp_path / "old").classes == classes


@pytest.mark.parametrize("listed", ["10\n20\n", "1\n0\nA\n", "a\nb\na\nc\n"])
def test_a_yolo_export_takes_its_own_datasets_classes(tmp_path, listed):
    last = listed.count("\n") - 1
    make(tmp_path / "in", "a.jpg", {"a.txt": f"0 .5 .5 .2 .2\n{last} .5 .5 .2 .2", "classes.txt": listed})
    sk.write(tmp_path / "in", tmp_path / "old")
    found = column(open_source(tmp_path / "in", classes=tmp_path / "old"), "labels")
    assert found == {"a.jpg": [listed.split()[0], listed.split()[-1]]}
