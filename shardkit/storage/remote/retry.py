"""Decides how long a failed request is tried again, and which error it becomes in the end."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from shardkit.errors import MissingFileError, OptionError, ShardkitError
from shardkit.storage import cancel
from shardkit.storage.folder import RequestError
from shardkit.storage.remote.failures import FailedError, Failure

T = TypeVar("T")

RETRY_SECONDS = 300.0  # without progress, once the server has answered
# Before the first answer, a failure is more likely a wrong address than an outage, so these are short.
OPENING_SECONDS = 15.0
UNREACHABLE_SECONDS = 1.5
STRAY_SECONDS = 3.0  # for a 400, 403 or 404 to a request that should have worked
STALL_SECONDS = 10.0
UPLOAD_STALL_SECONDS = 120.0  # This clock runs while a part is being sent.
LONGEST_PAUSE = 3.0

_jitter = random.SystemRandom()  # The global generator belongs to the user's program.


class Retrier:
    """Runs the requests to one server, from any number of threads."""

    def __init__(self, patience: object = RETRY_SECONDS) -> None:
        if isinstance(patience, bool) or not isinstance(patience, int | float) or not 0 <= patience < 1e9:
            raise OptionError("storage_options: retry_seconds must be a number of seconds, 0 or more.")
        self.patience = patience
        self.answered = False
        self._quiet_until = 0.0  # A Retry-After holds back every thread, not only the one that got it.

    def run(
        self,
        request: Callable[[], T],
        verb: str,
        where: str,
        *,
        expected: bool = False,
        progress: Callable[[], int] = int,
        at: str = "",
    ) -> T:
        """Call `request` until it raises no `FailedError`. The clock restarts whenever `progress()` grows.

        `expected` says that the request should work, so that a refusal is doubted for longer.
        """
        since, reached, pause, failures = None, progress(), 0.05, 0
        while True:
            cancel.check()
            if (quiet := self._quiet_until - time.monotonic()) > 0:
                cancel.sleep(quiet)
            since = time.monotonic() if since is None else since
            try:
                result = request()
            except FailedError as error:
                failure = error.failure
            else:
                self.answered = True
                return result
            failures += 1
            if progress() > reached:
                since, reached, pause, failures, self.answered = time.monotonic(), progress(), 0.05, 1, True
            if failure.stray and failures == 1 and self.patience and not failure.wait:
                continue  # With no pause, since most of these are true: a file that was only looked for.
            waited = time.monotonic() - since
            if waited >= self._patience_for(failure, expected) or failure.wait > self.patience:
                self.answered |= failure.missing
                raise error_for(failure, verb, where, at, waited)
            if failure.wait:
                self._quiet_until = max(self._quiet_until, time.monotonic() + failure.wait)
            cancel.sleep(pause * _jitter.uniform(0.5, 1))
            pause = min(pause * 2, LONGEST_PAUSE)

    def _patience_for(self, failure: Failure, expected: bool) -> float:
        if failure.wait or (self.answered and (failure.transient or failure.expired)):
            return self.patience
        if failure.transient:
            return min(self.patience, UNREACHABLE_SECONDS if failure.unreachable else OPENING_SECONDS)
        return min(self.patience, STRAY_SECONDS) if failure.stray and expected and self.answered else 0


def error_for(failure: Failure, verb: str, where: str, at: str = "", waited: float = 0) -> ShardkitError:
    if failure.missing and verb in ("read", "remove"):
        return MissingFileError(f"{where} does not exist.")
    tried = f" (tried for {waited:.0f} s)" if waited >= 1 else ""
    asks = f", and asks for a wait of {failure.wait:.0f} s. Wait, or raise retry_seconds" * (failure.wait > 0)
    error = RequestError(f"Cannot {verb} {where}{at and f' at {at}'}{tried}: {failure.cause}{asks}.")
    error.status = failure.status
    return error
