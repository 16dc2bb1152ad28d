import io

import numpy as np
import pytest
from PIL import Image, ImageOps

import shardkit as sk
from shardkit.errors import ShardkitWarning
from shardkit.writer.image import store_image
from shardkit.writer.options import check_image_options
from tests.extension import switch_off
from tests.writer.samples import by_name, encoded, manifest, opened, picture, pixels, psnr, stored


@pytest.fixture(
    params=["C", pytest.param("Pillow", marks=pytest.mark.filterwarnings("ignore:.*C extension"))]
)
def with_or_without_c(request, monkeypatch):
    if request.param == "Pillow":
        switch_off(monkeypatch)


def one(dest, image, **options):
    summary = sk.write([{"image": image}], dest, **options)
    return stored(dest)[0], summary.counts


def upright(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I"):
        return np.asarray(image)
    return np.asarray(image.convert("RGBA").convert("L" if image.mode in ("1", "L", "LA") else "RGB"))


@pytest.mark.parametrize("encoding", ["keep", "png", "raw"])
def test_awkward_real_images_keep_pillows_upright_pixels(shared, dest, encoding):
    paths = sorted(path for path in (shared / "awkward").rglob("*") if path.is_file())
    unended = shared / "awkward/truncated/truncated_jpeg.jpg"  # Only its end marker is cut.
    (mended := dest.parent / "mended.jpg").write_bytes(unended.read_bytes() + b"\xff\xd9")
    rows = [*({"image": path} for path in paths), {"image": unended.read_bytes()[:-100], "filename": "cut"}]
    with pytest.warns(ShardkitWarning):
        summary = sk.write(rows, dest, encoding=encoding, on_error="skip")
    assert [problem.where for problem in summary.skipped] == ["cut"]
    for name, sample in by_name(dest).items():
        path = mended if name.endswith(unended.name) else shared / "awkward" / name
        if encoding == "raw":
            assert np.array_equal(pixels(sample), upright(path)), name
            continue
        image = opened(sample)
        assert image.getexif().get(0x0112, 1) in (0, 1), name
        if "jpg" in sample and sample["jpg"] != path.read_bytes():
            assert Image.open(path).getexif()[0x0112] > 1
            assert psnr(image, upright(path)) > 38, name
        else:
            data = next(sample[extension] for extension in ("jpg", "png", "webp") if extension in sample)
            assert np.array_equal(upright(io.BytesIO(data)), upright(path)), name
    assert summary.counts["sixteen_bit"] == manifest(dest)["images"]["sixteen_bit"] >= 2
    assert summary.counts["reduced"] == 3
    assert "16-bit colour" in str(summary)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_applied_once(dest, tmp_path, format, orientation):
    path = tmp_path / "image"
    path.write_bytes(encoded(picture(0), format, orientation))
    sample, _ = one(dest, path, encoding="png")
    with open(path, "rb") as file:
        assert np.array_equal(pixels(sample), upright(file))
    assert manifest(dest)["images"]["largest"] == list(pixels(sample).shape[:2])
    assert opened(sample).getexif().get(0x0112, 1) == 1


def test_an_orientation_in_xmp_counts_too(dest):
    sample, _ = one(dest, encoded(picture(0), xmp=b'<rdf:Description tiff:Orientation="6"/>'))
    assert opened(sample).size == (48, 64)


@pytest.mark.parametrize(
    ("size", "resize", "expected"),
    [
        ((100, 333), 30, (30, 99)),
        ((333, 100), 30, (99, 30)),
        ((100, 333), (40, 20), (40, 20)),
        ((10, 10), (40, 20), (40, 20)),
        ((1, 3000), (2, 5), (2, 5)),
    ],
)
def test_resize_is_torchvisions_within_a_level(dest, size, resize, expected, with_or_without_c):
    import torch
    from torchvision.transforms.v2 import functional

    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)
    sample, counts = one(dest, noise, resize=resize)
    wanted = functional.resize(torch.from_numpy(noise).permute(2, 0, 1), resize).permute(1, 2, 0).numpy()
    assert pixels(sample).shape[:2] == expected
    assert np.abs(pixels(sample).astype(int) - wanted).max() <= 1
    assert counts["resized"] == 1


def test_a_short_side_never_enlarges_or_encodes_again(dest):
    jpeg = encoded(picture(0))
    assert one(dest, jpeg, resize=100)[0]["jpg"] == jpeg


def test_a_resized_jpeg_is_a_jpeg_with_a_seek_index(dest):
    sample, _ = one(dest, encoded(picture(0, 400, 600), quality=95), resize=200)
    assert psnr(pixels(sample), picture(0, 200, 300)) > 38
    assert sample["seek"]


def test_jpeg_encoding_leaves_jpegs_alone_unless_given_a_quality(tmp_path):
    jpeg = encoded(picture(0, 200, 200), quality=98)
    assert one(tmp_path / "a", jpeg, encoding="jpeg")[0]["jpg"] == jpeg
    assert one(tmp_path / "b", jpeg, quality=30)[0]["jpg"] == jpeg
    assert len(one(tmp_path / "c", jpeg, encoding="jpeg", quality=30)[0]["jpg"]) < len(jpeg) / 2
    grey, _ = one(tmp_path / "d", encoded(picture(0).convert("L"), "PNG"), encoding="jpeg")
    assert (opened(grey).format, opened(grey).mode) == ("JPEG", "L")


@pytest.mark.parametrize("encoding", ["keep", "raw"])
def test_sixteen_bits_survive_a_resize(dest, encoding):
    ramp = np.tile(np.arange(1000, 65000, 1000, dtype=np.uint16), (8, 1))
    sample, _ = one(dest, encoded(Image.fromarray(ramp), "TIFF"), resize=(4, 64), encoding=encoding)
    assert np.array_equal(pixels(sample), ramp[:4])


def test_sixteen_bits_are_not_squeezed_into_a_jpeg(dest):
    with pytest.raises(sk.ShardkitError, match="16-bit"):
        one(dest, np.full((8, 8), 1000, np.uint16), encoding="jpeg")


@pytest.mark.parametrize(("page", "seed"), [(0, 0), (1, 1), (-1, 2), (3, None)])
def test_page_picks_from_tiffs_and_leaves_other_images_be(dest, page, seed):
    tiff = encoded(picture(0), "TIFF", save_all=True, append_images=[picture(1), picture(2, 20, 30)])
    rows = [{"image": tiff, "filename": "tiff"}, {"image": encoded(picture(5), "PNG")}]
    if seed is None:
        with pytest.raises(sk.ShardkitError, match="no page 3"):
            sk.write(rows, dest, page=page)
        return
    assert sk.write(rows, dest, page=page).counts["multi_page"] == 1
    assert np.array_equal(pixels(by_name(dest)["tiff"]), picture(seed, *((20, 30) if seed == 2 else ())))


@pytest.mark.parametrize(("side", "cause"), [(60_000, "60000x60000.*--max-pixels"), (20_000, "cannot hold")])
def test_a_huge_declared_size_is_refused_before_decoding(dest, side, cause):
    jpeg = bytearray(encoded(picture(0)))
    at = jpeg.index(b"\xff\xc0") + 5
    jpeg[at : at + 4] = side.to_bytes(2) * 2
    with pytest.raises(sk.ShardkitError, match=cause):
        one(dest, bytes(jpeg))


@pytest.mark.parametrize(
    "image", [encoded(picture(0)), encoded(picture(0), "PNG"), np.asarray(picture(0))], ids="jpa"
)
def test_the_limit_can_be_moved(dest, image):
    with pytest.raises(sk.ShardkitError, match="3,071 pixels"):
        one(dest, image, max_pixels=48 * 64 - 1)
    assert pixels(one(dest, image, max_pixels=48 * 64)[0]).shape == (48, 64, 3)


def stored_raw(data, resize, draft):
    raw = store_image(data, check_image_options(resize, "raw", None, 0, draft, 10**9)).data
    return pixels({"npy": raw})


def test_draft_stays_within_35_db_on_every_real_photo(shared, with_or_without_c):
    paths = [
        p for folder in ("photos", "large", "awkward/orientation") for p in (shared / folder).rglob("*.jpg")
    ]
    drafted = 0
    for number, path in enumerate(sorted(paths)):
        data, resize = path.read_bytes(), (32, 64, (50, 70), 90)[number % 4]
        quality = psnr(stored_raw(data, resize, True), stored_raw(data, resize, False))
        assert quality >= 35, (path, resize)
        drafted += quality < np.inf
    assert drafted > len(paths) / 2
