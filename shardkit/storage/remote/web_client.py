"""GET requests to a web server, with its redirects followed and its credentials kept to itself.

obstore cannot do this job: it shows no answer's headers, and so no redirect and no Retry-After.
"""

import contextlib
import functools
import os
import ssl
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter

from shardkit.errors import ShardkitError
from shardkit.storage.remote import failures, retry
from shardkit.storage.remote.failures import FailedError

Credentials = Callable[[], Mapping[str, str]]

_POOL_SIZE = 64
_SHORT_BODY = 64 << 10  # An unwanted body up to this size is read, so that its connection can be used again.


@contextlib.contextmanager
def get(
    url: str, headers: Mapping[str, str], home: str, credentials: Credentials
) -> Iterator[requests.Response]:
    """Any answer but a redirect. A fault of the connection, now or in the body, raises `FailedError`.

    `credentials()` gives the headers for the host of `home`. No other host gets them.
    """
    session, authorities = _Session(home, credentials), ssl.get_default_verify_paths()
    try:
        with session.get(
            url,
            headers={"Accept-Encoding": "identity", **headers},
            stream=True,
            timeout=retry.STALL_SECONDS,
            verify=authorities.cafile or authorities.capath or True,
        ) as answer:
            yield answer
            rest_of(answer)
        return
    except ShardkitError:
        raise
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:  # A ValueError is a bad address.
        failure = failures.from_error(error)
    raise FailedError(failure)  # Raised out here, it carries no error that quotes a signed address.


def rest_of(answer: requests.Response) -> bytes:
    """What is left of the body, if that is short."""
    with contextlib.suppress(urllib3.exceptions.HTTPError, RuntimeError):
        if (answer.raw.length_remaining or 0) < _SHORT_BODY:
            return answer.raw.read(_SHORT_BODY)
    return b""


class _Session(requests.Session):
    """For one request, as a session is not safe between threads. A plain one would guard only Authorization."""

    def __init__(self, home: str, credentials: Credentials) -> None:
        super().__init__()
        self._home, self._credentials, self.auth = home, credentials, self._authorised
        self._sent: Mapping[str, str] = {}

    def get_adapter(self, url: str) -> Any:
        super().get_adapter(url)  # It refuses a URL that is not the web's.
        return _connections(os.getpid())

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        self._authorised(prepared_request)

    def _authorised(self, request: Any) -> Any:
        for name in self._sent:
            request.headers.pop(name, None)
        self._sent = {} if self.should_strip_auth(self._home, request.url) else self._credentials()
        request.headers.update(self._sent)
        return request


@functools.cache
def _connections(pid: int) -> HTTPAdapter:
    """One pool for each process, because a forked child must not use its parent's connections."""
    return HTTPAdapter(pool_maxsize=_POOL_SIZE)
