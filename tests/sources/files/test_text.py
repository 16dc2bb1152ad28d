"""Whatever an annotation file holds, the result is samples that can be stored, or a clear error."""

import copy
import json
import random

import msgpack
import pytest

from shardkit.errors import ShardkitError
from tests.sources.exports import HEIGHT, WIDTH, coco, make, voc
from tests.sources.internals import open_source, parse_cell

JUNK = [
    None,
    True,
    0,
    -1,
    1.5,
    1e300,
    10**400,
    float("nan"),
    float("inf"),
    "",
    "x",
    "7",
    "\ud800",
    "a\0",
    "1.jpg",
]
JUNK += [
    [],
    [[]],
    [None],
    [1, 2],
    [[1, 2], [3]],
    [[[1]]],
    ["a", "b"],
    [{}],
    {},
    {"a": 1},
    {"counts": 1},
    [[{}]],
]
RLE = {"size": [HEIGHT, WIDTH], "counts": [5, 5, HEIGHT * WIDTH - 10]}
POLYGON = [1, 2, 9, 2, 5, 8]
BOX = [40, 30, 60, 45]
SHAPE = {
    "label": "a",
    "points": [[1, 2], [9, 8]],
    "shape_type": "circle",
    "group_id": 1,
    "flags": {"f": True},
}
DOCUMENTS = {
    "coco": ("c.json", coco(["1.jpg", "2.jpg"], segmentation=[POLYGON], area=3, iscrowd=0)),
    "coco rle": ("c.json", coco(["1.jpg"], segmentation=RLE)),
    "json": (
        "1.json",
        {"filename": "1.json", "bboxes": [BOX], "labels": ["a"], "mask": [POLYGON], "width": WIDTH},
    ),
    "json objects": ("1.json", {"objects": [{"bbox": BOX, "label": "a", "mask": RLE, "n": 1}], "label": "b"}),
    "labelme": ("1.json", {"version": "5", "flags": {"a": True}, "shapes": [SHAPE], "imageHeight": HEIGHT}),
    "table": (
        "t.json",
        [{"file": f"{n}.jpg", "label": n, "x": 0.5, "bbox": BOX, "mask": RLE} for n in (1, 2)],
    ),
    "hugging face": ("t.json", [{"file": "1.jpg", "objects": {"bbox": [BOX], "category": [1], "id": [3]}}]),
}
TEXTS = {
    "t.csv": 'filename,label,x,bbox\n1.jpg,a,0.5,"[40, 30, 60, 45]"\n2.jpg,b,3,\n',
    "1.xml": '<?xml version="1.0" encoding="latin-1"?>' + voc(("cat", 1, 2, 3, 4)),
    "1.txt": "0 0.5 0.5 0.2 0.2\n1 0.1 0.1 0.5 0.1 0.3 0.4\n",
    "data.yaml": "path: .\ntrain: [.]\nval: v.txt\nkpt_shape: [0, 3]\nnames:\n  0: a\n  1: b\n",
}


def places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


def is_read(root):
    try:
        source = open_source(root)
        for split, samples in source.splits.items():
            for sample in samples:
                assert set(sample.values) | {"image", "filename"} == set(source.fields_of(split))
                values = {name: v(HEIGHT, WIDTH) if callable(v) else v for name, v in sample.values.items()}
                msgpack.packb([sample.filename, source.classes, list(source.fields), values | {"mask": None}])
                lengths = {len(values[name]) for name in values if source.fields[name].per_object}
                assert len(lengths) <= 1
    except ShardkitError:
        return False
    return not source.problems


@pytest.mark.parametrize("name", DOCUMENTS)
def test_any_value_anywhere(tmp_path, name, rounds=150):
    file, original = DOCUMENTS[name]
    assert is_read(make(tmp_path, "1.jpg 2.jpg", {file: original}))
    rng, outcomes = random.Random(0), set()
    for _ in range(rounds):
        document = copy.deepcopy(original)
        node, key = rng.choice(list(places(document)))
        if rng.random() < 0.1:
            del node[key]
        else:
            node[key] = rng.choice(JUNK)
        outcomes.add(is_read(make(tmp_path, "", {file: json.dumps(document)})))
    assert outcomes == {True, False}


@pytest.mark.filterwarnings("ignore::shardkit.errors.ShardkitWarning")
@pytest.mark.parametrize("file", TEXTS)
def test_any_byte_anywhere(tmp_path, file, rounds=100):
    labels = {"1.txt": TEXTS["1.txt"]} if file == "data.yaml" else {}
    assert is_read(make(tmp_path, "1.jpg 2.jpg", labels | {file: TEXTS[file]}))
    rng, outcomes = random.Random(0), set()
    for _ in range(rounds):
        data = bytearray(TEXTS[file].encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice((0, 1, 5))] = bytes([rng.choice(b'\0\xff\n\r\t ,;"[{<&*:#-e9./')])
        outcomes.add(is_read(make(tmp_path, "", {file: bytes(data)})))
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "value",
    [["crane (bird)", "it's", 'a "b"', "x\xa0y"], [{"bbox": [1.5, 2, 3, 4], "name": "v1. 2"}], [[1, -2], []]],
)
def test_a_cell_that_python_printed_is_read_back(value):
    assert parse_cell(repr(value)) == value


def test_tuples_and_numpy_arrays_in_cells():
    assert parse_cell("[(1, 2), (3, 4)]") == parse_cell("[[1. 2.]\n [3. 4.]]") == [[1, 2], [3, 4]]


@pytest.mark.parametrize("cell", ["['a' 'b']", "(see note)", "[__import__('os')]", "(" * 100 + ")" * 100])
def test_any_other_cell_stays_text(cell):
    assert parse_cell(cell) == cell
