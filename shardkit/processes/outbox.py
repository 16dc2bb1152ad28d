"""Sends a child's messages from a thread, so that the child goes on reading.

Otherwise it and its parent could each wait for room in a full connection, for ever.
"""

import contextlib
import pickle
import queue
import threading
from typing import Any


class Outbox:
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._waiting: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="shardkit-send", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, *message: Any) -> None:
        self._waiting.put(pickle.dumps(message))

    def finish(self) -> None:
        """Returns once all has been sent, even if the thread could not start."""
        self._waiting.put(None)
        if self._thread.ident is None:
            self._serve()
        else:
            self._thread.join()

    def _serve(self) -> None:
        with contextlib.suppress(OSError):  # The parent has gone, which the next read shows.
            while (message := self._waiting.get()) is not None:
                self._connection.send_bytes(message)
