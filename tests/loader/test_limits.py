"""The system's limits give a working loader or a clear error, and no wait lasts for ever."""

import contextlib
import errno
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from PIL import Image
from torchvision.transforms import v2

import shardkit as sk
from shardkit.loader.reader import Reader
from shardkit.processes.shared_memory import Arena
from tests.loader import in_coordinator, internals
from tests.loader.conftest import COUNT, names, same
from tests.loader.test_webloader import make
from tests.loader.workers.test_workers import eventually, holdings, linux_only
from tests.shards.tars import pack, picture


@pytest.fixture
def leaves_nothing():
    gc.collect()
    before = holdings()
    yield
    gc.collect()
    assert holdings() == before


@contextlib.contextmanager
def limited(name, value):
    import resource

    limit = getattr(resource, name)
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(limit, before)


@linux_only
def test_a_limit_on_file_size(shards, leaves_nothing):
    expected = list(make(shards))
    with limited("RLIMIT_FSIZE", 8 << 20), make(shards, num_workers=1) as loader:
        assert same(list(loader), expected)
    with limited("RLIMIT_FSIZE", 1000), pytest.raises(sk.ShardkitError, match="ulimit -f"):
        list(loader)


@linux_only
def test_a_limit_on_address_space(shards, leaves_nothing):
    expected = list(make(shards))
    with limited("RLIMIT_AS", psutil.Process().memory_info().vms + (600 << 20)):
        assert same(list(make(shards)), expected)
        with contextlib.closing(Arena()) as arena, pytest.raises(sk.ShardkitError, match="ulimit -v"):
            arena.allocate(1 << 30)


@linux_only
@pytest.mark.filterwarnings("ignore:.*goes on with")
def test_any_limit_on_descriptors(shards, leaves_nothing):
    expected, loader = list(make(shards)), make(shards, num_workers=2)
    taken = set(map(int, os.listdir("/proc/self/fd")))
    for limit in (number for number in itertools.count() if number not in taken):
        try:
            with limited("RLIMIT_NOFILE", limit), loader:
                loader.set_epoch(0)
                batches = list(loader)
            break
        except sk.ShardkitError as error:
            assert "open files" in str(error)
    assert same(batches, expected)


@linux_only
@pytest.mark.parametrize(("workers", "allowed"), [(0, 0), (0, 1), (0, 3), (1, 0), (1, 3)])
def test_a_thread_that_cannot_start_leaves_nothing(shards, monkeypatch, leaves_nothing, workers, allowed):
    loader = make(shards, num_workers=workers)
    internals.patch_everywhere(monkeypatch, in_coordinator.few_threads, allowed)
    before = holdings()
    with pytest.raises(sk.ShardkitError, match="ulimit -u"):
        list(loader)
    assert holdings()[:3] == before[:3]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_limit_on_processes(shards, monkeypatch, start_method, method):
    def refusing(start):
        def call(*args, **options):
            if not room:
                raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            return room.pop() and start(*args, **options)

        return call

    start_method(method)
    room = [1, 1]
    monkeypatch.setattr(subprocess, "Popen", refusing(subprocess.Popen))
    monkeypatch.setattr(os, "fork", refusing(getattr(os, "fork", None)), raising=False)
    with make(shards, num_workers=3) as loader, pytest.warns(match="ulimit -u.*goes on with 1 worker"):
        assert same(list(loader), list(make(shards)))
    room = [1]
    for what in "a worker", "the loader":
        with pytest.raises(sk.ShardkitError, match=f"Cannot start {what}.*ulimit -u"):
            list(loader)


@linux_only
def test_workers_leave_the_coordinator_descriptors_to_read_with(shards, leaves_nothing):
    expected, taken = list(make(shards)), set(map(int, os.listdir("/proc/self/fd")))
    limit = [number for number in range(len(taken) + 30) if number not in taken][26]
    with limited("RLIMIT_NOFILE", limit), make(shards, num_workers=50) as loader:
        with pytest.warns(match=r"ulimit -n.*goes on with \d+ workers"):
            assert same(list(loader), expected)
        for spare in [os.dup(0) for _ in range(8)]:
            os.close(spare)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_the_coordinator_starts_does_not_hold_it_up(shards, monkeypatch):
    children, fork_exec = [], subprocess._fork_exec

    def fork():
        if not (child := os.fork()):
            time.sleep(600)
            os._exit(0)
        children.append(child)

    def beside_a_fork(*args):
        if forker.ident is None:
            forker.start()
            forker.join(0.3)  # Here Popen's pipe is open.
        return fork_exec(*args)

    forker = threading.Thread(target=fork)
    monkeypatch.setattr(subprocess, "_fork_exec", beside_a_fork)
    try:
        with make(shards, num_workers=1, timeout=60) as loader:
            assert len(list(loader)) == len(loader)
    finally:
        forker.join()
        os.kill(children[0], signal.SIGKILL)
        os.waitpid(children[0], 0)


def test_timeout_covers_a_wait_for_another_threads_transform(shards, monkeypatch):
    entered, released, errors = threading.Event(), threading.Event(), []

    def stuck(sample):
        entered.set()
        released.wait()
        return sample

    def take():
        with pytest.raises(sk.ShardkitError, match="closed") as caught:
            next(iter(loader))
        errors.append(caught.type)

    loader = make(shards, sample_transform=stuck, timeout=0.2)
    (thread := threading.Thread(target=take, daemon=True)).start()
    entered.wait()
    for other in (loader, make(shards, sample_transform=dict, timeout=0.2)):
        with pytest.raises(sk.ShardkitError, match="waiting for another thread"):
            next(iter(other))
    monkeypatch.setattr("shardkit.loader.prefetch._CLOSE_SECONDS", 0.1)
    loader.close()
    released.set()
    thread.join()
    assert errors


@pytest.mark.parametrize(
    ("option", "workers"),
    [
        ("augment", 0),
        ("augment", 1),
        ("batch_transform", 0),
        ("transform", 0),
        ("transform", 1),
        ("sample_transform", 0),
    ],
)
def test_a_stop_iteration_from_a_users_function_is_an_error(shards, option, workers):
    left = iter(range(3))

    def stopping(value):
        next(left)
        return value

    options = {option: [v2.CenterCrop(8), stopping] if option == "transform" else stopping}
    with pytest.raises((sk.ShardkitError, RuntimeError), match="StopIteration"):
        list(make(shards, num_workers=workers, **options))


def test_a_stop_iteration_cuts_no_statistics_and_no_write_short(shards, dest):
    def stopping(value):
        return next(left) and value

    class Stopping:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return stopping(samples[index])

    samples = [{"image": np.zeros((8, 8, 3), np.uint8)}] * 5
    for run in (
        lambda: sk.compute_stats(shards, transform=stopping, num_workers=0),
        lambda: sk.write(map(stopping, samples), dest),
        lambda: sk.write((stopping(sample) for sample in samples), dest),
        lambda: sk.write(map(dict, filter(stopping, samples)), dest),
        lambda: sk.write(Stopping(), dest),
    ):
        left = iter([1] * 3)
        with pytest.raises((sk.ShardkitError, RuntimeError), match="StopIteration"):
            run()
    assert sk.write(map(dict, samples), dest).samples == 5


def test_dropping_a_batch_runs_no_python_that_could_swallow_ctrl_c(shards):
    with make(shards) as loader:
        batch, calls = next(iter(loader)), []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
        del batch
        sys.setprofile(None)
    assert calls == []


@linux_only
def test_ctrl_c_while_a_dropped_loader_closes_is_not_lost(shards, monkeypatch, leaves_nothing):
    loader, close = make(shards), Reader.close
    monkeypatch.setattr(Reader, "close", lambda reader: close(reader) or signal.raise_signal(signal.SIGINT))
    list(loader)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            del loader
            eventually(lambda: False)
    finally:
        signal.signal(signal.SIGINT, handler)


def test_a_mask_past_pillows_own_limit_is_read_back(dest, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    side = np.arange(30 * 30).reshape(30, 30).astype(np.uint8)
    sk.write([{"image": side, "mask": side}], dest)
    (batch,) = sk.WebLoader(dest, mode="L", num_workers=0)
    assert np.array_equal(batch["mask"][0], side) and np.array_equal(sk.Dataset(dest)[0]["mask"], side)
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.filterwarnings("ignore:Skipped")
def test_skip_passes_over_a_sample_however_its_parser_fails(shards, monkeypatch):
    from shardkit.shards.format.record import NativeLayout

    parse = NativeLayout.parse

    def failing(*given):
        record = parse(*given)
        return [record][record.values["filename"] == "b/07.jpg"]

    monkeypatch.setattr(NativeLayout, "parse", failing)
    with pytest.raises(sk.ShardkitError, match=r"b/07\.jpg.*IndexError"):
        list(make(shards))
    assert sum(len(batch["label"]) for batch in make(shards, on_error="skip")) == COUNT - 1


@pytest.mark.filterwarnings("ignore:.*[Ss]kipped")
@pytest.mark.parametrize("what", ["scans", "EXIF segments"])
def test_a_jpeg_that_would_take_quadratic_time_is_refused_by_write_and_the_loader(tmp_path, dest, what):
    good = picture(0, progressive=True)
    last_scan, exif = good[good.rindex(b"\xff\xda") : -2], b"\xff\xe1\0\x0aExif\0\0II"
    bad = good[:-2] + last_scan * 1000 + good[-2:] if what == "scans" else good[:2] + exif * 101 + good[2:]
    with pytest.raises(sk.ShardkitError, match=what):
        sk.write([{"image": good}, {"image": bad}], dest, on_error="raise")
    pack(tar := tmp_path / "other.tar", [("a.jpg", good), ("b.jpg", bad)])
    with pytest.raises(sk.ShardkitError, match=what):
        list(sk.WebLoader(tar, num_workers=0))
    assert names(sk.WebLoader(tar, num_workers=0, on_error="skip")) == ["a.jpg"]
