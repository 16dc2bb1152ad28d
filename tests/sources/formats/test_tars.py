import io
import os
import tarfile

import numpy as np
import pytest
import torch
import webdataset
from torchvision.datasets import ImageFolder

import shardkit as sk
from tests.shards.tars import flip, labelled, pack, picture, write
from tests.sources.internals import is_tars
from tests.writer.samples import make_photos


def by_name(data):
    return {sample["filename"]: sample for sample in sk.Dataset(data)}


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, sample in ours.items():
        assert sample.keys() == theirs[name].keys()
        for field, value in sample.items():
            other = theirs[name][field]
            assert torch.equal(value, other) if torch.is_tensor(value) else value == other


def test_tars_are_told_from_other_sources(tmp_path):
    pack(tmp_path / "tars/a.tar", labelled([0]))
    pack(tmp_path / "photos/download.tar", labelled([0]))
    for n in range(5):
        (tmp_path / f"photos/{n}.jpg").write_bytes(picture(n))
    write(tmp_path / "own", range(2))
    assert not is_tars(tmp_path)
    assert all(
        is_tars(tmp_path / name) for name in ("tars", "tars/a.tar", "tars/*.tar", "t-{0..3}.tar", "own")
    )
    assert not any(map(is_tars, (tmp_path / "photos", tmp_path / "absent", [{"image": b""}], [], None)))


def test_a_real_gzipped_tar_is_repacked(shared, tmp_path):
    source = shared / "foreign-shards/webdataset/sample.tgz"
    sk.write(source, tmp_path)
    ours, classes = by_name(tmp_path), sk.Dataset(tmp_path).classes
    theirs = list(webdataset.WebDataset(str(source), shardshuffle=False).decode("rgb8"))
    assert len(ours) == len(theirs) == 90
    for expected in theirs:
        sample = ours[expected["__key__"] + ".png"]
        assert np.array_equal(sample["image"].permute(1, 2, 0), expected["png"])
        assert classes[sample["label"]] == str(expected["cls"]) == str(sample["label"])


def test_repacking_keeps_the_samples_and_adds_seek_indexes(tmp_path, s3_server, bucket):
    np.save(array := io.BytesIO(), np.arange(3))
    jpeg = picture(0, size=(200, 300))
    for n, mode in enumerate(("w", "w:gz", "w:bz2", "w:xz")):
        members = [
            (f"{n}.jpg", jpeg),
            (f"{n}.txt", b"hi"),
            (f"{n}.json", b"[1]"),
            (f"{n}.npy", array.getvalue()),
        ]
        pack(tmp_path / f"plain/{n}.tar", members)
        pack(tmp_path / f"packed/{n}.tar", members, mode=mode)
    for n, source in enumerate((tmp_path / "packed", s3_server.upload(tmp_path / "packed", bucket))):
        sk.write(source, tmp_path / f"out{n}")
        assert_same(by_name(tmp_path / f"out{n}"), by_name(tmp_path / "plain"))
    stored = next(iter(webdataset.WebDataset(str(tmp_path / "out0/shard-000000.tar"), shardshuffle=False)))
    assert stored["jpg"] == jpeg
    assert stored["seek"]


@pytest.mark.parametrize("encoding", ["keep", "raw"])
def test_a_repack_keeps_the_members_that_other_readers_ask_for(tmp_path, encoding):
    def members(n):
        further = {
            "json": b'{"id":  %d}' % n,
            "alt.txt": b"a",
            "cls2": b"7",
            "mp3": b"ID3",
            "x" * 80: b"long",
        }
        return {"cls": b"%d" % n, "txt": b"hi", **further}

    rows = [(f"{n}.{x}", body) for n in range(3) for x, body in {"jpg": picture(n), **members(n)}.items()]
    source = tar = pack(tmp_path / "a.tar", rows)
    for name in ("once", "twice"):
        sk.write(source, source := tmp_path / name, encoding=encoding)
        theirs = webdataset.WebDataset(str(source / "shard-000000.tar"), shardshuffle=False)
        found = sorted(({x: row[x] for x in members(0)} for row in theirs), key=lambda row: row["cls"])
        assert found == [members(n) for n in range(3)]
        assert_same(by_name(source), by_name(tar))
        (batch,) = sk.WebLoader(source, 3, num_workers=0)
        assert batch["label"].tolist() == [document["id"] for document in batch["json"]]


@pytest.mark.parametrize("encoding", ["keep", "raw"])
def test_our_own_datasets_are_repacked_without_loss(tmp_path, s3_server, bucket, encoding):
    masks = np.random.default_rng(0).integers(0, 2, (1, 24, 32), np.uint8)
    common = {
        "boxes": [[1.25, 2, 10, 12]],
        "labels": [1],
        "masks": masks,
        "mask": masks[0].astype(np.uint16) * 300,
    }
    samples = [
        {"image": picture(n), "filename": f"{n}.jpg", "v": np.arange(n + 1), "x": n / 7, **common}
        for n in range(8)
    ]
    options = {"classes": ["a", "b"], "box_format": "xyxy", "split": {"val": 0.25}, "encoding": encoding}
    sk.write(samples, tmp_path / "own", **options)
    for n, source in enumerate((tmp_path / "own", s3_server.upload(tmp_path / "own", bucket))):
        sk.write(source, tmp_path / f"out{n}", encoding=encoding)
        for split in ("train", "val"):
            assert_same(by_name(tmp_path / f"out{n}" / split), by_name(tmp_path / "own" / split))
            assert sk.Dataset(tmp_path / f"out{n}" / split).classes == ["a", "b"]


def test_damage_is_not_given_a_fresh_checksum(tmp_path):
    flip(write(tmp_path / "own") / "shard-000000.tar", 1200)
    with pytest.raises(sk.ShardkitError, match=r"key 000000000.*checksum"):
        sk.write(tmp_path / "own", tmp_path / "out")
    with pytest.warns(match="Skipped 1"):
        sk.write(tmp_path / "own", tmp_path / "out", on_error="skip")
    assert len(sk.Dataset(tmp_path / "out")) == 39


def test_a_truncated_gzip_is_refused(tmp_path):
    os.truncate(pack(tmp_path / "a.tgz", labelled(range(9)), mode="w:gz"), 2000)
    with pytest.raises(sk.ShardkitError, match=r"Cannot unpack .*a\.tgz"):
        sk.write(tmp_path / "a.tgz", tmp_path / "out")


def test_a_tar_of_class_folders_gives_what_its_folder_gives(tmp_path):
    photos = make_photos(tmp_path / "photos", 9)
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        archive.add(photos, "photos")
    sk.write(photos, tmp_path / "expected")
    assert sk.write(tmp_path / "a.tgz", tmp_path / "out").classes == ImageFolder(photos).classes
    assert_same(by_name(tmp_path / "out"), by_name(tmp_path / "expected"))
    assert "label" not in sk.write(tmp_path / "a.tgz", tmp_path / "flat", format="flat").fields


def test_a_member_is_never_unpacked_outside_the_temporary_folder(tmp_path):
    pack(tmp_path / "a.tar", [("cat/0.jpg", picture(0)), ("../../1.jpg", picture(1))])
    with pytest.raises(sk.ShardkitError, match="outside the tar"):
        sk.write(tmp_path / "a.tar", tmp_path / "out")


def test_members_that_are_not_adjacent_are_gathered(tmp_path):
    members = [*labelled(range(5)), ("St. Louis.jpg", picture(9)), ("St. Louis.cls", b"2")]
    pack(tmp_path / "apart.tar", sorted(members, key=lambda member: member[0][-3:]))
    sk.write(tmp_path / "apart.tar", tmp_path / "out")
    assert_same(by_name(tmp_path / "out"), by_name(pack(tmp_path / "together.tar", members)))


@pytest.mark.parametrize(("mode", "size"), [("w", 5000), ("w", 0), ("w:gz", 2000)])
def test_an_unfinished_tar_is_named_and_can_be_skipped(tmp_path, mode, size):
    for n in range(3):
        pack(tmp_path / f"tars/{n}.tar", labelled(range(4 * n, 4 * n + 4)), mode=mode)
    os.truncate(tmp_path / "tars/1.tar", size)
    with pytest.raises(sk.ShardkitError, match=r"(?s)1\.tar.*--on-error skip"):
        sk.write(tmp_path / "tars", tmp_path / "out")
    with pytest.warns(match="Skipped 1"):
        summary = sk.write(tmp_path / "tars", tmp_path / "out", on_error="skip")
    assert [problem.where for problem in summary.skipped] == [str(tmp_path / "tars/1.tar")]
    assert sorted(by_name(tmp_path / "out")) == sorted(f"{n}.jpg" for n in (0, 1, 2, 3, 8, 9, 10, 11))


def test_labels_in_json_are_numbered_alike_in_every_split(tmp_path):
    for split, names in (("train", ["cat", "dog"]), ("val", ["dog", "ant"])):
        with webdataset.TarWriter(str(tmp_path / f"{split}.tar")) as out:
            for name in names:
                out.write({"__key__": name, "jpg": picture(0), "json": {"kind": name}})
    dest = tmp_path.parent / f"{tmp_path.name}-out"
    assert sk.write(tmp_path, dest, label_column="kind").classes == ["ant", "cat", "dog"]
    assert {x["json"]["kind"]: x["label"] for x in sk.Dataset(dest / "val")} == {"ant": 0, "dog": 2}
    with pytest.raises(sk.ShardkitError, match="--label-column other"):
        sk.write(tmp_path / "val.tar", tmp_path / "none", label_column="other")


def test_a_tar_whose_labels_all_say_none_is_written_without(tmp_path):
    pack(tmp_path / "test", [("0.jpg", picture(0)), ("0.cls", b"-1")])
    assert list(sk.write(tmp_path / "test", tmp_path / "out").fields) == ["image", "filename"]


def test_the_flags_settle_names_that_have_two_readings(tmp_path):
    pack(tmp_path / "tars/a.tar", [("img.v1.jpg", picture(0)), ("img.v2.jpg", picture(1))])
    sk.write(tmp_path / "tars", tmp_path / "two", format="flat")
    sk.write(tmp_path / "tars", tmp_path / "one", image_column="v2")
    assert sorted(by_name(tmp_path / "two")) == ["img.v1.jpg", "img.v2.jpg"]
    assert list(by_name(tmp_path / "one")) == ["img.v2.jpg"]
