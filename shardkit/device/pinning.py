"""Registers slots of shared memory with CUDA, so that the GPU copies a batch from where the workers wrote it.

Where that fails, `upload` finds ordinary memory, and copies it through torch's pinned buffers.
"""

import contextlib
import ctypes
import functools
import mmap
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

_PORTABLE = 1  # Every context may use the memory.


class _Range(NamedTuple):
    stop: int
    address: int
    mapping: Any  # It must stay mapped for as long as it is registered.


@functools.cache
def driver() -> Any:
    """Unlike a failed call of torch's runtime, one of the driver leaves no error for the next kernel to raise."""
    cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    cuda.cuMemHostRegister_v2.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint]
    cuda.cuMemHostUnregister.argtypes = [ctypes.c_void_p]
    return cuda


class Pins:
    """Slots of one size come back to the same places, so after the first few batches nothing is registered."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._works = device, device.type == "cuda"
        self._ranges: dict[int, _Range] = {}  # by their offsets in the arena
        self._held: deque[tuple[Any, Any]] = deque()

    def register(self, offset: int, slot: NDArray[np.uint8], used: int) -> None:
        """Registering fills every page, and a slot may be far too large, so this takes little more than is used."""
        if not (self._works or self._ranges):
            return
        address, used = slot.ctypes.data, min(used, len(slot))
        room = -(-len(slot) // mmap.PAGESIZE) * mmap.PAGESIZE
        known = self._ranges.get(offset)
        if known and known.address == address and used <= known.stop - offset <= room:
            return
        size = min(-(-used * 5 // 4 // mmap.PAGESIZE) * mmap.PAGESIZE + mmap.PAGESIZE, room)
        self.release(offset, offset + room)  # These were of slots that are gone, so no copy reads them.
        if not self._works:  # A slot that is only partly registered could not be copied at all.
            return
        self._works = False
        with contextlib.suppress(OSError, AttributeError), self._current():
            if driver().cuMemHostRegister_v2(address, size, _PORTABLE) == 0:
                self._works, self._ranges[offset] = True, _Range(offset + size, address, slot.base)

    def hold(self, slot: NDArray[np.uint8], copied: Any) -> None:
        """Keep a slot from being reused until the event `copied`."""
        while self._held and self._held[0][1].query():
            self._held.popleft()
        if copied is not None:
            self._held.append((slot, copied))

    def release(self, start: int, stop: int) -> None:
        """Call this before pages are freed. The GPU would go on reading them, while workers write to new ones."""
        for offset in [
            offset for offset, known in self._ranges.items() if offset < stop and known.stop > start
        ]:
            with self._current():
                driver().cuMemHostUnregister(self._ranges.pop(offset).address)

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # CUDA may have failed, or be shutting down.
            while self._held:
                self._held.popleft()[1].synchronize()
            self.release(0, sys.maxsize)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        with torch.cuda.device(self._device):
            torch.cuda.current_stream().query()  # Any call of the runtime gives this thread the driver's context.
            yield
