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
_ABORT_SECONDS = 10


class Upload(io.RawIOBase):
    """Calls `put_whole` with a small file, or `put_parts`, in a thread, with the parts of a large one.

    The event that `put_parts` gets is set when the upload is given up.
    """

    def __init__(
        self,
        put_whole: Callable[[bytes], object],
        put_parts: Callable[[Iterator[bytes], threading.Event], object],
    ) -> None:
        self._put_whole, self._put_parts = put_whole, put_parts
        self._held = bytearray()
        self._written = 0
        self._parts: queue.Queue[bytes | None] = queue.Queue(1)
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()
        self._error: BaseException | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        view = rest = memoryview(data).cast("B") if len(data) else memoryview(b"")
        while len(rest) > (room := PART_BYTES - len(self._held)):
            self._held += rest[:room]
            self._send_held()
            rest = rest[room:]
        self._held += rest
        self._written += len(view)
        return len(view)

    def finish(self) -> None:
        if self._thread is None:
            self._put_whole(bytes(self._held))
            return
        self._send_held()
        self._send(None)
        while self._thread.is_alive():
            cancel.check()
            self._thread.join(0.1)
        if self._error:
            raise self._error

    def abort(self) -> None:
        """Have the store drop the parts that it holds."""
        self._stop.set()
        if self._thread is not None:
            self._thread.join(_ABORT_SECONDS)

    def _send_held(self) -> None:
        part, self._held = bytes(self._held), bytearray()
        self._send(part)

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
            with cancel.scope(self._stop):
                self._put_parts(self._queued(), self._stop)
        except BaseException as error:
            self._error = error

    def _queued(self) -> Iterator[bytes]:
        while not self._stop.is_set():
            with contextlib.suppress(queue.Empty):
                if (part := self._parts.get(timeout=0.1)) is None:
                    return
                yield part
        raise cancel.CancelledError("The upload was cancelled.")
