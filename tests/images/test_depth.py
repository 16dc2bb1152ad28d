"""16-bit files that use only some of their bits fill the 8-bit range."""

import json
import struct
import zlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import shardkit as sk
from tests.shards.tars import pack
from tests.sources.exports import make
from tests.writer.samples import encoded, manifest


def ramp(brightest):
    return np.linspace(0, brightest, 12 * 16).reshape(12, 16).astype(np.uint16)


def png(brightest):
    return encoded(Image.fromarray(ramp(brightest)), "PNG")


def loaded(data, **options):
    """Each image's first channel, dimmest image first."""
    batches = sk.WebLoader(data, 1, fields=("image",), num_workers=0, **options)
    return sorted((images[0, 0].numpy() for (images,) in batches), key=np.max)


def assert_scaled(images, brightest, white):
    for image, own in zip(images, brightest, strict=True):
        assert np.array_equal(image, np.floor(ramp(own) / white * 255 + 0.5))


@pytest.mark.parametrize(
    ("brightest", "white"), [(200, 255), (1000, 1023), (4095, 4095), (4096, 16383), (40000, 65535)]
)
@pytest.mark.parametrize("encoding", ["keep", "raw"])
def test_all_splits_are_scaled_by_the_bits_that_the_brightest_image_uses(
    tmp_path, dest, brightest, white, encoding
):
    make(
        tmp_path / "in", files={"train/a.png": png(brightest), "train/b.png": png(150), "val/c.png": png(100)}
    )
    assert f"within {white}, which loads as white" in str(sk.write(tmp_path / "in", dest, encoding=encoding))
    assert_scaled(loaded(dest / "train"), (150, brightest), white)
    assert_scaled(loaded(dest / "val", mode="L"), [100], white)
    assert_scaled([sk.Dataset(dest / "val")[0]["image"][2].numpy()], [100], white)
    assert np.array_equal(loaded(dest / "val", mode="I;16")[0], ramp(100))
    sk.write(
        dest / "val", tmp_path / "fixed", annotations=pd.DataFrame({"filename": ["c.png"], "label": ["x"]})
    )
    assert_scaled(loaded(tmp_path / "fixed"), [100], white)


def test_what_records_no_white_is_measured(tmp_path, dest):
    files = {"a.png": png(4000), "b.png": png(900)}
    sk.write(folder := make(tmp_path / "in", files=files), dest)
    document = manifest(dest)
    del document["images"]["white"]
    (dest / "shardkit.json").write_text(json.dumps(document))
    sk.write(dest, tmp_path / "repacked")
    assert manifest(tmp_path / "repacked")["images"]["white"] == 4095
    tar = pack(tmp_path / "a.tar", files.items())
    for data in (dest, tar):
        assert_scaled(loaded(data), (900, 4000), 4095)
    assert sk.compute_stats(folder, num_workers=0).mean[0] == pytest.approx(2450 / 2 / 4095, abs=1e-3)
    sk.write([{"image": ramp(60000)}], tmp_path / "full")
    assert [image.max() for image in loaded([tar, tmp_path / "full"])] == [56, 233, 249]


def test_an_image_that_the_measure_missed_is_never_clipped(tmp_path):
    tar = pack(tmp_path / "a.tar", [(f"{n}.png", png(60000 if n == 1 else 4000)) for n in range(65)])
    with pytest.raises(sk.ShardkitError, match=r"reaches 60000.*shardkit write"):
        loaded(tar, on_error="skip")
    sk.write(tar, tmp_path / "repacked")
    assert loaded(tmp_path / "repacked")[-1].max() == 233


def colour_png(brightest):
    """Pillow cannot save 16-bit colour."""
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in ramp(brightest))
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", 16, 12, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def test_colour_that_would_be_nearly_black_is_refused(tmp_path, dest):
    for source in ([colour_png(4095)], [{"image": np.dstack([ramp(4095)] * 3)}]):
        with pytest.raises(sk.ShardkitError, match="nearly black"):
            sk.write(source, dest)
    with pytest.raises(sk.ShardkitError, match="nearly black"):
        loaded(pack(tmp_path / "a.tar", [("0.png", colour_png(4095))]))
    sk.write([colour_png(4095), colour_png(65535)], dest)
    assert [image.max() for image in loaded(dest)] == [15, 255]
