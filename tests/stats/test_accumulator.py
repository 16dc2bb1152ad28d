import functools
import json
import math
import operator
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import shardkit as sk
from tests.device.backends import INTERPRETING, device, no_waiting, noise  # noqa: F401

# ruff: noqa: F811


def results(stats):
    names = ["count", "pixels", "mean", "std", "min", "max", "mean_image_std"]
    return {name: getattr(stats, name) for name in names} | {"errors": stats._standard_errors()}


def assert_matches_numpy(stats, images, scale=255, rel=1e-12):
    planes = [image.cpu().double().numpy().reshape(len(image), -1) / scale for image in images]
    pooled = np.concatenate(planes, 1)
    assert (stats.count, stats.pixels) == (len(images), pooled.shape[1])
    for name in ("mean", "std", "min", "max"):
        assert getattr(stats, name) == pytest.approx(getattr(pooled, name)(1), rel=rel), name
    assert stats.mean_image_std == pytest.approx(np.mean([plane.std(1) for plane in planes], 0), rel=rel)


def varied(count, seed=0):
    rng = random.Random(seed)
    sizes = [(rng.randint(1, 30), rng.randint(1, 30)) for _ in range(count)]
    return [noise(3, *size, seed=seed + i) // rng.randint(1, 5) + 3 for i, size in enumerate(sizes)]


@pytest.mark.parametrize(
    "shape", [(3, 3, 50, 47), (2, 1, 64, 64), (2, 4, 9, 9), (2, 5, 3, 3), (1, 3, 1, 1), (1, 3, 300, 301)]
)
@pytest.mark.parametrize("channels_last", [True, False])
def test_uint8_gives_the_cpus_integers_on_any_device(device, shape, channels_last):
    images = (
        noise(*shape, channels_last=channels_last) // 2
        + torch.arange(1, shape[1] + 1).byte().view(-1, 1, 1) * 9
    )
    stats = sk.Stats().update(images.to(device))
    assert_matches_numpy(stats, images)
    x = images.numpy().astype(np.int64).reshape(*shape[:2], -1)
    exact = sk.Stats()
    exact._add_sums(np.stack([(x * 0 + 1).sum(2), x.sum(2), (x * x).sum(2), x.min(2), x.max(2)], -1), 255)
    assert (stats._folded().products == exact._folded().products).all()


@pytest.mark.parametrize("channels", [1, 3])
def test_white_images_overflow_nothing(device, channels):
    side = 260 if INTERPRETING else 512  # The interpreter is slow, and these squares pass 2**32 too.
    white = torch.full((1, side, side, channels), 255, dtype=torch.uint8).permute(0, 3, 1, 2)
    stats = sk.Stats().update(white.to(device))
    assert (stats.mean, stats.std, stats.min) == ([1.0] * channels, [0.0] * channels, [1.0] * channels)


def test_lists_single_images_and_strided_views(device):
    images = varied(4)
    big = noise(4, 3, 20, 20).to(device)[::2, :, 3:, ::3]
    stats = sk.Stats().update([image.to(device) for image in images[:3]]).update(images[3]).update(big)
    assert_matches_numpy(stats.update([]).update(big[:0]), [*images, *big])


def test_sixteen_bits_and_a_mix_of_depths_are_exact(device):
    deep = noise(3, 1, 20, 20, dtype=torch.uint16)
    assert_matches_numpy(sk.Stats().update(deep.to(device)), deep, 65535)
    images = noise(4, 3, 9, 9)
    widened = (images[2:].int() * 257).to(torch.uint16)
    mixed = sk.Stats().update(images[:2].to(device)).update(widened.to(device))
    assert results(mixed) == results(sk.Stats().update(images))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_floats_are_taken_as_they_are(device, dtype):
    images = (noise(5, 3, 20, 21, dtype=dtype) * 5 - 2).to(device)
    kept = images.clone()
    assert_matches_numpy(sk.Stats().update(images[:2]) + sk.Stats().update(images[2:]), kept, 1)
    assert torch.equal(images, kept)


@pytest.mark.parametrize("scale", [1, 1e100, 1e-100])
def test_floats_far_from_zero_keep_their_spread(scale):
    images = (noise(6, 2, 20, 20, dtype=torch.float64) + 1e9) * scale
    assert_matches_numpy(sum(sk.Stats().update(image) for image in images), images, 1, rel=1e-6)


def test_a_nan_spoils_only_its_channel():
    images = noise(2, 3, 4, 4, dtype=torch.float32)
    images[1, 0, 2, 2], images[0, 2, 0, 0] = math.nan, math.inf
    stats = sk.Stats().update(images) + sk.Stats().update(noise(1, 3, 4, 4))
    assert [math.isnan(value) for value in stats.mean + stats.std] == [True, False, True] * 2
    assert stats.max[2] == math.inf


def test_any_split_and_order_give_the_same_bits():
    images, rng = varied(60), random.Random(0)
    expected = results(sk.Stats().update(images))
    assert_matches_numpy(sk.Stats().update(images), images)
    for parts in (2, 7, 60):
        rng.shuffle(images)
        copies = [pickle.loads(pickle.dumps(sk.Stats().update(images[i::parts]))) for i in range(parts)]
        assert results(functools.reduce(operator.add, [*copies, sk.Stats()])) == expected


def test_adding_changes_neither_side_and_a_copy_can_go_on():
    a, b = sk.Stats().update(varied(2)), sk.Stats().update(varied(3))
    assert ((a + b).update(varied(1)).count, a.count, b.count) == (6, 2, 3)
    assert pickle.loads(pickle.dumps(a)).update(varied(1)).count == 3


def test_a_trillion_images_overflow_nothing():
    stats = one = sk.Stats().update(noise(1, 3, 500, 500, dtype=torch.uint16))
    for _ in range(40):
        stats += stats
    assert (stats.count, stats.pixels) == (2**40, 2**40 * 250_000)
    assert (stats.mean, stats.std, stats.mean_image_std) == (one.mean, one.std, one.mean_image_std)


def test_many_rows_at_once_equal_the_same_in_parts():
    values = np.random.default_rng(0).integers(0, 65536, (70_000, 1, 2))
    sums = np.stack(
        [np.full((70_000, 1), 2), values.sum(2), (values**2).sum(2), values.min(2), values.max(2)], -1
    )
    whole, parts = sk.Stats(), sk.Stats()
    whole._add_sums(sums, 65535)
    for part in np.array_split(sums, 50):
        parts._add_sums(part, 65535)
    assert results(whole) == results(parts)
    assert whole.std == pytest.approx([values.std() / 65535], rel=1e-12)


def test_standard_errors_match_the_jackknife():
    images = varied(300)
    planes = [image.double().numpy().reshape(3, -1) / 255 for image in images]
    each = np.array([[np.full(3, p.shape[1]), p.sum(1), (p * p).sum(1)] for p in planes])
    pixels, total, squares = (each.sum(0) - each).transpose(1, 0, 2)
    without_one = total / pixels, np.sqrt(squares / pixels - (total / pixels) ** 2)
    for batch in images, [image / 255 for image in images]:
        for ours, estimates in zip(sk.Stats().update(batch)._standard_errors(), without_one):
            assert ours == pytest.approx(estimates.std(0) * math.sqrt(299), rel=0.02)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: sk.Stats().mean, "no images yet"),
        (lambda: sk.Stats().update(noise(4, 4)), r"shape \(4, 4\)"),
        (lambda: sk.Stats().update({"image": noise(3, 4, 4)}), "got dict"),
        (lambda: sk.Stats().update(noise(3, 4, 4).long()), "int64"),
        (lambda: sk.Stats().update(noise(1, 3, 0, 4)), "no pixels"),
        (lambda: sk.Stats().update(noise(3, 4, 4)).update(noise(1, 4, 4)), "1 channels to images of 3"),
        (lambda: sk.Stats().update(noise(3, 4, 4)) + sk.Stats().update(noise(1, 4, 4)), "1 channels"),
    ],
)
def test_bad_input_is_refused(act, message):
    with pytest.raises(sk.ShardkitError, match=message):
        act()


RANK = """
import json, sys, torch, torch.distributed as dist, shardkit as sk
rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
images = torch.arange(5 * 48, dtype=torch.uint8).view(5, 3, 4, 4)
uneven = sk.Stats().update(images[:1] if rank else images[1:]).all_reduce()
one_empty = sk.Stats().update(images if rank else []).all_reduce()
print(json.dumps([[s.count, s.mean, s.std, s.max] for s in (uneven, one_empty)]))
dist.destroy_process_group()
"""


def test_all_reduce_gives_every_rank_the_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    commands = [[sys.executable, "-c", RANK, str(rank), str(tmp_path / "store")] for rank in range(2)]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        printed = [json.loads(rank.communicate(timeout=200)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    whole = sk.Stats().update(torch.arange(5 * 48, dtype=torch.uint8).view(5, 3, 4, 4)).all_reduce()
    assert printed == [[[5, whole.mean, whole.std, whole.max]] * 2] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_update_waits_for_nothing_and_keeps_little_on_the_gpu(dtype):
    host = noise(256, 3, 16, 16, dtype=dtype)
    images, stats = host.cuda(), sk.Stats()
    for _ in range(100):  # Loading a kernel for the first time does wait.
        stats.update(images)
    assert stats.count == 25_600
    with no_waiting():
        for _ in range(100 if dtype == torch.uint8 else 10):
            stats.update(images)
    assert sum(part.values.nbytes for part in stats._summer._parts) < 4 << 20
    assert stats.std == pytest.approx(sk.Stats().update(host).std, rel=1e-12)


@pytest.mark.gpu
def test_a_full_batch_from_two_streams_gives_the_cpus_bits():
    host = noise(256, 3, 224, 224)
    images, stats = host.cuda(), sk.Stats()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        stats.update(images[:100])
    assert results(stats.update(images[100:])) == results(sk.Stats().update(host))
