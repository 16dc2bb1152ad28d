"""compute_stats and `shardkit stats` against integer NumPy on Pillow's pixels."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as classic
from torchvision.transforms import v2

import shardkit as sk
from shardkit.cli import main
from tests.loader.conftest import as_pillow, as_tensor, jpeg
from tests.shards.tars import pack

COUNT = 150


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("stats")
    for number in range(COUNT):
        path = root / "images" / "ab"[number * 2 // COUNT] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg(number, 20 + number % 30, 50 - number % 17))
    sk.write(root / "images", root / "shards", shard_size=100_000)
    return root


def results(stats):
    return stats.count, stats.pixels, stats.mean, stats.std, stats.min, stats.max, stats.mean_image_std


def check(stats, images, scale=255, tolerance=1e-12):
    images = [np.asarray(image, np.float64).reshape(len(image), -1) / scale for image in images]
    pooled = np.concatenate(images, 1)
    assert (stats.count, stats.pixels) == (len(images), pooled.shape[1])
    for name in ("mean", "std", "min", "max"):
        assert getattr(stats, name) == pytest.approx(getattr(pooled, name)(1), abs=tolerance)
    assert stats.mean_image_std == pytest.approx(np.mean([image.std(1) for image in images], 0), abs=1e-6)


def test_mixed_sizes_give_the_same_exact_answer_from_shards_and_from_the_folder(data):
    stats = sk.compute_stats(data / "shards", num_workers=2)
    check(stats, map(as_tensor, data.glob("images/*/*")))
    assert results(sk.compute_stats(data / "images", num_workers=0)) == results(stats)


@pytest.mark.parametrize("extra", [[], [v2.RandomInvert(1.0)]])
def test_after_a_transform(data, extra):
    steps = [v2.Resize((16, 24)), *extra]
    images = [v2.Compose([*steps, v2.ToImage()])(as_pillow(path)) for path in data.glob("images/*/*")]
    scaled = classic.Compose([*steps, classic.ToTensor()])
    check(sk.compute_stats(data / "shards", transform=scaled, num_workers=0), images)
    normalised = v2.Compose([scaled, v2.Normalize([0.5], [0.25])])
    stats = sk.compute_stats(data / "shards", transform=normalised, num_workers=0)
    check(stats, [(image / 255 - 0.5) / 0.25 for image in images], scale=1, tolerance=1e-6)


@pytest.mark.parametrize("size", [(16, 24), (3, 3), (2, 24)])
def test_a_transforms_array_is_read_with_its_channels_last(data, size):
    plain, arrays = (
        sk.compute_stats(data / "shards", transform=[v2.Resize(size), *last], num_workers=0)
        for last in ([], [np.array])
    )
    assert results(arrays) == results(plain) and len(arrays.mean) == 3


def test_real_folders_are_read_upright_and_sixteen_bits_in_full(shared, tmp_path):
    paths = sorted(shared.glob("awkward/orientation/*"))
    upright = [v2.functional.pil_to_tensor(ImageOps.exif_transpose(Image.open(path))) for path in paths]
    crop = v2.CenterCrop((40, 300))
    check(sk.compute_stats(shared / "awkward/orientation", transform=crop, num_workers=0), map(crop, upright))
    shutil.copy(shared / "awkward/tiff/16bit.cropped.tif", tmp_path)
    values = np.asarray(Image.open(tmp_path / "16bit.cropped.tif"))
    check(sk.compute_stats(tmp_path, mode="I;16", num_workers=0), [values[None]], scale=65535)


@pytest.mark.parametrize("floats", [False, True])
def test_an_executor_gives_the_same_bits(data, floats):
    steps = [v2.RandomResizedCrop(12), v2.ToDtype(torch.float32, scale=True), *[v2.GaussianNoise()] * floats]
    alone = sk.compute_stats(data / "shards", transform=v2.Compose(steps), num_workers=0)
    with ThreadPoolExecutor(3) as executor:
        assert results(
            sk.compute_stats(data / "shards", transform=v2.Compose(steps), executor=executor)
        ) == results(alone)


def test_dask_gives_the_same_bits_when_a_worker_is_killed(data, tmp_path, capsys):
    from distributed import Client, LocalCluster

    def die_once(image, flag=tmp_path / "died"):
        import os

        try:
            flag.mkdir()
        except FileExistsError:
            return image
        os._exit(1)

    alone = sk.compute_stats(data / "shards", num_workers=0)
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        assert results(sk.compute_stats(data / "shards", transform=die_once, executor=client)) == results(
            alone
        )
        assert main(["stats", str(data / "shards"), "--dask", cluster.scheduler_address, "--json"]) == 0
    assert (tmp_path / "died").exists() and json.loads(capsys.readouterr().out)["std"] == alone.std


def test_the_command_prints_a_line_to_paste(data, capsys):
    assert main(["stats", str(data / "shards"), "--resize", "16x16", "--device", "cpu"]) == 0
    text = capsys.readouterr().out
    pasted = eval(text.splitlines()[-1], {"Normalize": v2.Normalize})
    stats = sk.compute_stats(data / "shards", transform=v2.Resize((16, 16)), num_workers=0)
    assert [*pasted.mean, *pasted.std] == pytest.approx(stats.mean + stats.std, abs=5e-5)
    assert "mean of per-image stds" in text


@pytest.mark.parametrize("place", ["shards", "images"])
def test_a_limit_gives_standard_errors_that_cover_the_truth(data, capsys, place):
    assert main(["stats", str(data / place), "--limit", "40", "--json"]) == 0
    part, whole = json.loads(capsys.readouterr().out), sk.compute_stats(data / place, num_workers=0)
    assert part["count"] == 40
    for name in ("mean", "std"):
        gaps = np.abs(np.subtract(part[name], getattr(whole, name))) / part[f"{name}_error"]
        assert 0.05 < gaps.max() < 4


def test_a_limit_is_a_fair_sample_of_a_tar_that_is_sorted_by_class(tmp_path, capsys):
    members = []
    for number in range(400):
        Image.new("RGB", (4, 4), "white" if number < 200 else "black").save(file := io.BytesIO(), "PNG")
        members.append((f"{number}.png", file.getvalue()))
    assert main(["stats", str(pack(tmp_path / "a.tar", members)), "--limit", "50", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["count"] == 50 and abs(found["mean"][0] - 0.5) < 3 * found["mean_error"][0] < 0.25


def test_masks_are_never_counted_with_the_images(tmp_path):
    for name in ("images/0.jpg", "face_masks/1.jpg", "masks/0.png"):
        (tmp_path / name).parent.mkdir()
        Image.new("RGB", (4, 4)).save(tmp_path / name)
        if name.endswith("1.jpg"):
            assert sk.compute_stats(tmp_path, num_workers=0).count == 2
    with pytest.raises(sk.ShardkitError, match=r"masks/0\.png.*Give the folder of images"):
        sk.compute_stats(tmp_path, num_workers=0)
    assert sk.compute_stats([tmp_path / "images", tmp_path / "masks"], num_workers=0).count == 2


def test_bad_folders_are_explained(tmp_path, capsys):
    for place, message in ((tmp_path / "absent", "does not exist"), (tmp_path, "empty")):
        assert main(["stats", str(place)]) == 1 and message in capsys.readouterr().err
    (tmp_path / "good.jpg").write_bytes(jpeg(0, 40, 40))
    (tmp_path / "cut.jpg").write_bytes(jpeg(1, 40, 40)[:-200])
    assert main(["stats", str(tmp_path)]) == 1
    error = capsys.readouterr().err
    assert "cut.jpg" in error and "--on-error skip" in error and "verify" not in error
    assert main(["stats", str(tmp_path), "--on-error", "skip", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["count"] == 1
