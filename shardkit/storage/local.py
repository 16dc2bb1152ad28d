"""A directory on a local or mounted disk."""

import contextlib
import errno
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shardkit.errors import MissingFileError, ShardkitError
from shardkit.storage.folder import Entry, ReplacedError, TruncatedError

PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]+\.partial")  # the hidden name of a file that is still being written
# The errors of a disk or a mount, which say nothing about the file that was asked for.
_DISK_FAULTS = ("EIO", "ESTALE", "ENOTCONN", "ENODEV", "ENXIO", "EHOSTDOWN", "EHOSTUNREACH", "ETIMEDOUT")


class LocalFolder:
    concurrency = 4
    gap = 0

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()  # The program may change directory later.
        self._at_first = _state_of(self.path)  # None for a folder that is yet to be made

    def describe(self, name: str = "") -> str:
        return str(self.path / name)

    def child(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path / name)

    def parent(self) -> "LocalFolder":
        return LocalFolder(self.path.parent)

    def entries(self, *, recursive: bool = False) -> Iterator[Entry]:
        with (
            contextlib.suppress(MissingFileError),
            self._explained("list", ""),
            os.scandir(self.path) as found,
        ):
            for item in found:
                if item.is_file():
                    with contextlib.suppress(MissingFileError):  # Removed since it was listed.
                        yield self._entry(item.name)
                elif recursive and item.is_dir():
                    for entry in self.child(item.name).entries(recursive=True):
                        yield entry._replace(name=f"{item.name}/{entry.name}")

    def folders(self) -> list[str]:
        with (
            contextlib.suppress(MissingFileError),
            self._explained("list", ""),
            os.scandir(self.path) as found,
        ):
            return [item.name for item in found if item.is_dir()]
        return []

    def stat(self, name: str) -> Entry:
        try:
            return self._entry(name)
        except MissingFileError:
            if self._at_first not in (None, _state_of(self.path)) and _is_bare(self.path):
                raise _lost(self.path) from None
            raise

    def read(self, name: str) -> bytes:
        with self._explained("read", name):
            return (self.path / name).read_bytes()

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        try:
            self._read_into(name, offset, out)
        except MissingFileError:
            self.refuse_if_lost(name)
            raise

    def refuse_if_lost(self, name: str = "") -> None:
        """Tell a lost mount, whose folders vanish or come back empty, from the loss of the one file `name`."""
        if self._at_first is None:
            return
        now = _state_of(self.path)
        if now is None or now[0] != self._at_first[0] or _is_bare(self.path):
            raise _lost(self.path) from None
        if os.path.islink(link := self.path / name) and _is_bare(Path(os.path.realpath(link)).parent):
            raise _lost(Path(os.path.realpath(link)).parent) from None

    def _entry(self, name: str) -> Entry:
        with self._explained("read", name):
            status = os.stat(self.path / name)
        return Entry(name, status.st_size, str(status.st_mtime_ns))

    def _read_into(self, name: str, offset: int, out: memoryview) -> None:
        with self._explained("read", name), open(os.path.join(self.path, name), "rb", buffering=0) as file:
            file.seek(offset)
            done = 0
            while done < len(out):
                if not (count := file.readinto(out[done:])):
                    raise TruncatedError(
                        f"{self.describe(name)} is truncated: it has {os.fstat(file.fileno()).st_size:,} "
                        f"bytes and needs {offset + len(out):,}. Copy or write it again."
                    )
                done += count

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        final = self.path / name
        partial = final.with_name(f".{final.name}.{uuid.uuid4().hex[:8]}.partial")
        with self._explained("write", name):
            final.parent.mkdir(parents=True, exist_ok=True)
            try:
                with open(partial, "xb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(partial, final)
            finally:
                partial.unlink(missing_ok=True)

    def claim(self, name: str, data: bytes) -> bool:
        with self._explained("write", name):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                with open(self.path / name, "xb") as file:
                    file.write(data)
            except FileExistsError:
                return self.read(name) == data
        return True

    def remove(self, name: str) -> None:
        self._at_first = None  # From here on, an empty folder may be our own doing.
        with self._explained("remove", name):
            (self.path / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if verb != "write" and isinstance(error, FileNotFoundError | NotADirectoryError):
                raise MissingFileError(f"{self.describe(name)} does not exist.") from None
            raise ShardkitError(f"Cannot {verb} {self.describe(name)}: {error.strerror or error}.") from None


def tells_of_a_failing_disk(message: str) -> bool:
    """Whether a message quotes the system's words for a fault of a disk or a mount."""
    return any(os.strerror(getattr(errno, name)) in message for name in _DISK_FAULTS if hasattr(errno, name))


def _state_of(folder: Path) -> tuple[int, int, int] | None:
    """Its device, its inode and the time of its last change."""
    try:
        status = os.stat(folder)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino, status.st_mtime_ns


def _is_bare(folder: Path) -> bool:
    """Whether a folder is gone, empty or cannot be reached."""
    try:
        with os.scandir(folder) as found:
            return next(found, None) is None
    except OSError as error:
        return not isinstance(error, PermissionError)


def _lost(folder: Path) -> ReplacedError:
    return ReplacedError(
        f"{folder} was replaced or removed after it was opened, or its disk is no longer mounted. Check it, "
        "and start again."
    )
