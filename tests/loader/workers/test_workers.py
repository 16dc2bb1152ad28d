"""Workers fail loudly, recover where they can, and leave nothing behind."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest
import torch
from torchvision.transforms import v2

import shardkit as sk
from shardkit.shards.format.part import NativePart
from tests.loader import internals
from tests.loader.conftest import COUNT, same
from tests.loader.test_webloader import make

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def workers_of(process=None):
    children = (process or psutil.Process()).children()
    return [c for c in children if c.status() != "zombie" and "loader.worker" in " ".join(c.cmdline())]


def holdings():
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("shardkit")]
    with open("/proc/self/maps") as maps:
        mapped = maps.read().count("memfd:shardkit")
    return len(threads), psutil.Process().num_fds(), len(workers_of()), mapped


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(autouse=True)
def no_earlier_loaders():
    gc.collect()


def test_a_hooks_error_has_its_traceback_and_the_file(shards):
    def fussy(sample):
        return {**sample, "inverse": 1 / (sample["filename"] != "b/07.jpg")}

    with pytest.raises(sk.ShardkitError, match=r"(?s)b/07\.jpg.*ZeroDivisionError.*in fussy"):
        list(make(shards, sample_transform=fussy, num_workers=1))
    assert not workers_of()


def test_cuda_in_a_hook_points_to_augment(shards):
    with pytest.raises(sk.ShardkitError, match="augment="):
        list(make(shards, 1, transform=lambda image: image.cuda(), num_workers=1))


def test_what_cannot_be_sent_is_named(shards):
    lock = threading.Lock()

    def guarded(image):
        with lock:
            return image

    with pytest.raises(sk.ShardkitError, match=r"guarded cannot be sent.*lock"):
        list(make(shards, 1, transform=guarded, num_workers=1))


def test_a_killed_worker_is_replaced_and_its_batch_redone(shards):
    expected, got = list(make(shards, 2)), []
    with make(shards, 2, num_workers=2) as loader, pytest.warns(match="Another takes over"):
        for step, batch in enumerate(loader):
            got.append(batch)
            if step in (1, 15):
                workers_of()[0].kill()
    assert same(got, expected)


def test_a_second_death_on_one_batch_is_an_error(shards):
    loader = make(shards, sample_transform=lambda sample: os._exit(7), num_workers=1)
    with pytest.raises(sk.ShardkitError, match=r"Two workers died.*exited with 7.*shard-"):
        list(loader)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_a_stalled_worker_warns_then_times_out(shards, monkeypatch):
    batches = iter(loader := make(shards, 1, num_workers=1, timeout=60))
    next(batches)
    (worker,) = workers_of()
    worker.send_signal(signal.SIGSTOP)
    internals.shorten_timeouts(loader, monkeypatch, warning=0.1, error=0.5)
    waiting = f"waiting for worker process {worker.pid}"
    with pytest.warns(match=waiting), pytest.raises(sk.ShardkitError, match=waiting):
        list(batches)
    assert not worker.is_running()


@pytest.mark.parametrize("workers", [0, 1])
def test_stalled_storage_times_out(shards, monkeypatch, workers):
    from shardkit.storage import cancel

    loader = make(shards, num_workers=workers, timeout=0.3)
    monkeypatch.setattr(NativePart, "fetch", lambda *_: cancel.sleep(1000))
    with pytest.raises(sk.ShardkitError, match=r"waiting for storage, to read .*shard-"):
        list(loader)


def test_the_next_epoch_is_made_before_this_one_ends(shards):
    with make(shards, num_workers=1) as loader:
        batches = iter(loader)
        for _ in range(len(loader) - 1):
            next(batches)
        stream = internals.stream_of(loader)
        eventually(lambda: internals.epochs_made_ahead(loader).count(1) >= 2)
        list(batches)
        next(iter(loader))
        assert internals.stream_of(loader) is stream


def test_kept_batches_stay_valid_beside_other_loaders_and_after_close(shards):
    expected = [batch for loader in [make(shards)] for _ in range(6) for batch in loader]
    one, other = make(shards, num_workers=1), make(shards, num_workers=2)
    pairs = [pair for _ in range(6) for pair in zip(one, other, strict=True)]
    one.close()
    del other
    assert same([a for a, _ in pairs], expected) and same([b for _, b in pairs], expected)


def test_a_batch_that_outgrows_its_slot_is_whole(shards):
    options = {"transform": v2.Resize(300), "batch_size": 1}
    assert same(list(make(shards, num_workers=1, **options)), list(make(shards, **options)))


@linux_only
def test_close_and_del_leave_nothing(shards):
    before = holdings()
    for end in ("close", "del"):
        loader = make(shards, num_workers=2)
        for step, (_label,) in enumerate(make(shards, fields=("label",), num_workers=1)):
            if step == 2:
                break
        assert sum(1 for _ in loader) == 8 and holdings() != before
        if end == "close":
            loader.close()
        else:
            del loader
        assert holdings() == before


@linux_only
def test_nothing_grows_over_200_epochs_and_1000_abandoned_iterators(shards):
    def usage():
        shared = sum(os.fstat(arena.descriptor).st_blocks * 512 for arena in internals.arenas_of(loader))
        private = sum(process.memory_full_info().uss for process in (psutil.Process(), *workers_of()))
        return holdings(), shared, private

    def work(epochs, abandoned):
        assert sum(len(batch["label"]) for _ in range(epochs) for batch in loader) == epochs * COUNT
        for _ in range(abandoned):
            next(iter(loader))

    with make(shards, 16, num_workers=2) as loader:
        work(10, 20)
        held, shared, private = usage()
        work(200, 1000)
        after = usage()
    assert after[0] == held and after[1] < shared + (8 << 20) and after[2] < private + (24 << 20)


SCRIPT = """
    import multiprocessing, resource, signal, sys, time
    import shardkit as sk
    from torchvision.transforms import v2

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
    multiprocessing.set_start_method("spawn")
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    class Invert:
        def __call__(self, image):
            return 255 - image

    offset = 3
    steps = [v2.Resize((8, 8)), v2.ToImage(), Invert(), lambda image: image + offset]
    loader = sk.WebLoader(sys.argv[1], 1, transform=v2.Compose(steps), num_workers=1)
    kept = [batch for _ in range(6) for batch in loader]
    stuck = sk.WebLoader(sys.argv[1], 1, sample_transform=lambda s: print(len(kept)) or time.sleep(1000), num_workers=1)
    kept = range(len(kept))
    next(iter(stuck))
"""


@linux_only
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_script_with_no_main_guard_runs_and_its_end_leaves_no_worker(shards, tmp_path, how):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    command = [sys.executable, tmp_path / "train.py", shards]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as script:
        try:
            assert script.stdout.readline() == f"{6 * COUNT}\n", script.stderr.read()
            workers = workers_of(psutil.Process(script.pid))
            opened = [m.path for p in (psutil.Process(script.pid), *workers) for m in p.memory_maps()]
            assert len(workers) == 2 and not any(path.startswith("/dev/shm") for path in opened)
            script.send_signal(how)
            errors = script.communicate(timeout=60)[1]
        finally:
            script.kill()
    assert errors.count("KeyboardInterrupt") == (how == signal.SIGINT)
    eventually(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers))


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_its_own_workers_and_leaves_the_parents(shards):
    reference = make(shards)
    expected = [list(reference), list(reference)]
    with make(shards, num_workers=1) as loader:
        assert same(list(loader), expected[0])
        if not (child := os.fork()):
            torch.set_num_threads(1)
            try:
                good = same(list(loader), expected[1])
                loader.close()
                os._exit(0 if good else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0 and same(list(loader), expected[1])


@linux_only
def test_workers_import_no_torch_for_the_decoders_steps(shards):
    with make(shards, num_workers=1) as loader:
        list(loader)
        assert not any("libtorch" in mapping.path for mapping in workers_of()[0].memory_maps())


@pytest.mark.parametrize("workers", [0, 1])
def test_closing_from_another_thread_ends_the_pass_and_never_hangs(shards, workers):
    loader = make(shards, 1, num_workers=workers)
    for trial in range(8):
        closer = threading.Timer(trial / 1000, loader.close)
        with pytest.raises(sk.ShardkitError, match="closed"):
            for step, _ in enumerate(loader):
                if step == 1:
                    closer.start()
                elif step == COUNT - 2:
                    closer.join()
        closer.join()
    assert len(list(loader)) == COUNT
