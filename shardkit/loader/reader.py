"""Fills the window: blocks are read in order, a little ahead of need, and dropped when they are used up."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardkit.draws import hashes
from shardkit.errors import DamageError, MissingFileError
from shardkit.loader.arena import Arena, Bytes
from shardkit.loader.order import Ints, Schedule
from shardkit.loader.report import Meter
from shardkit.loader.task import TASK_ROW
from shardkit.shards.catalog import Catalog
from shardkit.shards.index import Rows
from shardkit.storage import cancel

_MOST_THREADS = 64


@dataclass
class Fetched:
    """One run in memory."""

    rows: dict[int, bytes] = field(default_factory=dict)  # by sample, a TASK_ROW that points into the window
    slots: list[Bytes] = field(default_factory=list)
    damage: dict[int, DamageError] = field(default_factory=dict)  # by sample


@dataclass
class Ticket:
    """One batch's samples in memory, which stays theirs for as long as the ticket lives."""

    epoch: int
    samples: Ints
    rows: Rows
    sources: list[Fetched]
    damage: list[tuple[int, DamageError]]  # samples that could not be read; they are not in `samples`


class Reader:
    """I/O threads. They are daemons, so that a read that never returns cannot keep a program from ending."""

    def __init__(self, catalog: Catalog, arena: Arena, meter: Meter) -> None:
        self.catalog, self._arena, self._meter = catalog, arena, meter
        count = min(sum(part.concurrency for part in catalog.parts), _MOST_THREADS)
        self.ahead = max(count + 4, 8)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name="shardkit-read", daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def read(self, block: int, samples: Ints, stop: threading.Event) -> Future[Fetched]:
        future: Future[Fetched] = Future()

        def job() -> None:
            if stop.is_set():
                return
            try:
                with cancel.scope(stop), self._meter.reading(len(samples)):
                    future.set_result(self._fetch(block, samples))
            except BaseException as error:
                if not stop.is_set():  # Otherwise nobody waits, and the traceback would hold the slot.
                    future.set_exception(error)

        self._jobs.put(job)
        return future

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        deadline = time.monotonic() + 2
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # It holds a block.

    def _fetch(self, block: int, samples: Ints) -> Fetched:
        number, inner = self.catalog.part_of(block)
        fetched = Fetched(dict.fromkeys(samples.tolist(), bytes(TASK_ROW.itemsize)))

        def attempt(some: Ints) -> DamageError | None:
            try:
                self._fill(fetched, number, inner, some, some - self.catalog.firsts[block])
            except DamageError as error:
                return type(error)(str(error))  # Its traceback would hold the slot.
            return None

        if (error := attempt(samples)) is not None:
            # A truncated shard has whole samples before the cut. Halving finds how many.
            good, bad = 0, 1 if isinstance(error, MissingFileError) else len(samples)
            while bad - good > 1:
                middle = (good + bad) // 2
                good, bad = (middle, bad) if attempt(samples[good:middle]) is None else (good, middle)
            fetched.damage = dict.fromkeys(samples[good:].tolist(), error)
        return fetched

    def _fill(self, fetched: Fetched, part: int, block: int, samples: Ints, members: Ints) -> None:
        slots: list[tuple[int, Bytes]] = []

        def allocate(size: int) -> memoryview:
            slots.append(self._arena.allocate(size))
            return slots[-1][1].data

        found = self.catalog.parts[part].fetch(block, members, allocate)
        offset, slot = slots[-1]
        rows = np.zeros(len(samples), TASK_ROW)
        rows["offset"], rows["length"] = found["offset"] + np.uint64(offset), found["length"]
        rows["checksum"], rows["part"] = found["checksum"], part
        fetched.slots.append(slot)
        fetched.rows.update(zip(samples.tolist(), rows.view(f"V{TASK_ROW.itemsize}").tolist()))


class _Epoch:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.unused = schedule.runs.count.copy()
        self.reads: dict[int, Future[Fetched]] = {}
        self.issued = 0
        self.needed = 0  # the runs before this one have been asked for by a batch


class Window:
    """Turns schedules into tickets, straight through the ends of epochs. For one thread."""

    def __init__(
        self, reader: Reader, schedules: Iterator[Schedule], seed: int, stop: threading.Event
    ) -> None:
        self._reader, self._schedules, self._seed, self._stop = reader, schedules, seed, stop
        self._epochs: deque[_Epoch] = deque()  # this one, and the next once reading has reached it

    def tickets(self, wait: Callable[[Future[Any], str], None]) -> Generator[Ticket, None, None]:
        """`wait` returns when a read is done; it is told what the read is."""
        while self._epochs or self._open_epoch():
            epoch = self._epochs[0]
            for samples, owners in epoch.schedule.batches:
                runs = np.unique(owners).tolist()
                self._read_ahead(runs[-1] + 1 if runs else 0)
                for run in runs:
                    if not epoch.reads[run].done():
                        wait(epoch.reads[run], self._reader.catalog.describe(int(samples[owners == run][0])))
                yield self._ticket(epoch, samples, owners, runs)
            self._epochs.popleft()

    def _ticket(self, epoch: _Epoch, samples: Ints, owners: Ints, runs: list[int]) -> Ticket:
        sources = [epoch.reads[run].result() for run in runs]
        number = epoch.schedule.epoch
        by_run = dict(zip(runs, sources))
        table = b"".join([by_run[run].rows[sample] for sample, run in zip(samples.tolist(), owners.tolist())])
        rows = np.frombuffer(bytearray(table), TASK_ROW)
        rows["seed"] = hashes(self._seed, number, "sample", samples)
        np.subtract.at(epoch.unused, owners, 1)
        for run in runs:
            if not epoch.unused[run]:
                del epoch.reads[run]
        damage = {sample: error for source in sources for sample, error in source.damage.items()}
        lost = [(sample, damage[sample]) for sample in samples.tolist() if sample in damage] if damage else []
        if lost:
            keep = ~np.isin(samples, [sample for sample, _ in lost])
            samples, rows = samples[keep], rows[keep]
        return Ticket(number, samples, rows, sources, lost)

    def _read_ahead(self, needed: int) -> None:
        current = self._epochs[0]
        current.needed = max(current.needed, needed)
        beyond = self._issue(current, current.needed + self._reader.ahead)
        if beyond > 0 and (len(self._epochs) > 1 or self._open_epoch()):
            self._issue(self._epochs[1], beyond)

    def _issue(self, epoch: _Epoch, stop: int) -> int:
        """Start the reads before `stop`. Returns how far that is past the epoch's end."""
        runs = epoch.schedule.runs
        for run in range(epoch.issued, min(stop, len(runs))):
            epoch.reads[run] = self._reader.read(
                int(runs.block[run]), runs[run : run + 1].samples(), self._stop
            )
            epoch.issued = run + 1
        return stop - len(runs)

    def _open_epoch(self) -> bool:
        with contextlib.suppress(StopIteration):
            self._epochs.append(_Epoch(next(self._schedules)))
            return True
        return False
