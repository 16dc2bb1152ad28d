"""Lets one thread end another's retries and waits."""

import contextlib
import threading
import time
from collections.abc import Iterator

from shardkit.errors import ShardkitError

_local = threading.local()


class CancelledError(ShardkitError):
    """The read's result is no longer wanted."""


@contextlib.contextmanager
def scope(event: threading.Event) -> Iterator[None]:
    """Once `event` is set, storage calls that wait in this thread raise `CancelledError`."""
    outer, _local.event = getattr(_local, "event", None), event
    try:
        yield
    finally:
        _local.event = outer


@contextlib.contextmanager
def after(seconds: float) -> Iterator[None]:
    """A `scope` that cancels itself."""
    event = threading.Event()
    timer = threading.Timer(seconds, event.set)
    timer.daemon = True
    timer.start()
    try:
        with scope(event):
            yield
    finally:
        timer.cancel()
        timer.join()


def check() -> None:
    if (event := getattr(_local, "event", None)) is not None and event.is_set():
        raise CancelledError("The read was cancelled.")


def sleep(seconds: float) -> None:
    if (event := getattr(_local, "event", None)) is None:
        time.sleep(seconds)
    else:
        event.wait(seconds)
        check()
