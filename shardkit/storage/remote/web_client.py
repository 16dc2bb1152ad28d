"""GET requests to a web server, with its redirects followed and its credentials kept to itself.

obstore cannot do this job: it shows no answer's headers, and so no redirect and no Retry-After.
"""

import contextlib
import functools
import http.client
import os
import re
import ssl
import threading
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import (
    ConnectTimeoutError,
    DecodeError,
    HTTPError,
    LocationValueError,
    ProxyError,
    ReadTimeoutError,
    SSLError,
)

from shardkit.errors import OptionError
from shardkit.storage.remote import failures, retry
from shardkit.storage.remote.failures import FailedError, Failure

_MOST_REDIRECTS = 10
_POOL_SIZE = 64
_SHORT_BODY = 64 << 10  # An unwanted body up to this size is read, so that its connection can be used again.
_BAD_ADDRESS = Failure("the address, or one that it redirects to, is not a valid web URL")


class WebClient:
    """`credentials()` gives the headers for the host of `home`. No other host gets them."""

    def __init__(
        self,
        home: str,
        credentials: Callable[[], Mapping[str, str]],
        explain: Callable[[Failure, Mapping[str, str]], Failure],
    ) -> None:
        self._home, self._credentials, self._explain = home, credentials, explain
        self.redirects: dict[str, str] = {}  # where each URL led
        self._followers: dict[tuple[int, str], threading.Lock] = {}

    @contextlib.contextmanager
    def get(self, url: str, headers: Mapping[str, str] | None = None) -> Iterator[BaseHTTPResponse]:
        """A 2xx or 416 answer. Any other, and any fault while the body is read, raises `FailedError`."""
        try:
            answer = self._answer(url, headers or {})
            try:
                yield answer
            except BaseException:
                answer.close()
                answer.release_conn()
                raise
            _finish(answer)
            return
        except (HTTPError, http.client.HTTPException, OSError) as error:
            failure = _diagnose(error)
        raise FailedError(failure)  # Raised out here, it carries no error that quotes a signed address.

    def _answer(self, url: str, headers: Mapping[str, str]) -> BaseHTTPResponse:
        """Ask where `url` led the last time. If that address has expired, follow the redirect anew."""
        if address := self.redirects.get(url):
            try:
                return self._follow(address, headers)[1]
            except FailedError as error:
                if error.failure.transient:
                    raise
            except (ConnectTimeoutError, SSLError):  # The redirect may lead to another mirror by now.
                pass
        # One thread follows the redirect for all. The key holds the process, as a fork copies held locks.
        follower = self._followers.setdefault((os.getpid(), url), threading.Lock())
        held = follower.acquire(timeout=retry.STALL_SECONDS)
        try:
            if (newest := self.redirects.get(url)) == address:
                self.redirects.pop(url, None)
                self.redirects[url], answer = self._follow(url, headers)
                return answer
        finally:
            if held:
                follower.release()
        return self._follow(newest or url, headers)[1]

    def _follow(self, url: str, headers: Mapping[str, str]) -> tuple[str, BaseHTTPResponse]:
        for _ in range(_MOST_REDIRECTS + 1):
            at_home = _same_site(self._home, url)
            answer = _pool_for(url).urlopen(
                "GET",
                url,
                headers={
                    "Accept-Encoding": "identity",
                    **(self._credentials() if at_home else {}),
                    **headers,
                },
                redirect=False,
                retries=False,
                preload_content=False,
                timeout=retry.STALL_SECONDS,
            )
            if 200 <= answer.status < 300 or answer.status == 416:
                return url, answer
            said = _finish(answer)
            if not (location := answer.get_redirect_location()):
                failure = failures.from_answer(answer.status, said.decode("latin-1"), answer.headers)
                raise FailedError(self._explain(failure, answer.headers))
            try:
                url = urljoin(url, location)
            except ValueError:
                raise FailedError(_BAD_ADDRESS) from None
        raise FailedError(Failure("the server redirects without end. It may want a login"))


def checked_headers(headers: object) -> dict[str, str]:
    """Refuse what could not be sent. The message shows no value, since a value may be a token."""
    if isinstance(headers, Mapping) and all(
        isinstance(name, str)
        and isinstance(value, str)
        and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)
        and re.fullmatch(r"[\t -~]*", value)
        for name, value in headers.items()
    ):
        return {name.title(): value.strip() for name, value in headers.items()}
    raise OptionError(
        'storage_options: headers must be a dict of ASCII text with no line breaks, such as {"Authorization": '
        '"Bearer TOKEN"}.'
    )


def login_header(url: str, kind: str = "basic_auth") -> dict[str, str]:
    """The header for the USER:PASSWORD@ in a URL, if it has one."""
    login = urlsplit(url).netloc.rpartition("@")[0]
    # make_headers encodes its text as Latin-1, so this passes the login's own bytes through.
    option: dict[str, Any] = {kind: unquote(login).encode().decode("latin-1")}
    return checked_headers(urllib3.make_headers(**option)) if login else {}


def _same_site(home: str, url: str) -> bool:
    """Whether two URLs have one scheme, host and port, or `url` is just the https form of `home`."""
    try:  # urllib3's parser, because its reading of the host is the one that gets the request.
        ours, theirs = urllib3.util.parse_url(home), urllib3.util.parse_url(url)
    except LocationValueError:
        raise FailedError(_BAD_ADDRESS) from None
    if theirs.scheme not in ("http", "https"):
        raise FailedError(_BAD_ADDRESS)
    ends = [(x.scheme, x.port or (443 if x.scheme == "https" else 80)) for x in (ours, theirs)]
    return ours.host == theirs.host and (ends[0] == ends[1] or ends == [("http", 80), ("https", 443)])


def _pool_for(url: str) -> urllib3.PoolManager:
    parts, proxies = urllib3.util.parse_url(url), urllib.request.getproxies()
    proxy = proxies.get(str(parts.scheme)) or proxies.get("all", "")
    if proxy and urllib.request.proxy_bypass(parts.netloc or ""):
        proxy = ""
    authorities = ssl.get_default_verify_paths()[:2] if parts.scheme == "https" else None
    return _pool(proxy, authorities, os.getpid())


@functools.lru_cache(8)
def _pool(proxy: str, authorities: object, pid: int) -> urllib3.PoolManager:
    """One for each process, because a forked child must not use its parent's connections."""
    context = None if authorities is None else ssl.create_default_context()
    if not proxy:
        return urllib3.PoolManager(maxsize=_POOL_SIZE, ssl_context=context)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = login_header(proxy, "proxy_basic_auth")
    return urllib3.ProxyManager(proxy, proxy_headers=login, maxsize=_POOL_SIZE, ssl_context=context)


def _finish(answer: BaseHTTPResponse) -> bytes:
    """Give the connection back. Returns what was left of the body, if that was short."""
    rest = b""
    if (answer.length_remaining or 0) < _SHORT_BODY:
        with contextlib.suppress(HTTPError, RuntimeError):
            rest = answer.read(_SHORT_BODY)
    answer.close()
    answer.release_conn()
    return rest


def _diagnose(error: Exception) -> Failure:
    text = str(error)
    if isinstance(error, ProxyError):
        return failures.NO_PROXY
    if isinstance(error, LocationValueError):
        return _BAD_ADDRESS
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return Failure("the server's certificate is not trusted. Name its authority in SSL_CERT_FILE")
    if re.search("WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE|record layer failure", text):
        return failures.NO_TLS
    if isinstance(error, DecodeError):
        return Failure("the answer is not compressed in the way that the server says", transient=True)
    if isinstance(error, urllib3.exceptions.NameResolutionError):
        return failures.UNKNOWN_HOST
    if isinstance(error, ConnectTimeoutError):  # urllib3 derives every failure to connect from this.
        return failures.REFUSED if isinstance(error.__cause__, ConnectionRefusedError) else failures.NO_ROUTE
    return failures.STALLED if isinstance(error, ReadTimeoutError | TimeoutError) else failures.BROKEN
