"""The training process's side of the two ways that batches are made: by other processes, or in the calling thread."""

import contextlib
import pickle
import threading
import time
from concurrent.futures import Future
from typing import Any

from shardkit.errors import ShardkitError, warn
from shardkit.loader import coordinator
from shardkit.loader.config import Setup
from shardkit.loader.coordinator import Orders
from shardkit.loader.order.places import Place
from shardkit.loader.order.schedule import Listed
from shardkit.loader.reader import Reader
from shardkit.loader.report import Meter
from shardkit.loader.tasks import Made, Stream
from shardkit.loader.workers import process
from shardkit.loader.workers.decode import BatchDecoder
from shardkit.loader.workers.messages import Job, Result, Task
from shardkit.processes import children
from shardkit.processes.crew import Crew, Work
from shardkit.processes.limits import explained
from shardkit.processes.shared_memory import Arena, Bytes, file_with
from shardkit.processes.waiting import holding, wait_patiently
from shardkit.storage.reopening import pickled_with_access
from shardkit.storage.urls import environment_without_secrets

CLOSED = "The loader was closed during this pass. A new pass starts it again."
_LOOK_SECONDS = 0.25  # A child that a user's step forked can keep a dead worker's connection open.


class CoordinatorLostError(ShardkitError):
    pass


class Coordinated:
    """A coordinator and its workers. Nothing happens here but in `start`, `take` and `close`."""

    def __init__(self, setup: Setup, orders: Orders, batches: Arena, meter: Meter) -> None:
        self.setup, self._orders, self._batches, self._meter = setup, orders, batches, meter
        self._slots: dict[int, Bytes] = {}  # those that the coordinator has
        self._number, self._closed, self._size = 0, False, orders.sizes.of_slot(Job.BATCH)
        self._holdup = "the coordinator process, to start"
        self._made: Made | Exception | None = None
        self._started, self._on_gpu = contextlib.ExitStack(), False

    def start(self, place: Place) -> None:
        if not self._number:
            self._launch()
        self._number += 1
        if isinstance(self._made, Made):
            self._replace(self._made)
        self._made = None
        if self._on_gpu:
            self._crew.leader.send("gpu")
        self._crew.leader.send("start", self._number, place)

    def add(self, listed: Listed) -> None:
        self._crew.leader.send("listed", listed)

    def move_to_gpu(self) -> None:
        self._on_gpu = True
        if self._number:
            self._crew.leader.send("gpu")

    def is_ready(self, seconds: float = 0) -> bool:
        """Whether `take` would not wait. It waits this long for that."""
        leader, deadline = self._crew.leader, time.monotonic() + seconds
        while self._made is None:
            try:
                arrived = leader.has_message(min(max(deadline - time.monotonic(), 0), _LOOK_SECONDS))
                message = leader.connection.recv() if arrived else None
            except (EOFError, OSError):
                message = ("ended",)
            if self._closed:
                raise ShardkitError(CLOSED)
            if message is not None:
                self._read(*message)
            elif time.monotonic() >= deadline:
                return False
            elif leader.has_ended():
                self._read("ended")
            else:
                self._crew.replace_ended()
        return True

    def take(self, timeout: float | None) -> tuple[Made, Bytes]:
        wait_patiently(self.is_ready, timeout, lambda: self._holdup)
        made, self._made = self._made, None
        if not isinstance(made, Made):
            raise made  # type: ignore[misc]
        made.result.batch = pickle.loads(made.result.batch)
        return made, self._replace(made)

    def interrupt(self) -> None:
        """For another thread. A `take` under way ends."""
        self._closed = True

    def close(self) -> None:
        self._started.close()
        self._slots.clear()

    def _launch(self) -> None:
        setup, steps, enter = self.setup, self.setup.spec.user_steps, self._started.enter_context
        environment = environment_without_secrets() | {"CUDA_VISIBLE_DEVICES": ""}
        with explained("start the loader"):
            self._read_buffer = enter(file_with(b""))
            self._started.callback(self._read_buffer.truncate, 0)  # A step's own child may still map it.
            files = [self._read_buffer.fileno(), self._batches.descriptor]
            warm_up = steps.warm_up if steps else None
            work = Work(
                process.serve, files, environment, setup.spec, setup.pickled_spec, warm_up, setup.locks
            )
            self._crew = enter(contextlib.closing(Crew(work)))
            self._crew.start_leader(coordinator.serve, pickled_with_access(self._orders))
        # Under a limit on processes, more than one would leave no room for the coordinator's threads.
        self._crew.hire(1)
        self._lend(self._orders.most_tasks + coordinator.FINISHED_AHEAD)

    def _read(self, kind: str, *values: Any) -> None:
        if kind == "made":
            number, made, self._size, reads = values
            self._meter.merge(reads)
            if number == self._number:
                self._made = made
            else:
                self._replace(made)
        elif kind == "error" and values[0] in (self._number, None):
            self._made = values[1]
        elif kind == "holdup":
            (self._holdup,) = values
        elif kind == "warning":
            warn(*values)
        elif kind == "ready":
            self._crew.hire(self._orders.workers, spare_descriptors=values[0])
        elif kind == "lost":
            self._crew.replace(*values)
        elif kind == "ended":
            how = self._crew.leader.end(grace=1)
            self._made = CoordinatorLostError(f"The loader's coordinator process {how}.")

    def _replace(self, made: Made) -> Bytes:
        """Take a slot back, and lend another."""
        self._lend(1)
        return self._slots.pop(made.offset)

    def _lend(self, count: int) -> None:
        self._slots.update(slots := [self._batches.allocate(self._size) for _ in range(count)])
        self._crew.leader.send("slots", *((offset, len(slot)) for offset, slot in reversed(slots)))


class Inline:
    """With no workers there is no other process. Threads read, and the user's own transform object runs."""

    def __init__(self, setup: Setup, orders: Orders, batches: Arena, meter: Meter) -> None:
        self.setup, self._orders, self._batches = setup, orders, batches
        self._stream: Stream | None = None
        self._decoder = setup, BatchDecoder(setup.spec)
        self._woken, self._closed = threading.Event(), False
        self._timeout: float | None = None
        self._on_gpu = False
        with contextlib.ExitStack() as started, explained("start the loader"):
            read_buffer = started.enter_context(contextlib.closing(Arena()))
            self._reader = started.enter_context(
                contextlib.closing(Reader(orders.catalog, read_buffer, meter))
            )
            self._started = started.pop_all()

    def start(self, place: Place) -> None:
        if self._stream is not None:
            self._stream.close()
        orders = self._orders
        self._stream = Stream(self._reader, place, orders.sizes, self._run, self._wait, skip=orders.skip)

    def add(self, listed: Listed) -> None:
        assert self._stream is not None
        self._stream.ahead.add(listed)

    def move_to_gpu(self) -> None:
        self._on_gpu = True

    def is_ready(self) -> bool:
        return False

    def take(self, timeout: float | None) -> tuple[Made, Bytes]:
        assert self._stream is not None
        self._timeout = timeout
        decoding = self._stream.begin(
            *self._batches.allocate(self._orders.sizes.of_slot(Job.BATCH)), self._on_gpu
        )
        if decoding is None or self._closed:
            raise ShardkitError(CLOSED)
        return self._stream.collect(decoding), decoding.slot

    def interrupt(self) -> None:
        self._closed = True
        self._woken.set()

    def close(self) -> None:
        with self._started:
            stream, self._stream = self._stream, None
            if stream is not None:
                stream.close()

    def _run(self, task: Task, held: Any) -> Future[Result]:
        if self._decoder[0] is not self.setup:
            self._decoder = self.setup, BatchDecoder(self.setup.spec)
        future, steps = Future[Result](), self.setup.spec.user_steps
        with contextlib.ExitStack() as stack:
            # They seed the global generators, so one thread may run them at a time.
            if steps or self.setup.spec.collator:
                stack.enter_context(
                    holding(
                        _turn[0], self._timeout, "another thread, which runs a transform with num_workers=0"
                    )
                )
            if steps:
                stack.enter_context(steps.generators_restored())
            future.set_result(process.run_task(self._decoder[1], self._reader.arena.mapping, held[1], task))
        return future

    def _wait(self, read: Future[Any] | None, what: str) -> None:
        if read is not None:
            read.add_done_callback(lambda _: self._woken.set())
            while not (read.done() or self._closed):
                wait_patiently(self._woken.wait, self._timeout, lambda: what)
                self._woken.clear()
        if self._closed:
            raise ShardkitError(CLOSED)


_turn = [threading.RLock()]
children.after_fork(lambda: _turn.__setitem__(0, threading.RLock()))
