import base64
import io
import json
import math

import numpy as np
import pytest
from PIL import Image

from tests.sources.exports import column, make, notes, problems
from tests.sources.internals import from_runs, open_source


def labelme(*shapes, **keys):
    return {"version": "5.0", "imagePath": "..\\old\\x.jpg", "shapes": list(shapes)} | keys


def rectangle(label, x1, y1, x2, y2, group=None):
    return {"label": label, "points": [[x1, y1], [x2, y2]], "shape_type": "rectangle", "group_id": group}


def test_real_primitives(shared):
    folder = shared / "annotated/labelme/primitives"
    source = open_source(folder)
    [values] = [sample.values for sample in source.splits[""]]
    assert column(source, "labels")["primitives.jpg"] == [
        "rectangle",
        "circle",
        "rectangle",
        "polygon",
        "octagon",
        "point",
    ]
    square, circle, _, _, octagon, _ = (from_runs(runs, 450, 560) for runs in values["masks"](450, 560))
    assert (
        values["boxes"][0] == [32, 35, 132, 135] and square[35:135, 32:132].sum() == square.sum() == 100 * 100
    )
    assert circle.sum() == pytest.approx(math.pi * (30**2 + 41**2), rel=0.005)
    drawn = json.loads((folder / "primitives.json").read_text())["shapes"][-1]["mask"]
    assert np.array_equal(
        octagon[305:405, 417:517], np.array(Image.open(io.BytesIO(base64.b64decode(drawn)))) > 0
    )
    assert [shape["shape_type"] for shape in values["other_shapes"]] == ["line", "linestrip"]
    assert values["keypoints"][:, 0, 2].tolist() == [0, 0, 0, 0, 0, 2]
    assert "2 shapes with no area" in notes(source)


def test_real_flags_are_labels(shared):
    source = open_source(shared / "annotated/labelme/classification")
    assert column(source, "label") == {"0001.jpg": "cat", "0002.jpg": "dog"} and "boxes" not in source.fields


def test_an_embedded_image_serves_where_the_file_is_gone(tmp_path):
    image = (make(tmp_path / "other", "1.jpg") / "1.jpg").read_bytes()
    record = labelme(rectangle("a", 9, 8, 1, 2), imageData=base64.b64encode(image).decode())
    [sample] = open_source(make(tmp_path / "only", "", {"1.json": record})).splits[""]
    assert (sample.filename, sample.image, sample.values["boxes"]) == ("1.jpg", image, [[1, 2, 9, 8]])


def test_a_group_is_one_object(tmp_path):
    shapes = [rectangle("a", 0, 0, 5, 5, 0), rectangle("b", 1, 1, 2, 2, 0), rectangle("a", 20, 20, 30, 25, 0)]
    source = open_source(make(tmp_path, "1.jpg", {"1.json": labelme(*shapes, rectangle("a", 3, 3, 4, 4))}))
    assert column(source, "boxes") == {"1.jpg": [[0, 0, 30, 25], [1, 1, 2, 2], [3, 3, 4, 4]]}


@pytest.mark.parametrize(
    "change", [{"label": ""}, {"points": [[1, 2]]}, {"points": None}, {"shape_type": "cube"}]
)
def test_a_bad_shape_is_named(tmp_path, change):
    record = labelme(rectangle("a", 0, 0, 5, 5), rectangle("a", 0, 0, 5, 5) | change)
    assert "1.json, shape 2" in problems(open_source(make(tmp_path, "1.jpg", {"1.json": record})))[0]
