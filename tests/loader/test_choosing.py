"""Subsets, weights, mixing and batch_transform, through the public interface."""

import copy
import itertools
import json
import shutil
import tarfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, random_split
from torchvision.transforms import v2

import shardkit as sk
from shardkit.storage.local import LocalFolder
from tests.loader import in_coordinator, internals
from tests.loader.conftest import COUNT, names, same
from tests.loader.test_webloader import make

WEIGHTS = np.where(np.arange(COUNT) % 20 == 0, 25, np.arange(COUNT) % 3 * 0.7)


@pytest.fixture(scope="module")
def data(shards):
    return sk.Dataset(shards)


@pytest.fixture(scope="module")
def other(data, tmp_path_factory):
    """Ten of the samples, written again: eight of one class and one each of the others."""
    labels, dest = data.column("label"), tmp_path_factory.mktemp("other") / "data"
    chosen = [i for label, count in enumerate([8, 1, 1]) for i in np.flatnonzero(labels == label)[:count]]
    sk.write(Subset(data, chosen), dest)
    return dest


def indices(data, **options):
    return torch.cat([index for (index,) in make(data, fields=("index",), **options)]).tolist()


def test_nested_subsets_give_the_samples_that_torch_gives(data, other):
    train, val = random_split(data, [0.8, 0.2], torch.Generator().manual_seed(0))
    nested = Subset(ConcatDataset([val, sk.Dataset(other), Subset(train, [3, 3, -1])]), torch.arange(5, 25))
    for subset in (data, train, nested):
        loader = make(subset)
        assert Counter(names(loader)) == Counter(subset[i]["filename"] for i in range(len(subset)))
        assert loader.dataset is subset and len(loader) == -(-len(subset) // 8)
    assert indices(val, shuffle=False) == val.indices
    assert indices([Subset(data, [4]), other], shuffle=False) == [4, *range(COUNT, COUNT + 10)]


def test_index_is_the_datasets_own_numbering_and_comes_only_on_request(data, tmp_path):
    for index, filenames in make(data, weights=WEIGHTS, fields=("index", "filename"), num_workers=1):
        assert index.dtype == torch.int64 and [data.column("filename")[i] for i in index] == filenames
    assert "index" not in next(iter(make(data)))
    assert set(indices(data, sample_transform=lambda sample: sample | {"index": -5})) == {-5}
    sk.write([{"image": np.zeros((8, 8, 3), np.uint8), "index": 70 + n} for n in range(3)], tmp_path / "own")
    assert sorted(indices(tmp_path / "own")) == [70, 71, 72]


def test_first_occurrences_keep_their_crops_and_repeats_get_others(data):
    def crops(**options):
        loader = make(data, fields=("index", "image"), **options)
        return [(int(i), image.numpy().tobytes()) for batch in loader for i, image in zip(*batch)]

    weighted = crops(weights=WEIGHTS, epoch_size=150)
    assert len(set(weighted)) == len(weighted) == 150
    served = {index for index, _ in weighted}
    assert {crop for crop in crops() if crop[0] in served} <= set(weighted)


@pytest.mark.parametrize("kept", [0, 1 << 28])
def test_workers_and_resume_change_nothing(data, monkeypatch, kept):
    internals.patch_everywhere(
        monkeypatch, in_coordinator.constant, "shardkit.loader.read_ahead", "_KEPT_BYTES", kept
    )
    options = {"weights": WEIGHTS, "epoch_size": 77, "window": 3}
    loader, states, batches = make(data, **options), [], []
    for batch in itertools.chain(loader, loader):
        states.append(json.loads(json.dumps(loader.state_dict())))
        batches.append(batch)
    assert len(batches) == 2 * len(loader) == 20
    with make(data, num_workers=2, **options) as pooled:
        for step, state in enumerate(states[:10], 1):
            pooled.load_state_dict(state)
            assert same(list(pooled), batches[step : 10 if step < 10 else 20])
    rest = []
    for rank in range(3):
        (resumed := make(data, 5, rank=rank, world_size=3, **options)).load_state_dict(states[3])
        rest.append(list(resumed))
    assert [len(own) for own in rest] == [3, 3, 3]
    assert Counter(names(itertools.chain(*rest))) == Counter(names(batches[4:10]))


def test_balanced_and_mix_give_their_shares(shards, data, other):
    labels = torch.cat([batch["label"] for batch in make(other, weights="balanced", epoch_size=30)])
    assert labels.bincount().tolist() == [10, 10, 10]
    for both in ([shards, other], ConcatDataset([data, sk.Dataset(other)])):
        served = np.array(indices(both, mix=[1, 3], epoch_size=80))
        assert (served < COUNT).sum() == 20 and np.bincount(served)[COUNT:].tolist() == [6] * 10


def test_other_peoples_tars_on_s3_can_be_balanced_and_mixed(other, bucket, s3_server, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    shutil.copy(other / "shard-000000.tar", tmp_path / "a")
    sk.write(other, tmp_path / "again", seed=1)
    shutil.copy(tmp_path / "again/shard-000000.tar", tmp_path / "b")
    tars = [s3_server.upload(tmp_path / name, f"{bucket}/{name}") for name in "ab"]
    for place in (tars[0], s3_server.upload(other, f"{bucket}/own")):
        loader = make(place, weights="balanced", epoch_size=30, cache=tmp_path / "cache")
        assert torch.cat([batch["label"] for batch in loader]).bincount().tolist() == [10, 10, 10]
    assert sum(index < 10 for index in indices(tars, mix=[0.25, 0.75])) == 5


def test_a_subset_reads_little_more_than_its_own_bytes(shards, data, monkeypatch):
    read_into, read = LocalFolder.read_into, []
    monkeypatch.setattr(LocalFolder, "read_into", lambda *a: (read.append(len(a[3])), read_into(*a)))
    internals.read_one_epoch_only(monkeypatch)
    list(make(Subset(data, range(0, COUNT, 10))))
    assert 0 < sum(read) < 0.17 * sum(shard.stat().st_size for shard in shards.glob("*.tar"))


def test_a_damaged_sample_that_repeats_is_named_or_skipped(other, tmp_path):
    shard = shutil.copytree(other, tmp_path / "data") / "shard-000000.tar"
    shard.write_bytes(shard.read_bytes()[:-2000])
    with pytest.raises(sk.ShardkitError, match="key 000000009"):
        list(make(shard.parent, epoch_size=50))
    with pytest.warns(match="key 000000009"):
        assert Counter(indices(shard.parent, epoch_size=50, on_error="skip")) == dict.fromkeys(range(9), 5)


def test_batch_transform_runs_last_and_resumes_exactly(data):
    steps = v2.Compose([v2.RandomResizedCrop(8), v2.ToDtype(torch.float32, scale=True)])
    options = {"fields": ("image", "label"), "transform": steps, "batch_transform": v2.MixUp(num_classes=3)}
    before, loader = torch.get_rng_state(), make(data, **options)
    mixed = [labels for _, labels in loader]
    assert torch.equal(before, torch.get_rng_state()) and mixed[0].shape == (8, 3)
    assert len({float(labels[labels > 0].min()) for labels in mixed}) == len(mixed)
    loader.set_epoch(0, skip=3)
    assert torch.equal(torch.cat([labels for _, labels in copy.copy(loader)]), torch.cat(mixed[3:]))
    with pytest.raises(ValueError, match="returned None"):
        next(iter(make(data, batch_transform=lambda batch: None)))


class Flipped(Subset):
    def __getitem__(self, index):
        return super().__getitem__(index)["image"].flip(-1)

    __getitems__ = None


@pytest.mark.parametrize(
    ("wrap", "options", "message"),
    [
        (lambda d: Subset(d, []), {}, "no samples"),
        (lambda d: Subset(d, [COUNT]), {}, f"index {COUNT}"),
        (lambda d: Subset(d, [True] * COUNT), {}, "flatnonzero"),
        (lambda d: Flipped(d, [0]), {}, "never calls a __getitem__"),
        (lambda d: Subset(d, [0, 1]), {"weights": WEIGHTS}, "61 numbers, and data has 2"),
        (lambda d: [d, Subset(d, [])], {"mix": [1, 1]}, r"data\[1\]"),
        (None, {"weights": -WEIGHTS}, r"weights\[0\] is -25"),
        (None, {"weights": WEIGHTS * np.nan}, "is nan"),
        (None, {"weights": WEIGHTS * 0}, "all zeros"),
        (None, {"weights": ["a"] * COUNT}, "numbers"),
        (None, {"weights": "even"}, "balanced"),
        (None, {"weights": WEIGHTS, "mix": [1]}, "together"),
        (None, {"mix": [1, 2]}, "2 numbers, and data has 1"),
        (None, {"epoch_size": 0}, "epoch_size"),
        (None, {"batch_transform": v2.MixUp}, "function of a batch"),
        (None, {"storage_options": {"anonymous": True}}, "sk.Dataset"),
    ],
)
def test_a_selection_that_cannot_be_right_is_refused(data, wrap, options, message):
    with pytest.raises(sk.ShardkitError, match=message):
        make(wrap(data) if wrap else data, **options)


def test_balanced_needs_labels_and_weights_need_no_shuffle(data, tmp_path):
    sk.write([np.zeros((8, 8, 3), np.uint8)] * 2, tmp_path / "bare")
    with pytest.raises(sk.ShardkitError, match='no field "label"'):
        make(tmp_path / "bare", weights="balanced")
    for options in {"weights": WEIGHTS}, {"weights": np.ones(COUNT)}, {"mix": [1], "epoch_size": 20}:
        plain, shuffled = (make(data, shuffle=shuffle, **options) for shuffle in (False, True))
        assert (first := names(plain)) == names(shuffled) and first != names(plain) == names(shuffled)


def test_state_of_another_selection_is_refused(data):
    loaders = [
        make(data),
        make(Subset(data, range(30))),
        make(data, weights=WEIGHTS),
        make(data, epoch_size=30),
    ]
    for one, another in itertools.permutations(loaders, 2):
        with pytest.raises(sk.ShardkitError, match="another selection"):
            one.load_state_dict(another.state_dict())


def test_write_and_compute_stats_take_a_subset(folder, data, other, tmp_path):
    subset = ConcatDataset([Subset(data, [5, 40]), Subset(data, [5])])
    summary = sk.write(subset, tmp_path / "few")
    chosen = [subset[i]["filename"] for i in range(3)]
    assert summary.classes == data.classes and sorted(
        sk.Dataset(tmp_path / "few").column("filename")
    ) == sorted(chosen)
    with tarfile.open(tmp_path / "few/shard-000000.tar") as tar:
        stored = [tar.extractfile(member).read() for member in tar if member.name.endswith(".jpg")]
    assert sorted(stored) == sorted((folder / name).read_bytes() for name in chosen)
    assert sk.write(Subset(sk.Dataset(other / "shard-000000.tar"), [1, 7]), tmp_path / "foreign").samples == 2
    with pytest.raises(sk.ShardkitError, match="inside the source"):
        sk.write(Subset(sk.Dataset(tmp_path / "few"), [0]), tmp_path / "few", overwrite=True)
    expected = sk.compute_stats(tmp_path / "few", num_workers=0)
    with ThreadPoolExecutor(2) as threads:
        for options in ({"num_workers": 0}, {"executor": threads}):
            stats = sk.compute_stats(subset, **options)
            assert (stats.count, stats.mean) == (3, expected.mean)
