"""A temporary folder that is removed however the program is stopped, short of SIGKILL or a crash."""

import contextlib
import os
import re
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

# The signals that end a program by default. Those of a crash are left out, since no code can run after one.
_NAMES = "INT TERM HUP QUIT ABRT USR1 USR2 ALRM VTALRM PROF XCPU XFSZ PIPE POLL PWR STKFLT BREAK"
# `timeout` and systemd send two at once, and the second must not cut the cleanup short.
_REPEAT_SECONDS = 5.0
UNWIND_SECONDS = 20.0  # A program that is told to end must do so, even if a store or a source hangs.


class _Scratch:
    """Turns a signal into an exception, so that `finally` blocks run before it takes its usual effect."""

    def __init__(self) -> None:
        self.holding = True  # While the folder is being made or removed, a signal waits.
        self._path: str | None = None
        self._pending: list[int] = []
        self._stopped_at: float | None = None
        self._pid = os.getpid()
        self._before = {number: signal.signal(number, self._handle) for number in _unhandled()}

    def open(self, prefix: str) -> Path:
        self._path = tempfile.mkdtemp(prefix=prefix)
        self.holding = False
        if self._pending:
            self._handle(self._pending.pop(), None)
        return Path(self._path)

    def close(self) -> None:
        self._remove()
        for number, handler in self._before.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, handler)
        for number in sorted(self._pending, key=lambda number: number == signal.SIGINT):
            signal.raise_signal(number)

    def _remove(self) -> None:
        if self._path is not None:
            shutil.rmtree(self._path, ignore_errors=True)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A forked child inherits the handler, and has nothing to remove.
            signal.signal(number, self._before[number])
            signal.raise_signal(number)
        elif self.holding:
            self._pending.append(number)
        elif self._before[number] is signal.default_int_handler:
            raise KeyboardInterrupt
        elif self._stopped_at is None:
            self._stopped_at = time.monotonic()
            self._pending.append(number)
            self.holding = True
            self._remove()  # At once, since a SIGKILL may follow before the rest has unwound.
            self.holding = False
            again = threading.Timer(UNWIND_SECONDS, os.kill, (self._pid, number))
            again.daemon = True
            again.start()
            raise SystemExit(128 + number)
        elif time.monotonic() - self._stopped_at >= min(_REPEAT_SECONDS, UNWIND_SECONDS):
            self.holding = True
            self.close()
            raise SystemExit(128 + number)  # A container's first process outlives its own signal.


@contextlib.contextmanager
def scratch_folder(prefix: str) -> Iterator[Path]:
    """A signal that would end the program removes the folder, unwinds the block, and then ends it."""
    scratch = _Scratch()
    try:
        yield scratch.open(prefix)
    finally:
        scratch.holding = True
        scratch.close()


def _unhandled() -> list[int]:
    """The signals that the program has left alone. Only the main thread can catch any."""
    if threading.current_thread() is not threading.main_thread():
        return []
    numbers = [number for name in _NAMES.split() if (number := getattr(signal, f"SIG{name}", None))]
    numbers += range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1)
    caught = 0  # Python does not know of handlers that C code set, such as faulthandler's or a profiler's.
    with contextlib.suppress(OSError):
        if found := re.search(rb"SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes()):
            caught = int(found[1], 16)
    return [
        number
        for number in numbers
        if signal.getsignal(number) is signal.default_int_handler
        or (signal.getsignal(number) == signal.SIG_DFL and not caught >> (number - 1) & 1)
    ]
