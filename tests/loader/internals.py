"""The only place where tests reach inside a loader."""

import json
import os
import signal
from types import SimpleNamespace

from shardkit.images import run
from shardkit.loader import advice, coordinator, tasks
from tests.loader import in_coordinator


def patch_coordinators(monkeypatch, patch, *values):
    """Each coordinator that starts from now on first applies this function of `in_coordinator`."""
    patches = [*json.loads(os.environ.get(in_coordinator.VARIABLE, "[]")), [patch.__name__, *values]]
    monkeypatch.setenv(in_coordinator.VARIABLE, json.dumps(patches))
    monkeypatch.setattr(coordinator, "serve", in_coordinator.serve)


def patch_everywhere(monkeypatch, patch, *values):
    patch(monkeypatch.setattr, *values)
    patch_coordinators(monkeypatch, patch, *values)


class Batches:
    """What loaders make from now on, whether or not the loop has taken it."""

    def __init__(self, monkeypatch, folder):
        (log := folder / "batches.log").touch()
        self._log = str(log)
        patch_everywhere(monkeypatch, in_coordinator.record_batches, self._log)

    def streams(self):
        return in_coordinator.notes(self._log).count("stream")

    def epochs(self):
        return [entry[0] for entry in in_coordinator.notes(self._log) if entry != "stream"]

    def portions(self):
        return [entry[1] for entry in in_coordinator.notes(self._log) if entry != "stream"]


def coordinator_pid(loader):
    return loader._prefetcher._maker._crew.leader.pid


def kill_coordinator(loader):
    os.kill(coordinator_pid(loader), signal.SIGKILL)


def coordinator_connection(loader):
    return loader._prefetcher._maker._crew.leader.connection


def worker_pids(loader):
    return list(loader._prefetcher._maker._crew.workers)


def shorten_timeouts(loader, monkeypatch, *, warning, error):
    monkeypatch.setattr("shardkit.processes.waiting.STALL_SECONDS", warning)
    loader._prefetcher.timeout = error


def arenas_of(loader):
    """The descriptors of the read buffer and of the batches' memory."""
    maker = loader._prefetcher._maker
    reads = maker._read_buffer.fileno() if loader._prefetcher.workers else maker._reader.arena.descriptor
    return reads, loader._prefetcher._batches.descriptor


def cut_into_portions(monkeypatch, size):
    """Cut every batch into portions of this many stored bytes. The list grows with each that this process joins."""
    joins, join = [], tasks._Portions._join
    patch_everywhere(monkeypatch, in_coordinator.portions, size)
    monkeypatch.setattr(tasks._Portions, "_join", lambda *given: joins.append(1) or join(*given))
    return joins


def remedies_of(loader):
    return advice.remedies(loader._prefetcher.setup)


def read_one_epoch_only(monkeypatch):
    once = SimpleNamespace(count=lambda epoch: [epoch])
    monkeypatch.setattr("shardkit.loader.order.places.itertools", once)


def pretend_no_cores(monkeypatch):
    monkeypatch.setattr("shardkit.loader.prefetch.usable_cores", lambda _: 0)
    monkeypatch.setattr("shardkit.loader.trial.usable_cores", lambda: 0)


def distrust_native_resize(monkeypatch):
    for kind in run.PILLOW_RESIZE, run.TORCH_RESIZE:
        monkeypatch.setitem(run.variants, kind, None)
