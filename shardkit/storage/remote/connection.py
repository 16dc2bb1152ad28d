"""One bucket or web server: its obstore clients, and the retrying of requests to it."""

import base64
import os
import random
import re
import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from obstore import store as stores
from obstore.exceptions import BaseError

from shardkit.errors import MissingFileError, OptionError, ShardkitError
from shardkit.storage import cancel
from shardkit.storage.folder import RequestError
from shardkit.storage.remote.failures import Failure, diagnose
from shardkit.storage.urls import redact

T = TypeVar("T")

RETRY_SECONDS = 300.0  # without progress, once the server has answered
# Before the first answer, a failure is more likely a wrong address than an outage, so these are short.
OPENING_SECONDS = 15.0
UNREACHABLE_SECONDS = 1.5
STALL_SECONDS = 10.0
UPLOAD_STALL_SECONDS = 120.0  # This clock runs while a part is being sent.
LONGEST_PAUSE = 3.0

# Other libraries' names for our options, which an error corrects.
_SPELLINGS = {
    "anon": "anonymous",
    "endpoint_url": "endpoint",
    "client_kwargs": "endpoint",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
    "region_name": "region",
}
_user_pid: int | None = None  # the process in which obstore's threads started
_jitter = random.SystemRandom()  # The global generator belongs to the user's program.


class Connection:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        _refuse_fork()
        self._url = urlsplit(url)
        self._config = config = dict(options)
        self.patience = config.pop("retry_seconds", RETRY_SECONDS)
        if type(self.patience) not in (int, float) or not 0 <= self.patience < 1e9:
            raise OptionError("storage_options: retry_seconds must be a number of seconds, 0 or more.")
        self._anonymous = config.pop("anonymous", False)
        if not isinstance(self._anonymous, bool):
            raise OptionError("storage_options: anonymous must be True or False.")
        self.is_web = self._url.scheme in ("http", "https")
        self.answered = False
        self._account = None
        if self._url.scheme in ("s3", "s3a"):
            from shardkit.storage.remote import aws

            for name in config:
                if meant := _SPELLINGS.get(name) or (name[4:] in aws.OPTIONS and name[4:]):
                    raise OptionError(f"storage_options has no {name!r}. Use {meant!r}.")
            ours = {name: config.pop(name) for name in aws.OPTIONS if name in config}
            self._account = aws.Account(self._url.netloc, ours, anonymous=self._anonymous)
        self._lock = threading.RLock()
        self._stores: dict[bool, Any] = {}
        self.store()

    def store(self, *, patient: bool = False) -> Any:
        """The obstore client. A `patient` one retries by itself, for uploads and listings of many requests."""
        _refuse_fork()
        with self._lock:
            if patient not in self._stores:
                self._stores[patient] = self._new_store(patient)
            return self._stores[patient]

    def run(self, request: Callable[[Any], T], verb: str, where: str, progress: Callable[[], int] = int) -> T:
        """Call `request(store)` until it works. The clock starts again whenever `progress()` has grown."""
        since, reached, pause, renewed = time.monotonic(), progress(), 0.05, False
        while True:
            cancel.check()
            store = self.store()
            try:
                result = request(store)
            except (BaseError, OSError) as error:
                failure = diagnose(error)
            else:
                self.answered = True
                return result
            if progress() > reached:
                since, reached, pause, self.answered = time.monotonic(), progress(), 0.05, True
            if failure.misdirected and self._relocate(store, failure):
                continue
            if failure.expired and self._renew(store) and not renewed:
                renewed = True
                continue
            waited = time.monotonic() - since
            if waited >= self._patience_for(failure):
                self.answered |= failure.missing
                raise self.error(failure, verb, where, waited)
            cancel.sleep(pause * _jitter.uniform(0.5, 1))
            pause = min(pause * 2, LONGEST_PAUSE)

    def error(self, failure: Failure, verb: str, where: str, waited: float = 0) -> ShardkitError:
        if failure.missing and verb != "write":
            return MissingFileError(f"{where} does not exist.")
        at = f" at {redact(self._account.endpoint)}" if self._account else ""
        tried = f" (tried for {waited:.0f} s)" if waited >= 1 else ""
        cause = failure.cause
        if failure.status in (401, 403) and (self.is_web or self._anonymous):
            cause = "access is denied. It is not public, and needs valid credentials"
        error = RequestError(f"Cannot {verb} {where}{at}{tried}: {cause}.")
        error.status = failure.status
        return error

    def _patience_for(self, failure: Failure) -> float:
        if self.answered and (failure.transient or failure.expired):
            return self.patience
        if failure.transient:
            return min(self.patience, UNREACHABLE_SECONDS if failure.unreachable else OPENING_SECONDS)
        return 0

    def _relocate(self, failed: Any, failure: Failure) -> bool:
        with self._lock:
            if self._stores.get(False) is not failed:  # Another thread has already changed the region.
                return True
            if self.answered or not (self._account and self._account.relocate(failure.region)):
                return False
            self._stores.clear()
            return True

    def _renew(self, failed: Any) -> bool:
        with self._lock:
            if self._account and self._stores.get(False) is failed:
                self._account.forget_credentials()
                self._stores.clear()
        return self._account is not None

    def _new_store(self, patient: bool) -> Any:
        stall = timedelta(seconds=UPLOAD_STALL_SECONDS if patient else STALL_SECONDS)
        client: Any = {"allow_http": True, "read_timeout": stall, "timeout": timedelta(days=1)}
        retry: Any = {
            "max_retries": 1_000_000 if patient else 0,
            "retry_timeout": timedelta(seconds=self.patience),
            "backoff": {
                "init_backoff": timedelta(seconds=0.05),
                "max_backoff": timedelta(seconds=LONGEST_PAUSE),
                "base": 2,
            },
        }
        url = self._url
        config: Any = self._config
        try:
            if self.is_web:
                login, _, host = url.netloc.rpartition("@")
                if login:
                    basic = base64.b64encode(unquote(login).encode()).decode()
                    client["default_headers"] = {"Authorization": f"Basic {basic}"}
                root = f"{url.scheme}://{host}" + (f"?{url.query}" if url.query else "")
                return stores.HTTPStore(root, client_options=client, retry_config=retry)
            if account := self._account:
                return stores.S3Store(
                    url.netloc,
                    config=config | account.store_config(),
                    client_options=client | account.client_options(),
                    retry_config=retry,
                    credential_provider=account.credentials,
                )
            if self._anonymous:
                config = config | {"skip_signature": True}
            root = f"{url.scheme}://{url.netloc}"
            return stores.from_url(root, config=config, client_options=client, retry_config=retry)
        except (BaseError, ValueError, TypeError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
        cause = re.sub(r'"[^"]*"', "a value", cause)  # It may be a secret given under the wrong name.
        raise OptionError(f"Cannot open {redact(url.geturl())}: {cause}. Check the URL and storage_options.")


def _refuse_fork() -> None:
    global _user_pid
    _user_pid = _user_pid or os.getpid()
    if _user_pid != os.getpid():
        raise ShardkitError(
            "This process was forked from one that had used an object store, whose client would hang. "
            'Start it with "spawn" (multiprocessing_context="spawn" for a DataLoader), or use WebLoader.'
        )
