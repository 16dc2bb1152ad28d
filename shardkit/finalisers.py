"""Runs an action when an object is dropped, and loses no Ctrl-C that comes meanwhile.

Python ignores an exception in a finaliser, `KeyboardInterrupt` too, so `weakref.finalize` would lose one.
"""

import _thread
import atexit
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any

_waiting: dict[object, tuple[weakref.ref[Any], Callable[[], object] | None]] = {}


def when_dropped(owner: object, action: Callable[[], object], *, essential: bool = False) -> None:
    """`action` must not refer to `owner`. An `essential` one runs again if it is interrupted, and at exit."""
    key = object()
    finaliser = _finaliser(key, action, essential)
    next(finaliser)
    _waiting[key] = weakref.ref(owner, finaliser.send), action if essential else None


def _finaliser(key: object, action: Callable[[], object], essential: bool) -> Generator[None, object, None]:
    """A function could be interrupted before it reached its `try`. A generator waits inside it."""
    begun = False
    try:
        yield
        _waiting.pop(key, None)
        begun = True
        action()
    except KeyboardInterrupt:
        _waiting.pop(key, None)
        try:
            if essential or not begun:
                action()
        finally:
            threading.Timer(0.05, _interrupt).start()
    yield


def _interrupt() -> None:
    if sys.platform == "win32":
        _thread.interrupt_main()
    else:  # Unlike interrupt_main, a real signal also ends a sleep.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


@atexit.register
def _exit() -> None:
    while _waiting:
        if action := _waiting.popitem()[1][1]:
            action()
