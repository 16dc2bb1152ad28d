"""The coordinator's side of the workers: it hands out tasks, collects results, and redoes those of one that dies."""

import contextlib
import pickle
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from shardkit.errors import ShardkitError, warn
from shardkit.loader.workers.messages import Job, Result, Task

_EACH = 2  # tasks that a worker holds, so that it never waits for the next


@dataclass(eq=False)
class _Assignment:
    task: Task
    held: object  # the memory that a worker may touch until it answers
    number: int
    future: Future[Result] | None = field(default_factory=Future)  # None once nobody wants the result
    deaths: int = 0


@dataclass
class _Worker:
    pid: int
    number: int  # One that replaces another takes its number.
    connection: Any
    assignments: deque[_Assignment] = field(default_factory=deque)  # the first is the one that it is on


class Pool:
    """Workers are the training process's children. `on_loss` asks it to learn how one ended, and to replace it."""

    def __init__(self, on_loss: Callable[[int], None]) -> None:
        self._on_loss = on_loss
        self._workers: dict[int, _Worker] = {}
        self._queue: deque[_Assignment] = deque()
        self._submitted = 0

    @property
    def tasks(self) -> int:
        return len(self._queue) + sum(len(worker.assignments) for worker in self._workers.values())

    def connections(self) -> list[Any]:
        return [worker.connection for worker in self._living()]

    def busy(self) -> list[int]:
        """The workers that have tasks, the one with the oldest first."""
        busy = [worker for worker in self._living() if worker.assignments]
        return [worker.pid for worker in sorted(busy, key=lambda worker: worker.assignments[0].number)]

    def holdup(self) -> str:
        return next(
            (f"worker process {pid}, to decode and transform a batch" for pid in self.busy()), "a free worker"
        )

    def add(self, pid: int, connection: Any, workers: int, seed: int) -> None:
        number = min(
            set(range(len(self._workers) + 1)) - {worker.number for worker in self._workers.values()}
        )
        self._workers[pid] = _Worker(pid, number, connection)
        with contextlib.suppress(OSError):  # It has died, which the next wait shows.
            connection.send_bytes(pickle.dumps((number, workers, seed)))
        self._dispatch()

    def submit(self, task: Task, held: object) -> Future[Result]:
        self._submitted += 1
        assignment = _Assignment(task, held, self._submitted, future := Future[Result]())
        # A join goes first, since the portions in the queue belong to later batches.
        (self._queue.appendleft if task.job == Job.JOIN else self._queue.append)(assignment)
        self._dispatch()
        return future

    def drop_queued(self) -> None:
        self._queue.clear()
        for worker in self._workers.values():
            for assignment in worker.assignments:
                assignment.future = None

    def collect(self, connection: Any) -> None:
        worker = next(worker for worker in self._living() if worker.connection is connection)
        try:
            reply = connection.recv_bytes()
        except (EOFError, OSError):
            connection.close()
            return self._on_loss(worker.pid)
        future = worker.assignments.popleft().future
        self._dispatch()
        if future is not None:
            future.set_result(pickle.loads(reply))

    def bury(self, pid: int, how: str) -> None:
        worker = self._workers.pop(pid)
        worker.connection.close()
        if worker.assignments:
            worker.assignments[0].deaths += 1
        if worker.assignments and worker.assignments[0].deaths > 1:
            if (future := worker.assignments.popleft().future) is not None:
                future.set_exception(
                    ShardkitError(
                        f"Two workers died on the same batch; the second {how}. If memory ran out, lower "
                        "num_workers or batch_size. num_workers=0 runs the batch in this process, to debug it."
                    )
                )
        else:
            warn(f"Worker process {pid} {how}. Another takes over its batches.")
        self._queue.extendleft(held for held in reversed(worker.assignments) if held.future is not None)
        self._dispatch()

    def _living(self) -> list[_Worker]:
        return [worker for worker in self._workers.values() if not worker.connection.closed]

    def _dispatch(self) -> None:
        while self._queue:
            worker = min(self._living(), key=lambda worker: len(worker.assignments), default=None)
            if worker is None or len(worker.assignments) >= _EACH:
                return
            worker.assignments.append(assignment := self._queue.popleft())
            with contextlib.suppress(OSError):  # It has died, which the next wait shows.
                worker.connection.send_bytes(pickle.dumps(tuple(assignment.task)))
