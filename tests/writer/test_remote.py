"""Writing to an object store."""

import tempfile
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import shardkit as sk
from shardkit.storage.remote.folder import RemoteFolder
from tests.writer.samples import by_name, contents, pixels


def objects(server, url):
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    client = server.client()
    keys = [
        entry["Key"] for entry in client.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", ())
    ]
    return {
        k.removeprefix(f"{prefix}/"): client.get_object(Bucket=bucket, Key=k)["Body"].read() for k in keys
    }


@pytest.mark.parametrize("options", [{"shard_size": "30kB"}, {"split": {"val": 0.25}}], ids=["one", "splits"])
def test_a_bucket_gets_the_bytes_that_a_folder_gets(photos, dest, s3_server, bucket, options):
    sk.write(photos, dest, **options)
    sk.write(photos, f"{bucket}/a/b", **options)
    assert objects(s3_server, f"{bucket}/a/b") == contents(dest)


def test_refusal_and_overwrite_hold_there_too(photos, dest, s3_server, bucket):
    url = f"{bucket}/data"
    sk.write(photos, url, shard_size="30kB")
    sk.write(photos, f"{url}-beside")
    s3_server.client().put_object(Bucket=bucket[5:], Key="data/notes.txt", Body=b"mine")
    with pytest.raises(sk.ShardkitError, match="already holds files"):
        sk.write(photos, url)
    with pytest.raises(sk.ShardkitError, match="is the source, which"):
        sk.write(url, url, overwrite=True)
    sk.write(photos, url, overwrite=True)
    sk.write(photos, dest)
    beside = {f"data-beside/{name}": data for name, data in contents(dest).items()}
    assert objects(s3_server, url) == contents(dest) | beside | {"notes.txt": b"mine"}


def test_an_interrupted_upload_continues(photos, dest, s3_server, bucket, monkeypatch):
    url, create = f"{bucket}/data", RemoteFolder.create

    def create_until_the_third(folder, name):
        if name == "shard-000002.tar":
            raise KeyboardInterrupt
        return create(folder, name)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RemoteFolder, "create", create_until_the_third)
        sk.write(photos, url, shard_size="30kB")
    assert "shardkit.json" not in objects(s3_server, url)
    with pytest.raises(sk.ShardkitError, match="different write"):
        sk.write(photos, url)
    assert sk.write(photos, url, shard_size="30kB").continued == 2
    sk.write(photos, dest, shard_size="30kB")
    assert objects(s3_server, url) == contents(dest)


def test_a_large_shard_is_held_neither_in_memory_nor_on_disk(tmp_path, bucket, monkeypatch):
    Image.new("RGB", (1000, 1000), "red").save(tmp_path / "red.png")
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    create, on_disk = RemoteFolder.create, []

    def create_and_measure(folder, name):  # The index is made while its shard is complete and still open.
        on_disk.append(sum(map(len, contents(tmp_path / "temp").values())))
        return create(folder, name)

    monkeypatch.setattr(RemoteFolder, "create", create_and_measure)
    sk.write([{"image": tmp_path / "red.png"}], f"{bucket}/imports")
    tracemalloc.start()
    try:
        summary = sk.write(
            [{"image": tmp_path / "red.png"}] * 70, f"{bucket}/data", encoding="raw", workers=0
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (summary.shards, summary.bytes > 200e6) == (1, True)
    assert peak < 70e6
    assert max(on_disk) < 1e5


def test_a_dataset_in_a_bucket_can_be_repacked(photos, dest, bucket):
    sk.write(photos, f"{bucket}/data")
    sk.write(f"{bucket}/data", dest, encoding="raw")
    assert len(by_name(dest)) == 24
    assert all(np.array_equal(pixels(s), Image.open(photos / name)) for name, s in by_name(dest).items())


def test_a_missing_bucket_is_named(photos, bucket):
    with pytest.raises(sk.ShardkitError, match=f"{bucket[5:]}x"):
        sk.write(photos, f"{bucket}x/data")
