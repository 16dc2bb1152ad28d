"""Keeps batches coming in order, ahead of the loop that takes them, and brings each to the device."""

import contextlib
import itertools
import os
import threading
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from shardkit.cores import usable_cores
from shardkit.device.host import free_spares
from shardkit.device.pinning import Pins
from shardkit.device.stage import Pending
from shardkit.draws import hashes
from shardkit.errors import warn
from shardkit.finalisers import when_dropped
from shardkit.images.unconverted import Planned, Unconverted
from shardkit.loader.config import Setup
from shardkit.loader.coordinator import FINISHED_AHEAD, Orders
from shardkit.loader.makers import Coordinated, CoordinatorLostError, Inline
from shardkit.loader.order.places import Due, Place
from shardkit.loader.order.ranks import ranks_on_node
from shardkit.loader.order.runs import SAMPLE_MASK
from shardkit.loader.order.schedule import Listed
from shardkit.loader.report import Meter
from shardkit.loader.route import Route
from shardkit.loader.tasks import Made, Sizes
from shardkit.loader.workers.collate import to_tensors
from shardkit.loader.workers.shape import TARGET_INDEX
from shardkit.nested import items_of, rebuilt
from shardkit.options import whole_number
from shardkit.processes.limits import explained
from shardkit.processes.shared_memory import Arena
from shardkit.processes.waiting import holding

_WARNED_SINGLY = 20  # After this many skipped samples, a warning comes each time that the count doubles.
_CLOSE_SECONDS = 10
_MOST_WORKERS = 1024  # More is a slip, and would start processes until the machine stops.


class _Sent(NamedTuple):
    """A batch on its way to the device."""

    made: Made
    pending: Pending


class Prefetcher:
    """Keeps the workers alive between batches and epochs, and starts a new stream when the position jumps.

    It never refers to its loader, so a loader that is dropped can close it.
    """

    def __init__(
        self,
        setup: Setup,
        workers: int | None,
        timeout: float | None = None,
        prefetch_factor: int = 2,
        persistent: bool = True,
    ) -> None:
        if workers is not None:
            whole_number("num_workers", workers, 0, _MOST_WORKERS)
        self.setup, self.timeout = setup, timeout
        self._workers, self._prefetch_factor, self._persistent = workers, prefetch_factor, persistent
        self._batch_size = 0  # that slots have room for
        self._listed = 0  # how many of a sampler's upcoming batches the maker has
        self.meter = Meter()
        self.closings = 0  # how often the user has closed the loader, which ends the passes under way
        self._maker: Coordinated | Inline | None = None
        self._started = contextlib.ExitStack()
        self._at: Place | None = None
        self._ahead: _Sent | Exception | None = None
        self._empty: dict[str, Any] = {}
        self._noticed: set[str] = set()
        self._lock = threading.RLock()  # Another thread may close it.
        self._pid = os.getpid()

    @property
    def workers(self) -> int:
        return usable_cores(ranks_on_node()) if self._workers is None else self._workers

    @property
    def depth(self) -> int:
        """The batches that can be read, made or waiting at once."""
        return self._most_tasks(workers) + FINISHED_AHEAD + 1 if (workers := self.workers) else 2

    def another(self) -> "Prefetcher":
        """One with the same settings, and workers of its own."""
        return Prefetcher(self.setup, self._workers, self.timeout, self._prefetch_factor, self._persistent)

    def follow_changes(self) -> None:
        """If the user's steps have changed, so must the workers, and the batches that they made ahead."""
        self.end_epoch()  # The pass before may have been left.
        if (setup := self.setup.current()) is not self.setup:
            self.setup = setup
            if isinstance(self._maker, Inline):
                self._maker.setup = setup
            else:
                self.close()

    def end_epoch(self) -> None:
        if not self._persistent:
            self.close()

    def take(self, due: Due) -> tuple[dict[str, Any], int]:
        """A batch, and its number of images."""
        self._forget_if_forked()
        with holding(self._lock, self.timeout, "another thread, which takes a batch from it"):
            try:
                try:
                    made, pending = self._take(due)
                except CoordinatorLostError as error:
                    self.close()
                    warn(f"{error} Another takes over.")
                    made, pending = self._take(due)
                self._at, self._listed = due.then, max(self._listed - 1, 0)
                self._send_ahead()
            except BaseException:
                self.close()  # A worker may be stuck, and the program may be about to end.
                raise
        for notice in made.result.notices:
            if notice not in self._noticed:
                self._noticed.add(notice)
                warn(notice)
        for damage in made.skipped:
            self.meter.skipped += 1
            count = self.meter.skipped
            if count <= _WARNED_SINGLY or count.bit_count() == 1:
                warn(f"Skipped a damaged sample ({count:,} so far). {damage}")
        return self.setup.stage.receive(pending), len(made.samples)

    def stands_at(self, at: Place) -> bool:
        return self._maker is not None and self._at == at

    def close(self) -> None:
        self._forget_if_forked()
        if (maker := self._maker) is not None:
            maker.interrupt()  # A thread that waits in `take` holds the lock.
        # A thread that is stuck in a user's step holds it for good. If that returns, it closes the rest itself.
        if self._lock.acquire(timeout=_CLOSE_SECONDS):
            with contextlib.ExitStack() as steps:  # Each is taken, even if Ctrl-C ends another.
                steps.callback(self._lock.release)
                steps.push(self._started)
                self._maker = self._ahead = self._at = None

    def close_with(self, owner: object) -> None:
        """Close when `owner` is dropped, or the program ends."""
        when_dropped(owner, self._close_dropped, essential=True)

    def _most_tasks(self, workers: int) -> int:
        """By default each worker has one in hand and one queued. Two more keep them busy while the oldest is slow."""
        return self._prefetch_factor * workers + 2

    def _take(self, due: Due) -> _Sent:
        self.setup.stage.start()
        if (largest := due.largest_batch()) > self._batch_size:
            self.close()
            self._batch_size = largest * (2 if due.upcoming else 1)  # A batch_sampler's may grow.
        if self._maker is None:
            self._maker = self._start(due)
        flowing, self._seed = self._at == due.place, due.place.seed
        if self._route.moves(
            waits=flowing and self._route.may_move and not (self._ahead or self._maker.is_ready())
        ):
            self._maker.move_to_gpu()
        if not flowing:
            self._ahead, self._listed = None, 0
            self._maker.start(due.place)
        if batches := list(itertools.islice(due.upcoming, self._listed, None)):
            self._maker.add(Listed(due.epoch, batches))
            self._listed += len(batches)
        sent, self._ahead = self._ahead or self._sent(), None
        if isinstance(sent, Exception):
            raise sent
        return sent

    def _start(self, due: Due) -> Coordinated | Inline:
        setup, workers, enter = self.setup, self.workers, self._started.enter_context
        sizes = Sizes(self._batch_size, setup.spec.likely_bytes(), certain=setup.spec.user_steps is None)
        seed = int(hashes(due.place.seed, due.epoch, "workers", [due.rank])[0]) >> 1
        orders = Orders(setup.catalog, sizes, workers, self._most_tasks(workers), setup.spec.skip, seed)
        self.meter.workers, self._pins = max(workers, 1), Pins(setup.stage.device)
        self._route = Route(setup)
        with explained("start the loader"):
            self._batches = enter(contextlib.closing(Arena(before_discard=self._pins.release)))
        enter(contextlib.closing(self._pins))
        self._started.callback(free_spares)
        maker: Coordinated | Inline = (Coordinated if workers else Inline)(
            setup, orders, self._batches, self.meter
        )
        return enter(contextlib.closing(maker))

    def _send_ahead(self) -> None:
        """The next batch's copy runs on a side stream while the model works on this one."""
        if self.setup.stage.device.type == "cuda" and self._maker is not None and self._maker.is_ready():
            try:
                self._ahead = self._sent()
            except Exception as error:  # It is raised when its batch is due.
                self._ahead = error

    def _sent(self) -> _Sent:
        assert self._maker is not None
        made, slot = self._maker.take(self.timeout)
        setup, samples, result, start = self.setup, made.samples, made.result, perf_counter()
        self._batches.settle(made.offset, result.slot_size)
        batch = to_tensors(result.batch, setup.spec.reads, slot)
        if setup.spec.skip and setup.spec.user_steps and not setup.spec.collator:
            # Only a real batch shows what the user's steps make of a sample.
            if samples:
                self._empty = {name: _emptied(value) for name, value in batch.items()}
            else:
                batch = dict(self._empty or batch)
        # sample_transform may have made an index of its own.
        adds_index = setup.wanted.adds_index and not ("index" in batch and samples)
        for name in [TARGET_INDEX] * setup.wanted.gives_targets + ["index"] * adds_index:
            batch[name] = torch.from_numpy(np.array(samples, np.int64) & SAMPLE_MASK)
        seeds = hashes(self._seed, made.epoch, "augment", samples) if setup.stage.augments else None
        self._pins.register(made.offset, slot, result.slot_size)
        pending = setup.stage.send(batch, seeds)
        self._pins.hold(slot, pending.arrived)
        self.meter.add({**result.seconds, "transfer": perf_counter() - start}, len(samples))
        why_not = self._route.why_not
        self.meter.routes.update(result.routes or ({why_not: len(samples)} if why_not else {}))
        self.meter.add_steps(result.step_seconds, result.looks)
        return _Sent(made, pending)

    def _close_dropped(self) -> None:
        # The garbage collector may run this in one of the loader's own threads, which may hold any lock.
        if threading.current_thread().name.startswith("shardkit"):
            threading.Thread(target=self.close, name="shardkit-close", daemon=True).start()
        else:
            self.close()

    def _forget_if_forked(self) -> None:
        """A forked child must leave its parent's processes and memory alone."""
        if self._pid != os.getpid():
            self._pid, self._maker, self._ahead, self._at = os.getpid(), None, None, None
            self.meter, self._lock, self._started = Meter(), threading.RLock(), contextlib.ExitStack()


def _emptied(value: Any) -> Any:
    """A field of a batch, with no samples in it."""
    if isinstance(value, torch.Tensor):
        return value.new_empty((0, *value.shape[1:]))
    if isinstance(value, Planned):
        return torch.empty((0, *value.shape), dtype=torch.uint8).permute(0, 3, 1, 2)
    if isinstance(value, Unconverted):
        return Unconverted(_emptied(value.images), value.levels) if value.levels else _emptied(value.images)
    if hasattr(value, "keys"):
        return rebuilt(value, [_emptied(item) for item in items_of(value)])
    return [
        _emptied(view) for view in value if isinstance(view, Unconverted) or getattr(view, "ndim", 0) == 4
    ]
