"""A file lock between threads and processes, which the system releases if its holder is killed."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shardkit.storage import cancel


@contextlib.contextmanager
def locked(path: Path) -> Iterator[BinaryIO]:
    """Open or create the file, and hold its lock. On a file system with no locks, go on without one."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666), "r+b", 0) as file:
        pause = 0.001
        while not _set(file, held=True):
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
