"""Seeded properties of the order, over all sorts of datasets and batchings."""

import random

import numpy as np
import pytest

from shardkit.draws import hashes, uniforms
from shardkit.loader.order import batching as order
from shardkit.loader.order.batching import Batching
from shardkit.loader.order.schedule import Listed
from shardkit.loader.order.selection import Selection


def batches_of(counts, seed, batching, rank, earlier=(), done=0, epoch=0):
    rounds = Selection(counts, shuffle=batching.window > 0).rounds(seed, epoch)
    for old, count in earlier:
        rounds = rounds.unserved(seed, epoch, old, count)
    schedule = rounds.schedule(seed, epoch, batching, rank, done)
    batches, reads = list(schedule.batches), [samples.tolist() for samples, _ in schedule.reads]
    block_of = np.repeat(np.arange(len(counts)), counts)
    assert all(len(set(block_of[read])) == 1 for read in reads)
    for samples, owners in batches:
        assert all(sample in reads[owner] for sample, owner in zip(samples, owners))
    return [samples.tolist() for samples, _ in batches], [sample for read in reads for sample in read]


def random_case(rng):
    counts = np.array([rng.randint(1, rng.choice([1, 4, 30])) for _ in range(rng.choice([1, 2, 7, 90]))])
    return counts, rng.random() < 0.8


def random_geometry(rng, shuffle, drop_last=False):
    return Batching(
        rng.randint(1, 7), rng.choice([1, 2, 3, 8, 32]), shuffle * rng.choice([1, 3, 8, 128]), drop_last
    )


@pytest.mark.parametrize("seed", range(150))
def test_every_sample_comes_once_and_ranks_stay_in_step(seed):
    rng = random.Random(seed)
    counts, shuffle = random_case(rng)
    batching, total = random_geometry(rng, shuffle, rng.random() < 0.3), int(counts.sum())
    ranks, reads = zip(*(batches_of(counts, seed, batching, rank) for rank in range(batching.ranks)))
    served = [sample for batches in ranks for batch in batches for sample in batch]
    sizes = [len(batch) for batches in ranks for batch in batches]
    assert {len(batches) for batches in ranks} == {order.batch_count(total, batching)}
    assert sorted(sample for read in reads for sample in read) == list(range(total))  # Nothing is read twice.
    if batching.drop_last:
        assert len(set(served)) == len(served) > total - batching.ranks * batching.batch_size
        assert set(sizes) <= {batching.batch_size}
    else:
        assert (sorted(served) if shuffle else served) == list(range(total))
        assert max(sizes) <= batching.batch_size
        possible = total >= batching.ranks and (batching.batch_size > 1 or total % batching.ranks == 0)
        assert (min(sizes) > 0) == possible == order.fills_every_batch(total, batching)


@pytest.mark.parametrize("seed", range(60))
def test_a_resume_gives_the_rest_and_reads_nothing_else(seed):
    rng = random.Random(seed)
    counts, shuffle = random_case(rng)
    batching = random_geometry(rng, shuffle)
    rank = rng.randrange(batching.ranks)
    unbroken, _ = batches_of(counts, seed, batching, rank)
    for done in {0, len(unbroken) - 1, *(rng.randrange(len(unbroken)) for _ in range(4))}:
        batches, read = batches_of(counts, seed, batching, rank, done=done)
        assert batches == unbroken[done:]
        assert sorted(read) == sorted(sample for batch in batches for sample in batch)


@pytest.mark.parametrize("seed", range(100))
def test_changing_geometry_again_and_again_loses_and_repeats_nothing(seed):
    rng = random.Random(seed)
    counts, shuffle = random_case(rng)
    progress, served = [], []
    for last in (False, False, False, True):
        batching = random_geometry(rng, shuffle)
        ranks = [batches_of(counts, seed, batching, rank, progress)[0] for rank in range(batching.ranks)]
        done = len(ranks[0]) if last else rng.randrange(len(ranks[0]))
        served += [sample for batches in ranks for batch in batches[:done] for sample in batch]
        progress.append((batching, done))
        assert order.samples_left(int(counts.sum()), progress) == counts.sum() - len(served)
    assert sorted(served) == list(range(counts.sum()))


def test_no_more_than_a_window_of_blocks_is_live():
    batches, _ = batches_of(np.full(600, 20), 0, Batching(1, 1, 16, False), 0)
    blocks = np.array(batches).ravel() // 20
    spans = [np.flatnonzero(blocks == block)[[0, -1]] for block in range(600)]
    live = np.zeros(len(blocks), int)
    for first, last in spans:
        live[first : last + 1] += 1
    assert 12 <= live.max() <= 16


def test_epochs_and_seeds_differ_and_drop_different_samples():
    batching, counts = Batching(1, 16, 128, True), np.full(10, 10)
    kept = [
        frozenset(
            sample for batch in batches_of(counts, seed, batching, 0, epoch=epoch)[0] for sample in batch
        )
        for seed, epoch in ((0, 0), (0, 1), (1, 0))
    ]
    assert len(set(kept)) == 3


def test_draws_are_uniform_and_unrelated():
    draws = uniforms(hashes(0, 0, "sample", np.arange(20_000)), 4)
    assert np.abs(np.corrcoef([*draws[1:].T, draws[:-1, 0]]) - np.eye(5)).max() < 0.03
    assert np.abs(np.sort(draws[:, 0]) - np.linspace(0, 1, 20_000)).max() < 0.015


@pytest.mark.parametrize("seed", range(40))
def test_a_listed_order_is_kept_and_read_a_block_at_a_time_as_it_is_needed(seed):
    rng, (counts, _) = np.random.default_rng(seed), random_case(random.Random(seed))
    batches = np.array_split(rng.permutation(counts.sum())[: rng.integers(1, 200)], rng.integers(1, 9))
    schedule = Listed(0, batches).schedule(counts, counts.cumsum() - counts, int(rng.choice([1, 4, 64])))
    reads, (samples, owners) = [read for read, _ in schedule.reads], zip(*schedule.batches)
    assert [batch.tolist() for batch in samples] == [batch.tolist() for batch in batches]
    samples, owners = np.concatenate(samples), np.concatenate(owners)
    assert [read.tolist() for read in reads] == [
        samples[owners == n].tolist() for n in range(owners.max() + 1)
    ]
    assert list(dict.fromkeys(owners.tolist())) == list(range(len(reads)))
    block_of = np.repeat(np.arange(len(counts)), counts)
    assert len(set(zip(block_of[samples], owners))) == len(set(block_of[samples]))
