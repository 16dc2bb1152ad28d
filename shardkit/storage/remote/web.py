"""A path on a web server, which can be read but neither listed nor written."""

import base64
import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn
from urllib.parse import quote, unquote_to_bytes, urlsplit

from requests import Response

from shardkit.errors import OptionError, ShardkitError
from shardkit.storage import cancel
from shardkit.storage.folder import Entry
from shardkit.storage.remote import failures, web_client
from shardkit.storage.remote.base import CHUNK_BYTES, BaseFolder, replaced_error
from shardkit.storage.remote.failures import FailedError, Failure
from shardkit.storage.urls import redact, split_query

_COMPRESSED = Failure(
    "the server compresses it on the way, so it cannot be read by range. Serve it with no Content-Encoding"
)
_PLAIN_IN_A_NAME = "!$&'()*,=:@"


class WebFolder(BaseFolder):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        scheme, _, rest = split_query(url)[0].partition("://")
        host, _, path = rest.partition("/")
        try:
            if not (parts := urlsplit(url)).hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise OptionError(f"{redact(url)} is not a valid URL. Check its host and port.") from None
        # The path stays as it was written: a server tells an escaped slash from a plain one.
        self._home = f"{scheme.lower()}://{host.rpartition('@')[2]}/{path.strip('/')}".rstrip("/")
        self._query = split_query(url)[1]
        super().__init__(url, options, self._home, "")
        self._turns: dict[object, threading.Lock] = {}
        self._headers = _headers(parts.netloc.rpartition("@")[0], options.get("headers", {}))

    def entries(self, *, recursive: bool = False) -> Iterator[Entry]:
        raise self._unlistable()

    def folders(self) -> list[str]:
        raise self._unlistable()

    def create(self, name: str) -> NoReturn:
        raise self._unwritable()

    def claim(self, name: str, data: bytes) -> NoReturn:
        raise self._unwritable()

    def remove(self, name: str) -> NoReturn:
        raise self._unwritable()

    def _key(self, name: str) -> str:
        """A name is one step of the URL, so a slash in it was escaped, and is escaped again."""
        return super()._key(quote(name, _PLAIN_IN_A_NAME))

    def _url(self, key: str) -> str:
        return f"{self._home}/{key}{self._query}"

    def _credentials(self) -> dict[str, str]:
        return self._headers

    @contextlib.contextmanager
    def _get(self, url: str, headers: Mapping[str, str]) -> Iterator[Response]:
        """A 2xx or 416 answer, from where `url` led the last time. Each redirect may count against a rate limit."""
        with contextlib.ExitStack() as stack:
            yield self._answer(url, lambda address: stack.enter_context(self._request(address, headers)))

    def _answer(self, url: str, ask: Callable[[str], Response]) -> Response:
        if address := self._learned.get(url):
            try:
                return ask(address)
            except FailedError as error:  # The address may have expired, or its mirror have gone.
                if address == url or (error.failure.transient and not error.failure.unreachable):
                    raise
        with self._turn(url):
            if self._learned.get(url) == address:
                answer = ask(located := self._locate(url, again=bool(address)))
                self._learned[url] = answer.url if answer.history else located
                return answer
        return ask(self._learned[url])

    def _locate(self, url: str, again: bool) -> str:
        """The address to read. One that was asked for with a Range may serve only that range."""
        if not again:
            return url
        with self._request(url, {}) as answer:
            return answer.url

    @contextlib.contextmanager
    def _request(self, address: str, headers: Mapping[str, str]) -> Iterator[Response]:
        with web_client.get(address, headers, self._home, self._credentials) as answer:
            if not (200 <= answer.status_code < 300 or answer.status_code == 416):
                body = web_client.rest_of(answer).decode("latin-1")
                raise FailedError(self._refusal(answer.status_code, body, answer.headers))
            yield answer

    @contextlib.contextmanager
    def _turn(self, what: object) -> Iterator[None]:
        """One thread asks the server, and the others wait. A fork copies held locks, so each process has its own."""
        lock = self._turns.setdefault((os.getpid(), what), threading.Lock())
        while not lock.acquire(timeout=0.1):
            cancel.check()
        try:
            yield
        finally:
            lock.release()

    def _stat(self, key: str, expected: bool) -> tuple[int, str]:
        def request() -> tuple[int, str]:
            # A signed URL allows only GET, and the answer to a HEAD need not hold a length.
            with self._get(self._url(key), {"Range": "bytes=0-0"}) as answer:
                size = 0 if answer.status_code == 416 else _span(answer)[2]
                version = _version(answer)
            if size is None:  # A chunked answer tells its length only by ending.
                with self._get(self._url(key), {}) as answer:
                    size = sum(map(len, _chunks(answer))) if (told := _span(answer)[2]) is None else told
            return size, version

        return self._retrier.run(request, "read", self._where(key), expected=expected)

    def _read(self, key: str, expected: bool) -> bytes:
        data, url = bytearray(), self._url(key)

        def request() -> bytes:
            data.clear()
            with self._get(url, {}) as answer:
                if answer.status_code != 200:
                    raise FailedError(failures.from_answer(answer.status_code))
                for chunk in _chunks(answer):
                    data.extend(chunk)
            return bytes(data)

        return self._retrier.run(request, "read", self._where(key), expected=expected, progress=data.__len__)

    def _read_range(self, key: str, offset: int, out: memoryview, expected: bool) -> int:
        done, version, stop, url = 0, None, offset + len(out), self._url(key)

        def read_some() -> bool:
            """Returns whether there is more to ask for, since some servers cut long ranges short."""
            nonlocal done, version
            with self._get(url, {"Range": f"bytes={offset + done}-{stop - 1}"}) as answer:
                if answer.status_code == 416:
                    return False
                if answer.headers.get("Content-Encoding", "identity").lower() != "identity":
                    raise FailedError(_COMPRESSED)
                before, version = version, _version(answer)
                if done and version != before:
                    raise replaced_error(self._where(key))
                first, end, size = _span(answer)
                if (
                    answer.status_code == 200 and not offset
                ):  # The whole file will do, if the range covers it.
                    done = 0
                if first != offset + done or (end or 0) > stop:
                    raise FailedError(failures.NO_RANGES)
                for chunk in _chunks(answer):
                    if done + len(chunk) > len(out):
                        raise FailedError(failures.NO_RANGES)
                    out[done : done + len(chunk)] = chunk
                    done += len(chunk)
                if end is not None and offset + done != end:
                    raise FailedError(failures.BROKEN)
                return answer.status_code == 206 and end not in (stop, size)

        def request() -> None:
            while done < len(out) and read_some():
                pass

        self._retrier.run(request, "read", self._where(key), expected=expected, progress=lambda: done)
        return done

    def _refusal(self, status: int, body: str, headers: Mapping[str, str]) -> Failure:
        failure = failures.from_answer(status, body, headers)
        denied = "access is denied. It is not public: give valid credentials in storage_options' headers"
        return failure._replace(cause=denied) if status in (401, 403) else failure

    def _unlistable(self) -> ShardkitError:
        return ShardkitError(
            f"{self.describe()} is on a web server, whose files cannot be listed. Give the URL of a "
            "folder that holds shardkit.json, or name the tars with braces, as in train-{000..099}.tar."
        )

    def _unwritable(self) -> OptionError:
        return OptionError(f"{self.describe()} is on a web server, which is only read. Write to a bucket.")


def _headers(login: str, given: object) -> dict[str, str]:
    """Those of a URL's USER:PASSWORD and of the option. An error shows no value, since it may be a token."""
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str)
        and isinstance(value, str)
        and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)
        and re.fullmatch(r"[\t -~]*", value.strip())
        for name, value in given.items()
    ):
        raise OptionError(
            'storage_options: headers must be a dict of ASCII text with no line breaks, such as {"Authorization": '
            '"Bearer TOKEN"}.'
        )
    headers = {name.title(): value.strip() for name, value in given.items()}
    if ours := sorted(headers.keys() & {"Range", "Accept-Encoding"}):
        raise OptionError(f"storage_options: shardkit sets the header {ours[0]} itself. Leave it out.")
    if login:
        headers.setdefault("Authorization", f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}")
    return headers


def _chunks(answer: Response) -> Iterator[bytes]:
    for chunk in answer.raw.stream(CHUNK_BYTES, decode_content=True):
        cancel.check()
        yield chunk


def _span(answer: Response) -> tuple[int, int | None, int | None]:
    """Where the unread body starts and ends in the file, and the file's size. None is for not told."""
    if answer.status_code == 200:
        return 0, answer.raw.length_remaining, answer.raw.length_remaining
    told = re.fullmatch(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19}|\*)", answer.headers.get("Content-Range", ""))
    if answer.status_code != 206:
        raise FailedError(failures.from_answer(answer.status_code))
    if not told or int(told[2]) < int(told[1]):
        raise FailedError(failures.NO_RANGES)
    return int(told[1]), int(told[2]) + 1, None if told[3] == "*" else int(told[3])


def _version(answer: Response) -> str:
    return answer.headers.get("ETag", "").strip('"') or answer.headers.get("Last-Modified", "")
