"""Tars and finished datasets as sources."""

import tarfile

import pytest

import shardkit as sk
from tests.writer.samples import by_name, contents, stored


def test_real_foreign_tars_are_repacked_with_seek_indexes(shared, dest):
    path = shared / "foreign-shards" / "nemo-curator" / "00000.tar"
    sk.write(path, dest)
    with tarfile.open(path) as tar:
        members = {member.name.partition(".")[2]: tar.extractfile(member).read() for member in tar}
    (sample,) = stored(dest)
    assert (sample["jpg"], sample["txt"]) == (members["jpg"], members["txt"])
    assert sample["seek"]


def test_a_gzipped_tar_gives_the_same_bytes_each_time(shared, tmp_path):
    for name in "ab":
        assert (
            sk.write(shared / "foreign-shards" / "webdataset" / "sample.tgz", tmp_path / name).samples == 90
        )
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_resizing_a_dataset_equals_resizing_its_source(photos, tmp_path):
    sk.write(photos, tmp_path / "full", shard_size="30kB")
    sk.write(tmp_path / "full", tmp_path / "repacked", resize=24)
    sk.write(photos, tmp_path / "direct", resize=24)
    repacked, direct = (
        {name: sample | {"key": None} for name, sample in by_name(tmp_path / folder).items()}
        for folder in ("repacked", "direct")
    )
    assert repacked == direct


@pytest.mark.parametrize("source", ["train", "train/*.tar", "."])
def test_a_dataset_is_never_overwritten_by_its_own_repacking(photos, dest, source):
    sk.write(photos, dest, split={"val": 0.25})
    before = contents(dest)
    with pytest.raises(sk.ShardkitError, match=r"(inside|is) the source"):
        sk.write(f"{dest}/{source}", dest, overwrite=True)
    assert contents(dest) == before
