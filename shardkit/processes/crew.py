"""A leader and its workers, all children of this process. The leader is given a connection to each worker."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardkit.errors import ShardkitError, counted, warn
from shardkit.processes import children
from shardkit.processes.children import Child
from shardkit.processes.limits import explained
from shardkit.processes.shared_memory import file_with

_LOCK_SECONDS = 1


class Work(NamedTuple):
    """A worker runs `target(connection, *files, spec)`. A fresh one's `spec` is a file that holds `pickled()`."""

    target: Callable[..., None]
    files: Sequence[int]
    environment: Mapping[str, str]
    spec: object
    pickled: Callable[[], bytes]
    warm_up: Callable[[], None] | None
    locks: Sequence[
        Any
    ]  # Those that workers share with this process. One that was killed would never release its own.


class Crew:
    """The leader is sent ("worker", pid) before each connection, and ("gone", pid, how) once that worker has ended."""

    leader: Child

    def __init__(self, work: Work) -> None:
        self.workers: dict[int, Child] = {}
        self._work, self._may_fork = work, True
        self._started = contextlib.ExitStack()

    def start_leader(self, target: Callable[..., None], orders: bytes) -> None:
        """It is a fresh process, which runs `target(connection, a file that holds the orders, *files)`."""
        with file_with(orders) as file, children.interrupts_deferred():
            files = [file.fileno(), *self._work.files]
            self.leader = children.fresh(target, files, environment=os.environ, dies_with_parent=False)
            self._started.callback(self._end_all)

    def hire(self, count: int, *, spare_descriptors: int = 0) -> None:
        """Start workers until there are `count`. If the system refuses one, it goes on with those that it has."""
        try:
            with children.descriptors_kept_free(spare_descriptors), explained("start a worker process"):
                while len(self.workers) < count:
                    with children.interrupts_deferred():
                        worker = self._forked() or self._fresh()
                        self.workers[worker.pid] = worker
                    self.leader.send("worker", worker.pid)
                    self.leader.pass_on(worker.connection)
        except ShardkitError as error:
            if not self.workers:
                raise
            warn(f"{error} The loader goes on with {counted(len(self.workers), 'worker')}.")

    def replace(self, pid: int) -> None:
        if pid in self.workers:
            self.leader.send("gone", pid, self.workers[pid].end(grace=1))
            del self.workers[pid]
            self.hire(len(self.workers) + 1)

    def replace_ended(self) -> None:
        for pid in [pid for pid, worker in self.workers.items() if worker.has_ended()]:
            self.replace(pid)

    def close(self) -> None:
        self._started.close()

    def _end_all(self) -> None:
        deadline = time.monotonic() + _LOCK_SECONDS
        with children.interrupts_deferred(), contextlib.ExitStack() as held:
            for lock in self._work.locks:
                if lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
                    held.callback(lock.release)
            children.end_all([self.leader, *self.workers.values()])

    def _forked(self) -> Child | None:
        if not self._may_fork:
            return None
        work = self._work
        target = functools.partial(work.target, spec=work.spec)
        try:
            return children.forked(target, work.files, environment=work.environment, warm_up=work.warm_up)
        except children.ForksHangError as error:
            self._may_fork = False
            warn(f"{error} So workers start as fresh processes, which do not see what the script has set.")
            return None

    def _fresh(self) -> Child:
        work = self._work
        files = [*work.files, self._spec_file]
        return children.fresh(work.target, files, environment=work.environment, dies_with_parent=True)

    @functools.cached_property
    def _spec_file(self) -> int:
        return self._started.enter_context(file_with(self._work.pickled())).fileno()
