"""The worker processes: hands out tasks, collects results, and replaces a worker that dies."""

import contextlib
import multiprocessing.connection
import pickle
import signal
import subprocess
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardkit.errors import ShardkitError, counted, warn
from shardkit.loader.workers.messages import Job, Result, Task
from shardkit.loader.workers.process import start_worker
from shardkit.loader.workers.shared_memory import Arena

_EACH = 2  # tasks that a worker holds, so that it never waits for the next
_END_SECONDS = 5  # A process that is stuck in the kernel outlasts even a kill.


@dataclass(eq=False)
class _Assignment:
    task: Task
    held: object  # the memory that a worker may touch until it answers
    stop: threading.Event
    batch: object  # what `whereabouts` knows a portion or a join by
    future: Future[Result] = field(default_factory=Future)
    deaths: int = 0


@dataclass
class _Worker:
    process: subprocess.Popen[bytes]
    connection: Any
    assignments: deque[_Assignment] = field(default_factory=deque)  # the first is the one that it is on


class Pool:
    """One thread owns the workers. They start as work arrives, so a small job starts few."""

    def __init__(self, size: int, spec: bytes, read_buffer: Arena, batches: Arena) -> None:
        self._size = size
        offset, self._spec = batches.allocate(len(spec))
        self._spec[:] = np.frombuffer(spec, np.uint8)
        self._start_with = (read_buffer.descriptor, batches.descriptor, (offset, len(spec)))
        self._workers: list[_Worker] = []
        self._queue: deque[_Assignment] = deque()
        self._notices: deque[str] = deque()
        self._closing = self._woken = False
        self._wakeup, self._waker = multiprocessing.connection.Pipe(duplex=False)
        self._thread = threading.Thread(target=self._run, name="shardkit-workers", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._wakeup.close()
            self._waker.close()
            raise

    def submit(self, task: Task, held: object, stop: threading.Event, batch: object = None) -> Future[Result]:
        """The task is dropped if `stop` is set before a worker takes it."""
        assignment = _Assignment(task, held, stop, batch)
        # A join goes first, since the portions in the queue belong to later batches.
        (self._queue.appendleft if task.job == Job.JOIN else self._queue.append)(assignment)
        # With every worker full, the next result wakes the thread, and it looks at the queue after that.
        workers = list(self._workers)
        if len(workers) < self._size or any(len(worker.assignments) < _EACH for worker in workers):
            self._wake()
        return assignment.future

    def whereabouts(self, future: Future[Result]) -> str:
        for worker in list(self._workers):
            if any(future in (held.future, held.batch) for held in list(worker.assignments)):
                return f"worker process {worker.process.pid}"
        return "a free worker"

    def report_deaths(self) -> None:
        """Warn in the caller's thread, where the user's warning filters can act."""
        while self._notices:
            warn(self._notices.popleft())

    def close(self) -> None:
        self._closing = True
        self._wake()
        for worker in list(self._workers):  # This also frees the thread from a half-sent reply.
            worker.process.kill()
        if self._thread is not threading.current_thread():
            self._thread.join(_END_SECONDS)

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            with contextlib.suppress(OSError):
                self._waker.send_bytes(b"")

    def _run(self) -> None:
        try:
            while not self._closing:
                try:
                    self._turn()
                except Exception as error:  # Such as no descriptor left. Whoever waits must hear of it.
                    self._abandon(error)
        finally:
            self._abandon(ShardkitError("The loader was closed."))
            del self._spec
            self._wakeup.close()
            self._waker.close()

    def _turn(self) -> None:
        self._dispatch()
        by_connection = {worker.connection: worker for worker in self._workers}
        for connection in multiprocessing.connection.wait([self._wakeup, *by_connection], timeout=1):
            if connection is self._wakeup:
                self._wakeup.recv_bytes()
                self._woken = False
            else:
                self._collect(by_connection[connection])
        # A child that a user's step forked can keep a dead worker's connection open.
        for worker in list(self._workers):
            if worker.process.poll() is not None and not worker.connection.poll():
                self._bury(worker)

    def _dispatch(self) -> None:
        while self._queue and not self._closing:
            if (first := self._queue[0]).stop.is_set():
                self._queue.remove(first)
                continue
            worker = min(self._workers, key=lambda worker: len(worker.assignments), default=None)
            if worker is None or (worker.assignments and len(self._workers) < self._size):
                worker = self._start_another()
            if len(worker.assignments) >= _EACH:
                return
            worker.assignments.append(assignment := self._queue.popleft())
            with contextlib.suppress(OSError):  # It has died, which the next wait shows.
                worker.connection.send_bytes(pickle.dumps(tuple(assignment.task)))

    def _start_another(self) -> _Worker:
        """A new worker. If the system allows no more, the least busy of those that there are."""
        try:
            self._workers.append(_Worker(*start_worker(*self._start_with)))
        except ShardkitError as error:
            if not self._workers:
                raise
            self._size = len(self._workers)
            self._notices.append(f"{error} The loader goes on with {counted(self._size, 'worker')}.")
        return min(self._workers, key=lambda worker: len(worker.assignments))

    def _collect(self, worker: _Worker) -> None:
        try:
            reply = worker.connection.recv_bytes()
        except (EOFError, OSError):
            self._bury(worker)
        else:
            result = pickle.loads(reply)
            worker.assignments.popleft().future.set_result(result)

    def _bury(self, worker: _Worker) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.process.wait(1)  # Its connection closes a moment before its exit status is there.
        code = self._end(worker)
        if self._closing:
            return
        how = (
            f"was killed by {signal.strsignal(-code)!r} (signal {-code})"
            if code < 0
            else f"exited with {code}"
        )
        if worker.assignments:
            worker.assignments[0].deaths += 1
        if worker.assignments and worker.assignments[0].deaths > 1:
            worker.assignments.popleft().future.set_exception(
                ShardkitError(
                    f"Two workers died on the same batch; the second {how}. If memory ran out, lower "
                    "num_workers or batch_size. num_workers=0 runs the batch in this process, to debug it."
                )
            )
        else:
            self._notices.append(
                f"Worker process {worker.process.pid} {how}. Another takes over its batches."
            )
        self._queue.extendleft(reversed(worker.assignments))

    def _abandon(self, cause: Exception) -> None:
        error = (
            cause if isinstance(cause, ShardkitError) else ShardkitError(f"The workers failed: {cause!r}.")
        )
        for worker in list(self._workers):
            self._end(worker)
            self._queue.extend(worker.assignments)
        while self._queue:
            self._queue.popleft().future.set_exception(error)

    def _end(self, worker: _Worker) -> int:
        self._workers.remove(worker)
        worker.process.kill()
        worker.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return worker.process.wait(_END_SECONDS)
        return 1
