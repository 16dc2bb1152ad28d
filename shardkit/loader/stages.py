"""What a running loader owns: memory, I/O threads and workers, and each stage's work on one batch."""

import contextlib
import functools
import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import torch

from shardkit.device.generators import restored
from shardkit.device.stage import Pending
from shardkit.draws import hashes
from shardkit.errors import DamageError, OptionError, ShardkitError
from shardkit.images.codecs import MODES
from shardkit.loader.config import Setup
from shardkit.loader.reader import Reader, Ticket
from shardkit.loader.report import Meter
from shardkit.loader.workers.collate import to_tensors
from shardkit.loader.workers.decode import Maker
from shardkit.loader.workers.messages import TASK_ROW, Result, Task
from shardkit.loader.workers.pool import Pool
from shardkit.loader.workers.process import run_task
from shardkit.loader.workers.shared_memory import Arena, Bytes, Mapping

_inline_hooks = threading.RLock()  # They seed the global generators, so one thread runs them at a time.


@dataclass
class Making:
    """A batch that a worker has, or is about to get."""

    ticket: Ticket
    slot: Bytes
    future: Future[Result]


@dataclass
class Made:
    """A batch on its way to the device."""

    pending: Pending
    images: int
    skipped: list[DamageError]


class Pipeline:
    def __init__(self, setup: Setup, workers: int, meter: Meter) -> None:
        pickled = setup.pickled_recipe() if workers else b""
        self.pid = os.getpid()  # A forked child has none of the threads, and must leave the workers alone.
        self.setup, self.workers, self.meter = setup, workers, meter
        meter.workers = max(workers, 1)
        self._window, self._batches = Arena(), Arena()
        self._mapping = Mapping(self._window.descriptor)
        self.reader = Reader(setup.catalog, self._window, meter)
        self.pool = Pool(workers, pickled, self._window, self._batches) if workers else None
        self._empty: dict[str, Any] = {}
        channels, dtype = MODES[setup.recipe.mode]
        height, width = setup.recipe.empty_size if setup.recipe.product == "pixels" else (0, 0)
        # A guess, which grows to fit. A batch that outgrows its slot comes through the connection instead.
        self._sample_bytes = min(height * width * channels * np.dtype(dtype).itemsize, 32 << 20) + 256

    @functools.cached_property
    def _maker(self) -> Maker:
        return Maker(self.setup.recipe)

    def begin(self, ticket: Ticket, stop: threading.Event) -> Making:
        count = len(ticket.rows)
        offset, slot = self._batches.allocate(count * self._sample_bytes + 64)
        slot.data[: count * TASK_ROW.size] = b"".join(ticket.rows)
        task = Task(offset, len(slot), count, ticket.epoch)
        if self.pool is not None:
            return Making(ticket, slot, self.pool.submit(task, (ticket, slot), stop))
        future: Future[Result] = Future()
        with contextlib.ExitStack() as stack:
            if self.setup.recipe.hooks:
                stack.enter_context(_inline_hooks)
                stack.enter_context(restored())
            future.set_result(run_task(self._maker, self._mapping, slot, task))
        return Making(ticket, slot, future)

    def finish(self, making: Making) -> Made:
        ticket, catalog = making.ticket, self.setup.catalog
        try:
            result = making.future.result()
        except ShardkitError as error:
            first = f" The batch starts with {self._describe(ticket, 0)}." if len(ticket.rows) else ""
            raise ShardkitError(f"{error}{first}") from None
        if result.failure is not None:
            row, message = result.failure
            raise OptionError(message if row is None else f"{self._describe(ticket, row)}: {message}")
        skipped = [catalog.damage(sample, cause) for sample, cause in ticket.damage]
        skipped += [
            catalog.damage(ticket.samples[r], why, self._bytes(ticket, r)) for r, why in result.damage
        ]
        if skipped and not self.setup.recipe.skip:
            raise skipped[0]
        lost = {row for row, _ in result.damage}
        samples = [sample for row, sample in enumerate(ticket.samples) if row not in lost]
        if result.slot_size > len(making.slot):
            self._sample_bytes = max(
                self._sample_bytes, result.slot_size * 5 // 4 // max(len(ticket.rows), 1)
            )
        self.meter.add(result.seconds, len(samples))
        start = perf_counter()
        batch = to_tensors(result.batch, self.setup.recipe.reads, making.slot)
        if self.setup.recipe.skip and self.setup.recipe.hooks is not None:
            # Only a real batch shows what the user's steps make of a sample.
            if len(samples):
                self._empty = {name: _emptied(value) for name, value in batch.items()}
            else:
                batch = self._empty or batch
        stage = self.setup.stage
        seeds = hashes(self.setup.recipe.seed, ticket.epoch, "augment", samples) if stage.augments else None
        pending = stage.send(batch, seeds)
        self.meter.add({"transfer": perf_counter() - start}, len(samples))
        return Made(pending, len(samples), skipped)

    def close(self) -> None:
        if self.pool is not None:
            self.pool.close()
        self.reader.close()
        self._mapping.map = None
        self._window.close()
        self._batches.close()

    def _describe(self, ticket: Ticket, row: int) -> str:
        return self.setup.catalog.describe(ticket.samples[row], self._bytes(ticket, row))

    def _bytes(self, ticket: Ticket, row: int) -> memoryview:
        return self._mapping.array(*TASK_ROW.unpack(ticket.rows[row])[:2]).data


def _emptied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.new_empty((0, *value.shape[1:]))
    return [_emptied(view) for view in value if isinstance(view, torch.Tensor) and view.ndim == 4]
