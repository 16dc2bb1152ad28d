"""The only place where tests reach inside a loader."""

from types import SimpleNamespace

from shardkit.images import run
from shardkit.loader import advice, tasks


def stream_of(loader):
    return loader._prefetcher._stream


def epochs_made_ahead(loader):
    """The epoch of each batch that a worker has finished, and that has not been sent on yet."""
    return [batch.request.epoch for batch in stream_of(loader)._decoding.copy() if batch.future.done()]


def shorten_timeouts(loader, monkeypatch, *, warning, error):
    monkeypatch.setattr("shardkit.loader.prefetch.STALL_SECONDS", warning)
    stream_of(loader)._timeout = error


def arenas_of(loader):
    stages = loader._prefetcher._stages
    return stages._read_buffer, stages._batches


def cut_into_portions(monkeypatch, size):
    """Cut every batch into portions of this many stored bytes. The list grows with each that is joined."""
    joins, join = [], tasks.Portions._join
    monkeypatch.setattr("shardkit.loader.reader.PORTION_BYTES", size)
    monkeypatch.setattr(tasks.Tasks, "most_whole", lambda *_: 0)
    monkeypatch.setattr(tasks.Portions, "_join", lambda *given: joins.append(1) or join(*given))
    return joins


def remedies_of(loader):
    return advice.remedies(loader._setup)


def read_one_epoch_only(monkeypatch):
    monkeypatch.setattr("shardkit.loader.epoch.itertools", SimpleNamespace(count=lambda epoch: [epoch]))


def pretend_no_cores(monkeypatch):
    monkeypatch.setattr("shardkit.loader.prefetch.usable_cores", lambda _: 0)
    monkeypatch.setattr("shardkit.loader.trial.usable_cores", lambda: 0)


def distrust_native_resize(monkeypatch):
    for kind in run.PILLOW_RESIZE, run.TORCH_RESIZE:
        monkeypatch.setitem(run.variants, kind, None)
