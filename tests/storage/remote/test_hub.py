"""hf:// against a stand-in on loopback. No test here sees the real Hub or the user's own token."""

import json
import os
import pickle
import sys
import time
import traceback
import types

import pytest
from huggingface_hub import HfApi, constants

import shardkit as sk
from shardkit.errors import DamageError
from shardkit.storage import open_folder
from shardkit.storage.parallel import in_parallel
from tests.shards.tars import everything, labelled, open_catalog, pack, write
from tools.servers.hub_server import Hub
from tools.servers.s3_server import free_port

URL, TOKEN = "hf://datasets/lab/birds", "hf_loopback_token_0123456789"
TARS = ["a.tar", "train/t-0.tar", "train/t-1.tar", "train/t-2.tar", "val/é #1+.tar"]


@pytest.fixture
def repository(tmp_path):
    for number, name in enumerate(TARS):
        pack(tmp_path / "repository" / name, labelled(range(4 * number, 4 * number + 4)))
    write(tmp_path / "repository/shards")
    return tmp_path / "repository"


@pytest.fixture
def hub(repository, tmp_path, monkeypatch, clock):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    with Hub("lab/birds", TOKEN) as running:
        running.push(repository)
        monkeypatch.setenv("HF_ENDPOINT", running.site.endpoint)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        # huggingface_hub read the variables when it was imported.
        for name, value in {
            "ENDPOINT": running.site.endpoint,
            "HF_TOKEN_PATH": str(tmp_path / "home/token"),
            "HF_STORED_TOKENS_PATH": str(tmp_path / "home/stored_tokens"),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield running


def samples(data, **options):
    return everything(open_catalog(data, storage_options=options))


def resolved(hub):
    return [request.path.split("/", 6)[6] for request in hub.site.requests if "/resolve/" in request.path]


def test_huggingface_hub_lists_the_same_files(hub):
    hub.page_size = 2
    listed = HfApi(hub.site.endpoint).list_repo_files("lab/birds", repo_type="dataset")
    assert sorted(listed) == sorted(entry.name for entry in open_folder(URL).entries(recursive=True))
    assert set(TARS) < set(listed)


@pytest.mark.parametrize(
    "path",
    [
        "",
        "a.tar",
        "train",
        "train/*.tar",
        "train/t-{0,2}.tar",
        "*/t-?.tar",
        "**/t-[01].tar",
        "val/",
        "shards",
    ],
)
def test_a_path_or_pattern_gives_what_a_local_copy_gives(hub, repository, path):
    hub.page_size = 2
    assert samples(f"{URL}/{path}") == samples(f"{repository}/{path}")


def test_revisions_are_read_and_a_push_does_not_change_an_open_dataset(hub, repository):
    catalog, expected = open_catalog(f"{URL}/train"), samples(repository / "train")
    for name in ("main", "v1", "my/branch", "refs/pr/1"):
        commit = hub.push(repository / "val", name)
    for revision in (commit, "v1", "my%2Fbranch", "refs/pr/1", "refs%2Fpr%2F1"):
        assert samples(f"{URL}@{revision}/*.tar") == samples(repository / "val")
    hub.signature += 1
    assert everything(catalog) == expected


def test_each_shards_redirect_is_followed_once_and_again_when_it_expires(hub, repository):
    def read(job):
        name, start = job
        folder.read_into(name, start, piece := memoryview(bytearray(50)))
        return piece == (repository / name).read_bytes()[start : start + 50]

    folder, jobs = open_folder(URL), [(name, 700 * n) for name in TARS[:4] for n in range(16)]
    for turn in (1, 2):
        assert all(list(in_parallel(read, jobs, 16)))
        assert sorted(resolved(hub)) == sorted(TARS[:4] * turn)
        assert turn == 2 or len(hub.downloads.requests) == len(jobs)  # None was refused.
        hub.signature += 1


def test_as_a_web_server_the_hub_is_soon_asked_for_an_address_that_serves_any_range(hub):
    url = f"{hub.site.endpoint}/datasets/lab/birds/resolve/main/a.tar"
    assert [sample["filename"] for sample in sk.Dataset(url)] == [f"{n}.jpg" for n in range(4)]
    assert resolved(hub).count("a.tar") == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_opening_and_two_epochs_cost_one_request_a_shard(hub, workers):
    hub.access, options = "private", {"num_workers": workers, "storage_options": {"token": TOKEN}}
    with sk.WebLoader(f"{URL}/{{train/t-0,train/t-1,a}}.tar", 4, shuffle=True, **options) as loader:
        assert [len(list(loader)) for _ in range(2)] == [3, 3]
    assert sorted(resolved(hub)) == TARS[:3]
    assert len(hub.site.requests) == 3 + 3  # with the commit and two listings


@pytest.mark.parametrize("place", ["option", "HF_TOKEN", "file"])
def test_the_token_goes_to_the_hub_alone(hub, repository, tmp_path, monkeypatch, place):
    hub.access, options = "private", {"token": f"{TOKEN}\n"} if place == "option" else {}
    if place == "file":
        (tmp_path / "home").mkdir()
        (tmp_path / "home/token").write_text(f"{TOKEN}\n")
    if place == "HF_TOKEN":
        monkeypatch.setenv(place, f"{TOKEN}\n")
    for name in ("shards", "train"):
        assert samples(f"{URL}/{name}", **options) == samples(repository / name)
    assert hub.downloads.requests and TOKEN not in str(hub.downloads.requests)
    for refusal in ({"anonymous": True}, {"token": False}):
        with pytest.raises(sk.ShardkitError, match="private"):
            samples(URL, **options | refusal)


def test_an_expired_login_is_renewed(hub, repository, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "token").write_text("hf_expired")
    (home / "stored_tokens").write_text(
        f"[mine]\nhf_token = hf_expired\nrefresh_token = again\nexpires_at = {int(time.time()) - 5}\n"
    )
    renewed = 200, {}, json.dumps({"access_token": TOKEN, "expires_in": 10**6}).encode()
    hub.access, hub.site.respond = (
        "private",
        lambda r: renewed if r.path == "/oauth/token" else hub.respond(r),
    )
    assert samples(f"{URL}/a.tar") == samples(repository / "a.tar")
    assert "hf_expired" not in str(hub.site.requests)


def test_the_token_reaches_no_pickle_file_or_fresh_worker(hub, tmp_path, monkeypatch, spawning):
    def look_for_the_token(sample):
        import gc
        import os

        held = [x for holder in gc.get_objects() if type(holder) is dict for x in holder.values()]
        # Spelled backwards, so that this function does not bring the token along.
        texts = [x for x in (*held, *os.environ.values()) if type(x) is str and len(x) < 99]
        return sample | {"leaked": any("9876543210_nekot_kcabpool" in x[::-1] for x in texts)}

    hub.access = "gated"
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert look_for_the_token({})["leaked"]
    options = {"storage_options": {"token": TOKEN}}
    sk.write(f"{URL}/train", tmp_path / "repacked", **options)
    with sk.WebLoader(
        f"{URL}/train",
        num_workers=1,
        sample_transform=look_for_the_token,
        cache=tmp_path / "blocks",
        **options,
    ) as loader:
        assert not next(iter(loader))["leaked"][0]
        kept = [pickle.dumps(loader), f"{loader} {loader.state_dict()}".encode()]
    kept += [dataset := pickle.dumps(sk.Dataset(f"{URL}/train", **options))]
    kept += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not [data for data in kept if TOKEN.encode() in data or b"Signature=" in data]
    assert pickle.loads(dataset)[0]["filename"] == "4.jpg"


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        (f"{URL}/a.tar", {}, "gated. Accept its terms"),
        (f"{URL}s", {}, "no such dataset, or it is private"),
        (f"{URL}s", {"token": TOKEN}, "no such dataset"),
        (f"{URL}@v9", {"token": TOKEN}, "no such revision"),
        (URL, {"token": f"{TOKEN}x"}, "does not accept the token"),
        (URL, {"token": f"{TOKEN}\nx"}, "odd character"),
        (f"{URL}/b.tar", {"token": TOKEN}, "birds/b.tar does not exist"),
        (f"{URL}/test", {"token": TOKEN}, "nothing under"),
        (f"{URL}/test/*.tar", {"token": TOKEN}, "No tar or dataset matches"),
        ("hf://lab/birds", {}, "hf://datasets/OWNER/NAME"),
        ("hf://datasets/lab/b*/a.tar", {}, "Only PATH may hold wildcards"),
        ([URL, "az://container/a"], {"token": TOKEN}, "Set HF_TOKEN"),
    ],
)
def test_an_error_says_what_is_wrong_and_shows_no_token(hub, url, options, message):
    hub.access = "gated"
    with pytest.raises(sk.ShardkitError, match=message) as caught:
        samples(url, **options)
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("route", ["/revision/", "/tree/", "/resolve/"])
def test_the_rate_limit_is_waited_out_though_its_seconds_are_rounded_down(hub, repository, clock, route):
    limited = (429, {"RateLimit": '"resolvers";r=0;t=250'}, b"")
    hub.site.respond = lambda r: limited if route in r.path and clock.now < 250.9 else hub.respond(r)
    assert samples(f"{URL}/a.tar") == samples(repository / "a.tar")
    assert sum(route in request.path for request in hub.site.requests) == 2


def test_a_wait_longer_than_retry_seconds_is_an_error(hub):
    hub.site.respond = lambda request: (429, {"RateLimit": '"api";r=0;t=250'}, b"")
    with pytest.raises(sk.ShardkitError, match=r"limit.*251 s"):
        samples(URL, retry_seconds=60)


@pytest.mark.parametrize("installed", [None, types.ModuleType("huggingface_hub")], ids=["missing", "too old"])
def test_the_extra_is_named(hub, monkeypatch, installed):
    monkeypatch.delitem(sys.modules, "shardkit.storage.remote.hub", raising=False)
    monkeypatch.setitem(sys.modules, "huggingface_hub", installed)
    with pytest.raises(sk.ShardkitError, match=r"shardkit\[hub\]"):
        open_folder(URL)


def test_a_wrong_endpoint_is_named_as_the_cause(hub, monkeypatch):
    hub.site.respond = lambda request: (200, {}, b"<html>")
    with pytest.raises(sk.ShardkitError, match="not the Hub's"):
        samples(URL)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(sk.ShardkitError, match="connection was refused"):
        samples(URL)


def test_a_failing_download_host_is_not_damage_and_its_address_is_not_shown(hub):
    catalog = open_catalog(f"{URL}/train")
    hub.downloads.respond = lambda request: (404, {}, request.path.encode())
    with pytest.raises(sk.ShardkitError, match="answered 404") as caught:
        everything(catalog)
    assert not isinstance(caught.value, DamageError)
    assert "signed" not in "".join(traceback.format_exception(caught.value))


def test_the_hubs_own_switches_hold_and_it_is_not_written(hub, photos, monkeypatch):
    with pytest.raises(sk.ShardkitError, match="hf upload"):
        sk.write(photos, f"{URL}/new")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    samples(f"{URL}/a.tar")
    assert TOKEN not in str(hub.site.requests)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(sk.ShardkitError, match="HF_HUB_OFFLINE"):
        samples(URL)
