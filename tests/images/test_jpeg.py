"""The seek index and the splice, against decoding the whole file with Pillow."""

import io
import random

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from shardkit import native
from shardkit.images.jpeg import build_index


def picture(rng, height, width):
    coarse = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, (9, 11, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.BICUBIC)).astype(int)
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, rng.choice([0, 3, 60]), smooth.shape)
    return (smooth + noise).clip(0, 255).astype(np.uint8)


def random_jpeg(rng, sampling):
    pixels = picture(rng, rng.randint(1, 90), rng.randint(1, 130))
    quality = rng.choice([10, 75, 95, 100])
    if sampling == "440":
        return simplejpeg.encode_jpeg(pixels, quality, colorsubsampling="440")
    image, file = Image.fromarray(pixels), io.BytesIO()
    options = {"restart_marker_blocks": rng.choice([0, 0, 1, 2, 3, 7, 20]), "optimize": rng.random() < 0.5}
    if rng.random() < 0.2:
        options["restart_marker_rows"] = rng.choice([1, 2])
    if sampling == "grey":
        image = image.convert("L")
    else:
        options["subsampling"] = sampling
    image.save(file, "JPEG", quality=quality, **options)
    return file.getvalue()


def check_regions(rng, jpeg, index, count):
    whole = np.asarray(Image.open(io.BytesIO(jpeg)).convert("RGB"))
    height, width, _ = whole.shape
    assert native.jpeg_size(jpeg) == (height, width)

    def edge(size):  # Faults gather at the edges of the image and of MCUs.
        near = [0, size - 1, size - 2, 8 * rng.randrange(size // 8 + 1) + rng.choice([-1, 0, 1])]
        return min(max(rng.choice([*near, rng.randrange(size)]), 0), size - 1)

    for _ in range(count):
        (top, last_row), (left, last_column) = (sorted([edge(n), edge(n)]) for n in (height, width))
        piece, y, x, bottom, right = native.splice(jpeg, index, top, left, last_row + 1, last_column + 1)
        pixels = simplejpeg.decode_jpeg(piece, strict=True)
        assert pixels.shape == (bottom - y, right - x, 3)
        assert top - y <= 16 and left - x <= 32 and bottom - last_row <= 17 and right - last_column <= 17
        got = pixels[top - y : last_row + 1 - y, left - x : last_column + 1 - x]
        assert np.array_equal(got, whole[top : last_row + 1, left : last_column + 1])


@pytest.mark.parametrize("sampling", ["grey", "4:4:4", "4:2:2", "4:2:0", "440"])
def test_a_splice_has_the_pixels_of_the_whole_decode(sampling):
    rng = random.Random(sampling)
    for _ in range(150):
        jpeg = random_jpeg(rng, sampling)
        assert build_index(jpeg)
        check_regions(rng, jpeg, native.build_index(jpeg, rng.choice([0, 1, 2, 3, 5])), 12)


def test_real_files_splice_exactly_and_the_index_is_small(shared):
    rng, sizes = random.Random(0), np.zeros(2)
    for path in sorted(shared.rglob("*.jpg")):
        jpeg = path.read_bytes()
        index = build_index(jpeg)
        if path.parent.parent.name in ("photos", "large"):
            assert bool(index) != bool(Image.open(path).info.get("progressive")), path
            sizes += len(index), len(jpeg)
        if index:
            check_regions(rng, jpeg, index, 2)
    assert sizes[0] / sizes[1] < 0.06


def test_a_flat_image_whose_table_has_one_dc_code_splices():
    file = io.BytesIO()
    ramp = np.repeat(np.arange(128, 248, 8, dtype=np.uint8), 8)
    Image.fromarray(np.tile(ramp, (8, 1))).save(file, "JPEG", quality=100, optimize=True)
    check_regions(random.Random(0), file.getvalue(), native.build_index(file.getvalue(), 1), 50)


@pytest.mark.parametrize("options", [{"progressive": True}, {"mode": "CMYK"}])
def test_other_kinds_get_no_index(options):
    file = io.BytesIO()
    Image.new(options.get("mode", "RGB"), (40, 40)).save(file, "JPEG", **options)
    assert build_index(file.getvalue()) == b""


def test_a_file_cut_anywhere_gets_no_index():
    jpeg = random_jpeg(random.Random(1), "4:2:0")
    assert not any(build_index(jpeg[:size]) for size in range(len(jpeg)))


def test_a_foreign_index_and_a_region_outside_are_refused():
    rng = random.Random(2)
    one, other = random_jpeg(rng, "4:4:4"), random_jpeg(rng, "4:4:4")
    with pytest.raises(ValueError, match="does not belong"):
        native.splice(one, build_index(other), 0, 0, 1, 1)
    for region in [(-1, 0, 1, 1), (0, 0, 0, 1), (0, 0, 1, 2**31 - 1)]:
        with pytest.raises(ValueError, match="not inside"):
            native.splice(one, build_index(one), *region)


def test_a_code_that_only_the_completed_dc_table_has_is_corruption():
    file = io.BytesIO()
    Image.new("L", (8, 8), 128).save(file, "JPEG", optimize=True)  # Both tables hold the one code "0".
    head, tail = file.getvalue()[:-3], file.getvalue()[-2:]
    assert build_index(head + b"\x3f" + tail)
    assert not build_index(
        head + bytes([0b10000_1_0_1]) + tail
    )  # The first added code, a value, an end of block.
