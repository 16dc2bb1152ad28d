"""Owns a running loader's memory, reader and workers: it submits a batch to them, and collects it."""

import contextlib
import threading
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import torch

from shardkit.device.stage import Pending
from shardkit.draws import hashes
from shardkit.errors import DamageError, OptionError, ShardkitError
from shardkit.images.unconverted import Unconverted
from shardkit.loader.config import TARGET_INDEX, Setup
from shardkit.loader.order.schedule import SAMPLE_MASK
from shardkit.loader.reader import BatchRequest, Reader
from shardkit.loader.report import Meter
from shardkit.loader.tasks import Decoding, Portions, Tasks
from shardkit.loader.workers.collate import to_tensors
from shardkit.loader.workers.limits import explained
from shardkit.loader.workers.messages import TASK_ROW, Job
from shardkit.loader.workers.pool import Pool
from shardkit.loader.workers.shared_memory import Arena, Mapping
from shardkit.nested import items_of, rebuilt
from shardkit.shards.catalog import read_block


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
        self.tasks = Tasks(setup, self.pool, self._read_buffer, self._mapping, self._batches)

    def begin(self, request: BatchRequest, stop: threading.Event) -> Decoding:
        return Decoding(request, *self.tasks.submit(Job.BATCH, request, len(request.rows), stop))

    def begin_portions(self, epoch: int, stop: threading.Event) -> Portions:
        return Portions(self.tasks, epoch, stop, skip=self.setup.spec.skip)

    def finish(self, decoding: Decoding) -> Decoded:
        request, catalog = decoding.request, self.setup.catalog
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
        if skipped and not self.setup.spec.skip:
            raise skipped[0]
        lost = {row for row, _ in result.damage}
        samples = [s for row, s in enumerate(request.samples) if row not in lost] if lost else request.samples
        self.tasks.learn(Job.BATCH, len(request.samples), result.slot_size, len(decoding.slot))
        self._batches.settle(decoding.offset, result.slot_size)
        self.meter.add(result.seconds, len(samples))
        self.meter.add_steps(result.step_seconds, result.looks)
        start = perf_counter()
        batch = to_tensors(result.batch, self.setup.spec.reads, decoding.slot)
        if self.setup.spec.skip and self.setup.spec.user_steps is not None:
            # Only a real batch shows what the user's steps make of a sample.
            if len(samples):
                self._empty = {name: _emptied(value) for name, value in batch.items()}
            else:
                batch = self._empty or batch
        if self.setup.gives_targets:
            batch = {**batch, TARGET_INDEX: torch.tensor(samples, dtype=torch.int64) & SAMPLE_MASK}
        # sample_transform may have made an index of its own.
        if self.setup.adds_index and not ("index" in batch and samples):
            batch = batch | {"index": torch.tensor(samples, dtype=torch.int64) & SAMPLE_MASK}
        stage = self.setup.stage
        seeds = hashes(self.setup.spec.seed, request.epoch, "augment", samples) if stage.augments else None
        pending = stage.send(batch, seeds)
        self.meter.add({"transfer": perf_counter() - start}, len(samples))
        return Decoded(pending, len(samples), skipped, result.notices)

    def close(self) -> None:
        self._mapping.map = None
        self._started.close()

    def _describe(self, request: BatchRequest, row: int) -> str:
        return self.setup.catalog.describe(request.samples[row] & SAMPLE_MASK, self._bytes(request, row))

    def _bytes(self, request: BatchRequest, row: int) -> memoryview | None:
        if request.portion:  # Its bytes are gone, and only a message needs them.
            part, block, member = self.setup.catalog.locate(request.samples[row] & SAMPLE_MASK)
            with contextlib.suppress(ShardkitError):
                return read_block(part, block, np.array([member]))[0][0]
            return None
        return self._mapping.array(*TASK_ROW.unpack(request.rows[row])[:2]).data


def _emptied(value: Any) -> Any:
    """A field of a batch, with no samples in it."""
    if isinstance(value, torch.Tensor):
        return value.new_empty((0, *value.shape[1:]))
    if isinstance(value, Unconverted):
        return Unconverted(_emptied(value.images), value.levels)
    if hasattr(value, "keys"):
        return rebuilt(value, [_emptied(item) for item in items_of(value)])
    return [
        _emptied(view) for view in value if isinstance(view, Unconverted) or getattr(view, "ndim", 0) == 4
    ]
