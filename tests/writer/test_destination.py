import shutil

import pytest

import shardkit as sk
from tests.writer.samples import contents, make_photos, stored


def test_a_destination_with_files_is_refused_untouched(photos, dest):
    sk.write(photos, dest)
    before = contents(dest)
    with pytest.raises(sk.ShardkitError, match=r"already holds files.*--overwrite"):
        sk.write(photos, dest)
    assert contents(dest) == before


def test_hidden_files_do_not_make_a_destination_taken(photos, dest):
    dest.mkdir()
    (dest / ".DS_Store").write_text("x")
    assert sk.write(photos, dest).samples == 24


def test_a_file_is_no_destination(photos, dest):
    dest.write_text("mine")
    with pytest.raises(sk.ShardkitError, match="is a file"):
        sk.write(photos, dest, overwrite=True)
    assert dest.read_text() == "mine"


@pytest.mark.parametrize("inside", ["photos", "photos/out", "link/out"])
def test_a_destination_inside_the_source_is_refused(photos, tmp_path, inside):
    (tmp_path / "link").symlink_to(photos)
    before = contents(photos)
    with pytest.raises(sk.ShardkitError, match=r"(inside|is) the source"):
        sk.write(photos, tmp_path / inside, overwrite=True)
    assert contents(photos) == before


def test_a_split_that_would_land_in_the_source_is_refused(tmp_path):
    source = make_photos(tmp_path / "data" / "train")
    with pytest.raises(sk.ShardkitError, match="inside the source"):
        sk.write(source, tmp_path / "data", split={"val": 0.25}, overwrite=True)


@pytest.mark.parametrize("old", [{"shard_size": "10kB"}, {"split": {"val": 0.25}}], ids=["shards", "splits"])
@pytest.mark.parametrize("new", [{}, {"split": {"test": 0.5}}], ids=["one", "splits"])
def test_overwrite_removes_the_old_dataset_and_nothing_else(photos, dest, tmp_path, old, new):
    sk.write(photos, dest, **old)
    sk.write(photos, dest / "another")
    (dest / "notes.txt").write_text("mine")
    (dest / "mine.tar").write_text("mine")
    mine = {
        name: data for name, data in contents(dest).items() if name.startswith(("another", "notes", "mine"))
    }
    sk.write(photos, dest, overwrite=True, **new)
    sk.write(photos, tmp_path / "fresh", **new)
    assert contents(dest) == contents(tmp_path / "fresh") | mine
    assert not (dest / "val").exists()


@pytest.mark.parametrize("name", ["shard-000000.tar", "_info.json", "sizes.json", ".huggingface.yaml"])
def test_overwrite_never_replaces_a_strangers_file_of_one_of_our_names(photos, dest, name):
    dest.mkdir()
    (dest / name).write_text("{}")
    with pytest.raises(sk.ShardkitError, match="not part of a dataset that shardkit wrote"):
        sk.write(photos, dest, overwrite=True)
    with pytest.raises(sk.ShardkitError, match="already holds files"):
        sk.write(photos, dest)
    assert contents(dest) == {name: b"{}"}


@pytest.mark.parametrize("fault", ["missing", "truncated", "all bad"])
def test_overwrite_checks_the_source_before_it_removes_anything(photos, dest, fault):
    sk.write(photos, dest)
    before = contents(dest)
    if fault == "missing":
        shutil.rmtree(photos)
    for path in sorted(photos.rglob("*.jpg"))[: 1 if fault == "truncated" else None]:
        path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(sk.ShardkitError):
        sk.write(photos, dest, overwrite=True, on_error="skip" if fault == "all bad" else "raise")
    assert contents(dest) == before


def test_overwrite_mends_a_dataset_whose_manifest_is_damaged(photos, dest):
    sk.write(photos, dest, shard_size="10kB")
    (dest / "shardkit.json").write_text("{")
    sk.write(photos, dest, overwrite=True)
    assert len(stored(dest)) == 24
    assert len(list(dest.glob("*.tar"))) == 1


def test_overwrite_leaves_a_dataset_of_a_newer_format_alone(photos, dest):
    sk.write(photos, dest)
    (dest / "shardkit.json").write_text('{"format_version": 99}')
    before = contents(dest)
    with pytest.raises(sk.ShardkitError, match="Upgrade"):
        sk.write(photos, dest, overwrite=True)
    assert contents(dest) == before
