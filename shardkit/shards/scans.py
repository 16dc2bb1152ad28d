"""Keeps what a scan of other people's data finds in the user's own cache folder, so that it runs once."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from shardkit.errors import MissingFileError, ShardkitError, warn_once
from shardkit.storage.folder import RequestError, write_file
from shardkit.storage.local import LocalFolder
from shardkit.storage.lock import locked


def user_cache(name: str) -> LocalFolder:
    """The folder for one kind of thing that a scan finds."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return LocalFolder(Path(root, "shardkit", name))


@contextlib.contextmanager
def one_at_a_time(folder: LocalFolder, name: str) -> Iterator[None]:
    """One rank scans, and the rest wait for it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            folder.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder.path / f"{name}.lock"))
        yield


def keep(folder: LocalFolder, name: str, data: bytes) -> bool:
    """Whether it could be written."""
    try:
        write_file(folder, name, data)
    except ShardkitError:
        warn_once(
            f"Cannot write to {folder.describe()}, so the data is scanned at each start. Set XDG_CACHE_HOME to "
            "a folder that can be written or, for other people's tars, run `shardkit index`."
        )
        return False
    return True


@contextlib.contextmanager
def optional_file() -> Iterator[None]:
    """Passes over a file that is not there. Without the right to list a bucket, that is a refusal."""
    try:
        yield
    except MissingFileError:
        pass
    except RequestError as error:
        if not 400 <= error.status < 500:
            raise
