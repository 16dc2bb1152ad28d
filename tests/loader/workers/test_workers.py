"""Workers fail loudly, recover where they can, and leave nothing behind."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings

import psutil
import pytest
import torch
from torchvision.transforms import v2

import shardkit as sk
from tests.loader import in_coordinator, internals
from tests.loader.conftest import COUNT, same
from tests.loader.test_webloader import make

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def children_of(process=None):
    """Zombies too. The session's servers, and multiprocessing's own helpers, are left out."""

    def is_ours(child):
        try:
            return (
                child.status() == "zombie"
                or (command := child.cmdline()) == own
                or "shardkit.processes" in " ".join(command)
            )
        except psutil.NoSuchProcess:
            return False

    process = process or psutil.Process()
    own = process.cmdline()
    return list(filter(is_ours, process.children()))


def workers_of(loader):
    return list(map(psutil.Process, internals.worker_pids(loader)))


def holdings():
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("shardkit")]
    with open("/proc/self/maps") as maps:
        mapped = maps.read().count("memfd:shardkit")
    return len(threads), psutil.Process().num_fds(), len(children_of()), mapped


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
    assert not children_of()


def test_cuda_in_a_hook_points_to_augment(shards):
    with pytest.raises(sk.ShardkitError, match="augment="):
        list(make(shards, 1, transform=lambda image: image.cuda(), num_workers=1))


def test_what_cannot_be_pickled_is_forked_or_named(shards, start_method):
    lock = threading.Lock()

    def guarded(image):
        with lock:
            return image

    start_method("spawn")
    with pytest.raises(sk.ShardkitError, match=r"guarded cannot be sent.*lock"):
        list(make(shards, 1, transform=guarded, num_workers=2))
    assert not children_of()
    start_method("fork")
    assert len(list(make(shards, 1, transform=guarded, num_workers=1))) == COUNT


def test_a_second_death_on_one_batch_is_an_error(shards):
    loader = make(shards, sample_transform=lambda sample: os._exit(7), num_workers=1)
    with pytest.raises(sk.ShardkitError, match=r"Two workers died.*exited with 7.*shard-"):
        list(loader)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_a_stalled_worker_warns_then_times_out(shards, monkeypatch):
    batches = iter(loader := make(shards, 1, num_workers=1, timeout=60))
    next(batches)
    (worker,) = workers_of(loader)
    worker.send_signal(signal.SIGSTOP)
    internals.shorten_timeouts(loader, monkeypatch, warning=0.1, error=0.5)
    waiting = f"waiting for worker process {worker.pid}"
    with pytest.warns(match=waiting), pytest.raises(sk.ShardkitError, match=waiting):
        list(batches)
    assert not worker.is_running()


@pytest.mark.parametrize("workers", [0, 1])
def test_stalled_storage_times_out(shards, monkeypatch, workers):
    internals.patch_everywhere(monkeypatch, in_coordinator.slow_storage, "", 1000)
    monkeypatch.setattr("shardkit.processes.waiting.STALL_SECONDS", 0.05)
    with make(shards, num_workers=workers, timeout=60) as loader, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*waiting for storage, to read .*shard-")
        with pytest.raises(UserWarning):
            list(loader)
    # A coordinator may take longer than this to start.
    waiting = "storage, to read .*shard-" + "|the coordinator process" * workers
    with pytest.raises(sk.ShardkitError, match=f"waiting for ({waiting})"):
        list(make(shards, num_workers=workers, timeout=0.05))


def test_the_next_epoch_is_made_before_this_one_ends(shards, monkeypatch, tmp_path):
    made = internals.Batches(monkeypatch, tmp_path)
    with make(shards, num_workers=1) as loader:
        batches = iter(loader)
        for _ in range(len(loader) - 1):
            next(batches)
        eventually(lambda: made.epochs().count(1) >= 2)
        list(batches)
        next(iter(loader))
        assert made.streams() == 1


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
        shared = sum(os.fstat(file).st_blocks * 512 for file in internals.arenas_of(loader))
        private = sum(process.memory_full_info().uss for process in (psutil.Process(), *children_of()))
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
    multiprocessing.set_start_method(sys.argv[2])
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
@pytest.mark.parametrize(("how", "method"), [("SIGINT", "spawn"), ("SIGKILL", "forkserver")])
def test_a_script_with_no_main_guard_runs_and_its_end_leaves_no_process(shards, tmp_path, how, method):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    command = [sys.executable, tmp_path / "train.py", shards, method]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as script:
        try:
            assert script.stdout.readline() == f"{6 * COUNT}\n", script.stderr.read()
            workers = children_of(psutil.Process(script.pid))
            opened = [m.path for p in (psutil.Process(script.pid), *workers) for m in p.memory_maps()]
            assert len(workers) == 4 and not any(path.startswith("/dev/shm") for path in opened)
            script.send_signal(getattr(signal, how))
            errors = script.communicate(timeout=60)[1]
        finally:
            script.kill()
    assert errors.count("KeyboardInterrupt") == (how == "SIGINT")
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
def test_fresh_processes_import_no_torch_for_the_decoders_steps(shards, spawning):
    with make(shards, num_workers=1) as loader:
        list(loader)
        assert len(children := children_of()) == 2
        assert not any("libtorch" in mapping.path for child in children for mapping in child.memory_maps())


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
