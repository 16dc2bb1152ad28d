"""A loader keeps to the formula in docs/memory.md, and a kept batch costs its own size."""

import gc
import os
import shutil
import sys

import numpy as np
import psutil
import pytest
from torchvision.transforms import v2

import shardkit as sk
from shardkit.processes.shared_memory import Arena
from tests.loader import internals
from tests.loader.workers.test_workers import eventually, holdings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="measures a memfd")
MIB = 1 << 20


def resident(descriptor):
    return os.fstat(descriptor).st_blocks * 512


def formula(workers, window, sample, portions, finished):
    """The manual's, for a local disk and batches that come in portions."""
    tasks = 2 * workers + 2
    blocks = (window + 20) * max(4 * MIB, sample)
    waiting = tasks * max(16 * MIB, sample) + max(48 * MIB, 1.5 * finished)
    under_way = max(3, -(-tasks // (portions // 2)))
    return 1.25 * (blocks + waiting + (2 * under_way + 4) * finished)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """40 samples of 3 MiB."""
    dest = tmp_path_factory.mktemp("large") / "data"
    sk.write(({"image": np.full((1024, 1024, 3), n, np.uint8)} for n in range(40)), dest, encoding="raw")
    return dest


@pytest.mark.filterwarnings("ignore:.*copies of one dataset")
@pytest.mark.parametrize("workers", [0, 2])
def test_shared_memory_keeps_to_the_formula(large, tmp_path, monkeypatch, workers):
    made = internals.Batches(monkeypatch, tmp_path)
    copies = [shutil.copytree(large, tmp_path / str(n), copy_function=os.link) for n in range(8)]
    options = {"shuffle": True, "window": 4, "transform": v2.RandomCrop(32), "num_workers": workers}
    with sk.WebLoader(copies, 160, **options) as loader:  # A batch is stored in 480 MiB.
        shades = [shade for batch in loader for shade in batch["image"][:, 0, 0, 0].tolist()]
        eventually(lambda: not workers or len(made.epochs()) >= len(loader) + 2)
        # Memory that was once used is kept for reuse, so this is the peak.
        peak = sum(map(resident, internals.arenas_of(loader)))
    assert sorted(shades) == sorted([*range(40)] * 8)
    assert 48 * MIB < peak < formula(workers, 4, 3 * MIB, 32, 160 * 32 * 32 * 3)


def test_ordinary_batches_stay_whole(shards, tmp_path, monkeypatch):
    made = internals.Batches(monkeypatch, tmp_path)
    with sk.WebLoader(shards, 32, transform=v2.CenterCrop(8), num_workers=1) as loader:
        next(iter(loader))
        eventually(lambda: len(made.epochs()) > 1)
    assert not any(made.portions())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_kept_batch_costs_its_own_size_after_its_loader_is_gone(large, workers):
    gc.collect()
    before, loader = holdings(), sk.WebLoader(large, 2, num_workers=workers)
    kept = [batch["image"] for batch in loader]
    files = list(map(os.dup, internals.arenas_of(loader)))
    expected = kept[-1].clone()
    del loader
    for count in (20, 1):
        del kept[:-count]
        assert 0 <= sum(map(resident, files)) - count * 6 * MIB <= count * 4096
    assert kept[0].equal(expected)
    for file in files:
        os.close(file)
    assert holdings()[:3] == before[:3]
    del kept
    assert holdings() == before


def test_a_kept_slot_loses_what_a_larger_one_left_in_it():
    arena, kept = Arena(), []
    for _ in range(30):
        arena.allocate(MIB)[1][:] = 1
        offset, slot = arena.allocate(MIB)
        arena.settle(offset, 4096)
        kept.append(slot)
    assert resident(arena.descriptor) == 8 * MIB + 22 * 4096 and all(slot[:4096].all() for slot in kept)
    arena.close()


def test_a_kept_slot_does_not_hold_those_that_were_dropped(monkeypatch):
    monkeypatch.setattr("shardkit.processes.shared_memory.SPARE", 4 * MIB)
    arena = Arena()
    kept = [arena.allocate(MIB)[1] for _ in range(20)]
    for number in range(20):
        kept[number][:] = 1
    del kept[:-1]
    arena.allocate(1)
    assert resident(arena.descriptor) == MIB and kept[0].all()
    arena.close()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_that_drops_a_batch_leaves_the_parents_whole(large):
    with sk.WebLoader(large, 2, num_workers=0) as loader:
        batch = next(iter(loader))
    expected = batch["image"].clone()
    if not (child := os.fork()):
        del batch
        os._exit(0)
    assert psutil.Process(child).wait() == 0 and expected.any() and batch["image"].equal(expected)
