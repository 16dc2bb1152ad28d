"""The seed, peeks, errors and `DataLoader`'s lesser arguments."""

import itertools
import os
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import shardkit as sk
from tests.loader import internals
from tests.loader.conftest import COUNT, names, same
from tests.loader.test_webloader import make


def seed_of(loader):
    return loader.state_dict()["seed"]


def test_torchs_generator_decides_the_default_seed(shards):
    torch.manual_seed(1)
    first, second = make(shards, seed=None), make(shards, seed=None)
    torch.manual_seed(1)
    again, from_own = (
        make(shards, seed=None),
        make(shards, seed=None, generator=torch.Generator().manual_seed(1)),
    )
    assert seed_of(first) == seed_of(again) == seed_of(from_own) != seed_of(second)
    assert same(epoch := list(first), list(again)) and names(epoch) != names(second)
    with pytest.raises(sk.ShardkitError, match="seed="):
        first.set_epoch(0, skip=1)


def test_ranks_agree_on_the_default_seed_though_the_loader_was_built_before_them(shards, monkeypatch):
    early, alone = make(shards, seed=None), make(shards, seed=None, world_size=1)
    pickled = pickle.dumps(early)
    assert seed_of(early) and seed_of(make(shards, seed=None, rank=1, world_size=2)) == 0
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert seed_of(early) == seed_of(alone) == seed_of(pickle.loads(pickled)) == 0
    assert same(list(early), list(make(shards, seed=0)))
    monkeypatch.setenv("PL_GLOBAL_SEED", "42")
    assert seed_of(early) == 42


def test_a_saved_seed_is_adopted_unless_one_was_given(shards):
    first, second = make(shards, seed=None), make(shards, seed=None, rank=0, world_size=2)
    second.load_state_dict(first.state_dict())
    assert same(list(second), list(make(shards, seed=seed_of(first), rank=0, world_size=2)))
    with pytest.raises(sk.ShardkitError, match="seed="):
        make(shards, seed=0).load_state_dict(first.state_dict())


def test_a_lone_ranks_second_peek_in_a_row_moves_on(shards):
    reference, loader = make(shards), make(shards)
    firsts = [next(iter(list(reference))) for _ in range(3)]
    assert same([next(iter(loader)) for _ in range(4)], [firsts[0], *firsts])


class Wrapper(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_pass_inside_a_dataloaders_worker_is_new(shards, ranks):
    loaders = [make(shards, fields=("filename",), rank=rank, world_size=ranks) for rank in range(ranks)]
    wrapped = [DataLoader(Wrapper(x), None, num_workers=1, multiprocessing_context="fork") for x in loaders]
    epochs = [tuple(name for x in wrapped for (batch,) in x for name in batch) for _ in range(2)]
    assert epochs[0] != epochs[1] and all(len(epoch) == len(set(epoch)) == COUNT for epoch in epochs)


@pytest.mark.parametrize("where", ["batch_transform", "sample_transform", "augment"])
@pytest.mark.parametrize("step", [0, 1, 7])
def test_a_state_resumes_at_a_failed_batch_and_next_gives_it_up(shards, where, step):
    expected = list(make(shards))

    def fails(value):
        images = value if where == "augment" else value["image"]
        if torch.equal(images if images.ndim == 3 else images[0], expected[step]["image"][0]):
            raise ValueError("out of memory")
        return value

    batches = iter(loader := make(shards, **{where: fails}))
    assert same(list(itertools.islice(batches, step)), expected[:step])
    with pytest.raises(Exception, match="out of memory"):
        next(batches)
    (resumed := make(shards)).load_state_dict(loader.state_dict())
    assert same(list(resumed), expected[step:])
    assert same(list(batches), expected[step + 1 :]) and loader.epoch == 1


def test_floats_keep_their_64_bits(tmp_path):
    sk.write(
        [{"image": np.zeros((4, 4, 3), np.uint8), "time": 1.7e9 + n / 4} for n in range(4)], tmp_path / "data"
    )
    data = sk.Dataset(tmp_path / "data")

    def more(sample):
        return {**sample, "later": sample["time"] + 0.125, "small": np.float32(1)}

    for function in None, more:
        (got,) = sk.WebLoader(data, 4, sample_transform=function, num_workers=0)
        (expected,) = DataLoader(list(map(function or dict, data)), 4)
        assert got.pop("filename") == expected.pop("filename")
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_worker_init_fn_runs_in_each_worker_that_starts(shards, tmp_path, start_method, method):
    def init(number):
        info = get_worker_info()
        os.environ["STARTED_AS"] = f"{number} {info.id} {info.num_workers} {len(info.dataset)} {info.seed}"

    start_method(method)
    options = {"worker_init_fn": init, "collate_fn": lambda _: os.environ["STARTED_AS"], "prefetch_factor": 4}
    with make(shards, 1, num_workers=2, pin_memory=True, **options) as loader:
        seen = sorted([*map(int, text.split())] for text in set(loader))
    assert [values[:4] for values in seen] == [[0, 0, 2, COUNT], [1, 1, 2, COUNT]]
    assert seen[1][4] == seen[0][4] + 1 and "STARTED_AS" not in os.environ


def test_a_fault_in_worker_init_fn_is_reported(shards):
    with pytest.raises(sk.ShardkitError, match=r"(?s)worker_init_fn.*ZeroDivisionError"):
        list(make(shards, num_workers=1, worker_init_fn=lambda number: 1 / number))


def test_workers_that_do_not_persist_end_with_each_epoch(shards):
    loader, reference = make(shards, num_workers=1, persistent_workers=False), make(shards)
    for _ in range(2):
        batches = iter(loader)
        first, (pid,) = next(batches), internals.worker_pids(loader)
        assert same([first, *batches], list(reference))
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.gpu
def test_pin_memory_pins_and_a_collate_fns_tensors_reach_the_device(shards):
    assert next(iter(make(shards, pin_memory=True)))["image"].is_pinned()
    samples = next(iter(make(shards, collate_fn=list, device="cuda")))
    assert all(sample["image"].is_cuda for sample in samples)
