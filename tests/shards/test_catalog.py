import shutil

import pytest

import shardkit as sk
from shardkit.errors import DamageError, OptionError, ShardkitWarning
from shardkit.shards.locate import NoShardsError
from tests.shards.tars import everything, labelled, open_catalog, pack, picture, write


def test_a_list_or_a_pattern_is_one_dataset(tmp_path, s3_server, bucket):
    one, two = write(tmp_path / "fold1", range(5)), write(tmp_path / "fold2", range(5, 30))
    s3_server.upload(tmp_path, bucket)
    expected = everything(open_catalog(one)) + everything(open_catalog(two))
    patterns = [f"{root}/{name}" for root in (tmp_path, bucket) for name in ("fold{1,2}", "fold*")]
    for data in ([one, f"{bucket}/fold2/"], (one.as_uri(), two / "shardkit.json"), *patterns):
        assert everything(open_catalog(data)) == expected


def test_a_place_given_twice_is_refused_and_a_copy_is_pointed_out(tmp_path):
    one = write(tmp_path / "one", range(4))
    with pytest.raises(OptionError, match="twice"):
        open_catalog([one, tmp_path / "one/../one"])
    with pytest.warns(ShardkitWarning, match="copies"):
        assert open_catalog([one, shutil.copytree(one, tmp_path / "two")]).samples == 8


@pytest.mark.parametrize("remote", [False, True])
def test_a_place_that_is_no_dataset_says_what_it_is(tmp_path, request, remote):
    for name in ("splits/train", "splits/val", "lone/test", "unfinished", "copied"):
        write(tmp_path / name, range(3))
    for name in ("unfinished", "copied"):
        (tmp_path / name / "shardkit.json").unlink()
    (tmp_path / "unfinished/shardkit.job").write_text("{}")
    for name in ("tars/train/a.tar", "tars/val/a.tar", "photos/download.tar"):
        pack(tmp_path / name, labelled([0]))
    for name in ("notes/a.txt", *(f"photos/train/cat/{n}.jpg" for n in range(5))):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(picture(0))
    root = str(tmp_path)
    if remote:
        root = request.getfixturevalue("s3_server").upload(tmp_path, request.getfixturevalue("bucket"))
    assert open_catalog(f"{root}/lone").samples == 3
    for name, message, may_be_images in [
        ("absent", "does not exist|nothing under", False),
        ("splits", "holds train, val.*splits/train", False),
        ("tars", "holds train, val.*tars/train", False),
        ("unfinished", "not finished.*same `shardkit write`", False),
        ("copied", "no shardkit.json", False),
        ("photos", "holds images.*shardkit write", True),
        ("notes", "no tars", True),
    ]:
        with pytest.raises(sk.ShardkitError, match=message) as caught:
            open_catalog(f"{root}/{name}")
        assert isinstance(caught.value, NoShardsError) == may_be_images


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(NoShardsError, match="is empty"):
        open_catalog(tmp_path)
    for data in ([], "", 3, [[tmp_path]], "t-{0..3.tar", "t-{0..99999999999}.tar"):
        with pytest.raises(OptionError):
            open_catalog(data)


def test_a_replaced_dataset_is_told_from_a_damaged_one(tmp_path):
    catalog = open_catalog(write(tmp_path))
    (tmp_path / "shard-000001.tar").unlink()
    with pytest.raises(DamageError, match=r"shard-000001\.tar does not exist"):
        everything(catalog)
    write(tmp_path, range(100, 140))
    for _ in ("replaced", "removed"):
        with pytest.raises(sk.ShardkitError, match="replaced or removed") as caught:
            everything(catalog)
        assert not isinstance(caught.value, DamageError)
        (tmp_path / "shardkit.json").unlink(missing_ok=True)
