"""Memory that the training process shares with its workers, handed out in slots.

On Linux it is a memfd, which a small /dev/shm does not limit and which vanishes with its last user.
"""

import bisect
import contextlib
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections import deque
from typing import IO

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
_SPARE = 256 << 20  # free memory that is kept for reuse


class Mapping:
    """One process's map of an arena's file. It follows the file as that grows."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.map: mmap.mmap | None = None

    def covering(self, size: int) -> mmap.mmap:
        if self.map is None or len(self.map) < size:
            self.map = mmap.mmap(self._descriptor, max(size, os.fstat(self._descriptor).st_size))
        return self.map

    def array(self, offset: int, size: int) -> Bytes:
        return np.frombuffer(self.covering(offset + size), np.uint8, size, offset)


class Arena:
    """A slot is an array. Its memory is reused once the array and every view of it are gone."""

    def __init__(self) -> None:
        self._file = _anonymous_file()
        self.descriptor = self._file.fileno()
        self._mapping = Mapping(self.descriptor)
        self._capacity = 0
        self._top = 0  # nothing from here on is in use
        self._touched = 0  # nothing from here on holds memory
        self._holes: list[tuple[int, int]] = []  # the free (start, stop) below the top
        self._released: deque[tuple[int, int]] = deque()  # A finaliser can run anywhere, so it takes no lock.
        self._lock = threading.Lock()

    def allocate(self, size: int) -> tuple[int, Bytes]:
        """A slot's offset, and the slot."""
        grain = (
            1 << 18 if size > 1 << 20 else mmap.ALLOCATIONGRANULARITY
        )  # so that similar sizes reuse a hole
        rounded = -(-max(size, 1) // grain) * grain
        with self._lock:
            self._collect()
            offset = self._take(rounded)
            slot = self._mapping.array(offset, size)
        weakref.finalize(slot, self._released.append, (offset, offset + rounded)).atexit = False
        return offset, slot

    def close(self) -> None:
        """Give back all memory but that of the slots that are still held."""
        with self._lock:
            self._collect()
            for start, stop in (*self._holes, (self._top, self._touched)):
                self._discard(start, stop)
            self._mapping.map = None
            self._file.close()

    def _take(self, size: int) -> int:
        for i, (start, stop) in enumerate(self._holes):
            if stop - start >= size:
                self._holes[i : i + 1] = [(start + size, stop)] if stop - start > size else []
                return start
        start, stop = self._top, self._top + size
        if stop > self._capacity:  # A memfd's size costs only addresses, and each new mapping faults again.
            self._capacity = max(2 * stop, 1 << 30 if sys.platform == "linux" else 0)
            if sys.platform != "win32":  # There, mapping a file is what grows it.
                self._file.truncate(self._capacity)
            self._mapping.covering(self._capacity)
        self._top, self._touched = stop, max(self._touched, stop)
        return start

    def _collect(self) -> None:
        holes = self._holes
        while self._released:
            start, stop = self._released.popleft()
            first = last = bisect.bisect(holes, (start, stop))
            if last < len(holes) and holes[last][0] == stop:
                stop, last = holes[last][1], last + 1
            if first and holes[first - 1][1] == start:
                start, first = holes[first - 1][0], first - 1
            if stop == self._top:
                self._top, holes[first:last] = start, []
            else:
                holes[first:last] = [(start, stop)]
        if self._touched > 2 * self._top + 4 * _SPARE:  # The user kept many batches, and has let them go.
            self._discard(self._top + _SPARE, self._touched)
            self._touched = self._top + _SPARE

    def _discard(self, start: int, stop: int) -> None:
        if start < stop and self._mapping.map is not None and sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._mapping.map.madvise(mmap.MADV_REMOVE, start, stop - start)


def _anonymous_file() -> IO[bytes]:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):  # Some builds and sandboxes lack it.
            return open(os.memfd_create("shardkit"), "r+b", buffering=0)
    return tempfile.TemporaryFile(prefix="shardkit-", buffering=0)
