"""Batches in order, made ahead of the loop that takes them."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from shardkit.errors import ShardkitError, warn
from shardkit.loader.order.schedule import Schedule
from shardkit.loader.reader import Window
from shardkit.loader.stages import Made, Making, Pipeline

STALL_SECONDS = 60.0
CLOSED = "The loader was closed during this pass. A new pass starts it again."
_ON_DEVICE = 2  # batches that wait, sent, for the loop


class _Stopped(Exception):
    pass


class Stream:
    """One thread takes batches from the reader to the workers, and one from the workers to the device.

    With no workers, the caller's thread does both. An error reaches the caller when its batch is due.
    """

    def __init__(self, pipeline: Pipeline, schedules: Iterator[Schedule], timeout: float | None) -> None:
        self._pipeline, self._timeout = pipeline, timeout
        self._stop = threading.Event()
        # One for each thread, since waking one that has nothing to do costs more than a batch's bookkeeping.
        lock = threading.RLock()
        self._feeder, self._sender, self._consumer = (threading.Condition(lock) for _ in range(3))
        self._tickets = Window(pipeline.reader, schedules, self._stop).tickets(self._await_read)
        self._making: deque[Making | BaseException] = deque()
        self._made: deque[Made | BaseException] = deque()
        self._reading = ""
        self._threads = [
            threading.Thread(target=self._relay, args=(step, out), name="shardkit-stream", daemon=True)
            for step, out in ((self._feed, self._making), (self._send, self._made))
            if pipeline.workers
        ]
        for thread in self._threads:
            thread.start()

    def take(self) -> Made:
        pipeline = self._pipeline
        if pipeline.pool is None:
            if (ticket := next(self._tickets, None)) is None:
                raise ShardkitError(CLOSED)
            return pipeline.finish(pipeline.begin(ticket, self._stop))
        with self._consumer:
            self._await_as_consumer(lambda: bool(self._made))
            made = self._made.popleft()
            self._sender.notify()
        pipeline.pool.report_deaths()
        if isinstance(made, BaseException):
            raise made
        return made

    def interrupt(self) -> None:
        self._stop.set()
        _wake(self._feeder, self._sender, self._consumer)

    def close(self) -> None:
        self.interrupt()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(10)
        with contextlib.suppress(ValueError):  # It is running, if a finaliser calls this from the feeder.
            self._tickets.close()
        with self._consumer:
            self._making.clear()
            self._made.clear()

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
        # One batch a worker in hand and one queued, and two spare to cover a slow batch at the head.
        self._await(self._feeder, lambda: len(self._making) < 2 * self._pipeline.workers + 2)
        if (ticket := next(self._tickets, None)) is None:
            raise _Stopped
        making = self._pipeline.begin(ticket, self._stop)
        self._making.append(making)
        making.future.add_done_callback(lambda _: _wake(self._sender))

    def _send(self) -> None:
        self._await(
            self._sender,
            lambda: len(self._made) < _ON_DEVICE and bool(self._making) and _done(self._making[0]),
        )
        if isinstance(making := self._making[0], BaseException):
            raise making
        self._made.append(self._pipeline.finish(making))
        self._making.popleft()
        _wake(self._consumer, self._feeder)

    def _await_read(self, read: Future[Any], what: str) -> None:
        self._reading, start = what, time.perf_counter()
        if self._pipeline.workers:
            read.add_done_callback(lambda _: _wake(self._feeder))
            self._await(self._feeder, read.done)
        else:
            read.add_done_callback(lambda _: _wake(self._consumer))
            self._await_as_consumer(read.done)
        self._pipeline.meter.add({"unread": time.perf_counter() - start}, 0)

    def _await(self, woken: threading.Condition, ready: Callable[[], bool]) -> None:
        with woken:
            woken.wait_for(lambda: self._stop.is_set() or ready())
        if self._stop.is_set():
            raise _Stopped

    def _await_as_consumer(self, ready: Callable[[], bool]) -> None:
        start, patience = time.monotonic(), STALL_SECONDS
        while True:
            limit = min(patience, self._timeout or patience)
            with self._consumer:
                self._consumer.wait_for(
                    lambda: self._stop.is_set() or ready(), start + limit - time.monotonic()
                )
            if self._stop.is_set():
                raise ShardkitError(CLOSED)
            if ready():
                return
            stall = f"No batch came for {limit:g} s. The loader is waiting for {self._holdup()}."
            if limit == self._timeout:
                raise ShardkitError(f"{stall} If that is only slow, raise timeout=.")
            warn(f"{stall} timeout= turns this into an error.")
            patience *= 2

    def _holdup(self) -> str:
        head = next(iter(self._making.copy()), None)
        if not isinstance(head, Making) or self._pipeline.pool is None:
            return f"storage, to read {self._reading or 'the first block'}"
        if head.future.done():
            return "the transfer to the device"
        return f"{self._pipeline.pool.whereabouts(head.future)}, to decode and transform a batch"


def _wake(*conditions: threading.Condition) -> None:
    for condition in conditions:
        with condition:
            condition.notify_all()


def _done(making: Making | BaseException) -> bool:
    return isinstance(making, BaseException) or making.future.done()
