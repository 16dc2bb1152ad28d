"""Gives tasks their slots and runs them: a whole batch, or the portions of a large one and then their join."""

import contextlib
import functools
import threading
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from shardkit.device.generators import restored
from shardkit.loader.config import Setup
from shardkit.loader.reader import BatchRequest, Fetched
from shardkit.loader.workers.decode import BatchDecoder
from shardkit.loader.workers.limits import largest_mapping
from shardkit.loader.workers.messages import TASK_ROW, BatchFailure, Job, Result, Task
from shardkit.loader.workers.pool import Pool
from shardkit.loader.workers.process import run_task
from shardkit.loader.workers.shared_memory import Arena, Bytes, Mapping

WHOLE_BYTES = 48 << 20  # A batch with no more stored bytes than this is never cut into portions.
_NO_SLOT: Bytes = np.empty(0, np.uint8)


@dataclass
class Decoding:
    """A batch that workers have, or are about to get."""

    request: BatchRequest
    offset: int
    slot: Bytes
    future: Future[Result]
    portions: int = 0


class Tasks:
    """With no pool, a task runs in the thread that submits it."""

    def __init__(
        self, setup: Setup, pool: Pool | None, read_buffer: Arena, mapping: Mapping, batches: Arena
    ) -> None:
        self._spec, self._pool = setup.spec, pool
        self.read_buffer, self._mapping, self._batches = read_buffer, mapping, batches
        guess = setup.spec.likely_bytes()
        # A sample's share of the latest batch. Until one comes, a user's steps may make any size.
        self._finished_bytes = guess if setup.spec.user_steps is None or setup.plan.size else 0
        # A slot's bytes for each sample start as a guess, and grow to fit. What outgrows its slot comes through
        # the connection instead. Under a limit on file size or address space, a generous guess is not free.
        generous = largest_mapping() is None
        self._sample_bytes = {
            Job.BATCH: 256 + guess * generous,
            Job.PORTION: 1024 + self._finished_bytes * generous,
        }

    @functools.cached_property
    def _decoder(self) -> BatchDecoder:
        return BatchDecoder(self._spec)

    def most_whole(self, samples: int) -> int:
        """The stored bytes above which portions save enough memory to be worth a copy of the pixels."""
        return max(WHOLE_BYTES, samples * self._finished_bytes * 3 // 2)

    def submit(
        self, job: Job, request: BatchRequest, samples: int, stop: threading.Event, batch: object = None
    ) -> tuple[int, Bytes, Future[Result]]:
        """The offset of the task's slot, the slot, and its result."""
        arena, kind = (self.read_buffer, job) if job is Job.PORTION else (self._batches, Job.BATCH)
        head = b"".join(request.rows)
        offset, slot = arena.allocate(len(head) + samples * self._sample_bytes[kind] + 64)
        slot.data[: len(head)] = head
        task = Task(offset, len(slot), len(request.rows), request.epoch, int(job))
        if self._pool is not None:
            return offset, slot, self._pool.submit(task, (request, slot), stop, batch)
        future: Future[Result] = Future()
        with restored() if self._spec.user_steps else contextlib.nullcontext():
            future.set_result(run_task(self._decoder, self._mapping, slot, task))
        return offset, slot, future

    def learn(self, job: Job, samples: int, needed: int, had: int) -> None:
        each = needed // max(samples, 1)
        if needed > had:
            self._sample_bytes[job] = max(self._sample_bytes[job], each * 5 // 4)
        if job is Job.BATCH and samples:
            self._finished_bytes = each


@dataclass
class _Finished:
    """A portion whose stored bytes are no longer needed."""

    first: int  # its first row in the batch
    offset: int
    slot: Bytes
    outcome: Result | BaseException


class Portions:
    """One batch that many workers share. Its result is the one that a single worker would give."""

    def __init__(self, tasks: Tasks, epoch: int, stop: threading.Event, *, skip: bool) -> None:
        self._tasks, self._stop, self._skip = tasks, stop, skip
        self.decoding = Decoding(BatchRequest(epoch, [], [], [], [], portion=True), 0, _NO_SLOT, Future())
        self._finished: list[_Finished] = []
        self._expected: int | None = None
        self._lock = threading.Lock()

    def add(self, request: BatchRequest) -> Future[Result]:
        decoding, count = self.decoding, len(request.rows)
        first = len(decoding.request.samples)
        decoding.request.samples += request.samples
        decoding.request.damage += request.damage
        decoding.portions += 1
        self._expected = decoding.portions if request.last else None
        offset, slot, future = self._tasks.submit(Job.PORTION, request, count, self._stop, decoding.future)
        future.add_done_callback(functools.partial(self._collect, first, count, offset, slot))
        return future

    def _collect(self, first: int, count: int, offset: int, slot: Bytes, future: Future[Result]) -> None:
        if isinstance(outcome := future.exception() or future.result(), Result):
            self._tasks.learn(Job.PORTION, count, outcome.slot_size, len(slot))
        with self._lock:
            self._finished.append(_Finished(first, offset, slot, outcome))
            if len(self._finished) != self._expected:
                return
            finished, self._finished = sorted(self._finished, key=lambda portion: portion.first), []
        try:
            self._join(finished)
        except Exception as error:  # A future's callback would only log it.
            self.decoding.future.set_exception(error)

    def _join(self, finished: list[_Finished]) -> None:
        decoding, total = self.decoding, Result()
        source = Fetched()
        join = BatchRequest(decoding.request.epoch, [], [], [source], [])
        for portion in finished:
            if isinstance(result := portion.outcome, BaseException):
                return decoding.future.set_exception(result)
            _add(total, result, portion.first)
            if total.failure or (total.damage and not self._skip):
                return decoding.future.set_result(total)
            where, (size,), *_ = result.batch["samples"]
            source.slots.append(portion.slot)
            if isinstance(where, int):
                at = portion.offset + where
            else:  # They outgrew the slot.
                at, slot = self._tasks.read_buffer.allocate(size)
                slot[:] = where
                source.slots.append(slot)
            spans = (portion.offset, len(portion.slot)), (at, size)
            join.rows += [TASK_ROW.pack(*span, 0, 0, 0) for span in spans]
        samples = len(decoding.request.samples)
        decoding.offset, decoding.slot, future = self._tasks.submit(
            Job.JOIN, join, samples, self._stop, decoding.future
        )
        future.add_done_callback(functools.partial(self._joined, total))

    def _joined(self, total: Result, future: Future[Result]) -> None:
        if (error := future.exception()) is not None:
            return self.decoding.future.set_exception(error)
        _add(total, result := future.result(), 0)
        total.batch, total.slot_size = result.batch, result.slot_size
        if result.failure is not None and result.failure.row is not None:
            lost = {row for row, _ in total.damage}
            kept = [row for row in range(len(self.decoding.request.samples)) if row not in lost]
            total.failure = result.failure._replace(row=kept[result.failure.row])
        self.decoding.future.set_result(total)


def _add(total: Result, result: Result, first: int) -> None:
    """Add all but the batch, for a task whose rows start at `first`."""
    total.damage += [(first + row, why) for row, why in result.damage]
    total.notices += result.notices
    for account in "seconds", "step_seconds", "looks":
        sums = getattr(total, account)
        for name, spent in getattr(result, account).items():
            sums[name] = sums.get(name, 0) + spent
    if result.failure is not None:
        row, message = result.failure
        total.failure = BatchFailure(None if row is None else first + row, message)
