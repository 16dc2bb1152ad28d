"""Makes the temporary copies of a tar that repacking may need: local, uncompressed, sorted or unpacked."""

import bz2
import contextlib
import gzip
import lzma
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from shardkit.errors import DamageError, ShardkitError
from shardkit.shards.foreign.tar import BrokenTarError, Member, Tar, is_header, walk
from shardkit.shards.format.record import TRAILER
from shardkit.storage import cancel
from shardkit.storage.local import LocalFolder

_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_COPY_BYTES = 8 << 20


def on_disk(tar: Tar, copy: Path) -> Path:
    """The path of a local tar, or of the copy that is made of a remote one."""
    before = tar.folder.stat(tar.name)
    size = before.size
    if isinstance(tar.folder, LocalFolder):
        return tar.folder.path / tar.name
    buffer = memoryview(bytearray(min(size, _COPY_BYTES)))
    with LocalFolder(copy.parent).create(copy.name) as file:
        for offset in range(0, size, _COPY_BYTES):
            tar.folder.read_into(tar.name, offset, piece := buffer[: size - offset])
            file.write(piece)
    if tar.folder.stat(tar.name) != before:
        raise ShardkitError(f"{tar.describe()} was replaced while it was being copied. Start again.")
    return copy


def uncompressed(tar: Tar, path: Path, copy: Path) -> Path:
    """The path of a plain tar, or of the copy into which a compressed one is unpacked."""
    with _explained(tar, copy.parent):
        with open(path, "rb") as file:
            start = file.read(512)
        unpack = next((unpack for magic, unpack in _UNPACKERS.items() if start.startswith(magic)), None)
        if unpack is None or is_header(start):
            return path
        with unpack(path) as packed, open(copy, "wb") as plain:
            shutil.copyfileobj(packed, plain, 1 << 20)
    if not isinstance(tar.folder, LocalFolder):
        path.unlink()
    return copy


def gathered(tar: Tar, path: Path, members: Iterable[Member], copy: Path) -> Path:
    """Copy the tar at `path`, with these members in this order."""
    with _explained(tar, copy.parent), open(path, "rb") as source, open(copy, "wb") as out:
        for member in members:
            _copy(source, member.start, member.end, out)
        out.write(TRAILER)
    return copy


def unpack_into(tar: Tar, path: Path, folder: Path) -> None:
    """Make a file of each member of the tar at `path`. An unfinished tar makes none."""
    with _explained(tar, folder), open(path, "rb") as source:

        def read(offset: int, length: int) -> memoryview:
            source.seek(offset)
            return memoryview(source.read(length))

        try:
            members = list(walk(read, path.stat().st_size))
        except DamageError as error:
            raise type(error)(f"{tar.describe()}: {error}.") from None
        for member in members:
            target = Path(os.path.normpath(folder / member.name.lstrip("/")))
            if folder not in target.parents:
                raise ShardkitError(f"{tar.describe()}: {member.name!r} lies outside the tar. Pack it again.")
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                with open(target, "xb") as out:
                    _copy(source, member.offset, member.offset + member.size, out)
            except (FileExistsError, NotADirectoryError, ValueError):
                raise ShardkitError(
                    f"{tar.describe()}: {member.name!r} cannot be unpacked, since another member has its name. "
                    "Pack each file once, or write the tars one at a time."
                ) from None


def unwrapped(folder: Path) -> Path:
    """The folder that was packed, where a tar holds just that one with all the others inside it."""
    while True:
        held = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
        if len(held) != 1 or not held[0].is_dir() or not any(path.is_dir() for path in held[0].iterdir()):
            return folder
        folder = held[0]


def _copy(source: BinaryIO, start: int, stop: int, out: BinaryIO) -> None:
    source.seek(start)
    for at in range(start, stop, _COPY_BYTES):
        cancel.check()
        out.write(source.read(min(_COPY_BYTES, stop - at)))


@contextlib.contextmanager
def _explained(tar: Tar, folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        # gzip and bz2 raise OSError for bad data too, but with no number from the system.
        kind = ShardkitError if getattr(error, "errno", None) else BrokenTarError
        raise kind(f"Cannot unpack {tar.describe()} into {folder}: {error}.") from None
