"""`sampler`, `batch_sampler` and changing subsets, against `DataLoader`."""

import copy
import itertools
import json
import pickle
import random
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
)

import shardkit as sk
from shardkit.storage.local import LocalFolder
from tests.loader import internals
from tests.loader.conftest import COUNT, names, same
from tests.loader.test_webloader import CROP


@pytest.fixture(scope="module")
def data(shards):
    return sk.Dataset(shards)


def make(data, batch_size=1, **options):
    return sk.WebLoader(data, batch_size, **{"seed": 0, "transform": CROP, "num_workers": 0} | options)


def ours(loader):
    return [batch["filename"] for batch in loader]


def theirs(data, batch_size=1, **options):
    return list(
        DataLoader(data, batch_size, collate_fn=lambda rows: [x["filename"] for x in rows], **options)
    )


def random_batches(seed, size):
    rng = random.Random(seed)
    return [rng.choices(range(-size, size), k=rng.choice([1, 2, 5, 40 * (at > 9)]) or 1) for at in range(16)]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_indices_come_in_dataloaders_order(data, num_workers):
    nested = ConcatDataset([Subset(data, [9, 2, 7]), Subset(data, range(50, 20, -1))])
    cases = [
        (data, {"batch_size": 7, "sampler": np.random.default_rng(0).integers(0, COUNT, 150)}),
        (nested, {"batch_size": 4, "sampler": torch.randperm(33), "drop_last": True}),
        (nested, {"batch_sampler": random_batches(0, 33)}),
        (ConcatDataset([nested, Subset(data, [1, 1, -1])]), {"batch_size": 5}),
        (data + nested, {"batch_size": 40}),
    ]
    for source, options in cases:
        with make(source, **options, num_workers=num_workers) as loader:
            assert ours(loader) == ours(loader) == (expected := theirs(source, **options))
            assert len(loader) == len(expected) and loader.epoch == 2


def test_a_sampler_reads_s3_a_cache_and_other_peoples_tars(data, shards, bucket, s3_server, tmp_path):
    for tar in shards.glob("*.tar"):
        shutil.copy(tar, tmp_path)
    batches, remote = random_batches(1, COUNT), s3_server.upload(shards, bucket)
    expected = list(make(data, batch_sampler=batches))
    for place, options in (remote, {}), (remote, {"cache": tmp_path / "cache"}), (tmp_path / "*.tar", {}):
        got = make(str(place), batch_sampler=batches, **options)
        assert all(torch.equal(a["image"], b["image"]) for a, b in zip(got, expected, strict=True))


def test_a_random_sampler_reads_little_more_than_its_own_bytes(tmp_path, monkeypatch):
    sk.write([np.zeros((4, 4, 3), np.uint8)] * 1000, tmp_path / "data", encoding="raw")
    read_into, read = LocalFolder.read_into, []
    monkeypatch.setattr(LocalFolder, "read_into", lambda *a: (read.append(len(a[3])), read_into(*a)))
    assert len(list(make(tmp_path / "data", 4, sampler=RandomSampler(range(1000)), transform=None))) == 250
    assert sum(read) < 1.2 * sum(shard.stat().st_size for shard in (tmp_path / "data").glob("*.tar"))


def test_a_dataset_that_is_replaced_under_a_sampler_is_not_skipped_as_damage(tmp_path):
    def write(level):
        sk.write(
            [np.full((4, 4, 3), level, np.uint8)] * 20, tmp_path / "data", encoding="raw", overwrite=True
        )

    write(0)
    loader = make(tmp_path / "data", sampler=[3], on_error="skip", transform=None)
    assert len(list(loader)) == 1
    write(1)
    with pytest.raises(sk.ShardkitError, match="replaced"):
        list(loader)


class Endless:
    def __init__(self):
        self.given = 0

    def __iter__(self):
        while True:
            self.given += 1
            yield (random.randrange(COUNT) + np.random.randint(COUNT) + int(torch.randint(COUNT, ()))) % COUNT


def test_a_sampler_is_drawn_lazily_and_has_the_generators_to_itself(data):
    def run(noise, **options):
        batches = iter(make(data, 8, sampler=(sampler := Endless()), **options))
        assert not sampler.given
        drawn = [(names([next(batches)]), noise()) for _ in range(30)]
        assert sampler.given < 30 * 8 + 200
        return [batch for batch, _ in drawn], [value for _, value in drawn]

    torch.manual_seed(5)
    noisy, values = run(lambda: torch.rand(()).item())
    torch.manual_seed(5)
    assert values == [torch.rand(()).item() for _ in range(30)]
    assert noisy == run(lambda: None)[0] != run(lambda: None, seed=1)[0]
    assert noisy != run(lambda: None, rank=0, world_size=1, seed=2)[0]


SAMPLERS = {
    "random": lambda: {"batch_size": 8, "sampler": RandomSampler(range(COUNT))},
    "weighted": lambda: {"batch_size": 8, "sampler": WeightedRandomSampler(np.arange(COUNT), 70)},
    "batches": lambda: {"batch_sampler": BatchSampler(DistributedSampler(range(COUNT), 2, 1), 4, False)},
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_resume_at_any_step_equals_the_unbroken_run(data, kind):
    loader, batches, states = make(data, **SAMPLERS[kind](), seed=None), [], []
    for epoch in range(2):
        loader.set_epoch(epoch)
        for batch in loader:
            batches.append(batch)
            states.append(json.loads(json.dumps(loader.state_dict())))
    steps = len(loader)
    assert names(batches[:steps]) != names(batches[steps:])
    for step in 0, 3, steps - 2, steps, steps + 2:
        resumed = make(data, **SAMPLERS[kind](), seed=None)
        resumed.load_state_dict(states[step])
        assert same(list(resumed), batches[step + 1 : steps * (1 + step // steps)])
    skipping = make(data, **SAMPLERS[kind](), seed=states[0]["seed"])
    skipping.set_epoch(1, skip=2)
    assert same(list(pickle.loads(pickle.dumps(skipping))), batches[steps + 2 :])


def state_after(loader, steps):
    list(itertools.islice(loader, steps))
    return loader.state_dict()


def test_a_resume_takes_another_batch_size_and_refuses_other_indices(data):
    order = np.random.default_rng(0).permutation(COUNT)
    state, whole = state_after(make(data, 8, sampler=order), 3), list(make(data, 1, sampler=order))
    (resumed := make(data, 1, sampler=order)).load_state_dict(state)
    assert same(list(resumed), whole[24:])
    for other in order[::-1], order[:20]:
        (resumed := make(data, 8, sampler=other)).load_state_dict(state)
        with pytest.raises(sk.ShardkitError, match="other indices"):
            next(iter(resumed))
    with pytest.raises(sk.ShardkitError, match="a sampler"):
        make(data, 8).load_state_dict(state)


def test_every_rank_resumes_from_rank_0s_state(data):
    def on(rank, ranks=2):
        return make(data, 4, sampler=DistributedSampler(data, ranks, rank), rank=rank, world_size=ranks)

    state, (resumed, more) = state_after(on(0), 3), (on(1), on(1, 3))
    resumed.load_state_dict(state), more.load_state_dict(state)
    assert same(list(resumed), list(on(1))[3:])
    with pytest.raises(sk.ShardkitError, match="2 rank"):
        list(more)


def test_the_samplers_own_set_epoch_moves_the_loader_too(data):
    told, own = (make(data, 8, sampler=DistributedSampler(data, 1, 0)) for _ in range(2))
    told.set_epoch(5), own.sampler.set_epoch(5)
    assert same(epoch := list(told), list(own)) and ours(epoch) == theirs(data, 8, sampler=own.sampler)
    assert same(epoch, list(make(data, 8, sampler=own.sampler)))
    again = list(own)  # With no set_epoch the order repeats, as DataLoader's does, and the crops do not.
    assert ours(again) == ours(epoch) and not same(again, epoch)


class Counting(DistributedSampler):
    def __iter__(self):
        indices, self.epoch = super().__iter__(), self.epoch + 1
        return indices


def test_a_sampler_that_counts_its_own_epochs_resumes_between_them(data):
    unbroken, resumed = (make(data, 32, sampler=Counting(data, 1, 0)) for _ in range(2))
    first = list(unbroken)
    resumed.load_state_dict(unbroken.state_dict())
    assert same(second := list(resumed), list(unbroken)) and names(second) != names(first)


def test_a_deep_copy_has_a_sampler_of_its_own(data):
    other = copy.deepcopy(loader := make(data, 32, sampler=Counting(data, 1, 0)))
    assert same(list(other), list(loader))
    other.sampler.set_epoch(7)
    assert list(other) and (other.epoch, loader.epoch, loader.sampler.epoch) == (8, 1, 1)


def test_a_sampler_has_dataloaders_batch_sampler(data):
    loader, reference = make(data, 2, sampler=[4, 1, 3]), DataLoader(data, 2, sampler=[4, 1, 3])
    assert list(loader.batch_sampler) == list(reference.batch_sampler) and len(loader.batch_sampler) == 2
    assert loader.batch_size == 2


def test_a_state_between_epochs_has_the_subsets_new_indices(data):
    list(loader := make(subset := Subset(data, [1, 2, 3]), 2, shuffle=True))
    subset.indices = [7, 8, 9, 10]
    (resumed := make(subset, 2, shuffle=True)).load_state_dict(loader.state_dict())
    unpickled = pickle.loads(pickle.dumps(loader))
    assert same(expected := list(loader), list(resumed)) and same(expected, list(unpickled))
    subset.indices = []
    assert loader.state_dict()["epoch"] == 2


def test_an_index_gets_new_draws_at_each_place_and_on_each_rank(data, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    crops = set()
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        with pytest.raises(sk.ShardkitError, match="world_size=1"):
            list(make(data, 4, sampler=[7] * 8))
        for batch in make(data, 4, sampler=[7] * 8, world_size=1):
            crops |= {image.numpy().tobytes() for image in batch["image"]}
    assert len(crops) == 24


@pytest.mark.parametrize("num_workers", [0, 1])
def test_indices_that_change_between_epochs_are_followed(data, num_workers):
    indices, subset = [], Subset(data, [0])
    with (
        make(data, 4, sampler=indices, num_workers=num_workers) as sampled,
        make(subset, 4, num_workers=num_workers) as plain,
        make([subset], 4, shuffle=True) as shuffled,
    ):
        for size in 9, 30, 3:
            indices[:] = subset.indices = random.Random(size).sample(range(COUNT), size)
            assert len(sampled) == len(plain) == len(shuffled) == len(expected := theirs(subset, 4))
            assert ours(sampled) == ours(plain) == expected
            assert sorted(names(shuffled)) == sorted(itertools.chain(*expected))


def test_an_unshuffled_subset_resumes_on_other_ranks_in_its_order(data):
    subset = Subset(data, np.random.default_rng(0).integers(0, COUNT, 40))
    filenames, rest = [row["filename"] for row in subset], []
    state = state_after(make(subset, 3, rank=0, world_size=2), 2)
    for rank in range(3):
        (loader := make(subset, 5, rank=rank, world_size=3)).load_state_dict(state)
        rest += names(loader)
    assert rest == filenames[6:20] + filenames[26:]
    with pytest.raises(sk.ShardkitError, match="another selection"):
        make(Subset(data, subset.indices[::-1]), 3).load_state_dict(state)


def test_a_lost_coordinator_is_given_the_samplers_batches_again(data):
    options = {"batch_size": 2, "sampler": RandomSampler(data)}
    with make(data, **options, num_workers=1) as loader, pytest.warns(match="coordinator"):
        batches = iter(loader)
        first = next(batches)
        internals.kill_coordinator(loader)
        assert same([first, *batches], list(make(data, **options)))


def test_a_samplers_fault_comes_when_its_batch_is_due(data):
    batches = iter(make(data, 2, sampler=[0, 1, 2, 3, COUNT]))
    assert len([next(batches), next(batches)]) == 2
    with pytest.raises(sk.ShardkitError, match=f"index {COUNT}, and data has {COUNT}"):
        next(batches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": [0], "shuffle": True}, "leave shuffle= out"),
        ({"sampler": [0], "weights": np.ones(COUNT)}, "leave weights= out"),
        ({"batch_sampler": [[0]], "batch_size": 2}, "leave batch_size= out"),
        ({"batch_sampler": [[0]], "sampler": [0]}, "leave sampler= out"),
        ({"sampler": RandomSampler}, "something to loop over"),
        ({"sampler": [[0, 1]]}, "goes in batch_sampler="),
        ({"sampler": [0.5]}, "whole numbers"),
        ({"batch_sampler": [0, 1]}, "lists of whole numbers"),
        ({"batch_sampler": [[]]}, "no indices"),
    ],
)
def test_bad_samplers_are_explained(data, options, message):
    with pytest.raises(sk.ShardkitError, match=message):
        list(make(data, **options))
