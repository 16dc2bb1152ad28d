"""Seeded property tests of the order under a selection. No file is read."""

import tracemalloc

import numpy as np
import pytest

from shardkit.loader.order import selection as module
from shardkit.loader.order.batching import Batching, batch_count, samples_left
from shardkit.loader.order.places import InEpochs
from shardkit.loader.order.runs import SAMPLE_BITS, SAMPLE_MASK
from shardkit.loader.order.selection import Selection
from shardkit.loader.order.state import Position


def random_case(seed, shuffle):
    """A selection, and how often each stored sample is expected."""
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 30, rng.integers(1, 25))
    stored = int(counts.sum())
    samples = [None, rng.permutation(stored)[: stored // 3 + 1], rng.integers(0, stored, stored)][seed % 3]
    numbers = np.arange(stored) if samples is None else samples
    weights = groups = None
    each = np.ones(len(numbers))
    if seed % 4 == 1:
        each = weights = rng.lognormal(0, 2, len(numbers)) * (rng.random(len(numbers)) < 0.7)
        weights[0] += 1
    elif seed % 4 == 2:
        groups, weights = rng.integers(0, 3, len(numbers)), rng.random(3)
        each = weights[groups]
    size = int(rng.integers(8, 3 * stored + 9)) if seed % 5 else max(len(numbers), 8)
    expected = np.bincount(numbers, each, stored) * size / each.sum()
    return Selection(counts, samples, weights, groups, size, shuffle), expected


def batches_of(selection, batching, rank=0, progress=(), epoch=0, seed=7):
    batches = []
    for schedule in InEpochs(
        seed, seed, selection, Position(epoch, tuple(progress)), rank, batching
    ).schedules():
        if schedule.epoch > epoch:
            return batches
        if hasattr(schedule, "reads"):
            reads, pairs = [set(read.tolist()) for read, _ in schedule.reads], list(schedule.batches)
            assert all(sample in reads[owner] for pair in pairs for sample, owner in zip(*pair))
            batches += [samples.tolist() for samples, _ in pairs]
        else:
            batches += [samples.tolist() for samples in schedule.batches]


def epoch_of(selection, epoch=0, seed=7):
    return np.concatenate(batches_of(selection, Batching(1, 64, 128, False), epoch=epoch, seed=seed))


@pytest.fixture(params=[16, 1 << 18])
def any_size(request, monkeypatch):
    """Small datasets are then planned in chunks, and their long epochs in rounds."""
    monkeypatch.setattr(module, "_CHUNK", request.param)
    monkeypatch.setattr(module, "_RUNS_A_ROUND", request.param)


def test_counts_are_the_floor_or_the_ceiling_and_the_total_is_exact(any_size):
    for seed in range(120):
        selection, expected = random_case(seed, seed % 7 < 4)
        served = epoch_of(selection, seed % 7, seed)
        times = np.bincount(served & SAMPLE_MASK, minlength=len(expected))
        assert len(served) == len(set(served.tolist())) == selection.size, seed
        assert (np.floor(expected + 1e-9) <= times).all() and (times <= np.ceil(expected - 1e-9)).all(), seed
        if len(selection.rounds(0, 0).edges) == 2:
            assert ((served >> SAMPLE_BITS) < times[served & SAMPLE_MASK]).all(), seed


def test_ranks_take_equal_steps_and_any_resume_serves_the_rest_once(any_size):
    for seed in range(45):
        rng, (selection, _) = np.random.default_rng(seed), random_case(seed, seed % 7 < 5)
        progress, served, whole = [], [], None
        while left := samples_left(selection.size, progress):
            window = int(rng.choice([1, 3, 128])) * selection.shuffles
            batching = Batching(int(rng.integers(1, 5)), int(rng.integers(2, 20)), window, False)
            if progress and progress[-1][0] == batching:
                continue
            ranks = [batches_of(selection, batching, rank, progress) for rank in range(batching.ranks)]
            whole = whole or [sample for batches in ranks for batch in batches for sample in batch]
            (steps,) = {len(batches) for batches in ranks}
            assert steps == batch_count(left, batching)
            progress.append((batching, done := int(rng.integers(1, steps + 1))))
            for rank, batches in enumerate(ranks):
                assert batches_of(selection, batching, rank, progress) == batches[done:], seed
                served += [sample for batch in batches[:done] for sample in batch]
        assert sorted(served) == sorted(whole) and len(set(served)) == selection.size, seed


def test_over_many_epochs_each_sample_comes_as_often_as_its_weight_says():
    weights = np.random.default_rng(0).random(40)
    selection = Selection(np.full(4, 10), weights=weights, size=10)
    epochs = [epoch_of(selection, epoch) & SAMPLE_MASK for epoch in range(600)]
    assert np.abs(np.bincount(np.concatenate(epochs)) / 600 - 10 * weights / weights.sum()).max() < 0.08


def test_a_short_epoch_does_not_take_every_tenth_sample():
    selection = Selection(np.full(10, 20), size=20, shuffle=True)
    assert len({frozenset(epoch_of(selection, epoch).tolist()) for epoch in range(40)}) == 40


def balanced(blocks, each, rare):
    labels = np.zeros(blocks * each, np.uint8)
    labels[np.random.default_rng(0).permutation(len(labels))[:rare]] = 1
    return Selection(np.full(blocks, each), weights=1 / np.bincount(labels), groups=labels), labels


def test_repeats_are_spread_over_the_epoch_and_classes_come_equally():
    selection, labels = balanced(1000, 30, 300)
    # Within a window the order is random, so this one is narrower than the gaps between repeats.
    served = np.concatenate(batches_of(selection, Batching(1, 300, 8, False))) & SAMPLE_MASK
    assert abs(int(labels[served].sum()) - 15_000) <= 1
    for sample in np.flatnonzero(labels):
        gaps = np.diff([0, *np.flatnonzero(served == sample), len(served)])
        assert gaps.max() < 3 * gaps.mean()


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize(
    ("blocks", "each", "rare"), [(1, 3000, 3), (20, 3000, 1), (1000, 30, 2), (1000, 30, 300)]
)
def test_every_batch_and_every_rank_has_the_weighted_mix(blocks, each, rare, ranks):
    selection, labels = balanced(blocks, each, rare)
    batches = [batches_of(selection, Batching(ranks, 125, 128, True), rank) for rank in range(ranks)]
    shares = labels[np.array(batches) & SAMPLE_MASK].mean(2)
    assert np.abs(shares.mean(1) - 0.5).max() < 0.05
    assert shares.std() < 0.055 and np.abs(shares - 0.5).max() < 0.2  # Independent draws deviate by 0.045.


@pytest.mark.parametrize("weights", [None, np.linspace(1, 2, 10_000)])
@pytest.mark.parametrize(("size", "progress"), [(10**9, ()), (10**9, (1000,)), (10**5, (1024, 700))])
def test_a_huge_epoch_and_a_resume_from_many_ranks_take_little_memory(weights, size, progress):
    selection = Selection(np.full(1000, 10), weights=weights, size=size, shuffle=True)
    position = Position(0, tuple((Batching(ranks, 2, 128, False), 3) for ranks in progress))
    tracemalloc.start()
    try:
        schedule = next(InEpochs(0, 0, selection, position, 5, Batching(8, 10, 128, False)).schedules())
        assert len(next(schedule.batches)[0]) == 10 and tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


def test_every_sample_once_is_no_selection_and_others_have_digests_of_their_own():
    counts, ones = np.full(5, 4), np.ones(20)
    for same in ({}, {"samples": np.arange(20)[::-1]}, {"weights": 3 * ones}, {"size": 20}):
        selection = Selection(counts, **same, shuffle=True)
        assert selection.digest is selection.order is None
    others = [{"samples": np.arange(19)}, {"samples": np.arange(1, 20)}, {"size": 21}, {"size": 22}]
    others += [{"weights": np.arange(20)}, {"weights": np.arange(20)[::-1]}]
    assert len({Selection(counts, **options).digest for options in others} - {None}) == len(others)
