"""A label in other people's tars keeps its meaning, loaded directly and repacked."""

import gzip
import json

import pytest

import shardkit as sk
from shardkit.errors import SkippedWarning
from tests.shards.foreign.test_layouts import loaded
from tests.shards.tars import pack, picture
from tools.servers.web_server import WebServer, files

pytestmark = pytest.mark.parametrize("member", ["json", "cls"])


def with_labels(path, member, labels):
    def body(label):
        return json.dumps({"label": label}) if member == "json" else "" if label is None else f"{label}\n"

    bodies = [{"jpg": picture(n), member: body(label).encode()} for n, label in enumerate(labels)]
    return pack(path, [(f"{n}.{x}", own[x]) for n, own in enumerate(bodies) for x in own])


@pytest.mark.parametrize(
    ("labels", "classes", "numbers"),
    [
        ([2, 0], ["0", "1", "2"], [2, 0]),
        (["dog", "cat"], ["cat", "dog"], [1, 0]),
        (["10", "2", 3], list(map(str, range(11))), [10, 2, 3]),
        (["2", "1", "other"], ["0", "1", "2", "other"], [2, 1, 3]),
        (["A320", "747", "DC-3"], ["747", "A320", "DC-3"], [1, 0, 2]),
        ([1, None, None], [], [None] * 3),
    ],
)
def test_numbers_keep_their_values_and_names_are_sorted(tmp_path, member, labels, classes, numbers):
    tar = with_labels(tmp_path / "a.tar", member, labels)
    assert [sample.get("label") for sample in loaded(tar).values()] == numbers
    assert sk.Dataset(tar).classes == classes


@pytest.mark.parametrize("labels", [["cat", "dog", None], [0, 1, None]])
def test_a_gap_costs_only_its_own_sample(tmp_path, dest, member, labels):
    tar = with_labels(tmp_path / "a.tar", member, labels)
    with pytest.raises(sk.ShardkitError, match=rf"key 2.*\.{member} member has no"):
        sk.write(tar, dest)
    with pytest.warns(SkippedWarning):
        sk.write(tar, dest, on_error="skip")
    assert {sample["filename"]: sample["label"] for sample in sk.Dataset(dest)} == {"0.jpg": 0, "1.jpg": 1}
    with pytest.warns(match="key 2"):
        (batch,) = sk.WebLoader(tar, 3, on_error="skip", num_workers=0)
    assert batch["label"].tolist() == [0, 1]


@pytest.mark.parametrize(
    "names", [("train-000", "val-07"), ("train/0", "val/0"), ("pets_train/a", "pets_val/a"), ("000", "001")]
)
def test_a_name_has_one_number_in_every_tar_of_a_collection(tmp_path, member, names, s3_server, bucket):
    root = tmp_path / "tars"
    with_labels(root / f"{names[0]}.tar", member, ["cat", "dog", "fox"])
    val = with_labels(root / f"{names[1]}.tar", member, ["fox", "ant"])
    with_labels(val.with_name("cars.tar"), member, ["audi"])
    sk.write(val, tmp_path / "val")
    for place in (root, s3_server.upload(root, bucket)):
        train, val = (sk.Dataset(f"{place}/{name}.tar") for name in names)
        assert (
            train.classes
            == val.classes
            == sk.Dataset(tmp_path / "val").classes
            == ["ant", "cat", "dog", "fox"]
        )
        assert (train.column("label").tolist(), val.column("label").tolist()) == ([1, 2, 3], [3, 0])


def test_names_are_refused_where_the_training_tars_cannot_be_seen(tmp_path, dest, member, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, labels in (("train-0.tar", ["cat", "fox"]), ("val-0.tar", ["fox"])):
        tar = with_labels(tmp_path / "tars" / name, member, labels)
        (tmp_path / f"tars/{name}.gz").write_bytes(gzip.compress(tar.read_bytes()))
    with WebServer(files(tmp_path / "tars")) as server:
        assert sk.Dataset(f"{server.endpoint}/train-0.tar").classes == ["cat", "fox"]
        with pytest.raises(sk.ShardkitError, match=r"cannot be listed.*--classes"):
            sk.Dataset(f"{server.endpoint}/val-0.tar")
    with pytest.raises(sk.ShardkitError, match=r"train-0\.tar\.gz cannot be indexed.*--classes"):
        sk.write(tmp_path / "tars/val-0.tar.gz", dest)
    sk.write(tmp_path / "tars/val-0.tar.gz", dest, classes=["cat", "fox"])
    assert sk.Dataset(dest)[0]["label"] == 1
