import numpy as np
import pytest
from PIL import Image

from shardkit.errors import ShardkitError
from tests.sources.exports import HEIGHT, WIDTH, column, ids, make, names, notes, problems
from tests.sources.internals import from_runs, open_source, to_runs

BOXES = [[40, 30, 60, 45], [1, 2, 3, 4]]  # only corners fit the image
SQUARE = np.zeros((HEIGHT, WIDTH), np.uint8)
SQUARE[10:30, 20:50] = 1
RLE = {"size": [HEIGHT, WIDTH], "counts": to_runs(SQUARE)}


def read(root, *records, **options):
    files = {f"ann/{i}.json": record for i, record in enumerate(records)}
    return open_source(make(root, [f"frames/{i}.jpg" for i in range(len(records))], files), **options)


@pytest.mark.parametrize(
    "name", [{}, {"filename": "0001.json"}, {"filename": "0001.jpg"}, {"filename": None}]
)
@pytest.mark.parametrize(
    ("image", "file"),
    [("0001.jpg", "0001.json"), ("0001.jpg", "0001.jpg.json"), ("images/0001.jpg", "annotations/0001.json")],
)
def test_files_find_their_images(tmp_path, name, image, file):
    source = open_source(make(tmp_path, [image], {file: name | {"bboxes": BOXES, "speed": 3}}))
    assert source.splits[""][0].values == {"boxes": BOXES, "labels": [0, 0], "speed": 3}
    assert (names(source), source.classes) == ({"": ["0001.jpg"]}, ["object"])


def test_annotations_elsewhere_and_names_that_repeat(tmp_path):
    clips = [f"clip{i}" for i in range(12)]
    make(tmp_path, [f"frames/{c}/1.jpg" for c in clips[1:]], {f"ann/{c}/1.json": {"clip": c} for c in clips})
    for source in (open_source(tmp_path), open_source(tmp_path / "frames", annotations=tmp_path / "ann")):
        assert {s.filename: s.values["clip"] for s in source.splits[""]} == {
            f"{c}/1.jpg": c for c in clips[1:]
        }
        assert [where.split("/")[-2] for where, _ in source.problems] == ["clip0"]


@pytest.mark.parametrize("count", [2, 12])
def test_a_file_never_takes_the_frame_of_another_clip(tmp_path, count):
    files = {f"clip{i}/ann/1.json": {"clip": i, "bboxes": []} for i in range(count - 1)}
    images = ["clip0/img/2.jpg", *(f"clip{i}/img/1.jpg" for i in range(1, count))]
    source = open_source(make(tmp_path, images, files))
    assert ["clip0" in where for where, _ in source.problems] == [True]
    assert all(f"clip{s.values['clip']}/" in s.image for s in source.splits.get("", ()))


@pytest.mark.parametrize("folder", ["", "json/"])
def test_a_mask_beside_its_file_is_not_the_image(tmp_path, folder):
    files = {f"{folder}1.png": SQUARE, f"{folder}1.json": {"filename": "1.json", "mask": "1.png"}}
    masks = column(open_source(make(tmp_path, "frames/1.jpg" if folder else "1.jpg", files)), "mask")
    assert np.array_equal(masks["1.jpg"](HEIGHT, WIDTH), SQUARE)


@pytest.mark.parametrize(
    ("boxes", "corners"),
    [
        (BOXES, BOXES),
        ([[40, 30, 20, 15], [0, 0, 30, 30]], [[40, 30, 60, 45], [0, 0, 30, 30]]),
        ([[54, 38, 20, 20]], [[44, 28, 64, 48]]),
        ([{"xmin": 1, "ymin": 2, "xmax": 3, "ymax": 4}], [[1, 2, 3, 4]]),
    ],
)
def test_the_only_box_format_that_fits_is_taken(tmp_path, boxes, corners):
    assert column(read(tmp_path, {"bboxes": boxes}), "boxes") == {"0.jpg": corners}


def test_boxes_that_fit_several_formats_are_asked_about(tmp_path):
    record = {"bboxes": [[10, 10, 20, 16]]}
    with pytest.raises(ShardkitError, match=r"xyxy or xywh or cxcywh.*--box-format"):
        read(tmp_path, record)
    for name, corners in [("xyxy", [10, 10, 20, 16]), ("xywh", [10, 10, 30, 26]), ("cxcywh", [0, 2, 20, 18])]:
        assert column(read(tmp_path, record, box_format=name), "boxes") == {"0.jpg": [corners]}


def test_the_box_format_is_judged_on_the_upright_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (200, 40)).save(tmp_path / "a.jpg", exif=exif)
    source = open_source(make(tmp_path, "", {"a.json": {"bboxes": [[0, 150, 30, 40]]}}))
    assert column(source, "boxes") == {"a.jpg": [[0, 150, 30, 190]]}


def test_fractions(tmp_path):
    [sample] = read(tmp_path, {"bboxes": [[0.5, 0.5, 0.25, 0.5]]}, box_format="cxcywh").splits[""]
    assert sample.relative_boxes and sample.values["boxes"] == [[0.375, 0.25, 0.625, 0.75]]


def test_values_that_go_with_the_boxes(tmp_path):
    two = {
        "bboxes": BOXES,
        "labels": ["b", "a"],
        "mask": [1, 0],
        "score": [1, 0.5],
        "size": [48, 64],
        "tags": [],
    }
    source = read(tmp_path, two, two | {"tags": ["x", "y"]}, {"bboxes": [], "labels": [], "mask": []})
    kinds = {name: source.fields[name] for name in ("mask_", "score", "size", "tags")}
    assert kinds == {"mask_": "object_int", "score": "object_float", "size": "value", "tags": "value"}
    assert column(source, "labels")["0.jpg"] == ["b", "a"]
    assert column(source, "mask_") == {"0.jpg": [1, 0], "1.jpg": [1, 0], "2.jpg": []}


@pytest.mark.parametrize(
    "flags", [[1], [True, False], [0, 1, 1, 0, 1, 0], [[1], [0]], [[1, 0]] * 3, "yes", 1]
)
def test_flags_under_the_name_mask_are_not_masks(tmp_path, flags):
    count = len(flags) if isinstance(flags, list) else 1
    source = read(tmp_path, {"bboxes": BOXES[:1] * count, "mask": flags})
    assert "mask" not in source.fields and column(source, "mask_") == {"0.jpg": flags}


@pytest.mark.parametrize(
    "mask",
    [
        SQUARE.tolist(),
        SQUARE.astype(bool).tolist(),
        SQUARE.astype(float).tolist(),
        "masks/0.png",
        "..\\masks\\0.png",
        RLE,
        [RLE],
        [20, 10, 50, 10, 50, 30, 20, 30],
        [[20, 10, 50, 10, 50, 30, 20, 30]],
        [[20, 10, 30, 10, 30, 30, 20, 30], [30, 10, 50, 10, 50, 30, 30, 30]],
        [[20, 10], [50, 10], [50, 30], [20, 30]],
        [[[20, 10], [50, 10], [50, 30], [20, 30]]],
    ],
    ids=range(12),
)
def test_every_kind_of_mask(tmp_path, mask):
    make(tmp_path, "", {"masks/0.png": SQUARE})
    masks = column(read(tmp_path, {"bboxes": BOXES, "mask": mask}, {"mask": None}), "mask")
    assert np.array_equal(masks["0.jpg"](HEIGHT, WIDTH), SQUARE) and masks["1.jpg"] is None


@pytest.mark.parametrize(
    "record",
    [
        {"objects": [{"bbox": box, "category": "a", "segmentation": RLE, "id": 5} for box in BOXES]},
        {"objects": {"bbox": BOXES, "category": ["a", "a"], "mask": [RLE, RLE], "id": [5, 5]}},
        {"boxes": BOXES, "labels": ["a", "a"], "masks": [SQUARE.tolist()] * 2, "id": [5, 5]},
        {"boxes": BOXES, "labels": ["a", "a"], "mask": [SQUARE.tolist()] * 2, "id": [5, 5]},
    ],
    ids=range(4),
)
def test_objects_with_masks(tmp_path, record):
    source = read(tmp_path, record)
    [values] = [sample.values for sample in source.splits[""]]
    assert set(source.fields) == {"image", "filename", "boxes", "labels", "masks", "id"}
    assert (values["boxes"], values["id"], source.classes) == (BOXES, [5, 5], ["a"])
    assert np.array_equal(from_runs(values["masks"](HEIGHT, WIDTH)[1], HEIGHT, WIDTH), SQUARE)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"bboxes": [[1, 2', "line 1: it is not valid JSON"),
        ("", "it is empty"),
        ("[" * 100_000, "more than 64 levels"),
        ('{"a":' * 65 + "1" + "}" * 65, "more than 64 levels"),
        ({"bboxes": [[1, 2, 3, 4], [1, 2, 3]]}, "in object 2, the box [1, 2, 3] is not four numbers"),
        ({"bboxes": [[1, 2, 3, None]]}, "not four numbers"),
        ({"bboxes": [[1, 2, 3, True]]}, "not four numbers"),
        ({"bboxes": [[1, 2, 3, float("nan")]]}, "not four numbers"),
        ({"bboxes": 3}, "not four numbers"),
        ({"bboxes": [[9, 9, 3, 4]], "labels": ["a"]}, "ends before it starts"),
        ({"bboxes": BOXES, "labels": ["a"]}, "there are 2 boxes"),
        ({"bboxes": BOXES}, "not a class"),
        ({"mask": ids(0, 1, 2)[:24, :32].tolist()}, "the mask is 24x32 and its image is 48x64"),
        ({"mask": SQUARE.T.tolist()}, "the mask is 64x48"),
        ({"mask": [[0, 1], [1, 0]]}, "the mask is 2x2"),
        ({"mask": {"size": [2, 2], "counts": [4]}}, "RLE mask is 2x2"),
        ({"mask": (SQUARE / 2).tolist()}, "not whole numbers"),
        ({"mask": np.arange(300).reshape(15, 20).tolist()}, "the mask is 15x20"),
        ({"mask": "gone.png"}, "no mask 'gone.png'"),
    ],
    ids=range(19),
)
def test_a_bad_file_costs_one_sample(tmp_path, record, cause):
    source = read(tmp_path, {"bboxes": BOXES, "labels": ["a", "b"]}, record, box_format="xyxy")
    [problem] = problems(source)
    assert "1.json" in problem and cause in problem
    assert names(source) == {"": ["0.jpg"]}


def test_brackets_in_text_are_not_nesting(tmp_path):
    text = '\\"' + "[" * 200 + "\\"
    assert column(read(tmp_path, {"text": text, "more": text}), "more") == {"0.jpg": text}


def test_what_is_not_moved_or_not_written_is_said(tmp_path):
    make(tmp_path, "frames/extra.jpg")
    said = notes(read(tmp_path, {"bboxes": BOXES, "contour": [[1, 2], [3, 4]]}))
    assert '"contour" is stored as it is' in said and "Left out 1 image with no annotation" in said
