"""The index of one foreign tar: built on first use, cached for the user, and saved beside it on request.

The file is MAGIC, the head's length and checksum (8 bytes each), a msgpack head, and the sample rows.
"""

import contextlib
import functools
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import msgpack
import numpy as np
import xxhash

from shardkit.errors import DamageError, MissingFileError, ShardkitError, warn, warn_once
from shardkit.shards.foreign.keys import is_word, role
from shardkit.shards.foreign.members import Choices, Contents, ExtensionStats, glance, label_in
from shardkit.shards.foreign.scan import scan
from shardkit.shards.foreign.tar import Tar, members_in
from shardkit.shards.format.index import BLOCK_ROW, SAMPLE_ROW, Rows, checksum, cut_blocks
from shardkit.storage.folder import Entry, Folder, ReplacedError, RequestError, write_file
from shardkit.storage.local import LocalFolder
from shardkit.storage.lock import locked

SUFFIX = ".shardkit"
MAGIC = b"shardkit tar 1\n\0"
_START = struct.Struct("<16sQQ")
_LARGEST_HEAD = 64 << 20
_PROBE_BYTES = 32 << 10  # more than tar's padding, in which members could be added with no change of size


@dataclass(frozen=True)
class TarIndex:
    """Where a tar's samples lie. Their rows stay in the index file, so that memory does not grow with them."""

    tar: Tar
    entry: Entry  # the tar as it was opened
    probe: int  # a checksum of its two ends
    blocks: Rows
    contents: Contents
    strays: list[str]  # members that belong to no sample
    home: tuple[Folder, str] | bytes  # the index file, or its bytes
    rows_at: int

    @property
    def samples(self) -> int:
        return int(self.blocks["count"].sum())

    @functools.cached_property
    def firsts(self) -> list[int]:
        """The number of each block's first sample."""
        return [0, *np.cumsum(self.blocks["count"], dtype=np.int64).tolist()]

    def rows(self, block: int) -> Rows:
        _, count, offset, length, expected = self.blocks[block].item()
        at = self.rows_at + self.firsts[block] * SAMPLE_ROW.itemsize
        try:
            data = _read(self.home, at, count * SAMPLE_ROW.itemsize)
        except MissingFileError:  # The samples are not damaged, so this must not be skipped.
            raise ReplacedError(
                f"The index of {self.tar.describe()} was removed while in use. Start again."
            ) from None
        if checksum(data) == expected:
            rows = np.frombuffer(data, SAMPLE_ROW)
            if max(int(rows["offset"].max()), int(rows["length"].max())) <= offset + length:
                edges = (
                    np.stack([rows["offset"], rows["offset"] + rows["length"]], 1).ravel().astype(np.int64)
                )
                if edges[0] == offset and edges[-1] == offset + length and (np.diff(edges) >= 0).all():
                    return rows
        raise DamageError(f"The index of {self.tar.describe()} is damaged. Run `shardkit index` on it again.")


def open_index(tar: Tar, stale: Callable[[str], None] = warn) -> TarIndex:
    """The index saved beside the tar, or the cached one, or a new one. `stale` gets any warning."""
    entry = tar.entry or tar.folder.stat(tar.name)
    try:
        if not _is_outdated(saved := _saved(tar, entry)):
            return saved
    except MissingFileError:
        pass
    except RequestError as error:  # Without the right to list a bucket, a missing file is a refusal.
        if not 400 <= error.status < 500:
            raise
    except DamageError as error:
        stale(
            f"{tar.describe()}{SUFFIX} is not used: {error}. Run `shardkit index` again if the tar is right."
        )
    home = _cache_home(tar, entry)
    if index := _cached(tar, entry, home):
        return index
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            home[0].path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(home[0].path / f"{home[1]}.lock"))  # One rank scans; the rest wait.
        return _cached(tar, entry, home) or _cache(tar, entry, build(tar, entry))


def save_index(tar: Tar) -> TarIndex:
    """Scan the tar afresh, and write its index beside it."""
    entry = tar.entry or tar.folder.stat(tar.name)
    data = build(tar, entry)
    index = _cache(tar, entry, data)
    write_file(tar.folder, tar.name + SUFFIX, data)
    return index


def build(tar: Tar, entry: Entry, choices: Choices | None = None) -> bytes:
    """Scan the tar, and return the bytes of its index file."""
    found = scan(tar.folder, tar.name, entry.size, choices or Choices())
    head = msgpack.packb(
        {
            "size": entry.size,
            "version": entry.version,
            "probe": _probe(tar, entry.size),
            "blocks": cut_blocks(found.rows, 0).tobytes(),
            "traits": found.contents.extensions,
            "images": found.contents.images,
            "pairs": found.contents.pairs,
            "labels": found.contents.labels,
            "folders": found.contents.folders,
            "strays": found.strays[:100],
        }
    )
    if tar.folder.stat(tar.name)[1:] != entry[1:]:
        raise ShardkitError(
            f"{tar.describe()} changed while it was being indexed. Try again once it is still."
        )
    return _START.pack(MAGIC, len(head), checksum(head)) + head + found.rows.tobytes()


def parse(tar: Tar, home: tuple[Folder, str] | bytes) -> TarIndex:
    """The index as its head states it. Raises `DamageError` with the cause alone."""
    magic, length, expected = _START.unpack(_read(home, 0, _START.size))
    if magic != MAGIC:
        raise DamageError("it is damaged, or from a newer shardkit")
    if length > _LARGEST_HEAD or checksum(data := _read(home, _START.size, length)) != expected:
        raise DamageError("it is damaged")
    try:
        head = msgpack.unpackb(data)
        size, blocks = int(head["size"]), np.frombuffer(head["blocks"], BLOCK_ROW)
        extensions = {
            str(name): ExtensionStats(int(n), bool(regular), int(low), int(high))
            for name, (n, regular, low, high) in head["traits"].items()
        }
        labels = head.get("labels")
        contents = Contents(
            extensions,
            [str(name) for name in head.get("images", ())],
            [str(name) for name in head.get("pairs", ())],
            None if labels is None else [label for label in labels if label_in({"": label}, "") is not None],
            int(head.get("folders", 1)),
        )
        entry, strays = Entry(tar.name, size, str(head["version"])), [str(name) for name in head["strays"]]
        end = 0
        for _, count, offset, span, _ in blocks.tolist():
            if not (end <= offset and 0 < count <= span // 512 and (end := offset + span) <= size < 1 << 62):
                raise ValueError
        return TarIndex(tar, entry, int(head["probe"]), blocks, contents, strays, home, _START.size + length)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, msgpack.UnpackException):
        raise DamageError("it is damaged") from None


def _saved(tar: Tar, entry: Entry) -> TarIndex:
    """The index beside the tar. Copying changes a tar's version, so a copy is matched by its two ends."""
    index = parse(tar, (tar.folder, tar.name + SUFFIX))
    if index.entry.size != entry.size or (
        index.entry.version != entry.version and index.probe != _probe(tar, entry.size)
    ):
        raise DamageError("the tar has changed since it was indexed")
    return replace(index, entry=entry)


def _is_outdated(index: TarIndex) -> bool:
    """Whether an index is from release 0.1.0, and its tar may hold what that release did not look for.

    That is dots in keys, images in .npy members, and labels in .json members.
    """
    extensions = index.contents.extensions
    if index.contents.images or not index.samples:
        return False
    if any(name.lower().endswith(".npy") for name in index.strays):
        return True
    for extension, stats in extensions.items():
        if role(extension) and (stats.members < index.samples or not is_word(role(extension))):
            return True
    if "json" not in extensions or "cls" in extensions:
        return False
    offset, length, _ = index.rows(0)[0].item()
    first = memoryview(_read((index.tar.folder, index.tar.name), offset, length))
    glances = (
        glance(member, lambda at, n: first[at : at + n], Choices().label) for member in members_in(first)
    )
    return any(label is not None for _, label in glances)


def user_cache(name: str) -> LocalFolder:
    """The user's own folder for one kind of thing that a scan finds."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return LocalFolder(Path(root, "shardkit", name))


def _cache_home(tar: Tar, entry: Entry) -> tuple[LocalFolder, str]:
    key = xxhash.xxh3_128_hexdigest(ascii((MAGIC, tar.describe(), entry.size, entry.version)).encode())
    return user_cache("indexes"), key


def _cached(tar: Tar, entry: Entry, home: tuple[Folder, str]) -> TarIndex | None:
    try:
        index = parse(tar, home[0].read(home[1]))
        for block in range(len(index.blocks)):
            index.rows(block)
        # An ETag changes with the content, but a local file's time may not, so check its two ends.
        fresh = not isinstance(tar.folder, LocalFolder) or index.probe == _probe(tar, entry.size)
        fresh = fresh and not _is_outdated(index)
    except ShardkitError:
        return None
    return replace(index, home=home) if fresh and index.entry == entry else None


def _cache(tar: Tar, entry: Entry, data: bytes) -> TarIndex:
    index, (folder, name) = parse(tar, data), _cache_home(tar, entry)
    try:
        write_file(folder, name, data)
    except ShardkitError:
        warn_once(
            f"Cannot keep indexes in {folder.describe()}, so the tars are scanned at each start. Run "
            "`shardkit index` on them, or set XDG_CACHE_HOME to a folder that can be written."
        )
        return index
    return replace(index, home=(folder, name))


def _probe(tar: Tar, size: int) -> int:
    length, home = min(size, _PROBE_BYTES), (tar.folder, tar.name)
    return checksum(_read(home, 0, length) + _read(home, size - length, length))


def _read(home: tuple[Folder, str] | bytes, offset: int, length: int) -> bytes:
    if isinstance(home, bytes):
        if offset + length > len(home):
            raise DamageError("it is truncated")
        return home[offset : offset + length]
    data = bytearray(length)
    home[0].read_into(home[1], offset, memoryview(data))
    return bytes(data)
