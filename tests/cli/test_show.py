import json

import numpy as np
import pytest
from PIL import Image

import shardkit as sk
from shardkit.cli import contact_sheet, main
from shardkit.cli.contact_sheet import SIDE, _class_name

GREY, WHITE = 60, 200


@pytest.fixture(autouse=True)
def no_names(monkeypatch):
    """A class's name is drawn in colour above its box, where these tests would take it for the box."""
    draw = contact_sheet._draw_boxes
    monkeypatch.setattr(contact_sheet, "_draw_boxes", lambda *arguments: draw(*arguments[:-1], []))


def dataset(folder, *names):
    """One grey square with a lighter rectangle, which the named annotations mark."""
    mask = np.zeros((100, 100), np.uint8)
    mask[30:70, 25:60] = 1
    known = {"boxes": [[25, 30, 60, 70]], "masks": mask[None], "mask": mask}
    image = np.where(mask, WHITE, GREY).astype(np.uint8)
    sk.write([{"image": image, **{name: known[name] for name in names}}], folder)
    return str(folder)


def tile(data, output, *flags):
    assert main(["show", data, "-o", str(output), *flags]) == 0
    return np.asarray(Image.open(output)).astype(int)[8 : 8 + SIDE, 8 : 8 + SIDE]


def test_keypoints_are_drawn_and_a_pair_has_a_tile_beside_its_image(tmp_path):
    depth = np.zeros((100, 100), np.uint16)
    depth[:, 50:] = 900
    row = {"image": np.full((100, 100), GREY, np.uint8), "depth": depth, "boxes": [[0, 0, 100, 100]]}
    row["keypoints"] = [[[25, 50, 2], [70, 70, 0]]]
    sk.write([row], tmp_path / "data", keypoints=True, pairs={"depth": "depth"})
    inner = tile(str(tmp_path / "data"), tmp_path / "sheet.png")[10:-10, 10:-10]
    middle = bounds(np.ptp(inner, axis=2) > 30).reshape(2, 2).mean(0) + 10
    assert np.abs(middle - np.array([25.5, 50.5]) * SIDE / 100).max() < 2
    beside = np.asarray(Image.open(tmp_path / "sheet.png"))[100, SIDE + 16 :, 0]
    assert (beside[10], beside[SIDE - 10]) == (0, 255)


def bounds(where):
    return np.array(Image.fromarray(where).getbbox())


@pytest.mark.parametrize("flags", [(), ("--crop", "80"), ("--crop", "80", "--seed", "1")], ids=" ".join)
@pytest.mark.parametrize("name", ["boxes", "masks", "mask"])
def test_annotations_are_drawn_on_their_object(tmp_path, name, flags):
    plain = tile(dataset(tmp_path / "plain"), tmp_path / "plain.png", *flags)
    drawn = tile(dataset(tmp_path / name, name), tmp_path / "drawn.png", *flags)
    coloured, rectangle = np.ptp(drawn, axis=2) > 30, plain[:, :, 0] > (GREY + WHITE) / 2
    assert np.abs(bounds(coloured) - bounds(rectangle)).max() <= 6
    assert (coloured.sum() > 0.85 * rectangle.sum()) == (name != "boxes")
    assert (bounds(rectangle).tolist() == [80, 96, 192, 224]) == (not flags)


def test_a_real_export_fills_a_sheet(shared, tmp_path, capsys):
    sk.write(shared / "annotated" / "coco", tmp_path / "shards")
    assert main(["show", str(tmp_path / "shards"), "-o", str(tmp_path / "new" / "sheet.jpg"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == 8
    assert Image.open(tmp_path / "new" / "sheet.jpg").width // SIDE == 3


@pytest.mark.parametrize("name", ["sheet.png", "sheet.jpg"])
def test_it_replaces_its_own_sheet_and_no_other_file(tmp_path, capsys, name):
    data, output = dataset(tmp_path / "shards"), tmp_path / name
    assert [main(["show", data, "-o", str(output)]) for _ in range(2)] == [0, 0]
    Image.new("RGB", (5, 5)).save(output)
    assert main(["show", data, "-o", str(output)]) == 1
    assert "not a sheet" in capsys.readouterr().err
    assert Image.open(output).size == (5, 5)


def test_a_name_that_the_font_lacks_is_drawn_as_its_number():
    assert [_class_name(n, ["cat", "\U00013000"]) for n in (0, 1)] == ["cat", "1"]
