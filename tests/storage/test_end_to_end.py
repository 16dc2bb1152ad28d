"""The loader and the statistics, over object stores, the cache and foreign tars."""

import io
import itertools
import json
import pickle
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

import shardkit as sk
from shardkit.cli import main
from shardkit.storage import cancel
from shardkit.storage.remote import retry
from tests.shards.tars import flip, labelled, pack, picture, write
from tools.servers.s3_server import KEY, SECRET

CROP = v2.Compose([v2.RandomResizedCrop(16), v2.RandomHorizontalFlip()])


@pytest.fixture
def local(tmp_path):
    return write(tmp_path / "data", range(120))


@pytest.fixture
def remote(local, s3_server, bucket):
    return s3_server.upload(local, f"{bucket}/data")


def loader(data, **options):
    return sk.WebLoader(
        data, 16, **{"seed": 0, "shuffle": True, "transform": CROP, "num_workers": 0} | options
    )


def plain(batches):
    return [(x["filename"], x["label"].tolist(), x["image"].contiguous().numpy().tobytes()) for x in batches]


def epochs(data, count=2, **options):
    with loader(data, **options) as batches:
        return [plain(batches) for _ in range(count)]


def shards_asked_for(proxy):
    return [request for request in proxy.requests if request.path.endswith(".tar")]


def test_batches_from_s3_are_the_local_ones_through_every_fault(local, remote, proxy, monkeypatch):
    monkeypatch.setattr(retry, "STALL_SECONDS", 1.0)
    left = proxy.fail(*["503", "reset", None, "short", "stall"] * 3, when=lambda r: "shard-" in r.path)
    assert epochs(remote) == epochs(local)
    assert not left


def test_an_outage_in_the_middle_of_an_epoch_loses_nothing(local, remote, proxy, clock, monkeypatch):
    def sleep(seconds):
        with turn:
            clock.now += seconds
            if clock.now - seconds <= 30 < clock.now:
                proxy.start()

    turn = threading.Lock()
    monkeypatch.setattr(cancel, "sleep", sleep)
    with loader(remote) as batches:
        proxy.stop()
        assert [plain(batches)] == epochs(local, 1) and clock.now > 30


def test_a_refusal_is_never_skipped(remote, proxy, short_clock):
    with loader(remote, on_error="skip") as batches, pytest.raises(sk.ShardkitError, match="denied"):
        proxy.fault = lambda request: (403, {}, b"")
        list(batches)


def test_close_ends_reads_that_are_retrying(remote, proxy):
    with loader(remote, timeout=0.5) as batches, pytest.raises(sk.ShardkitError):
        proxy.fault = lambda request: "503"
        next(iter(batches))
    for _ in range(100):  # Far short of the retries' own patience.
        if not (readers := [x for x in threading.enumerate() if x.name == "shardkit-read"]):
            break
        time.sleep(0.1)
    assert not readers


def test_with_a_cache_each_block_is_fetched_once(local, remote, proxy, tmp_path):
    assert epochs(remote, cache=tmp_path / "cache", cache_size="1GB") == epochs(local)
    proxy.requests.clear()
    for rank in range(2):
        seat = {"rank": rank, "world_size": 2, "seed": 5}
        assert epochs(remote, cache=tmp_path / "cache", **seat) == epochs(local, **seat)
    assert not shards_asked_for(proxy)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_dataset_replaced_mid_run_is_an_error_and_never_a_mix(local, remote, s3_server, on_error):
    names = []
    with loader(remote, on_error=on_error) as batches:
        list(batches)
        s3_server.upload(write(local, range(1000, 1120)), remote)
        with pytest.raises(sk.ShardkitError, match="replaced"):
            for batch in itertools.chain(batches, batches, batches, batches):
                names += batch["filename"]
    assert all(int(name[:-4]) < 120 for name in names)


def test_no_secret_reaches_a_fresh_worker_or_the_state(local, remote, monkeypatch, spawning):
    options = {"access_key_id": KEY, "secret_access_key": SECRET}
    monkeypatch.setenv("AWS_SESSION_TOKEN", "")

    def look_for_secrets(sample):
        import gc
        import os

        held = [x for holder in gc.get_objects() if type(holder) is dict for x in holder.values()]
        # Spelled backwards, so that this function does not bring the secret along.
        texts = [x for x in (*held, *os.environ.values()) if type(x) is str and len(x) == 26]
        return sample | {"leaked": any(x[::-1] == "9876543210-terces-kcabpool" for x in texts)}

    assert look_for_secrets({})["leaked"]
    hooked = {"sample_transform": look_for_secrets, "num_workers": 1, "storage_options": options}
    with sk.WebLoader(remote, 1, **hooked) as batches:
        assert not next(iter(batches))["leaked"][0]
        commands = [child.cmdline() for child in psutil.Process().children()]
        assert SECRET not in f"{json.dumps(batches.state_dict())} {batches} {commands}"


@pytest.mark.parametrize("keys", ["options", "environment"])
def test_the_coordinator_gets_the_keys_and_the_region(local, remote, proxy, monkeypatch, keys):
    moved = 301, {"x-amz-bucket-region": "eu-north-1"}, b""
    proxy.fault = lambda r: None if "/eu-north-1/" in r.headers.get("authorization", "") else moved
    options = {}
    if keys == "options":
        options = {"access_key_id": KEY, "secret_access_key": SECRET}
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-right-one")
    with loader(remote, num_workers=2, storage_options=options) as batches:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "of-another-login")
        proxy.requests.clear()
        assert [plain(batches)] == epochs(local, 1)  # This process's own client is live at the forks.
        assert all("/eu-north-1/" in request.headers["authorization"] for request in proxy.requests)
        assert SECRET.encode() not in pickle.dumps(batches)


def test_workers_read_through_faults_and_a_cache(local, remote, proxy, tmp_path):
    left = proxy.fail("503", "reset", None, "short", when=lambda r: "shard-" in r.path)
    assert epochs(remote, cache=tmp_path / "cache", num_workers=1) == epochs(local) and not left
    proxy.requests.clear()
    assert epochs(remote, cache=tmp_path / "cache", num_workers=1) == epochs(local)
    assert not shards_asked_for(proxy)


def test_state_saved_on_a_disk_resumes_from_s3(local, remote):
    with loader(local) as first, loader(remote) as second:
        batches = iter(first)
        for _ in range(3):
            next(batches)
        second.load_state_dict(first.state_dict())
        assert plain(second) == plain(batches)


def test_statistics_from_s3_are_the_local_ones(local, remote, capsys):
    assert main(["stats", str(local), "--json"]) == 0
    expected = json.loads(capsys.readouterr().out)
    assert main(["stats", remote, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [found[key] for key in ("count", "mean", "std")] == [120, expected["mean"], expected["std"]]


def test_a_limit_fetches_only_the_blocks_that_it_uses(local, remote, proxy):
    assert sk.compute_stats(remote, limit=2).count == 2
    sizes = [path.stat().st_size for path in local.glob("*.tar")]
    assert sum(request.sent for request in shards_asked_for(proxy)) <= max(sizes) < sum(sizes) / 8


def test_foreign_tars_give_each_sample_once_on_any_rank_and_from_s3(tmp_path, s3_server, bucket):
    for n in range(3):
        pack(tmp_path / f"t-{n}.tar", labelled(range(20 * n, 20 * n + 17)))
    url, names = s3_server.upload(tmp_path, bucket), []
    for rank in range(2):
        found = epochs(f"{tmp_path}/t-{{0..2}}.tar", 1, rank=rank, world_size=2)
        assert found == epochs(f"{url}/*.tar", 1, rank=rank, world_size=2)
        assert len(found[0]) == 2
        names += [(name, label) for batch in found[0] for name, label in zip(*batch[:2])]
    assert sorted(names) == sorted((f"{n}.jpg", n % 3) for n in range(60) if n % 20 < 17)


def test_foreign_members_reach_the_batch_and_exif_is_applied_before_the_crop(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    jpeg = picture(0, exif=exif)
    np.save(array := io.BytesIO(), np.arange(3))
    members = [("0.jpg", jpeg), ("0.txt", b"hi"), ("0.json", b'{"a": 1}'), ("0.npy", array.getvalue())]
    path = pack(tmp_path / "a.tar", [*members, ("1.png", picture(1, "PNG"))])
    (batch,) = sk.WebLoader(path, 2, transform=v2.CenterCrop((20, 10)), num_workers=0)
    upright = v2.functional.pil_to_tensor(ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg))))
    assert torch.equal(batch["image"][0], v2.CenterCrop((20, 10))(upright))
    assert (batch["text"], batch["json"]) == (["hi", None], [{"a": 1}, None])
    assert (batch["npy"][0].tolist(), batch["npy"][1]) == ([0, 1, 2], None)


def test_a_foreign_tar_damaged_since_it_was_indexed_is_noticed(tmp_path, monkeypatch):
    path = pack(tmp_path / "a.tar", labelled(range(60)))
    assert main(["index", str(path)]) == 0
    flip(path, path.read_bytes().index(picture(30)) + 800)
    with pytest.raises(sk.ShardkitError, match=r"a\.tar.*key 30"):
        epochs(path, 1)
