import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardkit.errors import DamageError, OptionError, ShardkitWarning, warn_once
from shardkit.storage import cancel, lock
from tests.shards.tars import everything, flip, labelled, open_catalog, pack, read_block, write


@pytest.fixture
def data(tmp_path):
    warn_once.cache_clear()
    return write(tmp_path / "data")


def entries(cache):
    return {path: path.stat().st_size for path in sorted(cache.glob("*/*/*"))}


def test_later_epochs_make_no_request(data, tmp_path, s3_server, bucket, proxy):
    pack(data / "tars/a.tar", [*labelled([0]), (".gap", b"between samples"), *labelled([1])])
    for place in ("", "/tars"):
        catalog = open_catalog(s3_server.upload(data, bucket) + place, cache=tmp_path / "cache")
        first = everything(catalog)
        proxy.requests.clear()
        assert everything(catalog) == first == everything(open_catalog(f"{data}{place}"))
        assert not proxy.requests


def test_it_is_keyed_by_content(data, tmp_path):
    expected = everything(open_catalog(data, cache=tmp_path / "cache"))
    moved = shutil.copytree(data, tmp_path / "moved", ignore=shutil.ignore_patterns("*.tar"))
    assert everything(open_catalog(moved, cache=tmp_path / "cache")) == expected
    write(data, range(100, 140))
    assert (
        everything(open_catalog(data, cache=tmp_path / "cache")) == everything(open_catalog(data)) != expected
    )


def test_some_of_a_block_is_served_cold_and_warm(data, tmp_path):
    members, part = np.array([1, 2, 5]), open_catalog(data, cache=tmp_path / "cache").parts[0]
    expected = [(bytes(x), sum_) for x, sum_ in read_block(open_catalog(data).parts[0], 1, members)]
    assert [(bytes(x), sum_) for x, sum_ in read_block(part, 1, members)] == expected
    (data / "shard-000001.tar").unlink()
    assert [(bytes(x), sum_) for x, sum_ in read_block(part, 1, members)] == expected


def test_jobs_together_fill_it_to_the_limit_and_delete_nothing(data, tmp_path):
    cache, expected = tmp_path / "cache", everything(open_catalog(data))
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda _: everything(open_catalog(data, cache=cache, cache_size="100kB")), range(4))
        assert list(found) == [expected] * 4
    held = entries(cache)
    assert 60_000 < sum(held.values()) <= 100_000
    everything(open_catalog(write(tmp_path / "other", range(50, 90)), cache=cache, cache_size=50_000))
    assert entries(cache) == held
    for path in held:
        path.unlink()
    everything(open_catalog(data, cache=cache, cache_size="100kB"))
    assert sum(entries(cache).values()) > 60_000


@pytest.mark.filterwarnings("ignore:The cache")
@pytest.mark.parametrize("members", [None, np.array([1, 3])])
@pytest.mark.parametrize("harm", ["seal", "rows", "body", "truncated", "killed", "swapped"])
def test_a_damaged_entry_is_never_served_and_is_mended(data, tmp_path, harm, members):
    part = open_catalog(data, cache=tmp_path / "cache").parts[0]
    expected = [bytes(x) for x, _ in read_block(part, 0, members)]
    read_block(part, 1)
    entry, other = entries(tmp_path / "cache")
    sound = entry.read_bytes()
    if at := {"seal": 1, "rows": 40, "body": sound.index(expected[1]) + 700}.get(harm):
        flip(entry, at)
    else:
        entry.write_bytes(
            {"truncated": sound[:5000], "killed": bytes(len(sound))}.get(harm) or other.read_bytes()
        )
    assert [bytes(x) for x, _ in read_block(part, 0, members)] == expected
    assert entry.read_bytes() == sound


def test_damage_in_the_source_is_not_kept(data, tmp_path):
    flip(data / "shard-000000.tar", 700)
    with pytest.raises(DamageError):
        everything(open_catalog(data, cache=tmp_path / "cache"))
    flip(data / "shard-000000.tar", 700)
    assert "0" not in [path.name for path in entries(tmp_path / "cache")]
    assert len(everything(open_catalog(data, cache=tmp_path / "cache"))) == 40


def test_a_cache_that_cannot_be_written_warns_and_reading_goes_on(data, tmp_path):
    catalog = open_catalog(data, cache=tmp_path / "cache")
    (tmp_path / "cache/shardkit-blocks/used").mkdir()
    with pytest.warns(ShardkitWarning, match="Cannot add to the cache"):
        assert everything(catalog) == everything(open_catalog(data))


def test_bad_options_are_refused(data, tmp_path):
    cases = [{"cache_size": 1}, {"cache": "s3://bucket"}, {"cache": True}, {"cache": data / "shardkit.json"}]
    for options in cases + [{"cache": tmp_path, "cache_size": size} for size in ("much", 0, -1, True)]:
        with pytest.raises(OptionError, match="cache"):
            open_catalog(data, **options)


def test_a_suspended_job_that_holds_the_lock_costs_one_wait(data, tmp_path, monkeypatch, clock):
    monkeypatch.setattr(lock, "time", clock)
    catalog, expected = open_catalog(data, cache=tmp_path / "cache"), everything(open_catalog(data))
    with (
        lock.locked(tmp_path / "cache/shardkit-blocks/used.lock"),
        pytest.warns(ShardkitWarning, match="suspended"),
    ):
        assert everything(catalog) == expected
    assert 5 <= clock.now < 6 and not entries(tmp_path / "cache")
    assert everything(catalog) == expected
    assert len(entries(tmp_path / "cache")) == len(catalog.counts) > 1


def test_a_wait_for_the_lock_that_is_cancelled_does_not_end_the_caching(data, tmp_path):
    catalog, stop = open_catalog(data, cache=tmp_path / "cache"), threading.Event()
    stop.set()
    with (
        lock.locked(tmp_path / "cache/shardkit-blocks/used.lock"),
        cancel.scope(stop),
        pytest.raises(cancel.CancelledError),
    ):
        everything(catalog)
    everything(catalog)
    assert len(entries(tmp_path / "cache")) == len(catalog.counts)


def test_a_suspended_job_that_is_indexing_a_tar_is_not_waited_for_without_end(tmp_path, monkeypatch, clock):
    monkeypatch.setattr(lock, "time", clock)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected = everything(open_catalog(tar := pack(tmp_path / "a.tar", labelled(range(3)))))
    (held,) = tmp_path.rglob("*.lock")
    held.with_suffix("").unlink()
    with lock.locked(held):
        assert everything(open_catalog(tar)) == expected
    assert 60 <= clock.now < 61
