"""Batches, epochs and options."""

import json
import pickle
import random

import numpy as np
import pytest
import torch
import yaml
from torchvision.transforms import v2

import shardkit as sk
from tests.loader.conftest import COUNT, names, same

CROP = v2.Compose([v2.RandomResizedCrop(24), v2.RandomHorizontalFlip()])


def make(shards, batch_size=8, **options):
    return sk.WebLoader(
        shards, batch_size, **{"seed": 0, "shuffle": True, "transform": CROP, "num_workers": 0, **options}
    )


def test_a_batch_is_uint8_channels_last_and_the_length_is_exact(shards):
    loader = make(shards, num_workers=2)
    batches = list(loader)
    assert len(batches) == len(loader) == 8 and len(set(names(batches))) == len(names(batches)) == COUNT
    image, label = batches[0]["image"], batches[0]["label"]
    assert (image.shape, image.dtype, label.dtype) == ((8, 3, 24, 24), torch.uint8, torch.int64)
    assert image.is_contiguous(memory_format=torch.channels_last)
    assert [loader.classes[i] for i in label] == [name[0] for name in batches[0]["filename"]]
    assert len(list(make(shards, drop_last=True))) == len(make(shards, drop_last=True)) == 7


def test_each_pass_is_new_and_workers_change_nothing(shards):
    def noisy(sample):
        return {**sample, "noise": random.random() + np.random.rand() + torch.rand(()).item()}

    options = {"transform": v2.Compose([CROP, v2.ColorJitter(0.5)]), "sample_transform": noisy}
    before = torch.get_rng_state(), random.getstate()
    inline, pooled = make(shards, **options), make(shards, num_workers=2, **options)
    epochs = [list(inline), list(inline)]
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    for expected in epochs:
        got = list(pooled)
        assert same(got, expected) and all(torch.equal(a["noise"], b["noise"]) for a, b in zip(got, expected))
    assert names(epochs[0]) != names(epochs[1]) != names(make(shards, seed=1))
    assert (
        len({noise for epoch in epochs for batch in epoch for noise in batch["noise"].tolist()}) == 2 * COUNT
    )


def test_unshuffled_passes_keep_the_order_and_draw_new_crops(shards):
    loader, dataset = make(shards, shuffle=False), sk.Dataset(shards)
    first, second = list(loader), list(loader)
    assert names(first) == names(second) == [dataset[i]["filename"] for i in range(COUNT)]
    assert not same(first, second)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_at_any_step_equals_the_unbroken_run(shards, workers):
    loader, unbroken = make(shards, window=3), []
    states = [loader.state_dict()]
    for _ in range(3):
        for batch in loader:
            unbroken.append(batch)
            states.append(json.loads(json.dumps(loader.state_dict())))
    resumed = make(shards, window=3, num_workers=workers)
    for step in range(10):
        resumed.load_state_dict(states[step])
        assert resumed.epoch == step // 8 and len(resumed) == 8
        resumed.set_epoch(step // 8)
        assert same([*resumed, *resumed], unbroken[step : step // 8 * 8 + 16])


def test_a_resume_with_other_ranks_and_batch_sizes_serves_the_rest_once(shards):
    state, served = make(shards).state_dict(), []
    for ranks, batch_size, steps in ((2, 4, 2), (3, 5, 1), (1, 7, 2), (4, 3, None)):
        states = []
        for rank in range(ranks):
            loader = make(shards, batch_size, rank=rank, world_size=ranks, window=4)
            loader.load_state_dict(state)
            for step, batch in enumerate(loader, 1):
                served += batch["filename"]
                if step == steps:
                    states.append(loader.state_dict())
                    break
            else:
                states.append(loader.state_dict())
        state = states[0]
        assert all(other == state for other in states)
    assert len(served) == len(set(served)) == COUNT and (state["epoch"], state["progress"]) == (1, [])


def test_a_rest_too_small_for_the_ranks_still_keeps_them_in_step(shards):
    loader = make(shards, 30)
    batches = iter(loader)
    served, state = names([next(batches), next(batches)]), loader.state_dict()
    for rank in range(3):
        loader = make(shards, rank=rank, world_size=3)
        loader.load_state_dict(state)
        with pytest.warns(match="empty batch"):
            (batch,) = loader
        assert batch["image"].shape == (len(batch["filename"]), 3, 24, 24)
        served += batch["filename"]
    assert len(served) == len(set(served)) == COUNT


def test_state_of_another_seed_or_dataset_is_refused_with_both_values(shards, folder, tmp_path):
    state = make(shards, seed=41).state_dict()
    with pytest.raises(sk.ShardkitError, match=r"seed=41.*42"):
        make(shards, seed=42).load_state_dict(state)
    sk.write(folder / "a", tmp_path / "other")
    other = make(tmp_path / "other", seed=41)
    with pytest.raises(
        sk.ShardkitError, match=f"{state['fingerprint']}.*{other.state_dict()['fingerprint']}"
    ):
        other.load_state_dict(state)
    for bad in (
        {},
        None,
        {**state, "epoch": -1},
        {**state, "version": 99},
        {**state, "progress": [{"ranks": 0}]},
    ):
        with pytest.raises(sk.ShardkitError):
            make(shards, seed=41).load_state_dict(bad)


def test_a_peek_uses_nothing_and_a_break_uses_the_epoch(shards):
    reference, loader = make(shards), make(shards, num_workers=1)
    epochs = [list(reference) for _ in range(4)]
    assert same([next(iter(loader))], epochs[0][:1]) and loader.state_dict() == make(shards).state_dict()
    got = []
    for batch in loader:
        got.append(batch)
        next(iter(loader))  # Even in the middle of a pass.
    assert same(got, epochs[0]) and loader.epoch == 1
    for step, _ in enumerate(loader):
        if step == 2:
            break
    assert loader.epoch == 2 and loader.state_dict()["progress"][0]["batches"] == 3
    assert same(list(loader), epochs[2])
    assert len(loader.sampler) == COUNT  # Loops divide by that, and take it for the samples.
    loader.sampler.set_epoch(1)
    assert same(list(loader), epochs[1])


def test_an_epoch_of_one_batch_advances(shards):
    loader = make(shards, 100)
    assert not same(list(loader), list(loader)) and loader.epoch == 2


def test_a_pickled_loader_goes_on_from_the_same_place(shards):
    loader = make(shards, transform=v2.Compose([CROP, v2.ToImage(), lambda image: 255 - image]))
    list(loader)
    assert same(list(pickle.loads(pickle.dumps(loader))), list(loader))


def test_fields_give_a_tuple_and_decode_only_what_they_name(shards, monkeypatch):
    labels, images = next(iter(make(shards, fields=("label", "image"))))
    assert labels.shape == (8,) and images.shape == (8, 3, 24, 24)
    monkeypatch.setattr("simplejpeg.decode_jpeg", None)
    assert sum(len(labels) for (labels,) in make(shards, fields=("label",), transform=None)) == COUNT


def test_sample_transform_sees_the_whole_sample_and_can_add_fields(shards):
    def change(sample):
        assert sample["image"].shape == (3, 24, 24) and sample["image"].dtype == torch.float32
        return {**sample, "label": torch.eye(3)[sample["label"]], "number": int(sample["filename"][2:4])}

    transform = v2.Compose([CROP, v2.ToDtype(torch.float32, scale=True)])
    fields = ("image", "label", "number")
    images, labels, numbers = next(
        iter(make(shards, transform=transform, sample_transform=change, fields=fields))
    )
    assert images.dtype == torch.float32 and torch.equal(labels.argmax(1), numbers % 3)


def test_a_transform_may_give_several_views(shards):
    (first, second), _ = next(
        iter(make(shards, transform=lambda x: (CROP(x), CROP(x)), fields=("image", "label")))
    )
    assert first.shape == second.shape == (8, 3, 24, 24) and not torch.equal(first, second)
    five = v2.Compose(
        [v2.ToImage(), v2.FiveCrop(16), torch.stack, v2.ToDtype(torch.bfloat16, scale=True), torch.neg]
    )
    images = next(iter(make(shards, transform=five)))["image"]
    assert (images.shape, images.dtype) == ((8, 5, 3, 16, 16), torch.bfloat16) and images.min() < 0


def test_a_step_for_tensors_behind_several_views_is_told_to_put_toimage_first(shards):
    with pytest.raises(sk.ShardkitError, match=r"v2\.ToImage\(\)"):
        next(iter(make(shards, transform=[v2.FiveCrop(16), torch.stack])))


def test_print_shows_where_each_step_runs(shards):
    steps = [
        v2.ToImage(),
        v2.Resize(32),
        v2.ColorJitter(0.1),
        v2.ToDtype(torch.float32),
        v2.Normalize([0], [1]),
    ]
    _, decoder, worker, batch, _ = map(str.strip, str(make(shards, transform=steps)).splitlines())
    assert (decoder, worker, batch) == (
        "decoder: Resize(32)",
        "worker: ColorJitter, ToDtype, Normalize",
        "batch: -",
    )
    del steps[2]
    _, decoder, worker, batch = map(str.strip, str(make(shards, transform=steps)).splitlines())
    assert (
        (decoder, worker) == ("decoder: Resize(32)", "worker: -")
        and "ToDtype" in batch
        and "Normalize" in batch
    )


@pytest.mark.parametrize("transform", [None, v2.Resize(32), v2.ColorJitter(0.1)])
def test_mixed_sizes_suggest_resize(shards, transform):
    with pytest.raises(sk.ShardkitError, match="Resize"):
        next(iter(make(shards, transform=transform)))
    assert len(list(make(shards, 1, transform=transform))) == COUNT


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"num_workers": -1}, "num_workers"),
        ({"fields": "image"}, "tuple"),
        ({"fields": ("image", "boxes")}, "no field.*label"),
        ({"transform": v2.ToImage}, r"ToImage\(...\)"),
        ({"transform": v2.RandomCrop(90)}, r"\.jpg.*RandomCrop takes 90x90"),
        ({"on_error": "ignore"}, "Use one of raise, skip"),
        ({"rank": 2, "world_size": 2}, "rank must"),
        ({"world_size": 2}, "both rank and world_size"),
        ({"batch_size": 100, "drop_last": True}, "leaves nothing"),
        ({"batch_size": 1, "rank": 0, "world_size": 2}, "same number of batches"),
        ({"prefetch_factor": 0}, "prefetch_factor must be from 1"),
        ({"generator": 0}, "torch.Generator"),
        ({"collate_fn": "pad"}, "function of a list of samples"),
    ],
)
def test_bad_options_are_explained(shards, options, message):
    with pytest.raises(sk.ShardkitError, match=message):
        list(make(shards, **options))


def test_steps_after_several_views_reach_them_all(shards):
    steps = [lambda x: (CROP(x), CROP(x)), v2.ToDtype(torch.float32, scale=True), v2.RandomInvert(1.0)]
    views = next(iter(make(shards, transform=steps)))["image"]
    assert [(view.dtype, bool(view.max() <= 1)) for view in views] == [(torch.float32, True)] * 2


def test_one_batch_epochs_advance_in_a_counted_loop(shards):
    alone, ranked = make(shards, 100), make(shards, 100, rank=0, world_size=2)
    assert not same([next(iter(alone))], [next(iter(alone))]) and alone.epoch == 2
    assert not same([next(iter(ranked))], [next(iter(ranked))]) and ranked.epoch == 2


def test_cutting_a_reshaped_epoch_short_warns(shards):
    small, large = make(shards, 2), make(shards, 16)
    assert len(list(zip(range(3), batches := iter(small)))) == 3
    large.load_state_dict(small.state_dict())
    next(batches := iter(large))
    with pytest.warns(match=f"{COUNT - 6 - 16} samples unserved"):
        large.set_epoch(1)
    del batches


@pytest.mark.parametrize("dump", [yaml.safe_dump, yaml.dump])
def test_a_state_goes_through_yaml(shards, dump):
    next(batches := iter(loader := make(shards)))
    (resumed := make(shards)).load_state_dict(yaml.safe_load(dump({"loader": loader.state_dict()}))["loader"])
    assert same(list(resumed), list(batches))
