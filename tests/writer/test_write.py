import os
import subprocess
import sys
import tarfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xxhash

import shardkit as sk
from shardkit.errors import ShardkitWarning
from shardkit.shards.format.index import SAMPLE_ROW
from tests.writer.samples import by_name, contents, encoded, make_photos, manifest, picture, stored


def test_real_photos_are_stored_byte_for_byte_with_image_folders_labels(shared, dest):
    from torchvision.datasets import ImageFolder

    summary = sk.write(shared / "photos", dest, shard_size="5MB")
    folder, samples = ImageFolder(shared / "photos"), by_name(dest)
    assert summary.samples == len(samples) == len(folder)
    assert manifest(dest)["classes"] == folder.classes
    assert manifest(dest)["class_counts"] == np.bincount(folder.targets).tolist()
    same = 0
    for path, label in folder.samples:
        sample = samples[os.path.relpath(path, folder.root).replace(os.sep, "/")]
        assert int(sample["cls"]) == label
        with open(path, "rb") as file:
            same += file.read() in sample.values()
    assert same == len(folder) - summary.counts["encoded"] > 0.95 * len(folder)
    assert summary.counts["indexed"] == sum(bool(sample["seek"]) for sample in samples.values())


def test_the_bytes_do_not_depend_on_who_does_the_work(photos, tmp_path):
    with ThreadPoolExecutor(3) as executor:
        ways = [{"workers": 0}, {"workers": 1}, {"workers": 5}, {"executor": executor}]
        for number, way in enumerate(ways):
            sk.write(photos, tmp_path / str(number), shard_size="20kB", resize=40, **way)
        assert executor.submit(int).result() == 0  # It is still the caller's to use.
    first, *others = (contents(tmp_path / str(number)) for number in range(len(ways)))
    assert len(first) > 8
    assert all(other == first for other in others)


def test_the_seed_shuffles_the_classes_together(photos, tmp_path):
    orders = []
    for seed in (0, 1):
        sk.write(photos, tmp_path / str(seed), seed=seed)
        orders.append([sample["filename"] for sample in stored(tmp_path / str(seed))])
    assert sorted(orders[0]) == sorted(orders[1])
    assert sorted(orders[0]) != orders[0] != orders[1]


def test_shards_are_plain_ustar_and_their_indexes_cover_them(photos, dest):
    sk.write(photos, dest, shard_size=20_000)
    assert [sample["key"] for sample in stored(dest)] == [f"{number:09d}" for number in range(24)]
    for shard in manifest(dest)["shardlist"]:
        data = (dest / shard["url"]).read_bytes()
        assert len(data) == shard["filesize"] <= 20_000
        with tarfile.open(dest / shard["url"]) as tar:
            members = tar.getmembers()
        assert all(m.offset_data == m.offset + 512 and m.isfile() and m.mtime == 0 for m in members)
        assert [m.name.split(".")[1] for m in members] == ["jpg", "cls", "mp", "seek"] * shard["nsamples"]
        rows = np.fromfile((dest / shard["url"]).with_suffix(".index"), SAMPLE_ROW).tolist()
        assert [offset for offset, _, _ in rows] == [member.offset for member in members[::4]]
        assert sum(length for _, length, _ in rows) == len(data) - 1024
        assert all(xxhash.xxh3_64_intdigest(data[at : at + length]) == check for at, length, check in rows)


def test_a_sample_larger_than_a_shard_gets_one_of_its_own(photos, dest):
    assert sk.write(photos, dest, shard_size=1).shards == 24


@pytest.mark.parametrize(
    "options",
    [
        {"resize": 0},
        {"resize": 2.5},
        {"resize": True},
        {"resize": (1, 2, 3)},
        {"resize": (10**6, 10**6)},
        {"encoding": "jpg"},
        {"quality": 101},
        {"quality": 80, "encoding": "png"},
        {"shard_size": "big"},
        {"shard_size": -1},
        {"on_error": "ignore"},
        {"workers": -1},
        {"executor": 4},
        {"seed": "x"},
    ],
    ids=str,
)
def test_a_bad_option_is_named_and_nothing_is_made(photos, dest, options):
    with pytest.raises(sk.ShardkitError, match=next(iter(options))):
        sk.write(photos, dest, **options)
    assert not dest.exists()


@pytest.mark.parametrize("name", ["missing", "empty"])
def test_a_source_with_no_images_is_named(tmp_path, dest, name):
    (tmp_path / "empty").mkdir()
    with pytest.raises(sk.ShardkitError, match=name):
        sk.write(tmp_path / name, dest)
    assert not dest.exists()


_WHOLE = encoded(picture(0, 200, 200))
_PNG = encoded(picture(0), "PNG", orientation=1)
BAD_IMAGES = {
    "truncated": _WHOLE[:-300],
    "truncated and closed again": _WHOLE[:-300] + b"\xff\xd9",
    "truncated progressive": encoded(picture(0, 200, 200), progressive=True)[:-300],
    "truncated png": _PNG[:-300],
    "corrupt png": _PNG[:500] + bytes(200) + _PNG[700:],
    "truncated webp": encoded(picture(0), "WEBP")[:-50],
    "header alone": _WHOLE[:200],
    "empty": b"",
    "text": b"<html>404</html>",
}


@pytest.mark.parametrize("fault", BAD_IMAGES)
def test_a_bad_image_is_named_and_leaves_nothing(photos, dest, fault):
    (photos / "dog" / "bad.jpg").write_bytes(BAD_IMAGES[fault])
    with pytest.raises(sk.ShardkitError, match=r"(?s)bad\.jpg.*--on-error skip"):
        sk.write(photos, dest)
    assert not dest.exists()


def test_skip_writes_the_rest_and_lists_what_it_left(photos, dest):
    for fault, data in BAD_IMAGES.items():
        (photos / "dog" / f"{fault}.jpg").write_bytes(data)
    with pytest.warns(ShardkitWarning, match="Skipped 9"):
        summary = sk.write(photos, dest, on_error="skip", shard_size="20kB")
    assert sorted(os.path.basename(p.where) for p in summary.skipped) == sorted(
        f"{f}.jpg" for f in BAD_IMAGES
    )
    assert [sample["key"] for sample in stored(dest)] == [f"{number:09d}" for number in range(24)]
    assert manifest(dest)["class_counts"] == [8, 8, 8]


def test_skipping_everything_is_an_error(dest):
    with pytest.raises(sk.ShardkitError, match="No sample could be written"):
        sk.write([{"image": b"nothing"}], dest, on_error="skip")
    assert not dest.exists()


def test_any_file_name_survives_and_prints_harmlessly(tmp_path, dest):
    names = ["a.b.c d.jpg", "猫 🐈.jpg", "x" * 200 + ".jpg"]
    (tmp_path / "flat").mkdir()
    for name in names:
        (tmp_path / "flat" / name).write_bytes(_WHOLE)
    (tmp_path / "flat" / "\x1b[2Jbad.jpg").write_bytes(b"?")
    with pytest.warns(ShardkitWarning):
        summary = sk.write(tmp_path / "flat", dest, on_error="skip")
    assert sorted(by_name(dest)) == sorted(names)
    assert "\\x1b[2Jbad.jpg" in str(summary)
    assert "\x1b" not in str(summary)


def test_splits_get_a_folder_each_and_one_class_list(tmp_path, dest):
    make_photos(tmp_path / "data" / "train", 9)
    make_photos(tmp_path / "data" / "val", 2, classes=("dog",))
    assert sk.write(tmp_path / "data", dest).splits == {"train": 9, "val": 2}
    assert manifest(dest / "train")["classes"] == manifest(dest / "val")["classes"] == ["cat", "dog", "émeu"]
    assert manifest(dest / "val")["class_counts"] == [0, 2, 0]


def test_memory_does_not_grow_with_the_bytes_written(dest):
    noise = np.random.default_rng(0).integers(0, 256, (300, 300, 3), dtype=np.uint8)
    rows = ({"image": noise, "features": np.full(20_000, number)} for number in range(200))
    tracemalloc.start()
    try:
        summary = sk.write(rows, dest, encoding="raw", workers=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < summary.bytes / 3


def test_a_script_needs_no_main_guard_and_loads_no_torch(photos, dest, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, shardkit\nshardkit.write(*sys.argv[1:], workers=2)\nprint('torch' in sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, script, photos, dest], capture_output=True, text=True, check=True
    )
    assert result.stdout == "False\n"
    assert len(stored(dest)) == 24
