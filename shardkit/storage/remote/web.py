"""A path on a web server, which can be read but neither listed nor written."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Self
from urllib.parse import quote, urlsplit

from urllib3 import BaseHTTPResponse

from shardkit.errors import OptionError, ShardkitError
from shardkit.storage import cancel
from shardkit.storage.folder import Entry
from shardkit.storage.remote import failures
from shardkit.storage.remote.base import CHUNK_BYTES, BaseFolder, replaced_error
from shardkit.storage.remote.failures import FailedError, Failure
from shardkit.storage.remote.retry import RETRY_SECONDS, Retrier
from shardkit.storage.remote.web_client import WebClient, checked_headers, login_header
from shardkit.storage.reopening import Opening
from shardkit.storage.urls import redact, split_query

_NO_RANGES = Failure("the server does not answer range requests. Download the files, or use another server")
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
        super().__init__(self._home, "", options)
        headers = login_header(url) | checked_headers(options.get("headers", {}))
        if ours := sorted(headers.keys() & {"Range", "Accept-Encoding"}):
            raise OptionError(f"storage_options: shardkit sets the header {ours[0]} itself. Leave it out.")
        self.opening = Opening(type(self), url, options)
        self._retrier = Retrier(options.get("retry_seconds", RETRY_SECONDS))
        self._client = WebClient(self._home, lambda: headers, self._explain)

    def learned(self) -> dict[str, Any]:
        return super().learned() | {"redirects": self._client.redirects}

    def knowing(self, learned: Mapping[str, Any]) -> Self:
        """Each redirect that is followed again may count against a rate limit."""
        self._client.redirects.update(learned["redirects"])
        return super().knowing({name: value for name, value in learned.items() if name != "redirects"})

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

    def _stat(self, key: str, expected: bool) -> tuple[int, str]:
        def request() -> tuple[int, str]:
            # A signed URL allows only GET, and the answer to a HEAD need not hold a length.
            with self._client.get(self._url(key), {"Range": "bytes=0-0"}) as answer:
                size = 0 if answer.status == 416 else _span(answer)[2]
                version = _version(answer)
            if size is None:  # A chunked answer tells its length only by ending.
                with self._client.get(self._url(key)) as answer:
                    size = sum(map(len, _chunks(answer))) if (told := _span(answer)[2]) is None else told
            return size, version

        return self._retrier.run(request, "read", self._where(key), expected=expected)

    def _read(self, key: str, expected: bool) -> bytes:
        data, url = bytearray(), self._url(key)

        def request() -> bytes:
            data.clear()
            with self._client.get(url) as answer:
                if answer.status != 200:
                    raise FailedError(failures.from_answer(answer.status))
                for chunk in _chunks(answer):
                    data.extend(chunk)
            return bytes(data)

        return self._retrier.run(request, "read", self._where(key), expected=expected, progress=data.__len__)

    def _read_range(self, key: str, offset: int, out: memoryview, expected: bool) -> int:
        done, version, stop, url = 0, None, offset + len(out), self._url(key)

        def read_some() -> bool:
            """Returns whether there is more to ask for, since some servers cut long ranges short."""
            nonlocal done, version
            with self._client.get(url, {"Range": f"bytes={offset + done}-{stop - 1}"}) as answer:
                if answer.status == 416:
                    return False
                if answer.headers.get("Content-Encoding", "identity").lower() != "identity":
                    raise FailedError(_COMPRESSED)
                before, version = version, _version(answer)
                if done and version != before:
                    raise replaced_error(self._where(key))
                first, end, size = _span(answer)
                if answer.status == 200 and not offset:  # The whole file will do, if the range covers it.
                    done = 0
                if first != offset + done or (end or 0) > stop:
                    raise FailedError(_NO_RANGES)
                for chunk in _chunks(answer):
                    if done + len(chunk) > len(out):
                        raise FailedError(_NO_RANGES)
                    out[done : done + len(chunk)] = chunk
                    done += len(chunk)
                if end is not None and offset + done != end:
                    raise FailedError(failures.BROKEN)
                return answer.status == 206 and end not in (stop, size)

        def request() -> None:
            while done < len(out) and read_some():
                pass

        self._retrier.run(request, "read", self._where(key), expected=expected, progress=lambda: done)
        return done

    def _explain(self, failure: Failure, headers: Mapping[str, str]) -> Failure:
        if failure.status in (401, 403):
            cause = "access is denied. It is not public: give valid credentials in storage_options' headers"
            return failure._replace(cause=cause)
        return failure

    def _unlistable(self) -> ShardkitError:
        return ShardkitError(
            f"{self.describe()} is on a web server, whose files cannot be listed. Give the URL of a "
            "folder that holds shardkit.json, or name the tars with braces, as in train-{000..099}.tar."
        )

    def _unwritable(self) -> OptionError:
        return OptionError(f"{self.describe()} is on a web server, which is only read. Write to a bucket.")


def _chunks(answer: BaseHTTPResponse) -> Iterator[bytes]:
    for chunk in answer.stream(CHUNK_BYTES):
        cancel.check()
        yield chunk


def _span(answer: BaseHTTPResponse) -> tuple[int, int | None, int | None]:
    """Where the unread body starts and ends in the file, and the file's size. None is for not told."""
    if answer.status == 200:
        return 0, answer.length_remaining, answer.length_remaining
    told = re.fullmatch(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19}|\*)", answer.headers.get("Content-Range", ""))
    if answer.status != 206:
        raise FailedError(failures.from_answer(answer.status))
    if not told or int(told[2]) < int(told[1]):
        raise FailedError(_NO_RANGES)
    return int(told[1]), int(told[2]) + 1, None if told[3] == "*" else int(told[3])


def _version(answer: BaseHTTPResponse) -> str:
    return answer.headers.get("ETag", "").strip('"') or answer.headers.get("Last-Modified", "")
