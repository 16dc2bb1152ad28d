"""The same records mean the same as Python rows and as JSON Lines."""

import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from tests.sources.exports import HEIGHT, WIDTH, column, ids, make, notes
from tests.sources.internals import open_source

BOX = [40, 30, 60, 45]


@pytest.fixture
def both(tmp_path):
    def read(*records, **options):
        names = [f"{number}.jpg" for number in range(len(records))]
        lines = (json.dumps({"file_name": name, **record}) for name, record in zip(names, records))
        root = make(tmp_path / "in", names, {"t.jsonl": "\n".join(lines)})
        rows = [{"image": root / name, **record} for name, record in zip(names, records)]
        return open_source(rows, tmp_path, **options), open_source(root, **options)

    return read


def values(source, name):
    return list(column(source, name).values())


@pytest.mark.parametrize("labels", [[-1, 1], [-1, 0, 2]])
def test_negative_labels_are_renumbered_with_a_note(both, labels):
    for source in both(*({"label": label} for label in labels)):
        assert values(source, "label") == source.classes == list(map(str, labels))
        assert "renumbered from 0" in notes(source)


def test_a_negative_label_is_no_position_in_a_class_list(both):
    for source in both({"label": 0}, {"label": -1}, classes=["a", "b"]):
        assert (len(source.splits[""]), len(source.problems)) == (1, 1)


@pytest.mark.parametrize(
    "record",
    [
        {"boxes": [BOX], "labels": [1.0]},
        {"boxes": [{"xmin": 40, "ymin": 30, "xmax": 60, "ymax": 45}], "labels": [1]},
        {"boxes": [{"bbox": BOX, "category": 1}]},
        {"objects": {"bbox": [BOX], "category": [1]}},
    ],
    ids=range(4),
)
def test_every_form_of_boxes_is_taken_from_both(both, record):
    for source in both(record, box_format="xyxy"):
        assert (values(source, "boxes"), values(source, "labels")) == ([[BOX]], [["1"]])


def test_a_bare_box_is_taken_from_both(both):
    for source in both({"boxes": BOX}, box_format="xyxy"):
        assert values(source, "boxes") == [[BOX]]


@pytest.mark.parametrize(
    ("stated", "text", "value"), [("bool", "yes", True), ("int", "3.0", 3), ("float", "1,5", 1.5)]
)
def test_a_stated_type_reads_text_in_both(both, stated, text, value):
    for source in both({"x": text}, field_types={"x": stated}):
        assert (source.fields["x"], values(source, "x")) == (stated, [value])


def test_a_grey_mask_with_three_channels_is_taken_from_both(both):
    for source in both({"mask": np.stack([ids(0, 7)] * 3, axis=2).tolist()}):
        assert np.array_equal(values(source, "mask")[0](HEIGHT, WIDTH), ids(0, 7))


def test_objects_with_no_mask_get_an_empty_one_in_both(both):
    for source in both({"boxes": [BOX], "masks": [ids(0, 1).tolist()]}, {"boxes": [BOX]}):
        assert values(source, "masks")[1](HEIGHT, WIDTH) == [[HEIGHT * WIDTH]]
        assert "1 object with only a box" in notes(source)


def test_python_label_numbers_keep_their_values_whatever_the_gaps(both):
    python, files = both({"label": 5}, {"label": 2000})
    assert (len(python.classes), files.classes) == (2001, ["5", "2000"])


@pytest.mark.parametrize("labels", [["2", "10"], [2.0, 10.0], [2, "10"]])
def test_a_whole_number_keeps_its_value_however_it_is_spelled(both, labels):
    for source in both(*({"label": label} for label in labels)):
        assert [sample.values["label"] for sample in source.splits[""]] == [2, 10]


def test_labels_with_fractions_are_a_number_field(both):
    for source in both({"label": 1.0}, {"label": 0.5}):
        assert values(source, "label_") == [1.0, 0.5]


def test_boxes_of_fractions_are_shares_of_the_image(both):
    for source in both({"boxes": [[0.1, 0.2, 0.5, 0.6]]}, box_format="xyxy"):
        assert source.splits[""][0].relative_boxes and values(source, "labels") == [["object"]]


def test_a_bbox_and_a_mask_as_rle(both):
    for source in both({"bbox": BOX, "mask": {"size": [HEIGHT, WIDTH], "counts": [0, HEIGHT * WIDTH]}}):
        assert values(source, "boxes") == [[BOX]] and values(source, "mask")[0](HEIGHT, WIDTH).all()


def test_a_column_of_splits_keeps_them_apart(both):
    records = [{"split": name} for name in ("Train", "test", "Train")]
    for source in both(*records):
        assert {name: len(own) for name, own in source.splits.items()} == {"test": 1, "train": 2}
    assert [list(source.splits) for source in both(*records, field_types={"split": "keep"})] == [[""]] * 2


def test_records_that_all_show_nothing_have_the_usual_fields(both):
    for source in both({"boxes": [], "labels": [], "masks": []}):
        assert list(source.fields) == ["image", "filename", "boxes", "labels"]


def test_an_impossible_box_is_refused(both):
    for source in both({"boxes": [[9, 9, -2, 4]]}, box_format="xywh"):
        assert "negative width" in source.problems[0].cause


def test_rows_do_not_stay_in_memory(tmp_path):
    image = Image.new("RGB", (WIDTH, HEIGHT))
    rows = ({"image": image, "blob": bytes(200_000), "vector": np.zeros(25_000)} for _ in range(100))
    tracemalloc.start()
    try:
        source = open_source(rows, tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(source.splits[""]) == 100 and peak < 10_000_000  # The rows hold 40 MB.
