"""A key prefix in an object store."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, cast

import obstore
from obstore.exceptions import BaseError

from shardkit.errors import MissingFileError, OptionError, ShardkitError
from shardkit.storage import cancel
from shardkit.storage.folder import Entry, RequestError
from shardkit.storage.remote import multipart, upload
from shardkit.storage.remote.base import CHUNK_BYTES, BaseFolder, replaced_error
from shardkit.storage.remote.connection import Connection
from shardkit.storage.remote.failures import diagnose
from shardkit.storage.remote.retry import error_for
from shardkit.storage.urls import redact

_PAGE_RETRIES = 3  # A fault on one page of a long listing need not start it again.


class RemoteFolder(BaseFolder):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        scheme, _, rest = url.partition("://")
        host, _, path = rest.partition("/")
        if not host:
            raise OptionError(f"{redact(url)} names no bucket or host.")
        if ":" in host:
            raise OptionError(
                f"A {scheme}:// URL holds a bucket and a path, and no keys or port. Put those in the "
                "environment (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL) or storage_options."
            )
        super().__init__(url, options, f"{scheme}://{host}", path)
        try:
            self._connection = Connection(self._root, options, self._retrier)
        except OptionError:
            raise
        except ValueError:
            raise OptionError(f"{redact(url)} is not a valid URL.") from None

    def learned(self) -> dict[str, Any]:
        self.opening.options.update(self._connection.found_options())
        return super().learned()

    def entries(self, *, recursive: bool = False) -> Iterator[Entry]:
        if recursive:
            found = self._list(lambda store, prefix: obstore.list(store, prefix).collect())
        else:
            found = self._list(obstore.list_with_delimiter)["objects"]
        for meta in found:
            # Consoles make a folder by storing an empty object under its name.
            if name := meta["path"][len(self._prefix) :].lstrip("/"):
                self._present[meta["path"]] = True
                yield Entry(name, meta["size"], _version(meta))

    def folders(self) -> list[str]:
        found = self._list(obstore.list_with_delimiter)["common_prefixes"]
        return [name for path in found if (name := path[len(self._prefix) :].strip("/"))]

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        key, where, connection = self._key(name), self.describe(name), self._connection

        def put_parts(parts: Iterator[bytes], stop: threading.Event) -> None:
            if not connection.retrier.answered:  # Find a wrong address or region before the long retries.
                with contextlib.suppress(MissingFileError):
                    self.stat(name)
            if connection.is_s3:
                multipart.put_parts(connection, key, where, parts, stop)
                return
            try:
                store = connection.store(retries=1_000_000, slow=True)
                obstore.put(
                    store, key, parts, chunk_size=upload.PART_BYTES, max_concurrency=upload.PARTS_IN_FLIGHT
                )
                return
            except (BaseError, OSError) as error:
                failure = diagnose(error)
            raise error_for(failure, "write", where)

        with upload.Upload(lambda data: self._put(key, data, "overwrite"), put_parts) as stream:
            try:
                yield cast(BinaryIO, stream)
                stream.finish()
            except BaseException:
                stream.abort()
                raise
        self._present[key] = True

    def claim(self, name: str, data: bytes) -> bool:
        # Some stores pass over the condition, and would overwrite.
        with contextlib.suppress(MissingFileError):
            return self.read(name) == data
        key = self._key(name)
        try:
            self._put(key, data, "create")
        except NotImplementedError:  # The user has turned conditions off.
            self._put(key, data, "overwrite")
        except RequestError as error:
            if not (400 <= error.status < 500 or error.status == 501):
                raise
            # These two say that it exists: from a rival, or from an earlier try whose answer was lost.
            if error.status not in (409, 412):  # Any other is a store with no conditional writes.
                self._put(key, data, "overwrite")
        self._present[key] = True
        return self.read(name) == data

    def remove(self, name: str) -> None:
        key = self._key(name)
        expected = self._present.pop(key, False)
        with contextlib.suppress(MissingFileError):
            self._connection.run(
                lambda store: obstore.delete(store, key),
                "remove",
                self.describe(name),
                key,
                expected=expected,
            )

    def _list(self, lister: Callable[[Any, str | None], Any]) -> Any:
        prefix = self._key("") or None

        def request(store: Any) -> Any:
            if self._connection.retrier.answered:
                store = self._connection.store(retries=_PAGE_RETRIES)
            return lister(store, prefix)

        return self._connection.run(request, "list", self.describe(), expected=bool(self._present))

    def _stat(self, key: str, expected: bool) -> tuple[int, str]:
        def request(store: Any) -> Any:
            try:
                return obstore.head(store, key)
            except (BaseError, OSError) as error:
                failure = diagnose(error)
                if failure.transient or (failure.missing and self._connection.retrier.answered):
                    raise
            # The answer to a HEAD has no body to say what is wrong.
            return obstore.get(store, key, options={"range": (0, 1)}).meta

        meta = self._connection.run(request, "read", self._where(key), key, expected=expected)
        return meta["size"], _version(meta)

    def _read(self, key: str, expected: bool) -> bytes:
        data = bytearray()
        self._stream(key, 0, None, data, expected)
        return bytes(data)

    def _read_range(self, key: str, offset: int, out: memoryview, expected: bool) -> int:
        return self._stream(key, offset, offset + len(out), out, expected)

    def _stream(
        self, key: str, start: int, stop: int | None, out: bytearray | memoryview, expected: bool
    ) -> int:
        done, version, where = 0, None, self._where(key)

        def request(store: Any) -> None:
            nonlocal done, version
            if start + done == stop:
                return
            span: Any = (start + done, stop) if stop else {"offset": done}
            answer = obstore.get(store, key, options={"range": span} if stop or done else None)
            before, version = version, _version(answer.meta)
            if done and version != before:
                raise replaced_error(where)
            for chunk in answer.stream(CHUNK_BYTES):
                cancel.check()
                if stop and start + done + len(chunk) > stop:
                    raise ShardkitError(f"The server sent more of {where} than was asked for.")
                out[done : done + len(chunk)] = chunk
                done += len(chunk)

        self._connection.run(request, "read", where, key, expected=expected, progress=lambda: done)
        return done

    def _put(self, key: str, data: bytes, mode: Any) -> None:
        def request(store: Any) -> None:
            if len(data) > CHUNK_BYTES and self._connection.retrier.answered:  # It may take a while to send.
                store = self._connection.store(slow=True)
            obstore.put(store, key, data, mode=mode, use_multipart=False)

        self._connection.run(request, "write", self._where(key), key, expected=mode == "overwrite")


def _version(meta: Any) -> str:
    # Some stores quote an ETag in a header and not in a listing.
    return (meta["e_tag"] or "").strip('"') or str(meta["last_modified"])
