"""The process that does a rank's order, reads and handing out, so that the training process has no thread of ours.

It is a fresh interpreter, since an object store's client hangs after a fork. Its threads only read and send. The
training process owns the memory of batches: it lends slots, and gets each one back with a batch in it.
"""

import contextlib
import os
import pickle
import signal
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing import connection
from typing import Any, NamedTuple

from shardkit.loader.order.places import Place
from shardkit.loader.order.schedule import Listed
from shardkit.loader.reader import Reader
from shardkit.loader.report import Meter
from shardkit.loader.tasks import Decoding, Sizes, Stream
from shardkit.loader.workers.messages import Job
from shardkit.loader.workers.pool import Pool
from shardkit.processes.children import portable, receive_connection
from shardkit.processes.limits import explained
from shardkit.processes.outbox import Outbox
from shardkit.processes.shared_memory import Arena, Mapping
from shardkit.shards.catalog import Catalog

_WHO = "The loader's coordinator"
_PARENT = os.getppid()
FINISHED_AHEAD = 2  # batches that wait for the loop
_FEWEST_BATCHES = 3  # under way, so that workers have portions while one batch is joined


class Orders(NamedTuple):
    """What a coordinator is started with."""

    catalog: Catalog
    sizes: Sizes
    workers: int
    most_tasks: int
    skip: bool
    seed: int  # for worker_init_fn


class _Jump(BaseException):
    """The loop wants batches from another place."""


def serve(parent: Any, orders: int, read_buffer: int, batches: int) -> None:
    """The numbers are descriptors of files."""
    outbox = Outbox(parent)
    pool = Pool(lambda pid: outbox.send("lost", pid))
    try:
        with open(orders, "rb") as file, explained("start the loader"):
            outbox.start()
            file.seek(0)
            given = pickle.load(file)
            coordinator = _Coordinator(parent, outbox, given, pool, Arena(read_buffer), Mapping(batches))
        coordinator.run()
    except Exception as error:
        if os.getppid() == _PARENT:
            outbox.send("error", None, portable(error, _WHO))
            outbox.finish()
    finally:
        for pid in pool.busy():  # An idle worker ends when its connection does.
            with contextlib.suppress(OSError):
                os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        os._exit(0)


class _Coordinator:
    def __init__(
        self, parent: Any, outbox: Outbox, orders: Orders, pool: Pool, read_buffer: Arena, batches: Mapping
    ) -> None:
        self._parent, self._orders, self._pool, self._batches = parent, orders, pool, batches
        self._send, self._most_tasks = outbox.send, orders.most_tasks
        self._reader = Reader(orders.catalog, read_buffer, Meter())
        self._wakeup, self._waker = connection.Pipe(duplex=False)
        self._free: list[tuple[int, int]] = []  # The newest goes first, so a spare slot stays untouched.
        self._lent: dict[int, int] = {}
        self._decoding: deque[Decoding | Exception] = deque()
        self._stream: Stream | None = None
        self._listed: deque[Listed] = deque()  # from the user's sampler, and not yet scheduled
        self._on_gpu = False
        self._number, self._portions, self._told = 0, 0, ""
        self._warnings: deque[tuple[str, type]] = deque()
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda text, kind, *_, **__: self._warnings.append((str(text), kind))

    def run(self) -> None:
        # Each read may need a file or a socket, which the workers' connections must leave room for.
        self._send("ready", self._reader.ahead + 4)
        start = None
        while True:
            try:
                if start is not None:
                    self._feed(start)
                self._pump(lambda: False, "")
            except _Jump as jump:
                self._number, start = jump.args
                if self._stream is not None:
                    self._stream.close()
                self._stream = None
                self._decoding.clear()
                self._listed.clear()
                self._pool.drop_queued()

    def _feed(self, start: Place) -> None:
        orders = self._orders
        self._pump(lambda: not self._pool.tasks, "")  # Workers may still write to an earlier stream's slots.
        self._free += self._lent.items()
        self._lent.clear()
        self._stream = stream = Stream(
            self._reader, start, orders.sizes, self._pool.submit, self._wait, skip=orders.skip
        )
        while True:
            self._pump(lambda: self._has_room() or bool(self._listed), "")
            while self._listed:
                stream.ahead.add(self._listed.popleft())
            if not self._has_room():
                continue
            offset, size = self._free.pop()
            self._lent[offset] = size
            try:
                decoding = stream.begin(offset, self._batches.array(offset, size), self._on_gpu)
            except (EOFError, ConnectionError):
                raise
            except Exception as error:  # It is raised when its batch is due.
                return self._decoding.append(error)
            if decoding is None:
                self._free.append((offset, self._lent.pop(offset)))
                self._pump(lambda: bool(self._listed), "")
            else:
                self._decoding.append(decoding)
                self._portions = decoding.portions

    def _has_room(self) -> bool:
        """A batch in portions keeps many workers busy, so fewer such batches are under way."""
        under_way = max(self._most_tasks - len(self._free), len(self._decoding))
        few = under_way < _FEWEST_BATCHES or under_way * (self._portions // 2 or 1) < self._most_tasks
        return few and bool(self._free)

    def _wait(self, read: Future[Any] | None, what: str) -> None:
        if read is None:
            return self._pump(lambda: self._pool.tasks < self._most_tasks, "")
        read.add_done_callback(lambda _: self._waker.send_bytes(b""))
        self._pump(read.done, what)

    def _pump(self, ready: Callable[[], bool], reading: str) -> None:
        """Pass batches on and answer the other processes, until `ready`."""
        patience = 0.05
        while True:
            self._deliver()
            if ready():
                return
            woken = connection.wait([self._parent, self._wakeup, *self._pool.connections()], patience)
            if os.getppid() != _PARENT:
                raise EOFError
            for source in woken:
                if source is self._wakeup:
                    self._wakeup.recv_bytes()
                elif source is not self._parent:
                    self._pool.collect(source)
            if self._parent in woken:
                self._obey(*self._parent.recv())
            elif not woken:
                holdup = reading if reading and not self._decoding else self._pool.holdup()
                if holdup != self._told:
                    self._send("holdup", holdup)
                self._told = holdup
            patience = 0.05 if woken else 0.5

    def _obey(self, command: str, *values: Any) -> None:
        if command == "slots":
            self._free += values
        elif command == "worker":
            with explained("start a worker process"):
                self._pool.add(
                    values[0], receive_connection(self._parent), self._orders.workers, self._orders.seed
                )
        elif command == "listed":
            self._listed += values
        elif command == "gpu":
            self._on_gpu = True
        elif command == "gone":
            self._pool.bury(*values)
        else:
            raise _Jump(*values)

    def _deliver(self) -> None:
        while self._warnings:
            self._send("warning", *self._warnings.popleft())
        while self._stream and self._decoding:
            if isinstance(head := self._decoding[0], Decoding) and not head.future.done():
                return
            self._decoding.popleft()
            try:
                if isinstance(head, Exception):
                    raise head
                made = self._stream.collect(head)
            except Exception as error:
                self._send("error", self._number, portable(error, _WHO))
            else:
                del self._lent[made.offset]
                wanted = self._orders.sizes.of_slot(Job.BATCH)
                self._send("made", self._number, made, wanted, self._reader.meter.drain())
