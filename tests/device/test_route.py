"""The loader's own GPU path, against its CPU path: on the kernels' CPU build, and on CUDA where there is one."""

import contextlib
import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision.transforms import v2

import shardkit as sk
from shardkit import errors
from shardkit.device import decode
from tests.loader import internals
from tests.loader.conftest import jpeg
from tools.bench.transforms import TRANSFORMS
from tools.check_kernels import RECIPES, kernels_on_the_cpu

CROP = [v2.RandomResizedCrop(32), v2.RandomHorizontalFlip()]
FLOATS = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])]
COUNT, PNGS, PROGRESSIVE = 12, 2, 1


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    with kernels_on_the_cpu() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


def rows(**fields):
    for number in range(COUNT):
        pixels = np.random.default_rng(number).integers(0, 256, (90, 120, 3), np.uint8)
        yield {
            "image": pixels if number < PNGS else jpeg(number, 90 + number, 120),
            "label": number % 3,
            **fields,
        }


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    sk.write(rows(), path := tmp_path_factory.mktemp("route") / "shards", workers=0)
    return path


def epoch(data, **options):
    with sk.WebLoader(data, 4, **{"seed": 0, "num_workers": 0, **options}) as loader:
        batches = [{name: value for name, value in batch.items() if name != "filename"} for batch in loader]
        return batches, loader.report()


def compared(data, target, *, atol=0, **options):
    """The report of an epoch through the kernels, which must equal the CPU path's."""
    wanted, _ = epoch(data, decode="cpu", **options | {"num_workers": 0})
    got, report = epoch(data, decode="device", device=target, **options)
    torch.testing.assert_close(got, wanted, atol=atol, rtol=0, check_device=False, check_stride=True)
    return report


def looks_at_some(image):
    return image.point(lambda level: level // 2) if torch.rand(1) < 0.5 and np.asarray(image).any() else image


def real_for_some(image):
    return T.functional.to_tensor(Image.fromarray(np.array(image)) if torch.rand(1) < 0.5 else image)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_gives_the_cpu_paths_tensors(shards, target, recipe):
    report = compared(shards, target, transform=TRANSFORMS[recipe]())
    assert report.on_gpu == pytest.approx(1 - (PNGS + PROGRESSIVE) / COUNT)
    assert report.off_gpu == pytest.approx(
        {"not a baseline JPEG": PNGS / COUNT, "no seek index": PROGRESSIVE / COUNT}
    )
    assert "75% of images ran on the GPU; 17% did not: not a baseline JPEG; 8%" in str(report)


@pytest.mark.parametrize(
    "options",
    [
        {"transform": CROP},
        {"transform": [*CROP, *FLOATS]},
        {"transform": [*CROP, *FLOATS], "memory_format": torch.contiguous_format},
        {"transform": [*CROP, v2.ToDtype(torch.bfloat16, scale=True)]},
        {"transform": [*CROP, v2.Grayscale(), *FLOATS[:1], v2.RandomErasing(0.5, value="random")]},
        {"transform": [*CROP, v2.ToImage(), v2.ColorJitter(hue=0.2)]},
        {"transform": [*CROP, T.ToTensor(), T.RandomApply([T.Normalize([0.5], [0.3])])]},
        {"transform": [*CROP, real_for_some]},
        {"transform": [*CROP, lambda image: {"views": (image, image.rotate(9)), "side": image.width}]},
        {"transform": [*CROP, *FLOATS], "num_workers": 2},
    ],
    ids=range(10),
)
def test_any_transform_gives_the_cpu_paths_batches(shards, target, options):
    report = compared(shards, target, **options)
    assert report.on_gpu + sum(report.off_gpu.values()) == pytest.approx(1)


def test_samples_that_a_step_looks_at_join_the_same_batch(shards, target):
    report = compared(shards, target, transform=[*CROP, looks_at_some, v2.RandomInvert(), *FLOATS])
    assert report.on_gpu > 0
    assert report.off_gpu["a step needs the pixels"] > 0


@pytest.mark.parametrize("steps", [CROP, [*CROP, v2.RandomInvert(), T.ToTensor()]], ids=["bytes", "floats"])
def test_augment_follows_the_kernels(shards, target, steps):
    augment = sk.Augment(crop=24, flip=0.5, contrast=0.3)
    assert compared(
        shards, target, atol=0 if target == "cpu" else 1e-4, transform=steps, augment=augment
    ).on_gpu


@pytest.mark.parametrize(
    "steps", [CROP, [v2.RandomHorizontalFlip(), v2.RandAugment(), *FLOATS]], ids=["stacked", "listed"]
)
def test_annotations_come_as_on_the_cpu_path(tmp_path, target, steps):
    sk.write(rows(boxes=[[10, 10, 80, 70]], labels=["thing"]), tmp_path / "shards", workers=0)
    assert compared(tmp_path / "shards", target, transform=steps).on_gpu


@pytest.mark.parametrize("steps", [CROP, TRANSFORMS["simclr"]()], ids=["crop", "simclr"])
def test_a_batch_in_portions_is_the_same(shards, target, steps, monkeypatch):
    wanted, _ = epoch(shards, transform=steps, decode="cpu")
    joins = internals.cut_into_portions(monkeypatch, 1)
    got, report = epoch(shards, transform=steps, decode="device", device=target)
    torch.testing.assert_close(got, wanted, atol=0, rtol=0, check_device=False)
    assert joins
    assert report.on_gpu == pytest.approx(1 - (PNGS + PROGRESSIVE) / COUNT)


def test_a_damaged_sample_is_skipped_or_named_as_on_the_cpu_path(tmp_path, target):
    sk.write(rows(), path := tmp_path / "shards", workers=0)
    data = bytearray((tar := next(path.glob("*.tar"))).read_bytes())
    data[data.index(b"\xff\xda") + 40] ^= 1
    tar.write_bytes(data)
    with pytest.warns(UserWarning, match="Skipped a damaged sample"):
        assert compared(path, target, transform=[*CROP, v2.RandomInvert()], on_error="skip").skipped == 1
    with pytest.raises(sk.ShardkitError, match="checksum"):
        epoch(path, transform=CROP, decode="device", device=target)


def test_a_run_resumes_on_the_other_path(shards, target):
    options = {"transform": [*CROP, *FLOATS], "shuffle": True, "fields": ("image",), "num_workers": 0}
    with sk.WebLoader(shards, 3, decode="cpu", **options) as first:
        batches = iter(first)
        next(batches), next(batches)
        with sk.WebLoader(shards, 3, decode="device", device=target, **options) as second:
            second.load_state_dict(first.state_dict())
            torch.testing.assert_close(list(second), list(batches), atol=0, rtol=0, check_device=False)


def test_auto_moves_to_the_gpu_once_the_loop_has_waited(shards, target):
    with sk.WebLoader(
        shards, 2, transform=CROP, fields=("image",), device=target, num_workers=0, seed=0
    ) as loader:
        got, report = list(loader), loader.report()
    wanted = list(
        sk.WebLoader(shards, 2, transform=CROP, fields=("image",), decode="cpu", num_workers=0, seed=0)
    )
    torch.testing.assert_close(got, wanted, atol=0, rtol=0, check_device=False)
    assert report.on_gpu > 0
    assert report.off_gpu["the workers kept up"] == 0.5


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mode": "L"}, 'mode="L"'),
        ({"draft": True}, "draft=True"),
        ({"sample_transform": dict}, "sample_transform needs the pixels"),
    ],
)
def test_options_that_the_kernels_lack_stay_on_the_cpu(shards, target, options, reason):
    assert compared(shards, target, transform=CROP, **options).off_gpu == {reason: 1}


def test_a_gpu_that_fails_its_check_leaves_the_loader_on_the_cpu_and_says_so_once(shards, monkeypatch):
    def fail(device):
        raise sk.ShardkitError("it is too old")

    monkeypatch.setattr(decode, "has_kernels", lambda device: True)
    monkeypatch.setattr(decode, "kernels_of", fail)
    errors.warn_once.cache_clear()
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        sk.WebLoader(shards, 1, transform=CROP, num_workers=0) as loader,
    ):
        assert [len(list(loader)), len(list(loader))] == [COUNT, COUNT]
    assert [str(warning.message) for warning in caught] == [
        "The GPU cannot decode: it is too old. Images are decoded on the CPU, to the same bytes."
    ]
    assert "the GPU failed its check" in loader.report().off_gpu
    with pytest.raises(sk.ShardkitError, match=r'too old\. Leave decode="device" out'):
        epoch(shards, transform=CROP, decode="device")


@pytest.mark.parametrize("transform", [None, v2.Resize((20, 30))])
def test_statistics_are_the_same_integers(shards, target, transform, monkeypatch):
    runs, kernels_of = [], decode.kernels_of
    monkeypatch.setattr(decode, "kernels_of", lambda device: runs.append(1) or kernels_of(device))
    got = sk.compute_stats(shards, transform=transform, device=target, num_workers=0)
    assert len(runs) > 1
    monkeypatch.setattr(decode, "has_kernels", lambda device: False)
    wanted = sk.compute_stats(shards, transform=transform, num_workers=0)
    assert (got.count, got.pixels, got.mean, got.std) == (
        wanted.count,
        wanted.pixels,
        wanted.mean,
        wanted.std,
    )


def test_check_kernels_ends_in_json(shared, tmp_path):
    for photo in sorted((shared / "photos").rglob("*.jpg"))[::40]:
        (tmp_path / photo.name).symlink_to(photo)
    done = subprocess.run(
        [sys.executable, "-m", "tools.check_kernels", tmp_path],
        capture_output=True,
        text=True,
        cwd=Path(sk.__file__).parents[1],
    )
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout.splitlines()[-1])
    assert counts["samples"] == counts["equal"] == 6 * len(list(tmp_path.iterdir()))
    assert counts["in_kernels"] >= 0.8 * counts["samples"]
