"""The coordinator and the workers: kills and Ctrl-C at any moment, and forks in the worst of company."""

import contextlib
import gc
import io
import logging
import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
import time
import warnings

import numpy as np
import psutil
import pytest
import torch
from torchvision.transforms import v2

import shardkit as sk
from shardkit.processes import children
from shardkit.transforms import hooks
from shardkit.transforms.run import UserSteps
from tests.loader import in_coordinator, internals
from tests.loader.conftest import same
from tests.loader.test_webloader import CROP, make
from tests.loader.workers.test_workers import children_of, eventually, holdings, linux_only

pytestmark = [
    linux_only,
    pytest.mark.usefixtures("forking"),
    pytest.mark.filterwarnings("ignore:.*use of fork"),
]
SEEDS = range(int(os.environ.get("SHARDKIT_TEST_KILLS", "3")))
STEPS = v2.Compose([CROP, v2.ColorJitter(0.5), lambda image: image if np.random.rand() < 2 else None])


def busy(shards, workers=2, **options):
    return make(shards, 4, **{"transform": STEPS, "num_workers": workers, "timeout": 60, **options})


@pytest.fixture(scope="module")
def expected(shards):
    loader = busy(shards, 0)
    return [list(loader) for _ in range(3)]


@pytest.fixture(autouse=True)
def leaves_nothing(expected):
    gc.collect()
    before = holdings()
    yield
    gc.collect()
    assert holdings() == before


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == "zombie"
    return True


def at_random(seed, action):
    """A timer that is yet to start, and the step at which to start it. At step -1 the loader is starting."""
    draws = random.Random(seed)
    step = -1 if seed % 3 == 0 else draws.randrange(30)
    return threading.Timer(draws.random() * (0.3 if step < 0 else 0.01), action, [draws]), step


def run_beside(loader, timer, step):
    """Three epochs. The timer has fired before the last."""
    epochs, count = [], 0
    if step < 0:
        timer.start()
    for epoch in range(3):
        if epoch == 2:
            timer.join()
        epochs.append([])
        for batch in loader:
            epochs[-1].append(batch)
            if count == step:
                timer.start()
            count += 1
    return epochs


def test_the_training_process_has_no_thread_of_ours(shards):
    before = set(threading.enumerate()), {thread.id for thread in psutil.Process().threads()}
    with busy(shards) as loader:
        for _ in loader:
            assert set(threading.enumerate()) <= before[0]
            assert {thread.id for thread in psutil.Process().threads()} <= before[1]
        assert len(children_of()) == 3


@pytest.mark.filterwarnings("ignore:.*Another takes over")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("victim", ["coordinator", "worker"])
def test_a_kill_at_any_moment_changes_no_batch(shards, expected, victim, seed):
    def kill(draws):
        def found():
            with contextlib.suppress(psutil.Error):
                is_worker = victim == "worker"
                own = psutil.Process().cmdline()
                if fit := [child for child in children_of() if (child.cmdline() == own) == is_worker]:
                    draws.choice(fit).kill()
                    return True
            return False

        eventually(found)

    with busy(shards) as loader:
        epochs = run_beside(loader, *at_random(seed, kill))
    assert all(map(same, epochs, expected))


@pytest.mark.parametrize("victim", ["coordinator process", "Worker process"])
def test_a_killed_process_is_replaced_with_a_warning(shards, expected, victim):
    with busy(shards, 1) as loader:
        list(loader)
        (worker,) = internals.worker_pids(loader)
        os.kill(worker if "Worker" in victim else internals.coordinator_pid(loader), signal.SIGKILL)
        with pytest.warns(match=f"{victim}.*killed.*Another takes over"):
            assert same(list(loader), expected[1])
        assert [has_ended(child) for child in children_of()] == [False, False]


@pytest.mark.parametrize("seed", SEEDS)
def test_ctrl_c_at_any_moment_ends_the_pass_and_the_loader_goes_on(shards, expected, seed):
    main = threading.main_thread().ident
    timer, step = at_random(seed, lambda _: signal.pthread_kill(main, signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with busy(shards) as loader:
            with pytest.raises(KeyboardInterrupt):
                run_beside(loader, timer, step)
                eventually(lambda: False)
            loader.set_epoch(1)
            assert same(list(loader), expected[1])
    finally:
        signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_parent_that_is_killed_leaves_no_process(shards, seed):
    def train():
        torch.set_num_threads(1)
        os.setsid()
        stuck = {"sample_transform": lambda sample: time.sleep(1000)} if seed % 3 else {}
        loader = busy(shards, **stuck)
        loop = threading.Thread(target=lambda: [list(loader) for _ in range(10_000)])
        loop.start() if seed % 2 else loop.run()  # Linux ends only a main thread's children with it.
        time.sleep(1000)

    def session():
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == parent.pid and not has_ended(psutil.Process(pid)):
                    found.append(pid)
        return found

    (parent := multiprocessing.Process(target=train)).start()
    try:
        eventually(lambda: len(session()) > 1 + seed % 3)
        time.sleep(random.Random(seed).random() / 3)
    finally:
        parent.kill()
        eventually(lambda: not session())
        parent.join()
        parent.close()


def test_a_coordinator_that_cannot_start_is_an_error(shards, monkeypatch):
    internals.patch_coordinators(monkeypatch, in_coordinator.ending, 3)
    with pytest.warns(match="Another"), pytest.raises(sk.ShardkitError, match=r"coordinator.*exited with 3"):
        list(busy(shards))
    assert not children_of()


def test_timeout_covers_the_coordinators_start(shards, monkeypatch):
    internals.patch_coordinators(monkeypatch, in_coordinator.stuck)
    with pytest.raises(sk.ShardkitError, match="waiting for the coordinator process, to start"):
        list(busy(shards, timeout=0.1))


def test_closing_from_another_thread_ends_a_start(shards, monkeypatch):
    def beside_a_close(*args, **options):
        closer.start()
        closer.join(0.1)
        return fresh(*args, **options)

    loader, fresh = busy(shards), children.fresh
    closer = threading.Thread(target=loader.close)
    internals.patch_coordinators(monkeypatch, in_coordinator.stuck)
    monkeypatch.setattr(children, "fresh", beside_a_close)
    with pytest.raises(sk.ShardkitError, match="closed"):
        list(loader)
    closer.join()


def test_a_default_timeout_for_sockets_changes_nothing(shards, expected):
    socket.setdefaulttimeout(5)
    try:
        with busy(shards) as loader:
            assert same(list(loader), expected[0])
            assert os.get_blocking(internals.coordinator_connection(loader).fileno())
    finally:
        socket.setdefaulttimeout(None)


def test_full_connections_are_no_deadlock(shards, monkeypatch):
    """A few hundred workers fill the buffers that these few do."""

    def narrow():
        for end in (ends := pipe()):
            with socket.fromfd(end.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
                channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        return ends

    pipe, options = children.connection.Pipe, {"sample_transform": lambda s: {**s, "long": "x" * 99_999}}
    monkeypatch.setattr(children.connection, "Pipe", narrow)
    with make(shards, num_workers=10, **options) as loader:
        assert same(list(loader), list(make(shards, **options)))


@contextlib.contextmanager
def looping(*actions):
    def loop(action):
        while not done.is_set():
            action()

    done = threading.Event()
    threads = [threading.Thread(target=loop, args=[action]) for action in actions]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


def test_a_fork_beside_busy_threads(shards, expected, monkeypatch):
    def talking(sample):
        print("a step")
        log.warning("a step")
        return sample

    log = logging.Logger("busy")
    with io.TextIOWrapper(io.BufferedWriter(io.FileIO(os.devnull, "w")), line_buffering=True) as out:
        log.addHandler(logging.StreamHandler(out))
        monkeypatch.setattr(sys, "stdout", out)
        actions = [
            lambda: torch.rand(20_000),
            lambda: np.random.rand(20_000),
            lambda: log.warning("a thread"),
        ]
        actions += [lambda: print("a thread"), lambda: np.ones(1 << 17)]
        with looping(*actions), warnings.catch_warnings():
            warnings.filterwarnings("error", "Forked processes hang")
            with busy(shards, 4, sample_transform=talking) as loader:
                assert same(list(loader), expected[0])
        monkeypatch.undo()


def test_a_fork_while_another_thread_diverts_functions(shards, expected, monkeypatch):
    def diverting():
        with hooks.diverted(trails=True), hooks._lock:
            time.sleep(0.02)
        time.sleep(0.001)

    monkeypatch.setattr(children, "_WARM_UP_SECONDS", [30])
    with looping(diverting), busy(shards) as loader:
        assert same(list(loader), expected[0])


def test_forks_that_hang_give_way_to_fresh_workers(shards, monkeypatch):
    monkeypatch.setattr(children, "_WARM_UP_SECONDS", [0.01, 0.01])
    monkeypatch.setattr(children, "_start_as_fork", lambda *_: time.sleep(1000))
    with make(shards, num_workers=2) as loader, pytest.warns(match="workers start as fresh processes"):
        assert same(list(loader), list(make(shards)))


def test_a_fork_that_hangs_once_is_replaced(shards, expected, monkeypatch, tmp_path):
    def hanging_once(steps):
        with contextlib.suppress(FileExistsError):
            (tmp_path / "hung").mkdir()
            time.sleep(1000)

    monkeypatch.setattr(children, "_WARM_UP_SECONDS", [0.3, 30])
    monkeypatch.setattr(UserSteps, "warm_up", hanging_once)
    with busy(shards, 1) as loader:
        assert same(list(loader), expected[0])


def test_loaders_that_start_at_once_in_short_lived_threads(shards, expected):
    loaders, first = [busy(shards), busy(shards), busy(shards, 0)], []
    threads = [threading.Thread(target=lambda own=own: first.append(list(own))) for own in loaders]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(first) == 3 and all(same(epoch, expected[0]) for epoch in first)
    one, other, inline = loaders
    workers = internals.worker_pids(other)
    one.close()
    assert all(same(list(other), epoch) for epoch in expected[1:]) and internals.worker_pids(other) == workers
    other.close()
    inline.close()


def test_a_daemon_process_may_have_workers(shards, expected):
    def train():
        torch.set_num_threads(1)
        with busy(shards) as loader:
            assert same(list(loader), expected[0])

    (daemon := multiprocessing.Process(target=train, daemon=True)).start()
    daemon.join()
    assert daemon.exitcode == 0
    daemon.close()
