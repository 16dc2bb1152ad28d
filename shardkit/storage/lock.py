"""A file lock between threads and processes, which the system releases if its holder is killed."""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shardkit.storage import cancel

LONGEST_WAIT = 60.0


@contextlib.contextmanager
def locked(path: Path, seconds: float | None = None) -> Iterator[BinaryIO]:
    """Open or create the file, and hold its lock. On a file system with no locks, go on without one.

    A suspended job keeps its locks, so the wait ends in a `TimeoutError` after `seconds`, or `LONGEST_WAIT`.
    """
    deadline = time.monotonic() + (LONGEST_WAIT if seconds is None else seconds)
    with open(os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666), "r+b", 0) as file:
        pause = 0.001
        while not _set(file, held=True):
            if time.monotonic() >= deadline:
                raise TimeoutError(errno.ETIMEDOUT, "another job holds its lock, and may be suspended")
            cancel.sleep(pause)
            pause = min(2 * pause, 0.2)
        try:
            yield file
        finally:
            _set(file, held=False)  # Closing would not do it while a forked child has the descriptor.


def _set(file: BinaryIO, *, held: bool) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(0)
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK if held else msvcrt.LK_UNLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, (fcntl.LOCK_EX | fcntl.LOCK_NB) if held else fcntl.LOCK_UN)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True
