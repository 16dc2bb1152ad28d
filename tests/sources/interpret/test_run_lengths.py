import numpy as np
import pytest

import shardkit as sk
from tests.sources.exports import HEIGHT, WIDTH, column, make, problems
from tests.sources.internals import open_source

A, B = np.zeros((2, HEIGHT, WIDTH), np.uint8)
A[3:9, 10:40], B[20:, 50:] = 1, 1


def runs(mask, order="F"):
    """Each run's first pixel, from 1, and its length."""
    edges = np.flatnonzero(np.diff(mask.ravel(order), prepend=0, append=0)) + 1
    return " ".join(f"{start} {stop - start}" for start, stop in edges.reshape(-1, 2))


@pytest.mark.parametrize(
    ("lines", "classes", "ids"),
    [
        (["ImageId,EncodedPixels", "a.jpg,{}", "b.jpg,", "a.jpg,{}"], ["background", "object"], [1, 1]),
        (["ImageId,ClassId,EncodedPixels", "a.jpg,3,{}", "a.jpg,1,{}"], ["0", "1", "2", "3"], [3, 1]),
        (
            ["Image_Label,EncodedPixels", "a.jpg_Sugar,{}", "a.jpg_Fish,{}", "b.jpg_Fish,"],
            ["background", "Fish", "Sugar"],
            [2, 1],
        ),
    ],
    ids=["ships", "steel", "clouds"],
)
def test_kaggles_tables(tmp_path, dest, lines, classes, ids):
    table = "\n".join(lines).format(runs(A), runs(B))
    sk.write(make(tmp_path / "in", "train/a.jpg train/b.jpg test/c.jpg", {"train.csv": table}), dest)
    data = sk.Dataset(dest / "train")
    a, b = sorted(data, key=lambda sample: sample["filename"])
    assert (data.classes, a["labels"].tolist()) == (classes, ids)
    assert np.array_equal(a["mask"], ids[0] * A + ids[1] * B) and np.array_equal(a["masks"], [A, B])
    assert a["boxes"].tolist() == [[10, 3, 40, 9], [50, 20, WIDTH, HEIGHT]]
    assert not b["mask"].any() and not len(b["boxes"])


@pytest.mark.parametrize(("order", "stated"), [("F", "rle"), ("C", "rle-rows")])
def test_under_another_name_the_direction_must_be_given(tmp_path, order, stated):
    make(tmp_path, "a.jpg", {"t.csv": f"id,rle_mask\na,{runs(A, order)}\n"})
    with pytest.raises(sk.ShardkitError, match=r"rle_mask:rle if.*rle_mask:rle-rows"):
        open_source(tmp_path)
    masks = column(open_source(tmp_path, field_types={"rle_mask": stated}), "mask")
    assert np.array_equal(masks["a.jpg"](HEIGHT, WIDTH), A)


@pytest.mark.parametrize("cell", ["1 2 3", "0 5", "90 5 3 5", "1 99999", "1 -2", "x y", "9" * 30 + " 1"])
def test_bad_runs_cost_their_image(tmp_path, cell):
    source = open_source(make(tmp_path, "a.jpg b.jpg", {"t.csv": f"id,EncodedPixels\na,1 2\nb,{cell}\n"}))
    assert "line 3" in problems(source)[0] and len(source.splits[""]) == 1
