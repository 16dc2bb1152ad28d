"""Fills the read buffer: blocks are read in order, a little ahead of need, and dropped when they are used up."""

import queue
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardkit.errors import DamageError, MissingFileError
from shardkit.loader.order.schedule import SAMPLE_BITS, SAMPLE_MASK, Ints, Schedule
from shardkit.loader.report import Meter
from shardkit.loader.workers.messages import TASK_ROW
from shardkit.processes.shared_memory import Arena, Bytes
from shardkit.shards.catalog import Catalog
from shardkit.storage import cancel

Wait = Callable[[Future[Any], str], None]  # returns when a read is done; it is told what the read is
_MOST_THREADS = 64
PORTION_BYTES = 16 << 20  # of stored samples
_RUNS_AT_ONCE = 12  # the most that a batch asks for before it reaches them
_KEPT_BYTES = 256 << 20  # of runs that repeat


@dataclass
class Fetched:
    """One run in memory."""

    # By sample, until a batch takes it: a TASK_ROW that points into the read buffer, or why it could not be read.
    rows: dict[int, bytes | DamageError] = field(default_factory=dict)
    slots: list[Bytes] = field(default_factory=list)
    sample_bytes: int = 0  # on average


@dataclass
class BatchRequest:
    """The samples of a batch, or of a portion of one, in memory that is theirs while the request lives."""

    epoch: int
    samples: list[int]
    rows: list[bytes]  # a TASK_ROW for each
    sources: list[Fetched]
    damage: list[tuple[int, DamageError]]  # samples that could not be read; they are not in `samples`
    portion: bool = False
    last: bool = True  # whether its batch ends with it

    def lengths(self) -> Ints:
        return np.frombuffer(b"".join(self.rows), "<i8")[1 :: TASK_ROW.size // 8]

    def give_up_portions(self) -> Iterator["BatchRequest"]:
        """Cut portions from its start, until at most one is left."""
        self.portion = True
        while len(self.rows) > 1 and (ends := self.lengths().cumsum())[-1] > PORTION_BYTES:
            count = max(int(ends.searchsorted(PORTION_BYTES, "right")), 1)
            yield BatchRequest(
                self.epoch, self.samples[:count], self.rows[:count], self.sources[:count], [], True, False
            )
            del self.samples[:count], self.rows[:count], self.sources[:count]


class Reader:
    """I/O threads. They are daemons, so that a read that never returns cannot keep a program from ending."""

    def __init__(self, catalog: Catalog, arena: Arena, meter: Meter) -> None:
        self.catalog, self.arena, self.meter = catalog, arena, meter
        count = min(sum(part.concurrency for part in catalog.parts), _MOST_THREADS)
        self.ahead = max(count + 4, 8)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        try:
            for _ in range(count):
                thread = threading.Thread(target=self._serve, name="shardkit-read", daemon=True)
                thread.start()
                self._threads.append(thread)
        except BaseException:
            self._jobs.put(None)  # for a thread whose start was interrupted
            self.close()
            raise

    def read(self, block: int, samples: Ints, stop: threading.Event) -> Future[Fetched]:
        future: Future[Fetched] = Future()

        def job() -> None:
            if stop.is_set():
                return
            try:
                with cancel.scope(stop), self.meter.reading(len(samples)):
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
            del job  # Otherwise it keeps its block in memory until the next one comes.

    def _fetch(self, block: int, samples: Ints) -> Fetched:
        number, inner = self.catalog.part_of(block)
        fetched = Fetched()

        def attempt(some: Ints) -> DamageError | None:
            try:
                self._fill(fetched, number, inner, some, (some & SAMPLE_MASK) - self.catalog.firsts[block])
            except DamageError as error:
                return type(error)(
                    str(error)
                )  # A copy, since the error's traceback would keep the slot alive.
            return None

        if (error := attempt(samples)) is not None:
            # A truncated shard has whole samples before the cut. Halving finds how many.
            good, bad = 0, 1 if isinstance(error, MissingFileError) else len(samples)
            while bad - good > 1:
                middle = (good + bad) // 2
                good, bad = (middle, bad) if attempt(samples[good:middle]) is None else (good, middle)
            fetched.rows |= dict.fromkeys(samples[good:].tolist(), error)
        return fetched

    def _fill(self, fetched: Fetched, part: int, block: int, samples: Ints, members: Ints) -> None:
        slots: list[tuple[int, Bytes]] = []

        def allocate(size: int) -> memoryview:
            slots.append(self.arena.allocate(size))
            return slots[-1][1].data

        found = self.catalog.parts[part].fetch(block, members, allocate)
        start, slot = slots[-1]
        fetched.slots.append(slot)
        fetched.sample_bytes = max(fetched.sample_bytes, len(slot) // len(samples))
        rows = np.empty((len(samples), TASK_ROW.size // 8), "<u8")
        columns = found["offset"] + np.uint64(start), found["length"], found["checksum"], samples, part
        for number, column in enumerate(columns):
            rows[:, number] = column
        fetched.rows.update(zip(samples.tolist(), rows.view(f"V{TASK_ROW.size}").ravel().tolist()))


class _Repeats:
    """Keeps the runs that come again and again in memory. A rare class would otherwise cost a read a sample."""

    def __init__(self, reader: Reader, stop: threading.Event) -> None:
        self._reader, self._stop = reader, stop
        self._kept: OrderedDict[bytes, Future[Fetched]] = OrderedDict()  # by samples, the last used last
        self._unweighed: deque[Future[Fetched]] = deque()
        self._bytes = 0

    def read(self, block: int, samples: Ints) -> Future[Fetched]:
        if not len(samples) or int(samples[0]) >> SAMPLE_BITS < 2:  # Many samples come twice, and no more.
            return self._reader.read(block, samples, self._stop)
        stored = samples & SAMPLE_MASK
        if (source := self._kept.pop(key := stored.tobytes(), None)) is None:
            self._make_room()
            self._unweighed.append(source := self._reader.read(block, stored, self._stop))
        self._kept[key] = source
        future: Future[Fetched] = Future()
        source.add_done_callback(lambda done: _renumber(done, samples.tolist(), future))
        return future

    def _make_room(self) -> None:
        while self._unweighed and self._unweighed[0].done():
            self._bytes += _weight(self._unweighed.popleft())
        while self._bytes > _KEPT_BYTES and self._kept and next(iter(self._kept.values())).done():
            self._bytes -= _weight(self._kept.popitem(last=False)[1])


def _weight(read: Future[Fetched]) -> int:
    slots = [] if read.exception() else read.result().slots
    return 8192 + sum(map(len, slots))  # A slot is rounded up to pages, and has its Python objects.


def _renumber(read: Future[Fetched], samples: list[int], out: Future[Fetched]) -> None:
    """The same bytes, as another occurrence of their samples."""
    try:
        source, rows = read.result(), {}
        for sample in samples:
            if isinstance(row := source.rows[sample & SAMPLE_MASK], bytes):
                *place, _, part = TASK_ROW.unpack(row)
                row = TASK_ROW.pack(*place, sample, part)
            rows[sample] = row
        out.set_result(replace(source, rows=rows))
    except BaseException as error:
        out.set_exception(error)


class _Epoch:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.reads: dict[int, Future[Fetched]] = {}
        self.fetched: dict[int, Fetched] = {}  # the runs that batches have begun on, and not used up
        self.issued = 0
        self.needed = 0  # the runs before this one have been asked for by a batch
        self.sample_bytes = 0  # the most that any run so far had on average


class ReadAhead:
    """Turns schedules into requests, straight through the ends of epochs. For one thread.

    It runs once a batch with cold caches, where plain lists cost less than NumPy's calls.
    """

    def __init__(self, reader: Reader, schedules: Iterator[Schedule], stop: threading.Event) -> None:
        self._reader, self._schedules, self._stop = reader, schedules, stop
        self._epochs: deque[_Epoch] = deque()  # this one, and the next once reading has reached it
        self._repeats = _Repeats(reader, stop)

    def requests(self, wait: Wait, most_whole: Callable[[int], int]) -> Generator[BatchRequest, None, None]:
        """A batch whose stored bytes pass `most_whole(samples)` comes in portions, each read when it is due."""
        while self._epochs or self._open_epoch():
            epoch = self._epochs[0]
            for samples, owners in epoch.schedule.batches:
                yield from self._batch(
                    epoch, samples.tolist(), owners.tolist(), wait, most_whole(len(samples))
                )
            self._epochs.popleft()

    def _batch(
        self, epoch: _Epoch, samples: list[int], owners: list[int], wait: Wait, most: int
    ) -> Iterator[BatchRequest]:
        def portions() -> Iterator[BatchRequest]:
            limit = PORTION_BYTES if request.portion else most
            # The estimate spares ordinary batches the sum.
            if len(request.rows) * epoch.sample_bytes > limit and request.lengths().sum() > limit:
                yield from request.give_up_portions()

        self._read_ahead(min(max(owners, default=-1) + 1, epoch.needed + _RUNS_AT_ONCE))
        request = BatchRequest(epoch.schedule.epoch, [], [], [], [])
        for sample, run in zip(samples, owners):
            if (source := epoch.fetched.get(run)) is None:
                yield from portions()
                if run >= epoch.needed:
                    self._read_ahead(run + 1)
                if not (read := epoch.reads.pop(run)).done():
                    wait(read, self._reader.catalog.describe(sample & SAMPLE_MASK))
                source = epoch.fetched[run] = read.result()
                epoch.sample_bytes = max(epoch.sample_bytes, source.sample_bytes)
            if isinstance(row := source.rows.pop(sample), bytes):
                request.samples.append(sample)
                request.rows.append(row)
                request.sources.append(source)
            else:
                request.damage.append((sample, row))
            if not source.rows:
                del epoch.fetched[run]
        yield from portions()
        yield request

    def _read_ahead(self, needed: int) -> None:
        current = self._epochs[0]
        current.needed = max(current.needed, needed)
        beyond = self._issue(current, current.needed + self._reader.ahead * current.schedule.reach)
        if beyond > 0 and (len(self._epochs) > 1 or self._open_epoch()):
            self._issue(self._epochs[1], beyond)

    def _issue(self, epoch: _Epoch, stop: int) -> int:
        """Start the reads before `stop`. Returns how far that is past the epoch's end."""
        runs = epoch.schedule.runs
        for run in range(epoch.issued, min(stop, len(runs))):
            samples = runs[run : run + 1].samples()
            samples.sort()
            epoch.reads[run] = self._repeats.read(int(runs.block[run]), samples)
            epoch.issued = run + 1
        return stop - len(runs)

    def _open_epoch(self) -> bool:
        if (schedule := next(self._schedules, None)) is not None:
            self._epochs.append(_Epoch(schedule))
        return schedule is not None
