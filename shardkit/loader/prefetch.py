"""Makes batches in order, ahead of the loop that takes them."""

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import Any

from shardkit.cores import usable_cores
from shardkit.errors import ShardkitError, warn
from shardkit.finalisers import when_dropped
from shardkit.loader.config import Setup
from shardkit.loader.order.ranks import ranks_on_node
from shardkit.loader.order.schedule import Schedule
from shardkit.loader.reader import BatchRequest, ReadAhead
from shardkit.loader.report import Meter
from shardkit.loader.stages import Decoded, Stages
from shardkit.loader.tasks import Decoding
from shardkit.loader.workers.limits import explained
from shardkit.options import whole_number

STALL_SECONDS = 60.0
CLOSED = "The loader was closed during this pass. A new pass starts it again."
_ON_DEVICE = 2  # batches that have been sent to the device, and wait for the loop
_FEWEST_BATCHES = 3  # under way, so that workers have portions while one batch is joined
_WARNED_SINGLY = 20  # After this many skipped samples, a warning comes each time that the count doubles.
_CLOSE_SECONDS = 10
_MOST_WORKERS = 1024  # More is a slip, and would start processes until the machine stops.
# A user's steps seed the global generators, so one thread of a process may run them at a time.
_inline_steps_locks: dict[int, Any] = {}


class Prefetcher:
    """Keeps the workers alive between batches and epochs, and starts a new stream when the position jumps.

    It never refers to its loader, so a loader that is dropped can close it.
    """

    def __init__(self, setup: Setup, workers: int | None, timeout: float | None) -> None:
        if workers is not None:
            whole_number("num_workers", workers, 0, _MOST_WORKERS)
        self.setup, self._workers, self.timeout = setup, workers, timeout
        self.meter = Meter()
        self.closings = 0  # how often the user has closed the loader, which ends the passes under way
        self._stages: Stages | None = None
        self._stream: _Stream | None = None
        self._at: Hashable = None
        self._noticed: set[str] = set()
        self._lock = threading.RLock()  # Another thread may close it.
        self._pid = os.getpid()

    @property
    def workers(self) -> int:
        return usable_cores(ranks_on_node()) if self._workers is None else self._workers

    def another(self) -> "Prefetcher":
        """One with the same settings, and workers of its own."""
        return Prefetcher(self.setup, self._workers, self.timeout)

    def take(
        self, at: Hashable, following: Hashable, schedules: Callable[[], Iterator[Schedule]]
    ) -> tuple[dict[str, Any], int]:
        """The batch at the position `at`, and its number of images. The stream then stands at `following`.

        If it stood elsewhere, `schedules` is called for the batches from `at` on.
        """
        self._forget_if_forked()
        with holding(self._lock, self.timeout, "another thread, which takes a batch from it"):
            try:
                if self._stages is None:
                    self._stages = Stages(self.setup, self.workers, self.meter)
                if self._stream is None or self._at != at:
                    self._stop_stream()
                    self.setup.stage.start()
                    self._stream = _Stream(self._stages, schedules(), self.timeout)
                    self._stream.start()
                decoded = self._stream.take()
            except BaseException:
                self.close()  # A worker may be stuck, and the program may be about to end.
                raise
            self._at = following
        for notice in decoded.notices:
            if notice not in self._noticed:
                self._noticed.add(notice)
                warn(notice)
        for error in decoded.skipped:
            self.meter.skipped += 1
            count = self.meter.skipped
            if count <= _WARNED_SINGLY or count.bit_count() == 1:
                warn(f"Skipped a damaged sample ({count:,} so far). {error}")
        return self.setup.stage.receive(decoded.pending), decoded.images

    def run(self, schedule: Schedule, batches: int) -> Iterator[tuple[dict[str, Any], int]]:
        """What `take` gives, for each of the first batches of one schedule."""
        for number in range(batches):
            yield self.take(number, number + 1, lambda: iter([schedule]))

    def stands_at(self, at: Hashable) -> bool:
        return self._stream is not None and self._at == at

    def close(self) -> None:
        self._forget_if_forked()
        if (stream := self._stream) is not None:
            stream.interrupt()  # A thread that waits in `take` holds the lock.
        # A thread that is stuck in a user's step holds it for good. If that returns, it closes the rest itself.
        if self._lock.acquire(timeout=_CLOSE_SECONDS):
            with contextlib.ExitStack() as steps:  # Each is taken, even if Ctrl-C ends another.
                steps.callback(self._lock.release)
                stages, self._stages = self._stages, None
                if stages is not None:
                    steps.callback(stages.close)
                self._stop_stream()

    def close_with(self, owner: object) -> None:
        """Close when `owner` is dropped, or the program ends."""
        when_dropped(owner, self._close_dropped, essential=True)

    def _close_dropped(self) -> None:
        # The garbage collector may run this in one of the loader's own threads, which may hold any lock.
        if threading.current_thread().name.startswith("shardkit"):
            threading.Thread(target=self.close, name="shardkit-close", daemon=True).start()
        else:
            self.close()

    def _stop_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    def _forget_if_forked(self) -> None:
        """A forked child has none of the threads, and must leave the workers alone."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._stages = self._stream = None
            self.meter, self._lock = Meter(), threading.RLock()


class _Stopped(Exception):
    pass


class _Stream:
    """One thread takes batches from the reader to the workers, and one from the workers to the device.

    With no workers, the caller's thread does both. An error reaches the caller when its batch is due.
    """

    def __init__(self, stages: Stages, schedules: Iterator[Schedule], timeout: float | None) -> None:
        self._stages, self._timeout = stages, timeout
        self._stop = threading.Event()
        # Each thread has its own condition, since a needless wake-up costs more than a batch's bookkeeping.
        lock = threading.RLock()
        self._feeder, self._sender, self._consumer = (threading.Condition(lock) for _ in range(3))
        self._requests = ReadAhead(stages.reader, schedules, self._stop).requests(
            self._await_read, stages.tasks.most_whole
        )
        self._decoding: deque[Decoding | BaseException] = deque()
        self._decoded: deque[Decoded | BaseException] = deque()
        self._reading = ""
        # Each worker has one task in hand and one queued. Two more keep them busy while the oldest is slow.
        self._most_tasks = 2 * stages.workers + 2
        self._portions_out = 0
        self._cutting: Decoding | None = None  # the batch whose portions are being handed out
        self._threads = [
            threading.Thread(target=self._relay, args=(step, out), name="shardkit-stream", daemon=True)
            for step, out in ((self._feed, self._decoding), (self._send, self._decoded))
            if stages.workers
        ]

    def start(self) -> None:
        with explained("start the loader"):
            for thread in self._threads:
                thread.start()

    def take(self) -> Decoded:
        stages = self._stages
        if stages.pool is None:
            try:
                decoding = self._begin()
            except _Stopped:
                raise ShardkitError(CLOSED) from None
            if self._stop.is_set():
                raise ShardkitError(CLOSED)
            return stages.finish(decoding)
        with self._consumer:
            self._await_as_consumer(lambda: bool(self._decoded))
            decoded = self._decoded.popleft()
            self._sender.notify()
        stages.pool.report_deaths()
        if isinstance(decoded, BaseException):
            raise decoded
        return decoded

    def interrupt(self) -> None:
        self._stop.set()
        _wake(self._feeder, self._sender, self._consumer)

    def close(self) -> None:
        self.interrupt()
        for thread in self._threads:
            if thread.is_alive():
                thread.join(_CLOSE_SECONDS)
        with contextlib.suppress(ValueError):  # It is running, if the feeder is stuck.
            self._requests.close()
        with self._consumer:
            self._decoding.clear()
            self._decoded.clear()
            self._cutting = None

    def _inline_turn(self) -> contextlib.AbstractContextManager[None]:
        if self._stages.workers or self._stages.setup.spec.user_steps is None:
            return contextlib.nullcontext()
        lock = _inline_steps_locks.setdefault(os.getpid(), threading.RLock())
        return holding(lock, self._timeout, "another thread, which runs a transform with num_workers=0")

    def _relay(self, step: Callable[[], None], out: deque[Any]) -> None:
        try:
            while True:
                step()
        except _Stopped:
            pass
        except BaseException as error:
            out.append(error)
            _wake(self._sender, self._consumer)

    def _feed(self) -> None:
        self._await(self._feeder, self._has_room_for_a_batch)
        self._decoding.append(decoding := self._begin())
        decoding.future.add_done_callback(lambda _: _wake(self._sender))

    def _begin(self) -> Decoding:
        """Hand out the next batch, whole or in portions."""
        if not (request := self._next_request()).portion:
            with self._inline_turn():
                return self._stages.begin(request, self._stop)
        portions = self._stages.begin_portions(request.epoch, self._stop)
        self._cutting = portions.decoding
        while True:
            self._await(self._feeder, self._has_room_for_a_portion)
            self._count_portion(1)
            with self._inline_turn():
                portions.add(request).add_done_callback(lambda _: self._count_portion(-1))
            if request.last:
                self._cutting = None
                return portions.decoding
            request = self._next_request()

    def _next_request(self) -> BatchRequest:
        if (request := next(self._requests, None)) is None:
            raise _Stopped
        return request

    def _count_portion(self, change: int) -> None:
        with self._feeder:
            self._portions_out += change
            self._feeder.notify()

    def _has_room_for_a_batch(self) -> bool:
        """A batch in portions keeps many workers busy, so fewer such batches are under way."""
        portions = self._portions_of_each()
        return len(portions) < _FEWEST_BATCHES or sum(n // 2 or 1 for n in portions) < self._most_tasks

    def _has_room_for_a_portion(self) -> bool:
        return self._portions_out + self._portions_of_each().count(0) < self._most_tasks

    def _portions_of_each(self) -> list[int]:
        return [batch.portions for batch in self._decoding.copy() if isinstance(batch, Decoding)]

    def _send(self) -> None:
        self._await(
            self._sender,
            lambda: len(self._decoded) < _ON_DEVICE and bool(self._decoding) and _done(self._decoding[0]),
        )
        if isinstance(decoding := self._decoding[0], BaseException):
            raise decoding
        self._decoded.append(self._stages.finish(decoding))
        self._decoding.popleft()
        _wake(self._consumer, self._feeder)

    def _await_read(self, read: Future[Any], what: str) -> None:
        self._reading, start = what, time.perf_counter()
        if self._stages.workers:
            read.add_done_callback(lambda _: _wake(self._feeder))
            self._await(self._feeder, read.done)
        else:
            read.add_done_callback(lambda _: _wake(self._consumer))
            self._await_as_consumer(read.done)
        self._stages.meter.add({"unread": time.perf_counter() - start}, 0)

    def _await(self, woken: threading.Condition, ready: Callable[[], bool]) -> None:
        with woken:
            woken.wait_for(lambda: self._stop.is_set() or ready())
        if self._stop.is_set():
            raise _Stopped

    def _await_as_consumer(self, ready: Callable[[], bool]) -> None:
        def wait(seconds: float) -> bool:
            with self._consumer:
                return self._consumer.wait_for(lambda: self._stop.is_set() or ready(), seconds)

        _wait_patiently(wait, self._timeout, self._holdup)
        if self._stop.is_set():
            raise ShardkitError(CLOSED)

    def _holdup(self) -> str:
        head = next(iter(self._decoding.copy()), None if self._has_room_for_a_portion() else self._cutting)
        if not isinstance(head, Decoding) or self._stages.pool is None:
            return f"storage, to read {self._reading or 'the first block'}"
        if head.future.done():
            return "the transfer to the device"
        return f"{self._stages.pool.whereabouts(head.future)}, to decode and transform a batch"


def _wait_patiently(wait: Callable[[float], bool], timeout: float | None, holdup: Callable[[], str]) -> None:
    """Every wait of the training loop: it warns at longer and longer intervals, and gives up at `timeout`."""
    start, patience = time.monotonic(), STALL_SECONDS
    while not wait(max(start + (limit := min(patience, timeout or math.inf)) - time.monotonic(), 0)):
        stall = f"No batch came for {limit:g} s. The loader is waiting for {holdup()}."
        if limit == timeout:
            raise ShardkitError(f"{stall} If that is only slow, raise timeout=.")
        warn(f"{stall} timeout= turns this into an error.")
        patience *= 2


@contextlib.contextmanager
def holding(lock: Any, timeout: float | None, holder: str) -> Iterator[None]:
    """Hold a lock that the training loop needs. `holder` says who else may have it."""
    try:
        if not lock.acquire(blocking=False):
            _wait_patiently(lambda seconds: lock.acquire(timeout=seconds), timeout, lambda: holder)
        yield
    finally:  # The wait is inside the `try`, since Ctrl-C may come just as it succeeds.
        with contextlib.suppress(RuntimeError):
            lock.release()


def _wake(*conditions: threading.Condition) -> None:
    for condition in conditions:
        with condition:
            condition.notify_all()


def _done(decoding: Decoding | BaseException) -> bool:
    return isinstance(decoding, BaseException) or decoding.future.done()
