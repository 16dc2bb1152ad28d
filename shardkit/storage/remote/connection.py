"""One bucket: its clients, and the mending of a wrong region or an expired token between tries."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import urlsplit

from obstore import store as stores
from obstore.exceptions import BaseError

from shardkit.errors import OptionError, ShardkitError
from shardkit.storage import cancel
from shardkit.storage.options import one_line
from shardkit.storage.remote import retry
from shardkit.storage.remote.failures import FailedError, Failure, diagnose
from shardkit.storage.urls import redact

T = TypeVar("T")

ASK_EVERY_SECONDS = 1.0  # how often a store that is throttling is asked for its Retry-After
_ABORT_SECONDS = 3.0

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


class Connection:
    def __init__(self, url: str, options: Mapping[str, Any], retrier: retry.Retrier) -> None:
        _refuse_fork()
        self._url, self.retrier = urlsplit(url), retrier
        self._config = config = dict(options)
        config.pop("retry_seconds", None)
        self._anonymous = config.pop("anonymous", False)
        self._account = None
        if self._url.scheme in ("s3", "s3a"):
            from shardkit.storage.remote import aws

            for name in config:
                if meant := _SPELLINGS.get(name) or (name[4:] in aws.OPTIONS and name[4:]):
                    raise OptionError(f"storage_options has no {name!r}. Use {meant!r}.")
            ours = {name: config.pop(name) for name in aws.OPTIONS if name in config}
            self._account = aws.Account(self._url.netloc, ours, anonymous=self._anonymous)
            # obstore deletes even one key by the bulk request, which some stores lack.
            if not {"disable_bulk_delete", "aws_disable_bulk_delete"} & config.keys():
                config["disable_bulk_delete"] = True
        self.is_s3 = self._account is not None
        self._lock = threading.RLock()
        self._stores: dict[tuple[int, bool], Any] = {}
        self._mendings = 0  # the changes of region or credentials so far
        self._asked_at = -ASK_EVERY_SECONDS
        self.store()

    def store(self, *, retries: int = 0, slow: bool = False) -> Any:
        """An obstore client. It `retries` each request of a call that makes many; a `slow` one sends data."""
        _refuse_fork()
        with self._lock:
            if (retries, slow) not in self._stores:
                with _variables_on_one_line(self._url.scheme):
                    self._stores[retries, slow] = self._new_store(retries, slow)
            return self._stores[retries, slow]

    def run(
        self,
        request: Callable[[Any], T],
        verb: str,
        where: str,
        key: str = "",
        *,
        expected: bool = False,
        progress: Callable[[], int] = int,
    ) -> T:
        """Call `request(store)` until it works, as `Retrier.run` does."""

        def attempt() -> T:
            try:
                return request(self.store())
            except (BaseError, OSError) as error:
                failure = diagnose(error)
            if failure.status in (429, 503):
                failure = failure._replace(wait=self._ask_retry_after(key))
            raise FailedError(failure)

        mended = self._mended(attempt)
        return self.retrier.run(mended, verb, where, expected=expected, progress=progress, at=self._at())

    def call(self, operation: str, where: str, arguments: Mapping[str, Any], *, brief: bool = False) -> Any:
        """One request of an upload to S3, retried. A `brief` one gives up after a few seconds."""
        account = self._account
        assert account is not None
        retrier = retry.Retrier(min(self.retrier.patience, _ABORT_SECONDS)) if brief else self.retrier
        stall = _ABORT_SECONDS if brief else retry.UPLOAD_STALL_SECONDS
        mended = self._mended(lambda: account.call(operation, arguments, stall))
        return retrier.run(mended, "write", where, expected=True, at=self._at())

    def found_options(self) -> dict[str, Any]:
        """The bucket's region, which may not be the one that was given."""
        return {"region": self._account.store_config()["region"]} if self._account and self._mendings else {}

    def _at(self) -> str:
        return redact(self._account.endpoint) if self._account else ""

    def _mended(self, attempt: Callable[[], T]) -> Callable[[], T]:
        """`attempt`, made once more at once if its region or its token could be put right."""

        def request() -> T:
            for _ in range(2):
                mendings = self._mendings
                try:
                    return attempt()
                except FailedError as error:
                    failure = error.failure
                if not ((failure.misdirected or failure.expired) and self._mend(failure, mendings)):
                    break
            if failure.status in (401, 403) and self._anonymous:
                cause = "access is denied. It is not public, and needs valid credentials"
                failure = failure._replace(cause=cause)
            raise FailedError(failure)

        return request

    def _mend(self, failure: Failure, mendings: int) -> bool:
        with self._lock:
            if self._mendings != mendings:  # Another thread has already done it.
                return True
            if self._account is None:
                return False
            if failure.expired:
                self._account.forget_credentials()
            elif self.retrier.answered or not self._account.relocate(failure.region):
                return False
            self._stores.clear()
            self._mendings += 1
            return True

    def _ask_retry_after(self, key: str) -> float:
        """obstore hides an answer's headers, so one thread asks again through boto3, for all."""
        cancel.check()
        with self._lock:
            if self._account is None or time.monotonic() - self._asked_at < ASK_EVERY_SECONDS:
                return 0
            self._asked_at = time.monotonic()
        operation, arguments = ("head_object", {"Key": key}) if key else ("head_bucket", {})
        try:
            self._account.call(operation, arguments, retry.STALL_SECONDS)
        except FailedError as error:
            return error.failure.wait
        return 0

    def _new_store(self, retries: int, slow: bool) -> Any:
        stall = timedelta(seconds=retry.UPLOAD_STALL_SECONDS if slow else retry.STALL_SECONDS)
        client: Any = {"allow_http": True, "read_timeout": stall, "timeout": timedelta(days=1)}
        retrying: Any = {
            "max_retries": retries,
            "retry_timeout": timedelta(seconds=self.retrier.patience),
            "backoff": {
                "init_backoff": timedelta(seconds=0.05),
                "max_backoff": timedelta(seconds=retry.LONGEST_PAUSE),
                "base": 2,
            },
        }
        url = self._url
        config: Any = self._config
        try:
            if account := self._account:
                return stores.S3Store(
                    url.netloc,
                    config=config | account.store_config(),
                    client_options=client | account.client_options(),
                    retry_config=retrying,
                    credential_provider=account.credentials,
                )
            if self._anonymous:
                config = config | {"skip_signature": True}
            root = f"{url.scheme}://{url.netloc}"
            return stores.from_url(root, config=config, client_options=client, retry_config=retrying)
        except (BaseError, ValueError, TypeError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
        cause = re.sub(r'"[^"]*"', "a value", cause)  # It may be a secret given under the wrong name.
        raise OptionError(f"Cannot open {redact(url.geturl())}: {cause}. Check the URL and storage_options.")


@contextlib.contextmanager
def _variables_on_one_line(scheme: str) -> Iterator[None]:
    """obstore reads its variables itself, and panics when it puts one with a line break in a header."""
    prefix = {"s3": "AWS_", "s3a": "AWS_", "gs": "GOOGLE_"}.get(scheme, "AZURE_")
    odd = {name: x for name, x in os.environ.items() if name.startswith(prefix) and not x.isprintable()}
    try:
        for name, value in odd.items():  # Others may be another program's, and hold a JSON document.
            os.environ[name] = (
                one_line(name, value) if name.endswith(("TOKEN", "ID", "NAME")) else value.strip()
            )
        yield
    finally:
        os.environ.update(odd)


def _refuse_fork() -> None:
    global _user_pid
    _user_pid = _user_pid or os.getpid()
    if _user_pid != os.getpid():
        raise ShardkitError(
            "This process was forked from one that had used an object store, whose client would hang. "
            'Start it with "spawn" (multiprocessing_context="spawn" for a DataLoader), or use WebLoader.'
        )
