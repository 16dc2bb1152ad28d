"""A label in other people's tars keeps its meaning, loaded directly and repacked."""

import json

import pytest

import shardkit as sk
from shardkit.errors import SkippedWarning
from tests.shards.foreign.test_layouts import loaded
from tests.shards.tars import pack, picture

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
