"""Memory that a loader's processes share, handed out in slots.

On Linux it is a memfd, which a small /dev/shm does not limit and which vanishes with its last user.
"""

import bisect
import contextlib
import ctypes
import functools
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import ShardkitError
from shardkit.finalisers import when_dropped
from shardkit.processes.children import closed_in_forks
from shardkit.processes.limits import explained, largest_mapping

Bytes = NDArray[np.uint8]
SPARE = 1 << 30  # free memory that may be kept for reuse
_KEPT_AFTER = 8  # A slot that outlives this many later ones is one that the user keeps.

if sys.platform == "linux":
    _libc = ctypes.CDLL(None, use_errno=True)
    _range: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    _libc.mmap.argtypes, _libc.mmap.restype = [*_range, *[ctypes.c_int] * 3, ctypes.c_long], ctypes.c_ssize_t
    _libc.munmap.argtypes, _libc.madvise.argtypes = _range, [*_range, ctypes.c_int]


class _Mapped:
    """A map that holds no descriptor. Python's own holds one, which every kept batch would keep open."""

    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }
        when_dropped(self, functools.partial(_libc.munmap, address, size))


class Mapping:
    """One process's map of an arena's file. It follows the file as that grows."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.map: memoryview | None = None

    def covering(self, size: int) -> memoryview:
        if (found := self.map) is None or len(found) < size:
            found = self.map = None  # The old map and the new may not both fit in the address space.
            with explained(f"map {size / 1e6:,.0f} MB of shared memory"):
                size = max(size, os.fstat(self._descriptor).st_size)
                if sys.platform == "linux":
                    found = self.map = np.asarray(_Mapped(self._descriptor, size)).data
                else:
                    found = self.map = memoryview(mmap.mmap(self._descriptor, size))
        return found

    def array(self, offset: int, size: int) -> Bytes:
        return np.frombuffer(self.covering(offset + size), np.uint8, size, offset)


class _Lease(weakref.ref[Any]):
    """A slot's place in its arena."""

    __slots__ = ("filled", "start", "stop")
    start: int
    filled: int  # nothing from here on is needed
    stop: int


class Arena:
    """A slot is an array. Its memory is reused once the array and every view of it are gone."""

    def __init__(
        self, descriptor: int | None = None, before_discard: Callable[[int, int], None] | None = None
    ) -> None:
        """It takes over an empty file, or makes one. `before_discard` is told of each range whose pages are freed."""
        self._file = _anonymous_file() if descriptor is None else open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        self._before_discard = before_discard
        self.descriptor = self._file.fileno()
        self.mapping = Mapping(self.descriptor)
        self._capacity = 0
        self._top = 0  # nothing from here on is in use
        self._touched = 0  # nothing from here on holds memory
        self._in_use = 0
        self._holes: list[tuple[int, int]] = []  # the free (start, stop) below the top
        self._leases: dict[int, _Lease] = {}
        self._settled: deque[_Lease] = deque()
        # A slot can end anywhere, so its end takes no lock. It runs no Python either, which would lose a Ctrl-C.
        self._released: deque[_Lease] = deque()
        self._lock = threading.RLock()

    def allocate(self, size: int) -> tuple[int, Bytes]:
        """A slot's offset, and the slot."""
        grain = 1 << 18 if size > 1 << 20 else mmap.ALLOCATIONGRANULARITY  # Similar sizes then reuse a hole.
        rounded = _round_up(max(size, 1), grain)
        with self._lock:
            if self._file.closed:
                raise ShardkitError("The loader was closed.")
            self._collect()
            offset = self._take(rounded)
            slot = self.mapping.array(offset, size)
            lease = self._leases[offset] = _Lease(slot, self._released.append)
            lease.start, lease.filled, lease.stop = offset, offset + rounded, offset + rounded
            self._in_use += rounded
        return offset, slot

    def settle(self, offset: int, size: int) -> None:
        """Say that a live slot needs only `size` bytes. If it is kept, it loses what earlier ones left beyond."""
        with self._lock:
            lease = self._leases[offset]
            filled = min(offset + _round_up(size, mmap.PAGESIZE), lease.filled)
            self._in_use -= lease.filled - filled
            lease.filled = filled
            self._settled.append(lease)
            if len(self._settled) > _KEPT_AFTER and (old := self._settled.popleft())() is not None:
                self._discard(old.filled, old.stop)

    def close(self) -> None:
        """Give back all memory but that of the slots that are still held, and theirs as each is dropped."""
        with self._lock:
            free = 0
            for start, lease in sorted(self._leases.items()):
                if (slot := lease()) is not None and (memory := self.mapping.map) is not None:
                    self._discard(free, start)
                    when_dropped(slot, functools.partial(_discard, memory, start, lease.stop, os.getpid()))
                    free = lease.filled
            self._discard(free, self._touched)
            self.mapping.map = None
            self._file.close()

    def _take(self, size: int) -> int:
        for i, (start, stop) in enumerate(self._holes):
            if stop - start >= size:
                self._holes[i : i + 1] = [(start + size, stop)] if stop - start > size else []
                return start
        start, stop = self._top, self._top + size
        if stop > self._capacity:
            self._grow(stop)
        self._top, self._touched = stop, max(self._touched, stop)
        return start

    def _grow(self, needed: int) -> None:
        if (limit := largest_mapping()) is None:  # Size costs only addresses, and each new map faults again.
            capacity = max(2 * needed, 1 << 30 if sys.platform == "linux" else 0)
        else:
            capacity = max(needed, min(max(needed * 3 // 2, 16 << 20), limit))
        if sys.platform != "win32":  # There, mapping a file is what grows it.
            with explained(f"make {needed / 1e6:,.0f} MB of shared memory"):
                self._file.truncate(capacity)
        self.mapping.covering(capacity)
        self._capacity = capacity

    def _collect(self) -> None:
        holes = self._holes
        while self._released:
            lease = self._released.popleft()
            start, stop = lease.start, lease.stop
            del self._leases[start]
            self._in_use -= lease.filled - start
            first = last = bisect.bisect(holes, (start, stop))
            if last < len(holes) and holes[last][0] == stop:
                stop, last = holes[last][1], last + 1
            if first and holes[first - 1][1] == start:
                start, first = holes[first - 1][0], first - 1
            if stop == self._top:
                self._top, holes[first:last] = start, []
            else:
                holes[first:last] = [(start, stop)]
        most = self._in_use + SPARE
        if (
            self._touched > most
            and sys.platform == "linux"
            and os.fstat(self.descriptor).st_blocks * 512 > most
        ):
            for start, stop in (*holes, (self._top, self._touched)):  # The user has let many batches go.
                self._discard(start, stop)
            self._touched = self._top

    def _discard(self, start: int, stop: int) -> None:
        if self._before_discard is not None and start < stop:
            self._before_discard(start, stop)
        if self.mapping.map is not None:
            _discard(self.mapping.map, start, stop, os.getpid())


def _discard(memory: memoryview, start: int, stop: int, owner: int) -> None:
    """Free some pages, for every process. So a forked child must not: its parent may still need them."""
    if start < stop and sys.platform == "linux" and os.getpid() == owner:
        _libc.madvise(np.frombuffer(memory, np.uint8).ctypes.data + start, stop - start, mmap.MADV_REMOVE)


def _round_up(size: int, grain: int) -> int:
    return -(-size // grain) * grain


def file_with(data: bytes) -> IO[bytes]:
    """A file in memory, to hand to a child."""
    file, rest = _anonymous_file(), memoryview(data)
    with contextlib.ExitStack() as stack:
        stack.enter_context(file)
        while rest:
            rest = rest[file.write(rest) :]
        stack.pop_all()
    return file


def _anonymous_file() -> IO[bytes]:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):  # Some builds and sandboxes lack it.
            return closed_in_forks(open(os.memfd_create("shardkit"), "r+b", buffering=0))
    return closed_in_forks(tempfile.TemporaryFile(prefix="shardkit-", buffering=0))
