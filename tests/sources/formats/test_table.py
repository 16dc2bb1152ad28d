import json
import math

import msgpack
import numpy as np
import pytest

from shardkit.errors import ShardkitError, ShardkitWarning
from tests.sources.exports import column, ids, make, names, notes, problems
from tests.sources.internals import open_source

IMAGES = "a.jpg b.jpg c.jpg"
CLEAN = "filename,extent,label,plot\na.jpg,0.5,Grüne Erle,007\nb.jpg,12,oak,12\nc.jpg,-1234.25,oak,113\n"
GERMAN = CLEAN.replace(",", ";").replace("0.5", "0,5").replace("4.25", "4,25")


def read(root, text, name="labels.csv", **options):
    return open_source(make(root, IMAGES, {name: text}), **options)


def table(root, *cells, **options):
    rows = "".join(f"{image},{cell}\n" for image, cell in zip(IMAGES.split(), cells))
    return read(root, "filename,x\n" + rows, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        GERMAN,
        GERMAN.replace("-1234", "-1.234"),
        "sep=;\n" + GERMAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", " , "),
        CLEAN.replace("0.5", '"0,5"').replace("-1234.25", '"-1234,25"'),
        CLEAN.replace("-1234.25", '"−1,234.25"'),
        CLEAN.replace("007", '="007"'),
        CLEAN.replace("0.5", "０．５"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace(".jpg", ""),
        CLEAN.replace("\n", "\nC:\\Users\\me\\leaves\\", 3),
        CLEAN.replace("\n", "\n./", 3),
        CLEAN.replace("b.jpg", CLEAN.partition("\n")[0] + "\nb.jpg"),
        "Leaf survey\n" + CLEAN,
        "Leaf survey, 2024\n\n" + CLEAN,
        "Leaf survey;;;\n;;;\n" + GERMAN,
        "# a comment\n" + CLEAN + "# another\n",
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace(",", "\t").encode("utf-32"),
    ],
    ids=range(28),
)
def test_every_spelling_gives_the_clean_result(tmp_path, text):
    source = read(tmp_path, text)
    assert source.fields == {
        "image": "image",
        "filename": "text",
        "label": "class",
        "extent": "float",
        "plot": "text",
    }
    assert column(source, "extent") == {"a.jpg": 0.5, "b.jpg": 12.0, "c.jpg": -1234.25}
    assert column(source, "label") == {"a.jpg": "Grüne Erle", "b.jpg": "oak", "c.jpg": "oak"}
    assert column(source, "plot") == {"a.jpg": "007", "b.jpg": "12", "c.jpg": "113"}


@pytest.mark.parametrize("name", ["€µ", "oak猫", "Ñandú", "°"])
def test_short_utf_8_is_never_taken_for_another_encoding(tmp_path, name):
    assert read(tmp_path, f"file,label\na.jpg,{name}\n").classes == [name]


def test_utf_16_with_no_mark_is_refused(tmp_path):
    with pytest.raises(ShardkitError, match="Save it as UTF-8"):
        read(tmp_path, CLEAN.encode("utf-16-le"))


@pytest.mark.parametrize("header", ["FILENAME,KIND,PLOT NO,LATER", "File Name,Kind,plot-no,Later"])
def test_options_match_headers_in_any_spelling(tmp_path, header):
    options = {"image_column": "filename", "label_column": "kind", "field_types": {"plot_no": "int"}}
    text = f"{header}\na.jpg,oak,1,c.jpg\nb.jpg,elm,2,c.jpg\n"
    source = read(tmp_path, text, split_by="plot_no", pairs={"after": "later"}, **options)
    assert column(source, "label", "2") == {"b.jpg": "elm"}
    assert list(source.fields.values()) == ["image", "text", "class", "pair", "int"]


def test_a_table_whose_images_are_all_missing_names_the_nearest(tmp_path):
    with pytest.raises(ShardkitError, match=r"line 2: no image 'A\.JPG'.*nearest is 'a\.jpg'"):
        read(tmp_path, "file,label\nA.JPG,oak\n")


def test_windows_1252_is_read_with_a_warning(tmp_path):
    with pytest.warns(ShardkitWarning, match="Windows-1252"):
        assert read(tmp_path, CLEAN.encode("cp1252")).classes == ["Grüne Erle", "oak"]


@pytest.mark.parametrize(
    ("cells", "stated", "kind", "values"),
    [
        (("1", "2", "3"), None, "float", [1.0, 2.0, 3.0]),
        (("1", "2", "3.0"), "int", "int", [1, 2, 3]),
        (("1", "2", "16777217"), None, "int", [1, 2, 16777217]),
        (("1.0", "2.0", "16777217.0"), None, "int", [1, 2, 16777217]),
        (("1", "2", "1" * 25), None, "text", ["1", "2", "1" * 25]),
        (("1", "2", "3.50"), "text", "text", ["1", "2", "3.50"]),
        (("007", "2", "3"), "int", "int", [7, 2, 3]),
        (("TRUE", "false", "True"), None, "bool", [True, False, True]),
        (("yes", "0", "1"), "bool", "bool", [True, False, True]),
        (("a", "", "3"), None, "text", ["a", None, "3"]),
        (("NA", "DE", "FR"), None, "text", ["NA", "DE", "FR"]),
        (("1_0", "2_0", "3_0"), None, "text", ["1_0", "2_0", "3_0"]),
    ],
)
def test_column_types(tmp_path, cells, stated, kind, values):
    source = table(tmp_path, *cells, field_types={"x": stated} if stated else None)
    found = list(column(source, "x").values())
    assert (source.fields["x"], found, list(map(type, found))) == (kind, values, list(map(type, values)))


@pytest.mark.parametrize("cell", ["", "NA", "NaN", "#N/A"])
def test_a_missing_number_must_be_allowed(tmp_path, cell):
    [problem] = problems(table(tmp_path, "1", cell, "3"))
    assert "labels.csv, line 3" in problem and "x:float?" in problem
    assert math.isnan(column(table(tmp_path, "1", cell, "3", field_types={"x": "float?"}), "x")["b.jpg"])


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("12 kg", "not a number"), ('"1,234"', "two readings"), ("1,5", "3 cells"), ("1e60", "too large")],
)
def test_doubtful_numbers_are_not_guessed(tmp_path, cell, cause):
    source = table(tmp_path, "1", cell, "3")
    assert cause in problems(source)[0]
    assert names(source) == {"": ["a.jpg", "c.jpg"]}


def test_problems_come_together_with_their_lines(tmp_path):
    source = read(tmp_path, 'filename,label,note\na.JPG,x,"two\nlines"\n\nb.jpg,,\n,x,\nc.jpg,x,\n')
    found = sorted(problems(source))
    assert "line 2: no image 'a.JPG'" in found[0] and "nearest is 'a.jpg'" in found[0]
    assert "line 5: b.jpg has no label" in found[1]
    assert "line 6: 'filename' names no image" in found[2]
    assert names(source) == {"": ["c.jpg"]}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('filename,x\na.jpg,"open\nb.jpg,2\n', {}, "line 2.*quotation mark"),
        ("filename,x,x\na.jpg,1,2\n", {}, "two columns are named 'x'"),
        ("key,x\nq,1\n", {}, "--image-column"),
        ("left,right\na.jpg,b.jpg\n", {}, "'left' and 'right'.*--image-column"),
        ("filename,label\na.jpg,0.5\n", {}, "--field label:float"),
        ("filename,x\n", {"name": "t.csv"}, "no rows"),
        (CLEAN, {"label_column": "kind"}, "--label-column kind"),
        (CLEAN, {"image_column": "kind"}, "--image-column kind"),
        (CLEAN, {"field_types": {"kind": "int"}}, "--field kind"),
        (CLEAN, {"field_types": {"extent": "real"}}, "Use one of int, float"),
    ],
)
def test_errors_name_the_fix(tmp_path, text, options, message):
    with pytest.raises(ShardkitError, match=message):
        read(tmp_path, text, **options)


def test_names_that_mean_something_else_take_an_underscore(tmp_path):
    source = read(tmp_path, "image,target,mask,label\na.jpg,1,yes,0.5\n", field_types={"label": "float"})
    assert source.splits[""][0].values == {"target_": 1.0, "mask_": "yes", "label_": 0.5}
    assert '"target" is stored as "target_"' in notes(source)


def test_numeric_labels_keep_their_values(tmp_path):
    make(tmp_path, "1.jpg 2.jpg 10.jpg", {"train.csv": "label,id\n10,1\n2.0,2\n1,10\n"})
    source = open_source(tmp_path)
    assert {s.filename: s.values["label"] for s in source.splits[""]} == {
        "1.jpg": 10,
        "2.jpg": 2,
        "10.jpg": 1,
    }
    assert source.classes[10] == "10"


def test_the_index_of_pandas_is_not_the_image_column(tmp_path):
    source = open_source(make(tmp_path, "0.jpg 1.jpg", {"t.csv": ",id,x\n0,1,5\n1,0,6\n"}))
    assert column(source, "x") == {"1.jpg": 5, "0.jpg": 6}


def test_a_table_with_no_header_loses_no_row(tmp_path):
    make(tmp_path, "1.jpg 2.jpg", {"t.csv": "1,oak\n2,elm\n"})
    assert column(open_source(tmp_path, label_column="column2"), "label") == {"1.jpg": "oak", "2.jpg": "elm"}


def test_labels_that_contradict_class_folders(tmp_path):
    make(tmp_path, "oak/a.jpg oak/b.jpg elm/c.jpg", {"t.csv": "file,label\na.jpg,oak\nb.jpg,elm\nc.jpg,elm"})
    with pytest.raises(ShardkitError, match=r"line 3.*--annotations.*--format folders"):
        open_source(tmp_path)
    assert column(open_source(tmp_path, format="table"), "label")["oak/b.jpg"] == "elm"


def test_labels_that_differ_by_a_slip(tmp_path):
    source = table(tmp_path, "red oak", "red\xa0oak\0", "Red Oak.", label_column="x")
    assert source.classes == ["Red Oak.", "red oak"] and "look alike" in notes(source)


def test_a_row_never_takes_an_image_from_another_folder(tmp_path):
    make(tmp_path / "in", "cats/1.jpg dogs/1.jpg dogs/2.jpg")
    make(tmp_path, "private.jpg")
    rows = [
        "cats/1.jpg",
        "cats/2.jpg",
        "1.jpg",
        "../private.jpg",
        tmp_path / "private.jpg",
        "D:\\x\\dogs\\1.jpg",
    ]
    source = open_source(make(tmp_path / "in", "", {"t.csv": "path\n" + "\n".join(map(str, rows))}))
    assert names(source) == {"": ["cats/1.jpg", "dogs/1.jpg"]}
    assert len(source.problems) == 4


@pytest.mark.parametrize("suffix", ["", "_images"])
def test_kaggle(tmp_path, suffix):
    files = {"train.csv": "id,extent\n1,0.5\n2,1.5\n", "sample_submission.csv": "id,extent\n1,0\n"}
    make(tmp_path, f"train{suffix}/1.jpg train{suffix}/2.jpg test{suffix}/1.jpg", files)
    for _ in range(2):
        source = open_source(tmp_path)
        assert column(source, "extent", "train") == {"1.jpg": 0.5, "2.jpg": 1.5}
        assert source.splits["test"][0].image == str(tmp_path / f"test{suffix}/1.jpg")
        assert "extent" not in source.fields_of("test")
        make(tmp_path, "", {"test.csv": "id\n1\n"})
    assert names(open_source(tmp_path, annotations=tmp_path / "train.csv")) == {"": ["1.jpg", "2.jpg"]}


def test_tables_name_the_splits_of_one_image_folder(tmp_path):
    files = {"train.csv": "file,label\na.jpg,x\nb.jpg,y\n", "val.csv": "file,label\nc.jpg,y\n"}
    source = open_source(make(tmp_path, "images/a.jpg images/b.jpg images/c.jpg images/d.jpg", files))
    assert names(source) == {"train": ["a.jpg", "b.jpg"], "val": ["c.jpg"]}
    assert "Left out 1 image with no annotation: images/d.jpg" in notes(source)


def test_two_tables_of_the_same_images(tmp_path):
    make(tmp_path, IMAGES, {"v1.csv": CLEAN, "v2.csv": CLEAN})
    with pytest.raises(ShardkitError, match=r"v1\.csv and .*v2\.csv.*--annotations"):
        open_source(tmp_path)
    assert len(open_source(tmp_path, annotations="v2.csv").splits[""]) == 3


RECORDS = [
    {"file_name": "a.jpg", "n": 1, "x": 1, "id": "12", "tags": ["p"], "big": [10**30], "text": "\ud800"},
    {"file_name": "b.jpg", "n": 2, "x": 2.5, "id": "13"},
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.jsonl", "\n\n".join(map(json.dumps, RECORDS))),
        ("lines.json", "\n".join(map(json.dumps, RECORDS))),
        ("list.json", RECORDS),
        ("wrapped.json", {"version": 2, "data": RECORDS}),
        ("keyed.json", {r["file_name"]: {k: v for k, v in r.items() if k != "file_name"} for r in RECORDS}),
    ],
)
def test_json_values_keep_their_types(tmp_path, name, content):
    source = read(tmp_path, content, name)
    assert [source.fields[key] for key in ("n", "x", "id", "tags")] == ["int", "float", "text", "value"]
    assert column(source, "tags") == {"a.jpg": ["p"], "b.jpg": None}
    assert msgpack.unpackb(msgpack.packb(source.splits[""][0].values))["x"] == 1.0


def test_a_broken_line_costs_one_sample(tmp_path):
    source = read(
        tmp_path, '{"file_name": "a.jpg"}\n{"file_name": \n{"file_name": "c.jpg"}', "metadata.jsonl"
    )
    assert "line 2: it is not valid JSON" in problems(source)[0]
    assert names(source) == {"": ["a.jpg", "c.jpg"]}


def test_a_data_frame(tmp_path):
    import pandas as pd

    make(tmp_path, IMAGES)
    frame = pd.DataFrame(
        {"file": IMAGES.split(), "n": [1, 2, 3], "id": ["1", "2", None], "label": [2.0, 0.0, 2.0]}
    )
    frame["day"], frame["vector"] = pd.Timestamp("2024-01-02"), [np.arange(2)] * 3
    before = frame.copy()
    for source in (
        open_source(tmp_path, annotations=frame),
        open_source(tmp_path, annotations=frame.set_index("file")),
        open_source(frame.assign(file=[tmp_path / name for name in frame["file"]])),
    ):
        assert (source.fields["n"], source.fields["id"]) == ("float", "text")
        assert column(source, "label") == {"a.jpg": "2", "b.jpg": "0", "c.jpg": "2"}
        assert source.splits[""][2].values == {
            "label": 2,
            "n": 3.0,
            "id": None,
            "day": "2024-01-02 00:00:00",
            "vector": [0, 1],
        }
    assert frame.equals(before)
    assert "row 1" in problems(open_source(tmp_path, annotations=frame.assign(n=[1, None, 3])))[0]


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("xmin,ymin,xmax,ymax", "{0},{1},{2},{3}"),
        ("bbox_x1,bbox_y1,bbox_x2,bbox_y2", "{0},{1},{2},{3}"),
        ("bbox", '"[{0}, {1}, {2}, {3}]"'),
        ("bbox", "[{0}. {1}. {2}. {3}.]"),
    ],
)
def test_a_row_a_box(tmp_path, header, cell):
    boxes = [[40, 30, 60, 45], [1, 2, 3, 4], [5, 6, 7, 8]]
    rows = zip(("a.jpg,oak,0.5,north", "b.jpg,elm,1,south", "a.jpg,elm,0.25,north"), boxes)
    text = "".join(f"{row},{cell.format(*box)}\n" for row, box in rows)
    source = read(tmp_path, f"filename,class,score,site,{header}\n{text}c.jpg,,,east,\n")
    assert column(source, "boxes") == {"a.jpg": boxes[::2], "b.jpg": [boxes[1]], "c.jpg": []}
    assert column(source, "labels") == {"a.jpg": ["oak", "elm"], "b.jpg": ["elm"], "c.jpg": []}
    assert column(source, "score") == {"a.jpg": [0.5, 0.25], "b.jpg": [1], "c.jpg": []}
    assert column(source, "site") == {"a.jpg": "north", "b.jpg": "south", "c.jpg": "east"}


def test_an_image_is_not_written_with_a_box_missing(tmp_path):
    source = read(tmp_path, "filename,x1,y1,x2,y2\na.jpg,1,2,3,4\nb.jpg,1,2,3,4\na.jpg,1,2,,4\n")
    assert "line 4" in problems(source)[0] and "not four numbers" in problems(source)[0]
    assert names(source) == {"": ["b.jpg"]}


def test_a_column_of_mask_paths(tmp_path):
    files = {"masks/a.png": ids(0, 4), "t.csv": "image,mask_path\nimages/a.png,masks/a.png\nimages/b.png,\n"}
    masks = column(open_source(make(tmp_path, "images/a.png images/b.png", files)), "mask")
    assert np.array_equal(masks["a.png"](48, 64), ids(0, 4)) and masks["b.png"] is None


def test_real_tables(shared):
    import pandas as pd

    folder = shared / "large/ena24"
    expected = dict(pd.read_csv(folder / "labels.csv").values)
    assert (
        column(open_source(folder), "label")
        == column(open_source(folder / "labels.csv"), "label")
        == expected
    )

    folder = shared / "annotated/roboflow-csv"
    one_hot = pd.read_csv(folder / "test/_classes.csv", skipinitialspace=True, index_col=0)
    assert column(open_source(folder), "label", "test") == one_hot.idxmax(axis=1).to_dict()

    folder = shared / "annotated/hf-imagefolder"
    source = open_source(folder)
    for row in map(json.loads, (folder / "train/metadata.jsonl").read_text().splitlines()):
        [values] = [sample.values for sample in source.splits["train"] if sample.filename == row["file_name"]]
        assert values["boxes"] == [[x, y, x + w, y + h] for x, y, w, h in row["objects"]["bbox"]]
        assert values["labels"] == row["objects"]["category"]
