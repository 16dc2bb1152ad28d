import pickle

import numpy as np
import pytest
from pycocotools import mask as coco

from shardkit.errors import ShardkitError
from tests.sources.internals import ObjectMasks, bounds, draw, from_runs, parse_shape, to_runs

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


@pytest.mark.parametrize("step", [1, 0.5, 0.1, 0.01])
def test_polygons_are_drawn_as_pycocotools_draws_them(step):
    rng = np.random.default_rng(int(1 / step))
    for _ in range(400):
        height, width = rng.integers(1, 60, 2).tolist()
        reach = rng.choice([0, 3, 40])
        polygons = []
        for _ in range(rng.integers(1, 4)):
            points = rng.uniform(-reach, (width + reach, height + reach), (rng.integers(3, 9), 2))
            points = (points / step).round() * step
            polygons.append(points.repeat(rng.integers(1, 3, len(points)), axis=0).ravel().tolist())
        expected = coco.decode(coco.merge(coco.frPyObjects(polygons, height, width)))
        assert draw(parse_shape(polygons), height, width) == to_runs(expected), polygons


@pytest.mark.parametrize("density", [0, 0.001, 0.5, 0.999, 1])
def test_both_kinds_of_rle(density):
    rng = np.random.default_rng(0)
    for height, width in [(1, 1), (7, 300), (211, 190)]:
        mask = np.asfortranarray(rng.random((height, width)) < density, np.uint8)
        encoded = coco.encode(mask)
        for counts in (encoded["counts"].decode(), to_runs(mask)):
            shape = parse_shape({"size": [height, width], "counts": counts})
            [runs] = pickle.loads(pickle.dumps(ObjectMasks([shape])))(height, width)
            assert np.array_equal(from_runs(runs, height, width), mask)
            x, y, w, h = coco.toBbox(encoded)
            assert bounds(shape) == [x, y, x + w, y + h]


def test_points_and_flat_lists_are_the_same_polygon():
    flat = draw(parse_shape([[1, 1, 9, 1, 9, 7]]), 10, 12)
    for spelling in ([1, 1, 9, 1, 9, 7], [[1, 1], [9, 1], [9, 7]], [[[1, 1], [9, 1], [9, 7]]]):
        assert draw(parse_shape(spelling), 10, 12) == flat


@pytest.mark.parametrize("polygons", [[], [[]], [[3, 3]], [[1, 1, 5, 5]]])
def test_a_polygon_with_no_area_is_an_empty_mask(polygons):
    assert draw(parse_shape(polygons), 10, 12) == [120]


@pytest.mark.parametrize(
    "value",
    [
        [[1, 2, 3, 4, 5]],
        [[1, 2, 3, 4, 5, None]],
        [[1, 2, 3, 4, 5, float("nan")]],
        [[1, 2, 3, 4, 5, 1e12]],
        [[1, 2, 3, 4, 5, 10**400]],
        "text",
        7,
        {"counts": [1, 2]},
        {"size": [2, 2], "counts": [1, 2]},
        {"size": [2, 2], "counts": [5, -1]},
        {"size": [2, 2], "counts": "é"},
        {"size": [2, 2], "counts": "o" * 50},
        {"size": [2, 2], "counts": None},
    ],
)
def test_what_is_no_shape_is_refused(value):
    with pytest.raises(ShardkitError):
        parse_shape(value)
