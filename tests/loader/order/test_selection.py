"""Seeded property tests of the order under a selection. No file is read."""

import numpy as np
import pytest

from shardkit.loader.order import schedule as order
from shardkit.loader.order import selection as module
from shardkit.loader.order.schedule import SAMPLE_BITS, SAMPLE_MASK, Batching
from shardkit.loader.order.selection import Selection


def random_case(seed):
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
    return (
        Selection(counts, samples, weights, groups, size),
        expected,
        np.repeat(np.arange(len(counts)), counts),
    )


def batches_of(runs, epoch, batching, rank, done=0):
    return [samples.tolist() for samples, _ in order.schedule(runs, 7, epoch, batching, rank, done).batches]


@pytest.fixture(params=[16, 1 << 18])
def any_chunk(request, monkeypatch):
    monkeypatch.setattr(module, "_CHUNK", request.param)


def test_counts_are_the_floor_or_the_ceiling_and_the_total_is_exact(any_chunk):
    for seed in range(120):
        selection, expected, block_of = random_case(seed)
        runs = selection.runs(seed, seed % 7, seed % 2 == 0)
        served = runs.samples()
        times = np.bincount(served & SAMPLE_MASK, minlength=len(expected))
        assert len(served) == len(set(served.tolist())) == selection.size, seed
        assert (np.floor(expected + 1e-9) <= times).all() and (times <= np.ceil(expected - 1e-9)).all(), seed
        assert ((served >> SAMPLE_BITS) < times[served & SAMPLE_MASK]).all(), seed
        assert np.array_equal(block_of[served & SAMPLE_MASK], np.repeat(runs.block, runs.count)), seed


def test_ranks_take_equal_steps_and_any_resume_serves_the_rest_once():
    for seed in range(90):
        rng, (selection, *_) = np.random.default_rng(seed), random_case(seed)
        runs, progress, served = selection.runs(7, 1, True), [], []
        while (left := order.unserved(runs, 7, 1, progress)).total:
            assert left.total == order.samples_left(selection.size, progress)
            batching = Batching(
                int(rng.integers(1, 5)), int(rng.integers(2, 20)), int(rng.choice([1, 3, 128])), False
            )
            ranks = [batches_of(left, 1, batching, rank) for rank in range(batching.ranks)]
            (steps,) = {len(batches) for batches in ranks}
            assert steps == order.batch_count(left.total, batching)
            done = int(rng.integers(1, steps + 1))
            for rank, batches in enumerate(ranks):
                assert batches_of(left, 1, batching, rank, done) == batches[done:], seed
                served += [sample for batch in batches[:done] for sample in batch]
            progress.append((batching, done))
        assert sorted(served) == sorted(runs.samples().tolist()), seed


def test_over_many_epochs_each_sample_comes_as_often_as_its_weight_says():
    weights = np.random.default_rng(0).random(40)
    selection = Selection(np.full(4, 10), weights=weights, size=10)
    epochs = [selection.runs(0, epoch, True).samples() & SAMPLE_MASK for epoch in range(600)]
    assert np.abs(np.bincount(np.concatenate(epochs)) / 600 - 10 * weights / weights.sum()).max() < 0.08


def test_a_short_epoch_does_not_take_every_tenth_sample():
    selection = Selection(np.full(10, 20), size=20)
    assert len({frozenset(selection.runs(0, epoch, True).samples().tolist()) for epoch in range(40)}) == 40


def test_repeats_are_spread_over_the_epoch_and_classes_come_equally():
    labels = (np.random.default_rng(0).random(30_000) < 0.01).astype(np.uint8)
    selection = Selection(np.full(1000, 30), weights=1 / np.bincount(labels), groups=labels)
    batches = batches_of(selection.runs(7, 0, True), 0, Batching(1, 300, 128, False), 0)
    served = np.concatenate(batches) & SAMPLE_MASK
    assert abs(int(labels[served].sum()) - 15_000) <= 1
    shares = labels[served].reshape(-1, 300).mean(1)
    assert shares.min() > 0.3 and shares.max() < 0.7
    for sample in np.flatnonzero(labels):
        gaps = np.diff([0, *np.flatnonzero(served == sample), len(served)])
        assert gaps.max() < 3 * gaps.mean()


def test_every_sample_once_is_no_selection_and_others_have_digests_of_their_own():
    counts, ones = np.full(5, 4), np.ones(20)
    for same in ({}, {"samples": np.arange(20)[::-1]}, {"weights": 3 * ones}, {"size": 20}):
        assert Selection(counts, **same).digest is None
    others = [{"samples": np.arange(19)}, {"samples": np.arange(1, 20)}, {"size": 21}, {"size": 22}]
    others += [{"weights": np.arange(20)}, {"weights": np.arange(20)[::-1]}]
    assert len({Selection(counts, **options).digest for options in others} - {None}) == len(others)
