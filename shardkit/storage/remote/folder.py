"""A key prefix in an object store, or a path on a web server."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, cast
from urllib.parse import unquote

import obstore
from obstore.exceptions import BaseError

from shardkit.errors import MissingFileError, OptionError, ShardkitError
from shardkit.storage import cancel
from shardkit.storage.folder import Entry, ReplacedError, RequestError, TruncatedError
from shardkit.storage.remote import upload
from shardkit.storage.remote.connection import Connection
from shardkit.storage.remote.failures import diagnose
from shardkit.storage.urls import redact, split_query, without_secrets

# Pieces of this size stay in the processor's cache, and a broken read loses less than one.
_CHUNK_BYTES = 512 << 10


class RemoteFolder:
    concurrency = 16
    gap = 1 << 20

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        scheme, _, rest = split_query(url)[0].partition("://")
        host, _, path = rest.partition("/")
        if not host:
            raise OptionError(f"{redact(url)} names no bucket or host.")
        if ":" in host and not scheme.lower().startswith("http"):
            raise OptionError(
                f"A {scheme}:// URL holds a bucket and a path, and no keys or port. Put those in the "
                "environment (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL) or storage_options."
            )
        self._options = without_secrets(options)
        try:
            self._connection = Connection(f"{scheme}://{host}{split_query(url)[1]}", options)
        except OptionError:
            raise
        except ValueError:
            raise OptionError(f"{redact(url)} is not a valid URL.") from None
        # Only web URLs are redacted: Azure's container@account looks like a login, and is not one.
        self._root = redact(f"{scheme}://{host}") if self._connection.is_web else f"{scheme}://{host}"
        self._prefix = (unquote(path) if self._connection.is_web else path).strip("/")

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFolder, (self.describe(), self._options)

    def describe(self, name: str = "") -> str:
        return "/".join(filter(None, (self._root, self._prefix, name)))

    def child(self, name: str) -> "RemoteFolder":
        child = object.__new__(RemoteFolder)
        child.__dict__ = self.__dict__ | {"_prefix": self._key(name)}
        return child

    def entries(self, *, recursive: bool = False) -> Iterator[Entry]:
        if recursive:
            found = self._list(lambda store, prefix: obstore.list(store, prefix).collect())
        else:
            found = self._list(obstore.list_with_delimiter)["objects"]
        for meta in found:
            # Consoles make a folder by storing an empty object under its name.
            if name := meta["path"][len(self._prefix) :].lstrip("/"):
                yield _entry(name, meta)

    def folders(self) -> list[str]:
        found = self._list(obstore.list_with_delimiter)["common_prefixes"]
        return [name for path in found if (name := path[len(self._prefix) :].strip("/"))]

    def stat(self, name: str) -> Entry:
        key = self._key(name)

        def request(store: Any) -> Any:
            try:
                return obstore.head(store, key)
            except (BaseError, OSError) as error:
                failure = diagnose(error)
                if failure.transient or (failure.missing and self._connection.answered):
                    raise
            # The answer to a HEAD has no body to say what is wrong, and a signed URL allows only GET.
            return obstore.get(store, key, options={"range": (0, 1)}).meta

        return _entry(name, self._connection.run(request, "read", self.describe(name)))

    def read(self, name: str) -> bytes:
        data = bytearray()
        self._stream(name, 0, None, data)
        return bytes(data)

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        if not len(out):
            return
        try:
            if self._stream(name, offset, offset + len(out), out) == len(out):
                return
        except RequestError as error:
            if error.status != 416:
                raise
        raise TruncatedError(
            f"{self.describe(name)} is truncated: it has {self.stat(name).size:,} bytes and needs "
            f"{offset + len(out):,}. Copy or write it again."
        )

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        key, where, connection = self._writable_key(name), self.describe(name), self._connection

        def put_whole(data: bytes) -> None:
            self._put(name, data, "overwrite")

        def put_parts(parts: Iterator[bytes]) -> None:
            if not connection.answered:  # Find a wrong address or region before the long retries start.
                with contextlib.suppress(MissingFileError):
                    self.stat(name)
            try:
                store = connection.store(patient=True)
                obstore.put(
                    store, key, parts, chunk_size=upload.PART_BYTES, max_concurrency=upload.PARTS_IN_FLIGHT
                )
                return
            except (BaseError, OSError) as error:
                failure = diagnose(error)
            raise connection.error(failure, "write", where)

        with upload.Upload(put_whole, put_parts) as stream:
            try:
                yield cast(BinaryIO, stream)
                stream.finish()
            except BaseException:
                stream.abort()
                raise

    def claim(self, name: str, data: bytes) -> bool:
        return self._put(name, data, "create")

    def remove(self, name: str) -> None:
        key = self._writable_key(name)
        with contextlib.suppress(MissingFileError):
            self._connection.run(lambda store: obstore.delete(store, key), "remove", self.describe(name))

    def _list(self, lister: Callable[[Any, str | None], Any]) -> Any:
        if self._connection.is_web:
            raise ShardkitError(
                f"{self.describe()} is on a web server, whose files cannot be listed. Give the URL of a "
                "folder that holds shardkit.json, or name the tars with braces, as in train-{000..099}.tar."
            )
        prefix = self._key("") or None

        def request(store: Any) -> Any:
            if self._connection.answered:  # Then a fault on one page need not start the listing again.
                store = self._connection.store(patient=True)
            return lister(store, prefix)

        return self._connection.run(request, "list", self.describe())

    def _stream(self, name: str, start: int, stop: int | None, out: bytearray | memoryview) -> int:
        """Read into `out`, going on from where a request broke. Returns the number of bytes."""
        key, done, version = self._key(name), 0, None

        def request(store: Any) -> None:
            nonlocal done, version
            if start + done == stop:
                return
            span: Any = (start + done, stop) if stop else {"offset": done}
            answer = obstore.get(store, key, options={"range": span} if stop or done else None)
            before, version = version, _entry(name, answer.meta).version
            if done and version != before:
                raise ReplacedError(
                    f"{self.describe(name)} was replaced while it was being read. Start again."
                )
            for chunk in answer.stream(_CHUNK_BYTES):
                cancel.check()
                if stop and start + done + len(chunk) > stop:
                    raise ShardkitError(f"The server sent more of {self.describe(name)} than was asked for.")
                out[done : done + len(chunk)] = chunk
                done += len(chunk)

        self._connection.run(request, "read", self.describe(name), lambda: done)
        return done

    def _put(self, name: str, data: bytes, mode: Any) -> bool:
        key = self._writable_key(name)

        def request(store: Any) -> None:
            if len(data) > _CHUNK_BYTES and self._connection.answered:  # It may take a while to send.
                store = self._connection.store(patient=True)
            obstore.put(store, key, data, mode=mode, use_multipart=False)

        try:
            self._connection.run(request, "write", self.describe(name))
        except RequestError as error:
            if mode == "create" and error.status in (409, 412):
                # An earlier try may have worked, and only its answer been lost.
                return self.read(name) == data
            if mode == "create" and error.status == 501:  # An older store, with no conditional writes.
                with contextlib.suppress(MissingFileError):
                    return self.read(name) == data
                return self._put(name, data, "overwrite") and self.read(name) == data
            raise
        return True

    def _key(self, name: str) -> str:
        key = f"{self._prefix}/{name}".strip("/")
        if key and (not key.isprintable() or {"", ".", ".."} & set(key.split("/"))):
            raise OptionError(
                f"{self.describe(name)} is not a usable path: it has an empty step, a step of dots or an "
                "unprintable character."
            )
        return key

    def _writable_key(self, name: str) -> str:
        if self._connection.is_web:
            raise OptionError(f"{self.describe()} is on a web server, which is only read. Write to a bucket.")
        return self._key(name)


def _entry(name: str, meta: Any) -> Entry:
    # Some stores quote an ETag in a header and not in a listing.
    return Entry(name, meta["size"], (meta["e_tag"] or "").strip('"') or str(meta["last_modified"]))
