"""Every wait of the training loop: it warns at longer and longer intervals, and gives up at its timeout."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from shardkit.errors import ShardkitError, warn

STALL_SECONDS = 60.0


class StallError(ShardkitError):
    """A wait ran out of time. What it waited for may still come."""


def wait_patiently(wait: Callable[[float], bool], timeout: float | None, holdup: Callable[[], str]) -> None:
    start, patience = time.monotonic(), STALL_SECONDS
    while not wait(max(start + (limit := min(patience, timeout or math.inf)) - time.monotonic(), 0)):
        stall = f"No batch came for {limit:g} s. The loader is waiting for {holdup()}."
        if limit == timeout:
            raise StallError(f"{stall} If that is only slow, raise timeout=.")
        warn(f"{stall} timeout= turns this into an error.")
        patience *= 2


@contextlib.contextmanager
def holding(lock: Any, timeout: float | None, holder: str) -> Iterator[None]:
    """Hold a lock that the training loop needs. `holder` says who else may have it."""
    try:
        if not lock.acquire(blocking=False):
            wait_patiently(lambda seconds: lock.acquire(timeout=seconds), timeout, lambda: holder)
        yield
    finally:  # The wait is inside the `try`, since Ctrl-C may come just as it succeeds.
        with contextlib.suppress(RuntimeError):
            lock.release()
