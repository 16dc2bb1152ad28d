"""What `write` accepts, the loader reads."""

import io
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFile, PngImagePlugin

import shardkit as sk
from tests.shards.tars import pack, picture
from tests.writer.samples import by_name

PLUGIN = """
from PIL import ImageFile

class Square(ImageFile.ImageFile):
    format = "SQUARE"

    def _open(self):
        self._size, self._mode = (4, 4), "L"
        self.tile = [ImageFile._Tile("raw", (0, 0, 4, 4), 4, "L")]

def accept(start):
    return start[:4] == b"SQ44"
"""


def first_image(data, workers):
    with sk.WebLoader(data, num_workers=workers) as loader:
        return next(iter(loader))["image"][0].permute(1, 2, 0).numpy()


@pytest.mark.parametrize("fault", ["cut", "wordy"])
def test_pillows_settings_hold_in_workers_and_shards_do_not_need_them(tmp_path, monkeypatch, fault):
    (note := PngImagePlugin.PngInfo()).add_text("note", "x" * (2 << 20), zip=True)
    png = picture(0, "PNG")[:1500] if fault == "cut" else picture(0, "PNG", pnginfo=note)
    tar = pack(tmp_path / "a.tar", [("0.png", png)])
    with monkeypatch.context() as lenient:
        lenient.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", fault == "cut")
        lenient.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 50 << 20)
        expected = np.array(Image.open(io.BytesIO(png)))
        assert np.array_equal(first_image(tar, 1), expected)
        sk.write(tar, tmp_path / "out")
    assert np.array_equal(first_image(tmp_path / "out", 0), expected)


def test_a_plugin_reaches_the_loaders_workers_and_the_writers(tmp_path, monkeypatch):
    (tmp_path / "square_plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    import square_plugin

    Image.init()
    monkeypatch.setattr(Image, "OPEN", dict(Image.OPEN))
    monkeypatch.setattr(Image, "ID", list(Image.ID))
    Image.register_open("SQUARE", square_plugin.Square, square_plugin.accept)
    tar = pack(tmp_path / "a.tar", [("0.image", b"SQ44" + bytes(range(16)))])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        sk.write(tar, tmp_path / "out", executor=executor)
    for data, workers in ((tar, 1), (tmp_path / "out", 0)):
        assert first_image(data, workers)[:, :, 0].ravel().tolist() == list(range(16))


def test_a_plugin_is_not_imported_until_pillow_is_needed(tmp_path, monkeypatch):
    (tmp_path / "heavy_plugin.py").write_text(PLUGIN + f"open({str(tmp_path / 'imports')!r}, 'a').write('x')")
    monkeypatch.syspath_prepend(tmp_path)
    import heavy_plugin

    monkeypatch.setitem(Image.OPEN, "SQUARE", (heavy_plugin.Square, heavy_plugin.accept))
    first_image(pack(tmp_path / "a.tar", [("0.jpg", picture(0))]), 1)
    assert (tmp_path / "imports").read_text() == "x"


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_lacks_only_its_end_marker_is_whole(tmp_path, either_build, progressive):
    jpeg = picture(0, size=(64, 80), progressive=progressive)
    tar = pack(tmp_path / "a.tar", [("0.jpg", jpeg[:-2])])
    sk.write(tar, tmp_path / "out")
    for data in (tar, tmp_path / "out"):
        assert np.array_equal(first_image(data, 0), Image.open(io.BytesIO(jpeg)))
    assert by_name(tmp_path / "out")["0.jpg"]["jpg"] == jpeg
    with pytest.raises(sk.ShardkitError, match="truncated"):
        sk.write([jpeg[:-10] + bytes(10)], tmp_path / "zeros")
    cut = pack(tmp_path / "cut.tar", [("0.jpg", jpeg[: jpeg.rindex(b"\xff\xc4") if progressive else -40])])
    for attempt in (lambda: first_image(cut, 0), lambda: sk.write(cut, tmp_path / "none")):
        with pytest.raises(sk.ShardkitError, match="truncated"):
            attempt()
