"""Keeps the stages and their stream alive between batches, and moves the stream when the position jumps."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from shardkit.cores import usable_cores
from shardkit.errors import warn
from shardkit.loader.config import Setup
from shardkit.loader.order.ranks import ranks_on_node
from shardkit.loader.order.schedule import Schedule
from shardkit.loader.prefetch import Stream
from shardkit.loader.report import Meter
from shardkit.loader.stages import Stages

_WARNED_SINGLY = 20


class Runner:
    """It never refers to its loader, so a loader that is dropped can close it."""

    def __init__(self, setup: Setup, workers: int | None, timeout: float | None) -> None:
        self._setup, self._workers, self._timeout = setup, workers, timeout
        self.meter = Meter()
        self._stages: Stages | None = None
        self._stream: Stream | None = None
        self._at: Hashable = None
        self._lock = threading.RLock()  # Another thread may close it.

    @property
    def workers(self) -> int:
        return usable_cores(ranks_on_node()) if self._workers is None else self._workers

    def take(
        self, at: Hashable, following: Hashable, schedules: Callable[[], Iterator[Schedule]]
    ) -> tuple[dict[str, Any], int]:
        """The batch at a position, and its size. `schedules` starts there, if the stream stands elsewhere."""
        self._forget_if_forked()
        with self._lock:
            if self._stages is None:
                self._stages = Stages(self._setup, self.workers, self.meter)
            if self._stream is None or self._at != at:
                self._stop_stream()
                self._setup.stage.start()
                self._stream = Stream(self._stages, schedules(), self._timeout)
            try:
                decoded = self._stream.take()
            except BaseException:
                self.close()  # A worker may be stuck, and the program may be about to end.
                raise
            self._at = following
        for error in decoded.skipped:
            self.meter.skipped += 1
            count = self.meter.skipped
            if count <= _WARNED_SINGLY or count.bit_count() == 1:
                warn(f"Skipped a damaged sample ({count:,} so far). {error}")
        return self._setup.stage.receive(decoded.pending), decoded.images

    def stands_at(self, at: Hashable) -> bool:
        return self._stream is not None and self._at == at

    def close(self) -> None:
        self._forget_if_forked()
        if (stream := self._stream) is not None:
            stream.interrupt()  # A thread that waits in `take` holds the lock.
        with self._lock:
            self._stop_stream()
            stages, self._stages = self._stages, None
            if stages is not None:
                stages.close()

    def _stop_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    def _forget_if_forked(self) -> None:
        if self._stages is not None and self._stages.pid != os.getpid():
            self._stages = self._stream = None
            self.meter, self._lock = Meter(), threading.RLock()
