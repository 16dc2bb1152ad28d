"""Turns schedules into requests for batches. Reads start a little ahead of need, and are dropped when used up."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardkit.errors import DamageError
from shardkit.loader.order.runs import SAMPLE_BITS, SAMPLE_MASK, WHOLE, Ints
from shardkit.loader.order.schedule import Listed, Schedule
from shardkit.loader.reader import Fetched, Reader
from shardkit.loader.workers.messages import TASK_ROW

Wait = Callable[[Future[Any], str], None]  # returns when a read is done; it is told what the read is
PORTION_BYTES = 16 << 20  # of stored samples
_READS_AT_ONCE = 12  # the most that a batch asks for before it reaches them
_LEAST_BULK = WHOLE // 16  # that a read counts for, when it is ahead of need
_KEPT_BYTES = 256 << 20  # of runs that repeat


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


class _Repeats:
    """Keeps the runs that come again and again in memory. A rare class would otherwise cost a read a sample."""

    def __init__(self, reader: Reader, stop: threading.Event) -> None:
        self._reader, self._stop = reader, stop
        self._kept: OrderedDict[bytes, Future[Fetched]] = OrderedDict()  # by samples, the last used last
        self._unweighed: deque[Future[Fetched]] = deque()
        self._bytes = 0

    def read(self, samples: Ints) -> Future[Fetched]:
        if int(samples[0]) >> SAMPLE_BITS < 2:  # Many samples come twice, and no more.
            return self._reader.read(samples, self._stop)
        stored = samples & SAMPLE_MASK
        if (source := self._kept.pop(key := stored.tobytes(), None)) is None:
            self._make_room()
            self._unweighed.append(source := self._reader.read(stored, self._stop))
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


class _Reading:
    """A schedule, and how far its reads have come."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.reads: dict[int, Future[Fetched]] = {}
        self.fetched: dict[int, Fetched] = {}  # the reads that batches have begun on, and not used up
        self.issued = 0
        self.needed = 0  # the reads before this one have been asked for by a batch
        self.early: deque[int] = deque()  # the bulk of each that was issued, and is not needed yet


class ReadAhead:
    """It reads straight through the ends of schedules. For one thread.

    It runs once a batch with cold caches, where plain lists cost less than NumPy's calls.
    """

    def __init__(self, reader: Reader, schedules: Iterator[Schedule | Listed], stop: threading.Event) -> None:
        self._reader, self._schedules, self._stop = reader, schedules, stop
        self._open: deque[_Reading] = deque()  # this one, and those that reading has reached
        self._repeats = _Repeats(reader, stop)
        self._early = 0  # the bulk of all reads that are not needed yet
        self._sample_bytes = 0  # the most that any read so far had on average

    def add(self, schedule: Schedule | Listed) -> None:
        if isinstance(schedule, Listed):
            catalog = self._reader.catalog
            schedule = schedule.schedule(catalog.counts, catalog.firsts, self._reader.threads)
        self._open.append(_Reading(schedule))

    def requests(
        self, wait: Wait, most_whole: Callable[[int], int]
    ) -> Generator[BatchRequest | None, None, None]:
        """None while nothing is scheduled. A batch whose stored bytes pass `most_whole(samples)` comes in portions."""
        while True:
            if not (self._open or self._open_next()):
                yield None
                continue
            reading = self._open[0]
            for samples, owners in reading.schedule.batches:
                yield from self._batch(
                    reading, samples.tolist(), owners.tolist(), wait, most_whole(len(samples))
                )
            self._early -= sum(self._open.popleft().early)

    def _batch(
        self, reading: _Reading, samples: list[int], owners: list[int], wait: Wait, most: int
    ) -> Iterator[BatchRequest]:
        def portions() -> Iterator[BatchRequest]:
            limit = PORTION_BYTES if request.portion else most
            # The estimate spares ordinary batches the sum.
            if len(request.rows) * self._sample_bytes > limit and request.lengths().sum() > limit:
                yield from request.give_up_portions()

        self._need(min(max(owners, default=-1) + 1, reading.needed + _READS_AT_ONCE))
        request = BatchRequest(reading.schedule.epoch, [], [], [], [])
        for sample, owner in zip(samples, owners):
            if (source := reading.fetched.get(owner)) is None:
                yield from portions()
                if owner >= reading.needed:
                    self._need(owner + 1)
                if not (read := reading.reads.pop(owner)).done():
                    wait(read, self._reader.catalog.describe(sample & SAMPLE_MASK))
                source = reading.fetched[owner] = read.result()
                self._sample_bytes = max(self._sample_bytes, source.sample_bytes)
            if isinstance(row := source.rows.pop(sample), bytes):
                request.samples.append(sample)
                request.rows.append(row)
                request.sources.append(source)
            else:
                request.damage.append((sample, row))
            if not source.rows:
                del reading.fetched[owner]
        yield from portions()
        yield request

    def _need(self, count: int) -> None:
        """Start the first `count` reads of this schedule, and the usual amount beyond them."""
        current = self._open[0]
        while current.needed < count and (current.early or self._issue(current)):
            self._early -= current.early.popleft()
            current.needed += 1
        number = 0
        while self._early < self._reader.ahead * WHOLE:
            if number == len(self._open) and (self._spans_epochs() or not self._open_next()):
                return
            number += not self._issue(self._open[number])

    def _spans_epochs(self) -> bool:
        return self._open[-1].schedule.epoch > self._open[0].schedule.epoch

    def _issue(self, reading: _Reading) -> bool:
        """Start a schedule's next read, if it has one."""
        samples, bulk = next(reading.schedule.reads, (None, 0))
        if samples is None:
            return False
        reading.reads[reading.issued] = (
            self._repeats.read(np.sort(samples))
            if reading.schedule.counts_repeats
            else self._reader.read(samples, self._stop)
        )
        reading.issued += 1
        reading.early.append(max(bulk, _LEAST_BULK))
        self._early += reading.early[-1]
        return True

    def _open_next(self) -> bool:
        if (schedule := next(self._schedules, None)) is not None:
            self.add(schedule)
        return schedule is not None
