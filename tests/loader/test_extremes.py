"""Every numeric option gives the right result or a clear error at its extremes, and across a resume."""

import json
import math
import random

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import shardkit as sk
from tests.loader.conftest import names, same

SAMPLES = 70
HUGE = [2**31, 2**39 + 1, 2**62, 2**63 - 1, 2**63, 2**64 + 1, 10**400]
ODD = [-(10**400), -1, 0, 1, *HUGE, 1e-300, 0.5, 1e39, 1e300, math.inf, -math.inf, math.nan, True, "3"]


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    """Tiny samples in more blocks than a shuffle sorts at a time."""
    dest, rng = tmp_path_factory.mktemp("blocks") / "data", np.random.default_rng(0)
    images = rng.integers(0, 256, (SAMPLES, 4, 4, 3), np.uint8)
    sk.write([{"image": x, "filename": str(n)} for n, x in enumerate(images)], dest, shard_size=5000)
    assert len(list(dest.glob("*.tar"))) > 32
    return dest


def load(data, **options):
    return sk.WebLoader(
        data, **{"seed": 0, "shuffle": True, "transform": v2.RandomCrop(2), "num_workers": 0, **options}
    )


@pytest.mark.filterwarnings("ignore:.*ranks")
@pytest.mark.parametrize("trial", range(14))
def test_each_sample_comes_once_across_a_resume(blocks, trial):
    rng = random.Random(trial)
    seed, epoch = rng.choice([-(10**400), -1, *HUGE]), rng.choice([0, *HUGE])
    first = {"batch_size": rng.choice([2, 9, 34]), "window": [1, 2, *HUGE][trial % 9], "seed": seed}
    second = {
        "batch_size": rng.choice([2, 69, 70, 71, *HUGE]),
        "window": rng.choice([1, *HUGE]),
        "seed": seed,
    }
    loader, done = load(blocks, **first), 2
    loader.set_epoch(epoch)
    batches = iter(loader)
    before = [next(batches) for _ in range(done)]
    state, rest = json.loads(json.dumps(loader.state_dict())), list(batches)
    assert sorted(map(int, names(before + rest))) == list(range(SAMPLES))

    def resumed(**options):
        loader = load(blocks, **options)
        loader.load_state_dict(state)
        return list(loader)

    assert same(resumed(**first), rest)
    shares = [name for rank in range(2) for name in names(resumed(**second, rank=rank, world_size=2))]
    assert sorted(shares) == sorted(names(rest))


def test_the_widest_windows_all_give_one_full_shuffle(blocks):
    orders = {tuple(names(load(blocks, batch_size=SAMPLES, window=window))) for window in [1000, *HUGE]}
    assert len(orders) == 1


@pytest.mark.filterwarnings("ignore:.*ranks")
@pytest.mark.parametrize(
    "option", ["batch_size", "window", "seed", "timeout", "cache_size", "world_size", "rank"]
)
def test_a_loader_is_right_or_names_the_option(blocks, tmp_path, option):
    beside = {"cache_size": {"cache": tmp_path}, "world_size": {"rank": 0}, "rank": {"world_size": 2**63}}
    for value in ODD:
        options = {
            "batch_size": SAMPLES,
            "shuffle": option == "window",
            option: value,
            **beside.get(option, {}),
        }
        try:
            loader = load(blocks, **options)
            batches = list(loader)
        except sk.ShardkitError as error:
            assert option in str(error)
            continue
        rank, ranks = options.get("rank", 0), options.get("world_size", 1)
        share = SAMPLES * (rank + 1) // ranks - SAMPLES * rank // ranks
        assert len(set(names(batches))) == len(names(batches)) == share and len(batches) == len(loader)


@pytest.mark.parametrize("option", ["epoch_size", "weights", "skip"])
def test_a_choice_of_samples_is_right_or_names_the_option(blocks, option):
    for value in ODD:
        given = {"epoch_size": {option: value}, "weights": {option: [value] * SAMPLES}, "skip": {}}[option]
        try:
            loader = load(blocks, batch_size=35, **given)
            loader.set_epoch(0, skip=value if option == "skip" else 0)
        except sk.ShardkitError as error:
            assert option.removesuffix("s") in str(error), value
            continue
        expected = value if option == "epoch_size" else SAMPLES - 35 * value if option == "skip" else SAMPLES
        assert len(set(served := names(loader))) == len(served) == expected, value


@pytest.mark.parametrize("value", [-1, 1025, *HUGE, 0.5, math.nan, True])
def test_an_impossible_number_of_workers_is_refused(blocks, value):
    for run in (load, sk.compute_stats):
        with pytest.raises(sk.ShardkitError, match="num_workers"):
            run(blocks, num_workers=value)


def test_a_limit_on_statistics_is_kept_or_refused(blocks):
    whole = sk.compute_stats(blocks, num_workers=0)
    for limit in [*ODD, 63, 64, 65, SAMPLES]:
        if type(limit) is int and limit > 0:
            stats = sk.compute_stats(blocks, limit=limit, num_workers=0)
            assert stats.count == min(limit, SAMPLES) and (limit < SAMPLES or stats.std == whole.std)
        else:
            with pytest.raises(sk.ShardkitError, match="limit"):
                sk.compute_stats(blocks, limit=limit, num_workers=0)


@pytest.mark.parametrize("option", ["brightness", "contrast", "saturation"])
def test_a_jitter_is_torchvisions_or_is_refused(option):
    images = torch.randint(
        0, 256, (3, 3, 5, 5), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    for value in ODD:
        try:
            fixed, drawn = sk.Augment(**{option: (value, value)}), sk.Augment(**{option: value})
        except sk.ShardkitError as error:
            assert option in str(error)
            continue
        expected = getattr(v2.functional, f"adjust_{option}")(images.double() / 255, float(value))
        assert torch.allclose(fixed(images).double(), expected, atol=1e-5), value
        assert 0 <= drawn(images).min() <= drawn(images).max() <= 1


@pytest.mark.parametrize("option", ["crop", "flip", "grayscale", "mean", "std"])
def test_augments_other_numbers_are_right_or_refused(option):
    images = torch.full((2, 3, 5, 5), 51, dtype=torch.uint8)  # No crop, flip or greying changes it.
    for value in ODD:
        try:
            out = sk.Augment(**{option: value})(images).double()
        except sk.ShardkitError as error:
            assert option in str(error)
            continue
        expected = 0.2 - value if option == "mean" else 0.2 / value if option == "std" else 0.2
        assert torch.allclose(out, torch.tensor(expected, dtype=torch.float64), rtol=1e-3), value
