from collections import Counter

import pytest

import shardkit as sk
from shardkit.errors import ShardkitError
from tests.sources.exports import column, make, names, problems
from tests.sources.internals import Kind, Sample, Source, arrange, open_source


def labelled(*counts, split=""):
    labels = [label for label, count in enumerate(counts) for _ in range(count)]
    samples = [
        Sample(f"{i}.jpg", f"{i}.jpg", {"label": n, "fold": float(i % 5)}) for i, n in enumerate(labels)
    ]
    fields = {"image": Kind.IMAGE, "filename": Kind.TEXT, "label": Kind.CLASS, "fold": Kind.FLOAT}
    return Source("", {split: samples}, fields, [f"c{n}" for n in range(len(counts))])


def test_classes_from_a_list_a_file_or_a_dataset(tmp_path):
    order = ["cow", "bee", "ant"]
    old = make(
        tmp_path / "old",
        "train/ant/1.jpg val/cow/1.jpg",
        {"../names.txt": "\ufeffcow\r\nbee \r\nant\r\n\r\n"},
    )
    sk.write(old, tmp_path / "shards", classes=order)
    new = make(tmp_path / "new", "ant/1.jpg bee/1.jpg")
    given = [order, tmp_path / "names.txt", tmp_path / "shards", sk.Dataset(tmp_path / "shards/val")]
    for source in (open_source(new, classes=classes) for classes in given):
        assert source.classes == order and column(source, "label") == {"ant/1.jpg": "ant", "bee/1.jpg": "bee"}


def test_a_class_that_the_list_lacks(tmp_path):
    source = open_source(make(tmp_path, "ant/1.jpg bee/1.jpg"), classes=["bee"])
    assert "'ant' is not among" in problems(source)[0] and names(source) == {"": ["bee/1.jpg"]}


def test_a_split_is_stratified_seeded_and_complete():
    source = labelled(100, 55, 21, 1)
    first, again, other = (arrange(source, split={"val": 0.2, "test": 0.1}, seed=seed) for seed in (0, 0, 1))
    assert names(first) == names(again) != names(other)
    assert sorted(name for split in names(first).values() for name in split) == sorted(names(source)[""])
    for split, share in (("val", 0.2), ("test", 0.1)):
        counts = Counter(sample.values["label"] for sample in first.splits[split])
        assert counts.total() == round(177 * share) and counts[3] == 0
        assert all(abs(counts[label] - share * size) < 1.5 for label, size in enumerate((100, 55, 21)))


def test_a_split_does_not_depend_on_the_order_of_the_rows():
    source, backward = labelled(30, 30), labelled(30, 30)
    backward.splits[""].reverse()
    assert len({frozenset(names(arrange(s, split={"val": 0.3}))["val"]) for s in (source, backward)}) == 1


def test_rows_of_one_image_stay_together():
    source = labelled(40)
    source.splits[""] *= 3
    found = names(arrange(source, split={"val": 0.25}))
    assert len(found["val"]) == 30 and not set(found["val"]) & set(found["train"])


def test_only_train_is_divided():
    source = labelled(10, split="train")
    source.splits["test"], source.absent["test"] = [Sample("t.jpg", "t.jpg", {})], {"label", "fold"}
    found = arrange(source, split={"train": 0.8, "val": 0.2})
    assert {name: len(samples) for name, samples in found.splits.items()} == {"train": 8, "val": 2, "test": 1}
    assert "label" in found.fields_of("val") and "label" not in found.fields_of("test")
    with pytest.raises(ShardkitError, match="already has a test split"):
        arrange(source, split={"test": 0.2})


def test_folds():
    folds = arrange(labelled(10), split_by="fold")
    assert names(folds) == {str(n): [f"{n}.jpg", f"{n + 5}.jpg"] for n in range(5)}
    grouped = arrange(labelled(30, 20), split={"val": 0.4}, split_by="fold")
    train, val = (set(column(grouped, "fold", split).values()) for split in ("train", "val"))
    assert (len(train), len(val)) == (3, 2) and not train & val


@pytest.mark.parametrize("value", ["../up", "a/b", "..", "C:x", None])
def test_a_fold_cannot_leave_the_destination(value):
    source = labelled(3)
    source.splits[""][0].values["fold"] = value
    with pytest.raises(ShardkitError, match="--split-by fold"):
        arrange(source, split_by="fold")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": {"val": 10}}, "between 0 and 1"),
        ({"split": {"val": 0.5, "test": 0.5}}, "nothing for train"),
        ({"split": {"train": 0.5, "val": 0.1}}, "not 1"),
        ({"split": {"../x": 0.1}}, "folder's name"),
        ({"split": 0.1}, "mapping"),
        ({"split_by": "site"}, "There are: label, fold"),
        ({"classes": ["a", "a"]}, "2 times"),
        ({"classes": []}, "no class"),
        ({"classes": "no/such/place"}, "neither a text file nor a dataset"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ShardkitError, match=message):
        arrange(labelled(10), **options)
