"""What a write drops or cannot tell is counted, and what it cannot read gets its true cause."""

import io
import json
import struct

import numpy as np
import pytest
from PIL import Image

import shardkit as sk
from tests.shards.tars import pack
from tests.sources.exports import make
from tests.writer.samples import by_name, encoded, pixels

BOX = [8, 4, 24, 16]


def photos(root, stated, turns):
    """A white BOX on each stored frame. `stated` gives the height and width that the file claims for each."""
    image = np.zeros((40, 64), np.uint8)
    image[4:16, 8:24] = 255
    files = {f"{turn}.png": encoded(Image.fromarray(image), "PNG", turn) for turn in turns}
    rows = [{"file": f"{t}.png", "boxes": [BOX]} | dict(zip(("height", "width"), stated(t))) for t in turns]
    return make(root / "in", "", files | {"t.json": json.dumps(rows)})


def on_the_mark(dest):
    return {n: s["boxes"] == [list(Image.fromarray(pixels(s)).getbbox())] for n, s in by_name(dest).items()}


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_the_sizes_of_some_photos_show_the_frame_of_all(tmp_path, dest, on_error):
    source = photos(tmp_path, lambda turn: (40, 64), range(1, 9))
    assert sk.write(source, dest, box_format="xyxy", on_error=on_error).counts["turned_annotations"] == 7
    assert all(on_the_mark(dest).values())


def test_with_no_sizes_the_option_says_which_frame(tmp_path, dest):
    source = photos(tmp_path, lambda turn: (), range(1, 9))
    assert "7 images that EXIF turns" in str(sk.write(source, tmp_path / "assumed", box_format="xyxy"))
    assert "--annotated-on" not in str(
        sk.write(source, tmp_path / "up", box_format="xyxy", annotated_on="upright")
    )
    sk.write(source, dest, box_format="xyxy", annotated_on="stored")
    assert all(on_the_mark(dest).values())
    with pytest.raises(ValueError, match="annotated_on"):
        sk.write(source, tmp_path / "odd", annotated_on="raw")


def test_sizes_that_show_both_frames_decide_nothing(tmp_path, dest):
    source = photos(tmp_path, lambda turn: (64, 40) if turn == 8 else (40, 64), (3, 6, 8))
    with pytest.raises(sk.ShardkitError, match=r"3\.png.*--annotated-on"):
        sk.write(source, dest, box_format="xyxy")
    sk.write(source, dest, box_format="xyxy", annotated_on="stored")
    assert on_the_mark(dest) == {"3.png": True, "6.png": True, "8.png": False}


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "counts"),
    [
        ("RGB", (1, 2, 3), "TIFF", (0, 0)),
        ("CMYK", (1, 2, 3, 4), "TIFF", (0, 0)),
        ("RGBX", (1, 2, 3, 4), "TIFF", (0, 1)),
        ("RGBA", (1, 2, 3, 4), "TIFF", (1, 0)),
        ("RGBA", (1, 2, 3, 4), "PNG", (1, 0)),
        ("RGBA", (1, 2, 3, 4), "WEBP", (1, 0)),
        ("RGBA", (1, 2, 3, 255), "PNG", (0, 0)),
        ("LA", (1, 2), "PNG", (1, 0)),
    ],
)
def test_dropped_bands_are_counted(dest, mode, colour, kind, counts):
    Image.new(mode, (8, 8), colour).save(data := io.BytesIO(), kind)
    found = sk.write([data.getvalue()], dest).counts
    assert (found["transparent"], found["extra_bands"]) == counts


def test_bands_dropped_from_python_images_are_counted(dest):
    said = str(sk.write([np.zeros((8, 8, 4), np.uint8), Image.new("RGBA", (8, 8))], dest))
    assert "1 images lost their last band" in said and "1 images lost their transparency" in said


def tiff(bands, bits=16):
    tags = {256: 1, 257: 1, 258: bits, 259: 1, 262: 1, 273: 8, 277: bands, 278: 1, 279: 2 * bands}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 40) + bytes(32) + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tiff(13), "a TIFF with 13 16-bit bands, and an image is grey or RGB"),
        (tiff(3, 8), "3 8-bit bands that it does not call RGB"),
        (tiff(1)[:20], "a TIFF that is damaged"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIF.*pillow-heif"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["bands", "grey bands", "cut", "heic", "lfs"],
)
def test_an_image_that_cannot_be_read_gets_its_true_cause(tmp_path, dest, data, cause):
    with pytest.raises(sk.ShardkitError, match=cause):
        sk.write([data], dest)
    with pytest.raises(sk.ShardkitError, match=cause):
        sk.Dataset(pack(tmp_path / "a.tar", [("0.tif", data)]))[0]


@pytest.mark.parametrize("shape", [(32, 48, 13), (13, 32, 48)])
def test_an_array_of_many_bands_is_refused_for_those(dest, shape):
    with pytest.raises(sk.ShardkitError, match="has 13 channels"):
        sk.write([{"image": np.zeros(shape, np.uint8)}], dest)


@pytest.mark.parametrize("place", ["shards/{}", "pets_{}"])
def test_splits_written_apart_keep_their_numbers(tmp_path, place):
    root = make(tmp_path / "in", "train/a/1.jpg train/b/1.jpg train/c/1.jpg val/a/1.jpg val/c/1.jpg")
    train, val = (tmp_path / place.format(split) for split in ("train", "val"))
    sk.write(root / "train", train)
    with pytest.raises(sk.ShardkitError, match=r"number 1 is 'c' here and 'b' in .*--classes"):
        sk.write(root / "val", val)
    assert sk.write(root / "val", val, classes=train).classes == ["a", "b", "c"]
    with pytest.raises(sk.ShardkitError, match=r"number 1 is 'c' here and 'b' in .*in.train.*--classes"):
        sk.write(root / "val", tmp_path / "elsewhere")
