import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import shardkit as sk
from shardkit.storage.local import LocalFolder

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
