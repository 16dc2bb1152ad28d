"""Streams a file to an object store in parts, while it is still being written."""

import contextlib
import io
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from shardkit.storage import cancel

PART_BYTES = 8 << 20
PARTS_IN_FLIGHT = 4
_ABORT_SECONDS = 5


class _AbortedError(Exception):
    pass


class Upload(io.RawIOBase):
    """Calls `put_whole` with a small file, or `put_parts`, in a thread, with the parts of a large one."""

    def __init__(
        self, put_whole: Callable[[bytes], object], put_parts: Callable[[Iterator[bytes]], object]
    ) -> None:
        self._put_whole, self._put_parts = put_whole, put_parts
        self._held = bytearray()
        self._written = 0
        self._parts: queue.Queue[bytes | None] = queue.Queue(1)
        self._thread: threading.Thread | None = None
        self._aborted = False
        self._error: BaseException | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        view = rest = memoryview(data).cast("B") if len(data) else memoryview(b"")
        while len(rest) > (room := PART_BYTES - len(self._held)):
            self._send(b"".join((self._held, rest[:room])))
            self._held.clear()
            rest = rest[room:]
        self._held += rest
        self._written += len(view)
        return len(view)

    def finish(self) -> None:
        if self._thread is None:
            self._put_whole(bytes(self._held))
            return
        self._send(bytes(self._held))
        self._send(None)
        while self._thread.is_alive():
            cancel.check()
            self._thread.join(0.1)
        if self._error:
            raise self._error

    def abort(self) -> None:
        """Have the store drop the parts that it holds."""
        self._aborted = True
        if self._thread is not None:
            with contextlib.suppress(queue.Full):
                self._parts.put_nowait(None)
            self._thread.join(_ABORT_SECONDS)

    def _send(self, part: bytes | None) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="shardkit-upload", daemon=True)
            self._thread.start()
        while not self._error:
            cancel.check()
            with contextlib.suppress(queue.Full):
                return self._parts.put(part, timeout=0.1)
        raise self._error

    def _run(self) -> None:
        try:
            self._put_parts(self._queued())
        except BaseException as error:
            self._error = error

    def _queued(self) -> Iterator[bytes]:
        while (part := self._parts.get()) is not None and not self._aborted:
            yield part
        if self._aborted:
            raise _AbortedError
