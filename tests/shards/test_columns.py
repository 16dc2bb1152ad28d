import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import shardkit as sk
from shardkit.storage.local import LocalFolder
from tests.shards.tars import pack, picture, write

V1 = Path(__file__).parents[1] / "formats" / "v1"


def check_every_column(data):
    rows = list(data)
    for name, kind in data.fields.items():
        if kind in ("image", "mask", "object_masks"):
            with pytest.raises(sk.ShardkitError, match="pixels"):
                data.column(name)
            continue
        column = data.column(name)
        assert isinstance(column, np.ndarray if kind in ("class", "int", "float", "bool") else list)
        for value, row in zip(column, rows, strict=True):
            assert torch.equal(value, row[name]) if torch.is_tensor(value) else value == row[name], name


@pytest.fixture
def tars_read(monkeypatch):
    read_into, names = LocalFolder.read_into, []

    def spy(folder, name, *rest):
        names.extend([name] * name.endswith(".tar"))
        read_into(folder, name, *rest)

    monkeypatch.setattr(LocalFolder, "read_into", spy)
    return names


def test_a_written_dataset_gives_its_small_columns_without_its_shards(dest, tars_read):
    sk.write(V1 / "shards", dest, shard_size=20_000)
    data = sk.Dataset(dest)
    tars_read.clear()
    assert all(len(data.column(name)) == 6 for name in ("label", "filename", "weight", "labels", "index"))
    assert tars_read == []
    check_every_column(data)
    with pytest.raises(sk.ShardkitError, match=r'no field "lable".*label'):
        data.column("lable")


@pytest.mark.parametrize("name", ["shards", "foreign"])
def test_older_datasets_and_other_peoples_tars_are_scanned_once(name, tars_read, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    check_every_column(sk.Dataset(V1 / name))
    again = sk.Dataset(V1 / name)
    tars_read.clear()
    assert len(again.column("label")) == len(again.column("filename")) == len(again) and tars_read == []


def test_a_stale_or_damaged_file_is_never_believed(dest, tmp_path):
    sk.write(V1 / "shards", dest)
    sk.write(V1 / "shards", tmp_path / "other", seed=1)
    expected, file = sk.Dataset(dest).column("filename"), dest / "columns.index"
    sound = file.read_bytes()
    for damaged in (sound[:20], sound.replace(b"3.jpg", b"4.jpg"), sound.replace(b"columns", b"Columns")):
        file.write_bytes(damaged)
        with pytest.warns(match="columns.index is damaged"):
            assert sk.Dataset(dest).column("filename") == expected
    shutil.copy(tmp_path / "other/columns.index", file)
    assert (
        sk.Dataset(dest).column("filename") == expected != sk.Dataset(tmp_path / "other").column("filename")
    )


def sizes_of(data):
    return [[height, width] for height, width in zip(data.column("height"), data.column("width"))]


def mixed_images():
    """Each kind of header. EXIF turns the last four, and one of them has its size after 9 kB of it."""
    turned, long = Image.Exif(), Image.Exif()
    turned[0x0112], long[0x0112], long[0x010E] = 6, 8, "x" * 9000
    forms = [("JPEG", {}), ("PNG", {}), ("WEBP", {}), ("JPEG", {"comment": "x" * 9000})]
    forms += [(form, {"exif": turned}) for form in ("JPEG", "PNG", "TIFF")] + [("JPEG", {"exif": long})]
    return [(f"{n}.{form}", picture(n, form, (200 + n, 300), **more)) for n, (form, more) in enumerate(forms)]


@pytest.mark.parametrize("encoding", ["keep", "raw"])
def test_width_and_height_are_the_served_sizes(tmp_path, dest, tars_read, encoding, s3_server, bucket):
    tar = pack(tmp_path / "a.tar", mixed_images())
    assert sizes_of(sk.Dataset(tar)) == [[200 + n, 300][:: 1 if n < 4 else -1] for n in range(8)]
    sk.write(tar, dest, encoding=encoding)
    expected = [list(row["image"].shape[1:]) for row in sk.Dataset(dest)]
    tars_read.clear()
    assert sizes_of(sk.Dataset(dest)) == expected and tars_read == []
    (dest / "columns.index").unlink()
    assert sizes_of(sk.Dataset(dest if encoding == "raw" else s3_server.upload(dest, bucket))) == expected


def test_a_datasets_own_width_comes_first(tmp_path):
    own, plain = write(tmp_path / "own", range(2), width=7), write(tmp_path / "plain", range(2))
    assert sizes_of(sk.Dataset(own)) == [[24, 7]] * 2
    assert sizes_of(sk.Dataset([own, plain])) == [[24, 32]] * 4


def test_an_image_that_cannot_be_read_has_no_size(tmp_path):
    data = sk.Dataset(pack(tmp_path / "a.tar", [("0.jpg", picture(0)), ("1.jpg", b"<html>")]))
    with pytest.warns(match=r"1 image of .* cannot be read.*sample 1"):
        assert data.column("width").tolist() == [32, 0]
