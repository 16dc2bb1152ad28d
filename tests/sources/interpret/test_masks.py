import pickle

import numpy as np
import pytest
from PIL import Image

from shardkit.errors import ShardkitError
from tests.sources.exports import HEIGHT, WIDTH, column, ids, make, names, notes, problems
from tests.sources.internals import open_source


def drawn(source, split=""):
    masks = pickle.loads(pickle.dumps(column(source, "mask", split)))
    return {name: mask and mask(HEIGHT, WIDTH) for name, mask in masks.items()}


def with_palette(pixels):
    image = Image.fromarray(pixels)
    image.putpalette(bytes(range(256))[::-1] * 3)
    return image


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (ids(0, 3, 255), ids(0, 3, 255)),
        (with_palette(ids(0, 3, 255)), ids(0, 3, 255)),
        (ids(0, 300, 65535, dtype=np.uint16), ids(0, 300, 65535, dtype=np.uint16)),
        (ids(0, 1, dtype=bool), ids(0, 1)),
        (np.dstack([ids(0, 7)] * 3), ids(0, 7)),
    ],
    ids=["grey", "palette", "16-bit", "1-bit", "grey as RGB"],
)
def test_masks_keep_their_ids(tmp_path, mask, expected):
    make(tmp_path, "photos/1.jpg photos/2.jpg", {"drawn/1.png": mask, "drawn/3.png": mask})
    for root in (tmp_path, tmp_path / "photos"):
        source = open_source(root, masks=tmp_path / "drawn")
        found = drawn(source)
        assert np.array_equal(found["1.jpg"], expected) and found["1.jpg"].dtype == expected.dtype
        assert found["2.jpg"] is None and "label" not in source.fields
        assert "1 mask with no image" in notes(source)


@pytest.mark.parametrize(
    ("image", "mask", "folder"),
    [
        ("images/{}/1.jpg", "annotations/{}/1.png", None),
        ("{}/images/1.png", "{}/masks/1.png", None),
        ("{}/1.jpg", "{}_masks/1_mask.png", None),
        ("{}/1.png", "{}annot/1.png", None),
        ("{}/1.jpg", "{}/1_mask.png", "."),
        ("{}/1.jpg", "{}/1.png", "."),
        ("leftImg8bit/{}/1_leftImg8bit.png", "gtFine/{}/1_gtFine_labelIds.png", "gtFine"),
    ],
)
def test_layouts(tmp_path, image, mask, folder):
    masks = {mask.format("train"): ids(1), mask.format("val"): ids(2)}
    make(tmp_path, [image.format("train"), image.format("val")], masks)
    source = open_source(tmp_path, masks=folder and tmp_path / folder)
    assert [[mask.max() for mask in drawn(source, split).values()] for split in ("train", "val")] == [
        [1],
        [2],
    ]
    assert source.classes == []


@pytest.mark.parametrize(
    ("endings", "masks", "expected"),
    [
        ("color instanceIds labelIds labelTrainIds", None, 3),
        ("color instanceIds labelIds labelTrainIds", "gtFine/*_labelTrainIds.png", 4),
        ("color labelTrainIds", "gtFine", 2),
    ],
)
def test_cityscapes(tmp_path, endings, masks, expected):
    stems = ["train/bonn/bonn_1", "train/jena/jena_1", "val/ulm/ulm_1"]
    files = {f"gtFine/{s}_gtFine_{e}.png": ids(n) for s in stems for n, e in enumerate(endings.split(), 1)}
    make(tmp_path, [f"leftImg8bit/{stem}_leftImg8bit.png" for stem in stems], files)
    source = open_source(tmp_path, masks=masks and tmp_path / masks)
    assert [mask.max() for mask in drawn(source, "train").values()] == [expected] * 2
    assert source.classes == [] and "Left out" not in notes(source)


@pytest.mark.parametrize("top", ["bottle", ""])
def test_mvtec_good_images_have_an_empty_mask(tmp_path, top):
    for name in ("bottle", "cable"):
        masks = {f"ground_truth/{kind}/000_mask.png": ids(0, 255) for kind in ("bent", "cut")}
        make(
            tmp_path / name,
            [f"{f}/000.png" for f in ("train/good", "test/good", "test/bent", "test/cut")],
            masks,
        )
    source = open_source(tmp_path / top)
    for split, count in (("train", 1), ("test", 3)):
        assert len(found := drawn(source, split)) == count * (1 if top else 2)
        assert all(mask.max() == (0 if "good" in name else 255) for name, mask in found.items())


def test_classes_called_mask_stay_classes(tmp_path):
    assert open_source(make(tmp_path, "mask/1.png no_mask/1.png")).classes == ["mask", "no_mask"]


def test_a_mask_is_not_lent_to_another_class(tmp_path):
    make(tmp_path, "images/a/1.jpg images/b/1.jpg", {"masks/b/1.png": ids(5)})
    found = drawn(open_source(tmp_path / "images", masks=tmp_path / "masks"))
    assert found["a/1.jpg"] is None and found["b/1.jpg"].max() == 5


def test_real_colour_masks_get_one_id_a_colour(shared):
    root = shared / "annotated/coco-dali"
    source = open_source(root / "images", masks=root / "pixelwise_masks")
    assert "1 = #0000ff, 2 = #00ff00, 3 = #ff0000" in notes(source)
    colours = np.array([(0, 0, 0), (0, 0, 255), (0, 255, 0), (255, 0, 0)], np.uint8)
    for sample in source.splits[""]:
        expected = np.array(Image.open(root / "pixelwise_masks" / sample.filename.replace(".jpg", ".png")))
        assert np.array_equal(colours[sample.values["mask"](*expected.shape[:2])], expected)


def test_cvat_names_the_colours(tmp_path):
    labelmap = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:200,0,0::\ndog:0,9,0::\n"
    files = {"labelmap.txt": labelmap, "SegmentationClass/1.png": np.dstack([ids(200, 0), ids(0, 9), ids(0)])}
    source = open_source(make(tmp_path, "JPEGImages/1.jpg", files))
    assert source.classes == ["background", "cat", "dog"] and np.array_equal(
        drawn(source)["1.jpg"], ids(1, 2)
    )


def test_black_and_white_masks_are_pointed_out(tmp_path):
    assert "only 0 and 255" in notes(
        open_source(make(tmp_path, "images/1.jpg", {"masks/1.png": ids(0, 255)}))
    )


def test_a_mask_in_the_stored_orientation_states_its_size(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    make(tmp_path, "images/1.jpg", {"masks/1.png": ids(1), "masks/2.png": ids(1).T.copy()})
    for name in "12":
        Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / f"images/{name}.jpg", exif=exif)
    assert [s.stated_size for s in open_source(tmp_path).splits[""]] == [(HEIGHT, WIDTH), (WIDTH, HEIGHT)]


def test_bad_masks_are_found_before_writing(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    masks = {"m/1.png": ids(1)[:9], "m/2.jpg": ids(1), "m/3.png": "x", "m/4.png": noise, "m/5.png": ids(1)}
    source = open_source(make(tmp_path, [f"{n}.jpg" for n in range(1, 6)], masks), masks=tmp_path / "m")
    causes = ["is 9x64 and its image is 48x64", "is a JPEG", "cannot be read", "over 256 colours"]
    assert all(cause in problem for cause, problem in zip(causes, problems(source), strict=True))
    assert names(source) == {"": ["5.jpg"]}


def test_masks_that_match_nothing(tmp_path):
    with pytest.raises(ShardkitError, match="is named after an image"):
        open_source(make(tmp_path, "1.jpg", {"m/x.png": ids(1)}), masks=tmp_path / "m")
