"""Turns what has been read into batches: a whole one in one task, or a large one in portions and then their join.

This runs in the coordinator, or in the training process if there are no workers. It has one thread, and no torch.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np

from shardkit.errors import DamageError, OptionError, ShardkitError
from shardkit.loader.order.places import Place
from shardkit.loader.order.runs import SAMPLE_MASK
from shardkit.loader.read_ahead import BatchRequest, ReadAhead
from shardkit.loader.reader import Fetched, Reader
from shardkit.loader.workers.messages import TASK_ROW, BatchFailure, Job, Result, Task
from shardkit.processes.limits import largest_mapping
from shardkit.processes.shared_memory import Bytes
from shardkit.shards.catalog import read_block

WHOLE_BYTES = 48 << 20  # A batch with no more stored bytes than this is never cut into portions.
Submit = Callable[[Task, Any], Future[Result]]  # It also takes the memory that the task may touch.
Wait = Callable[[Future[Any] | None, str], None]  # for a read, or for room for one more portion


class Sizes:
    """How large slots must be. That starts as a guess; what outgrows its slot comes through the connection."""

    def __init__(self, batch_size: int, guess: int, *, certain: bool) -> None:
        self.batch_size = batch_size
        self.finished = guess * certain  # a sample's share of the latest batch
        generous = (
            largest_mapping() is None
        )  # Under a limit on file size or addresses, a large guess is not free.
        self._each = {Job.BATCH: 256 + guess * generous, Job.PORTION: 1024 + self.finished * generous}

    def of_slot(self, job: Job, samples: int | None = None) -> int:
        return (self.batch_size if samples is None else samples) * (2 * TASK_ROW.size + self._each[job]) + 64

    def most_whole(self, samples: int) -> int:
        """The stored bytes above which portions save enough memory to be worth a copy of the pixels."""
        return max(WHOLE_BYTES, samples * self.finished * 3 // 2)

    def learn(self, job: Job, samples: int, needed: int, had: int) -> None:
        each = needed // max(samples, 1)
        if needed > had:
            self._each[job] = max(self._each[job], each * 5 // 4)
        if job is Job.BATCH and samples:
            self.finished = each


@dataclass
class Decoding:
    """A batch that workers have, or are about to get."""

    request: BatchRequest
    offset: int
    slot: Bytes
    future: Future[Result] = field(default_factory=Future)
    portions: int = 0


class Made(NamedTuple):
    """A finished batch, in the slot at `offset`."""

    offset: int
    epoch: int
    samples: list[int]
    skipped: list[DamageError]
    result: Result


class Stream:
    """The batches from one place on, in order."""

    def __init__(
        self,
        reader: Reader,
        place: Place,
        sizes: Sizes,
        submit: Submit,
        wait: Wait,
        *,
        skip: bool,
    ) -> None:
        self.reader, self.sizes, self.skip, self._submit, self._wait = reader, sizes, skip, submit, wait
        self._seed, self._stop = place.seed, threading.Event()
        self.ahead = ReadAhead(reader, place.schedules(), self._stop)
        self._requests = self.ahead.requests(self._await_read, sizes.most_whole)

    def begin(self, offset: int, slot: Bytes, on_gpu: bool) -> Decoding | None:
        """Hand out the next batch, which is to lie in this slot. None if no more is scheduled."""
        if (request := next(self._requests, None)) is None:
            return None
        if not request.portion:
            return Decoding(request, offset, slot, self.submit(Job.BATCH, request, offset, slot, on_gpu))
        portions = _Portions(
            self, Decoding(BatchRequest(request.epoch, [], [], [], [], portion=True), offset, slot), on_gpu
        )
        while True:
            self._wait(None, "")
            portions.add(request)
            if request.last:
                return portions.decoding
            request = cast(BatchRequest, next(self._requests))

    def submit(
        self, job: Job, request: BatchRequest, offset: int, slot: Bytes, on_gpu: bool
    ) -> Future[Result]:
        head = b"".join(request.rows)
        slot.data[: len(head)] = head
        return self._submit(
            Task(offset, len(slot), len(request.rows), self._seed, request.epoch, int(job), on_gpu),
            (request, slot),
        )

    def collect(self, decoding: Decoding) -> Made:
        """Raises the batch's error, if it has one."""
        request, catalog = decoding.request, self.reader.catalog
        try:
            result = decoding.future.result()
        except ShardkitError as error:
            first = f" The batch starts with {self._describe(request, 0)}." if request.samples else ""
            raise ShardkitError(f"{error}{first}") from None
        if result.failure is not None:
            row, message = result.failure
            raise OptionError(message if row is None else f"{self._describe(request, row)}: {message}")
        skipped = [catalog.damage(sample & SAMPLE_MASK, cause) for sample, cause in request.damage]
        skipped += [
            catalog.damage(request.samples[r] & SAMPLE_MASK, why, self._bytes(request, r))
            for r, why in result.damage
        ]
        if skipped and not self.skip:
            raise skipped[0]
        lost = {row for row, _ in result.damage}
        samples = [s for row, s in enumerate(request.samples) if row not in lost] if lost else request.samples
        self.sizes.learn(Job.BATCH, len(request.samples), result.slot_size, len(decoding.slot))
        return Made(decoding.offset, request.epoch, samples, skipped, result)

    def close(self) -> None:
        self._stop.set()
        with contextlib.suppress(ValueError):  # It is running, if another thread closes the loader.
            self._requests.close()

    def _await_read(self, read: Future[Any], what: str) -> None:
        start = perf_counter()
        self._wait(read, f"storage, to read {what}")
        self.reader.meter.add({"unread": perf_counter() - start}, 0)

    def _describe(self, request: BatchRequest, row: int) -> str:
        return self.reader.catalog.describe(request.samples[row] & SAMPLE_MASK, self._bytes(request, row))

    def _bytes(self, request: BatchRequest, row: int) -> memoryview | None:
        if request.portion:  # Its bytes are gone, and only a message needs them.
            part, block, member = self.reader.catalog.locate(request.samples[row] & SAMPLE_MASK)
            with contextlib.suppress(ShardkitError):
                return read_block(part, block, np.array([member]))[0][0]
            return None
        return self.reader.arena.mapping.array(*TASK_ROW.unpack(request.rows[row])[:2]).data


class _Finished(NamedTuple):
    """A portion whose stored bytes are no longer needed."""

    first: int  # its first row in the batch
    offset: int
    slot: Bytes
    outcome: Result | BaseException


class _Portions:
    """One batch that many workers share. Its result is the one that a single worker would give."""

    def __init__(self, stream: Stream, decoding: Decoding, on_gpu: bool) -> None:
        self._stream, self.decoding, self._on_gpu = stream, decoding, on_gpu
        self._finished: list[_Finished] = []
        self._expected: int | None = None

    def add(self, request: BatchRequest) -> None:
        decoding, count, stream = self.decoding, len(request.rows), self._stream
        first = len(decoding.request.samples)
        decoding.request.samples += request.samples
        decoding.request.damage += request.damage
        decoding.portions += 1
        self._expected = decoding.portions if request.last else None
        offset, slot = stream.reader.arena.allocate(stream.sizes.of_slot(Job.PORTION, count))
        future = stream.submit(Job.PORTION, request, offset, slot, self._on_gpu)
        future.add_done_callback(functools.partial(self._collect, first, count, offset, slot))

    def _collect(self, first: int, count: int, offset: int, slot: Bytes, future: Future[Result]) -> None:
        if isinstance(outcome := future.exception() or future.result(), Result):
            self._stream.sizes.learn(Job.PORTION, count, outcome.slot_size, len(slot))
        self._finished.append(_Finished(first, offset, slot, outcome))
        if len(self._finished) == self._expected:
            finished, self._finished = sorted(self._finished, key=lambda portion: portion.first), []
            try:
                self._join(finished)
            except Exception as error:  # A future's callback would only log it.
                self.decoding.future.set_exception(error)

    def _join(self, finished: list[_Finished]) -> None:
        decoding, total, source = self.decoding, Result(), Fetched()
        join = BatchRequest(decoding.request.epoch, [], [], [source], [])
        for portion in finished:
            if isinstance(result := portion.outcome, BaseException):
                return decoding.future.set_exception(result)
            _add(total, result, portion.first)
            if total.failure or (total.damage and not self._stream.skip):
                return decoding.future.set_result(total)
            where, (size,), *_ = result.batch["samples"]
            source.slots.append(portion.slot)
            if isinstance(where, int):
                at = portion.offset + where
            else:  # They outgrew the slot.
                at, slot = self._stream.reader.arena.allocate(size)
                slot[:] = where
                source.slots.append(slot)
            spans = (portion.offset, len(portion.slot)), (at, size)
            join.rows += [TASK_ROW.pack(*span, 0, 0, 0) for span in spans]
        future = self._stream.submit(Job.JOIN, join, decoding.offset, decoding.slot, self._on_gpu)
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
    for account in "seconds", "step_seconds", "looks", "routes":
        sums = getattr(total, account)
        for name, spent in getattr(result, account).items():
            sums[name] = sums.get(name, 0) + spent
    if result.failure is not None:
        row, message = result.failure
        total.failure = BatchFailure(None if row is None else first + row, message)
