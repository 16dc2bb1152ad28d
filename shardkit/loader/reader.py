"""The threads that fill the read buffer."""

import itertools
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from shardkit.errors import DamageError, MissingFileError
from shardkit.loader.order.runs import SAMPLE_MASK, Ints
from shardkit.loader.report import Meter
from shardkit.loader.workers.messages import TASK_ROW
from shardkit.processes.shared_memory import Arena, Bytes
from shardkit.shards.catalog import Catalog
from shardkit.shards.format.index import Rows
from shardkit.storage import cancel

_MOST_THREADS = 64
_MOST_WASTE = 1 << 16  # bytes of gaps that a slot may hold, beyond as many as its samples have


@dataclass
class Fetched:
    """One read in memory."""

    # By sample, until a batch takes it: a TASK_ROW that points into the read buffer, or why it could not be read.
    rows: dict[int, bytes | DamageError] = field(default_factory=dict)
    slots: list[Bytes] = field(default_factory=list)
    sample_bytes: int = 0  # on average


class Reader:
    """I/O threads. They are daemons, so that a read that never returns cannot keep a program from ending."""

    def __init__(self, catalog: Catalog, arena: Arena, meter: Meter) -> None:
        self.catalog, self.arena, self.meter = catalog, arena, meter
        self.threads = min(sum(part.concurrency for part in catalog.parts), _MOST_THREADS)
        self.ahead = max(self.threads + 4, 8)  # blocks
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        try:
            for _ in range(self.threads):
                thread = threading.Thread(target=self._serve, name="shardkit-read", daemon=True)
                thread.start()
                self._threads.append(thread)
        except BaseException:
            self._jobs.put(None)  # for a thread whose start was interrupted
            self.close()
            raise

    def read(self, samples: Ints, stop: threading.Event) -> Future[Fetched]:
        """These may lie in any blocks, in any order, and be several occurrences of one."""
        future: Future[Fetched] = Future()

        def job() -> None:
            if stop.is_set():
                return
            try:
                with cancel.scope(stop), self.meter.reading(len(samples)):
                    future.set_result(self._fetch(samples))
            except BaseException as error:
                if not stop.is_set():  # Otherwise nobody waits, and the traceback would hold the slot.
                    future.set_exception(error)

        self._jobs.put(job)
        return future

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        deadline = time.monotonic() + 2
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # Otherwise it keeps its block in memory until the next one comes.

    def _fetch(self, samples: Ints) -> Fetched:
        catalog, fetched = self.catalog, Fetched()
        stored, which = np.unique(samples & SAMPLE_MASK, return_inverse=True)
        blocks = catalog.firsts.searchsorted(stored, "right") - 1
        members, rows = stored - catalog.firsts[blocks], np.zeros((len(stored), TASK_ROW.size // 8), "<u8")
        damage: dict[int, DamageError] = {}
        for start, stop in itertools.pairwise(
            [0, *(np.flatnonzero(np.diff(blocks)) + 1).tolist(), len(blocks)]
        ):
            block = catalog.part_of(int(blocks[start]))
            good, error = self._fill_whole_samples(fetched, block, members[start:stop], rows[start:stop])
            if error is not None:
                damage |= dict.fromkeys(stored[start + good : stop].tolist(), error)
        rows = rows[which]
        rows[:, 3] = samples
        fetched.sample_bytes = int(rows[:, 1].mean())
        fetched.rows = dict(zip(samples.tolist(), rows.view(f"V{TASK_ROW.size}").ravel().tolist()))
        if damage:
            fetched.rows |= {x: damage[x & SAMPLE_MASK] for x in fetched.rows if x & SAMPLE_MASK in damage}
        return fetched

    def _fill_whole_samples(
        self, fetched: Fetched, block: tuple[int, int], members: Ints, rows: Rows
    ) -> tuple[int, DamageError | None]:
        """How many could be read, and why no more. A truncated shard has whole samples before the cut."""

        def attempt(start: int, stop: int) -> DamageError | None:
            try:
                self._fill(fetched, *block, members[start:stop], rows[start:stop])
            except DamageError as error:
                return type(error)(str(error))  # A copy, since its traceback would keep the slot alive.
            return None

        if (error := attempt(0, len(members))) is None:
            return len(members), None
        good, bad = 0, 1 if isinstance(error, MissingFileError) else len(members)
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if attempt(good, middle) is None else (good, middle)
        return good, error

    def _fill(self, fetched: Fetched, part: int, block: int, members: Ints, rows: Rows) -> None:
        slots: list[tuple[int, Bytes]] = []

        def allocate(size: int) -> memoryview:
            slots.append(self.arena.allocate(size))
            return slots[-1][1].data

        found = self.catalog.parts[part].fetch(block, members, allocate)
        (start, slot), offsets, lengths = slots[-1], found["offset"], found["length"]
        if len(members) > 1 and len(slot) > 2 * (size := int(lengths.sum())) + _MOST_WASTE:
            # An object store is read across gaps, which need not stay in memory.
            pieces = [slot[at : at + length] for at, length in zip(offsets.tolist(), lengths.tolist())]
            (start, slot), offsets = self.arena.allocate(size), lengths.cumsum() - lengths
            np.concatenate(pieces, out=slot)
        fetched.slots.append(slot)
        rows[:, 0], rows[:, 1], rows[:, 2], rows[:, 4] = offsets + start, lengths, found["checksum"], part
