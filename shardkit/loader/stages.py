"""Owns a running loader's memory, reader and workers: it submits a batch to them, and collects it."""

import contextlib
import functools
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from shardkit.device.generators import restored
from shardkit.device.stage import Pending
from shardkit.draws import hashes
from shardkit.errors import DamageError, OptionError, ShardkitError
from shardkit.images.unconverted import Unconverted
from shardkit.loader.config import TARGET_INDEX, Setup
from shardkit.loader.reader import BatchRequest, Reader
from shardkit.loader.report import Meter
from shardkit.loader.workers.collate import to_tensors
from shardkit.loader.workers.decode import BatchDecoder
from shardkit.loader.workers.limits import explained, largest_mapping
from shardkit.loader.workers.messages import TASK_ROW, Result, Task
from shardkit.loader.workers.pool import Pool
from shardkit.loader.workers.process import run_task
from shardkit.loader.workers.shared_memory import Arena, Bytes, Mapping
from shardkit.nested import items_of, rebuilt


@dataclass
class Decoding:
    """A batch that a worker has, or is about to get."""

    request: BatchRequest
    offset: int
    slot: Bytes
    future: Future[Result]


@dataclass
class Decoded:
    """A batch on its way to the device."""

    pending: Pending
    images: int
    skipped: list[DamageError]
    notices: list[str]


class Stages:
    def __init__(self, setup: Setup, workers: int, meter: Meter) -> None:
        pickled = setup.pickled_spec() if workers else b""
        self.setup, self.workers, self.meter = setup, workers, meter
        meter.workers = max(workers, 1)
        with contextlib.ExitStack() as started, explained("start the loader"):
            self._read_buffer = started.enter_context(contextlib.closing(Arena()))
            self._batches = started.enter_context(contextlib.closing(Arena()))
            self._mapping = Mapping(self._read_buffer.descriptor)
            self.reader = Reader(setup.catalog, self._read_buffer, meter)
            started.callback(self.reader.close)
            self.pool = Pool(workers, pickled, self._read_buffer, self._batches) if workers else None
            if self.pool is not None:
                started.callback(self.pool.close)
            self._started = started.pop_all()
        self._empty: dict[str, Any] = {}
        # The slot's bytes for each sample start as a guess, and grow to fit.
        # A batch that outgrows its slot comes through the connection instead.
        # Under a limit on file size or address space, a generous guess would not be free.
        self._sample_bytes = 256 + (setup.spec.likely_bytes() if largest_mapping() is None else 0)

    @functools.cached_property
    def _decoder(self) -> BatchDecoder:
        return BatchDecoder(self.setup.spec)

    def begin(self, request: BatchRequest, stop: threading.Event) -> Decoding:
        count = len(request.rows)
        offset, slot = self._batches.allocate(count * self._sample_bytes + 64)
        slot.data[: count * TASK_ROW.size] = b"".join(request.rows)
        task = Task(offset, len(slot), count, request.epoch)
        if self.pool is not None:
            return Decoding(request, offset, slot, self.pool.submit(task, (request, slot), stop))
        future: Future[Result] = Future()
        with restored() if self.setup.spec.user_steps else contextlib.nullcontext():
            future.set_result(run_task(self._decoder, self._mapping, slot, task))
        return Decoding(request, offset, slot, future)

    def finish(self, decoding: Decoding) -> Decoded:
        request, catalog = decoding.request, self.setup.catalog
        try:
            result = decoding.future.result()
        except ShardkitError as error:
            first = f" The batch starts with {self._describe(request, 0)}." if len(request.rows) else ""
            raise ShardkitError(f"{error}{first}") from None
        if result.failure is not None:
            row, message = result.failure
            raise OptionError(message if row is None else f"{self._describe(request, row)}: {message}")
        skipped = [catalog.damage(sample, cause) for sample, cause in request.damage]
        skipped += [
            catalog.damage(request.samples[r], why, self._bytes(request, r)) for r, why in result.damage
        ]
        if skipped and not self.setup.spec.skip:
            raise skipped[0]
        lost = {row for row, _ in result.damage}
        samples = [s for row, s in enumerate(request.samples) if row not in lost] if lost else request.samples
        if result.slot_size > len(decoding.slot):
            self._sample_bytes = max(
                self._sample_bytes, result.slot_size * 5 // 4 // max(len(request.rows), 1)
            )
        self._batches.settle(decoding.offset, result.slot_size)
        self.meter.add(result.seconds, len(samples))
        self.meter.add_steps(result.step_seconds)
        start = perf_counter()
        batch = to_tensors(result.batch, self.setup.spec.reads, decoding.slot)
        if self.setup.spec.skip and self.setup.spec.user_steps is not None:
            # Only a real batch shows what the user's steps make of a sample.
            if len(samples):
                self._empty = {name: _emptied(value) for name, value in batch.items()}
            else:
                batch = self._empty or batch
        if self.setup.gives_targets:
            batch = {**batch, TARGET_INDEX: torch.tensor(samples, dtype=torch.int64)}
        stage = self.setup.stage
        seeds = hashes(self.setup.spec.seed, request.epoch, "augment", samples) if stage.augments else None
        pending = stage.send(batch, seeds)
        self.meter.add({"transfer": perf_counter() - start}, len(samples))
        return Decoded(pending, len(samples), skipped, result.notices)

    def close(self) -> None:
        self._mapping.map = None
        self._started.close()

    def _describe(self, request: BatchRequest, row: int) -> str:
        return self.setup.catalog.describe(request.samples[row], self._bytes(request, row))

    def _bytes(self, request: BatchRequest, row: int) -> memoryview:
        return self._mapping.array(*TASK_ROW.unpack(request.rows[row])[:2]).data


def _emptied(value: Any) -> Any:
    """A field of a batch, with no samples in it."""
    if isinstance(value, torch.Tensor):
        return value.new_empty((0, *value.shape[1:]))
    if isinstance(value, Unconverted):
        return Unconverted(_emptied(value.images), value.ops)
    if hasattr(value, "keys"):
        return rebuilt(value, [_emptied(item) for item in items_of(value)])
    return [
        _emptied(view) for view in value if isinstance(view, Unconverted) or getattr(view, "ndim", 0) == 4
    ]
