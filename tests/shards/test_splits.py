"""Training and validation are never read as one, unless each is named."""

import pytest

import shardkit as sk
from shardkit.cli import main
from tests.shards.tars import labelled, pack, write


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        (["train-000", "train-001", "val-000"], {"train": 2, "val": 1}),
        (["train-000", "val-000", "extra-000"], {"train": 1, "val": 1, "extra": 1}),
        (["000", "001", "test"], {"other": 2, "test": 1}),
        (["carsTrainset_0", "carsValset_0"], {"train": 1, "val": 1}),
        (["trainval-train-0", "trainval-dev-0"], {"train": 1, "dev": 1}),
    ],
)
def test_tars_of_several_splits_are_kept_apart(tmp_path, names, splits):
    tars = [pack(tmp_path / f"tars/{name}.tar", labelled([n])) for n, name in enumerate(names)]
    for n, data in enumerate((tmp_path / "tars", tmp_path / "tars/*.tar")):
        with pytest.raises(sk.ShardkitError, match=f"not one dataset: it holds {', '.join(sorted(splits))}"):
            sk.WebLoader(data)
        assert sk.write(data, tmp_path / f"out{n}").splits == splits
    assert (
        len(sk.Dataset(tars)) == len(sk.Dataset(f"{tmp_path}/tars/{{{','.join(names)}}}.tar")) == len(names)
    )
    assert main(["index", str(tmp_path / "tars")]) == 0
    assert len(list(tmp_path.glob("tars/*.shardkit"))) == len(names)


@pytest.mark.parametrize("names", [["train-0", "extra-0"], ["val-0", "val-1"], ["contest", "interval"]])
def test_other_tars_are_one_dataset(tmp_path, names):
    for n, name in enumerate(names):
        pack(tmp_path / f"{name}.tar", labelled([n]))
    assert len(sk.Dataset(tmp_path)) == 2


def test_a_wildcard_does_not_join_the_folders_of_splits(tmp_path, s3_server, bucket):
    for n, split in enumerate(("train", "val")):
        pack(tmp_path / f"tars/{split}/0.tar", labelled([n]))
        pack(tmp_path / f"flat/{split}-0.tar", labelled([n]))
        write(tmp_path / "own" / split, [n])
    for root in (tmp_path, s3_server.upload(tmp_path, bucket)):
        for pattern in ("tars/*/*.tar", "tars/**/*.tar", "own/*", "flat"):
            with pytest.raises(
                sk.ShardkitError, match=r"holds train, val\. Give one of them, such as .*train"
            ):
                sk.Dataset(f"{root}/{pattern}")


def test_every_subfolder_of_tars_is_written(tmp_path, dest):
    for n in range(26):
        pack(tmp_path / f"tars/site{n}/0.tar", labelled([n]))
    assert sk.write(tmp_path / "tars", dest, workers=0).splits == {f"site{n}": 1 for n in range(26)}
