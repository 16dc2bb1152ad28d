"""Gives the C routines their output memory and their threads."""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkit.finalisers import when_dropped

_VALUES_A_THREAD = 1 << 20  # less work than this does not pay for starting one
# malloc gives such sizes back to the system, so each batch would fault its pages in and clear them again.
_LEAST_REUSED, _MOST_SPARE = 1 << 20, 256 << 20
_spare: deque[NDArray[np.uint8]] = deque(maxlen=24)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device, layout: Any) -> torch.Tensor:
    """An (N, C, H, W) tensor. The CPU's is in NumPy's memory, which asks for huge pages and so faults few in."""
    if device.type != "cpu" or 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device, memory_format=layout)
    _, channels, height, width = shape
    flat = torch.from_numpy(_memory(math.prod(shape) * dtype.itemsize)).view(dtype)
    steps = (1, width * channels, channels) if layout == torch.channels_last else (height * width, width, 1)
    return flat.set_(flat.untyped_storage(), 0, tuple(shape), (channels * height * width, *steps))


def _memory(size: int) -> NDArray[np.uint8]:
    if not _LEAST_REUSED <= size <= _MOST_SPARE // 2:
        return np.empty(size, np.uint8)
    whole, kept = None, 0
    with contextlib.suppress(IndexError):  # Another thread may take one too.
        for _ in range(len(_spare)):
            if len(spare := _spare.pop()) == size and whole is None:
                whole = spare
            elif (kept := kept + len(spare)) <= _MOST_SPARE:
                _spare.appendleft(spare)
    whole = np.empty(size, np.uint8) if whole is None else whole
    lent = whole[:]
    when_dropped(lent, functools.partial(_spare.append, whole))
    return lent


def free_spares() -> None:
    _spare.clear()


def share_out(work: Callable[[range], None], items: int, values: int) -> None:
    """Split range(items) over as many threads as torch may use. `values` is the size of the whole job."""
    threads = max(1, min(torch.get_num_threads(), items, values // _VALUES_A_THREAD))
    if threads == 1:
        return work(range(items))
    shares = [range(items * i // threads, items * (i + 1) // threads) for i in range(threads)]
    # A pool kept between calls would be dead in a forked child.
    with ThreadPoolExecutor(threads) as pool:
        others = [pool.submit(work, share) for share in shares[1:]]
        work(shares[0])
        for other in others:
            other.result()
