"""A file lock between threads and processes, which the system releases if its holder is killed."""

import contextlib
import errno
import time
from collections.abc import Iterator
from pathlib import Path

from shardkit.storage import cancel

LONGEST_WAIT = 60.0


@contextlib.contextmanager
def locked(path: Path, seconds: float = LONGEST_WAIT) -> Iterator[None]:
    """A suspended job keeps its locks, so the wait ends in a `TimeoutError`. It can be cancelled too."""
    import filelock

    lock, deadline = filelock.FileLock(path), time.monotonic() + seconds
    while True:
        try:
            lock.acquire(blocking=False)
            break
        except filelock.Timeout:
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    errno.ETIMEDOUT, "another job holds its lock, and may be suspended"
                ) from None
            cancel.sleep(0.01)
        except (OSError, NotImplementedError):  # Some network file systems have no locks.
            break
    try:
        yield
    finally:
        lock.release()
