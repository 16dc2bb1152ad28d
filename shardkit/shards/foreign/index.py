"""The index of one foreign tar: built on first use, cached for the user, and saved beside it on request.

The file is a head (see format/head.py), the sample rows, and the images' sizes.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardkit.errors import DamageError, MissingFileError, ShardkitError, warn
from shardkit.shards.foreign.contents import Choices, Contents, Labels
from shardkit.shards.foreign.keys import ending, is_map, role
from shardkit.shards.foreign.members import MOST_CLASSES, ExtensionStats, glance
from shardkit.shards.foreign.scan import SIZE_ROW, scan
from shardkit.shards.foreign.tar import Tar, members_in
from shardkit.shards.format.head import MALFORMED, pack_head, read_head
from shardkit.shards.format.index import BLOCK_ROW, SAMPLE_ROW, Rows, checksum, cut_blocks, rows_of
from shardkit.shards.scans import keep, one_at_a_time, optional_file, user_cache
from shardkit.storage.folder import Entry, Folder, ReplacedError, write_file
from shardkit.storage.local import LocalFolder

SUFFIX = ".shardkit"
MAGIC = b"shardkit tar 1\n\0"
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
    sizes_checksum: int | None

    @property
    def samples(self) -> int:
        return self.firsts[-1]

    @functools.cached_property
    def firsts(self) -> list[int]:
        """The number of each block's first sample."""
        return [0, *np.cumsum(self.blocks["count"], dtype=np.int64).tolist()]

    @property
    def is_old(self) -> bool:
        """Whether it is from before release 0.3.0, and so has no sizes and no maps."""
        return self.sizes_checksum is None

    def rows(self, block: int) -> Rows:
        start, stop = (first * SAMPLE_ROW.itemsize for first in self.firsts[block : block + 2])
        if (rows := rows_of(self.blocks[block], self._read(start, stop - start))) is None:
            raise self._damage()
        return rows

    def sizes(self) -> NDArray[np.int64]:
        """Each upright image's height and width, or zeros if it cannot be read."""
        data = self._read(self.samples * SAMPLE_ROW.itemsize, self.samples * SIZE_ROW.itemsize)
        if checksum(data) != self.sizes_checksum:
            raise self._damage()
        return np.frombuffer(data, SIZE_ROW).astype(np.int64)

    def _read(self, at: int, length: int) -> bytes:
        try:
            return _read(self.home, self.rows_at + at, length)
        except MissingFileError:  # The samples are not damaged, so this must not be skipped.
            raise ReplacedError(
                f"The index of {self.tar.describe()} was removed while in use. Start again."
            ) from None

    def _damage(self) -> DamageError:
        return DamageError(
            f"The index of {self.tar.describe()} is damaged. Run `shardkit index` on it again."
        )


def open_index(tar: Tar, stale: Callable[[str], None] = warn) -> TarIndex:
    """The index saved beside the tar, or the cached one, or a new one. `stale` gets any warning."""
    entry = tar.entry or tar.folder.stat(tar.name)
    try:
        with optional_file():
            if _tells_enough(saved := _saved(tar, entry)):
                return saved
    except DamageError as error:
        stale(
            f"{tar.describe()}{SUFFIX} is not used: {error}. Run `shardkit index` again if the tar is right."
        )
    return _scanned(tar, entry)


def save_index(tar: Tar) -> TarIndex:
    """Scan the tar afresh, and write its index beside it."""
    entry = tar.entry or tar.folder.stat(tar.name)
    data = build(tar, entry)
    index = _cache(tar, entry, data)
    write_file(tar.folder, tar.name + SUFFIX, data)
    return index


def build(tar: Tar, entry: Entry, choices: Choices | None = None) -> bytes:
    """Scan the tar, and return the bytes of its index file."""
    rows, sizes, contents, strays = scan(tar.folder, tar.name, entry.size, choices or Choices())
    head = {
        "size": entry.size,
        "version": entry.version,
        "probe": _probe(tar, entry.size),
        "blocks": cut_blocks(rows, 0).tobytes(),
        "sizes": checksum(sizes.tobytes()),
        "traits": contents.extensions,
        "images": contents.images,
        "maps": contents.maps,
        "classes": contents.labels,
        "folders": contents.folders,
        "strays": strays[:100],
    }
    if tar.folder.stat(tar.name)[1:] != entry[1:]:
        raise ShardkitError(
            f"{tar.describe()} changed while it was being indexed. Try again once it is still."
        )
    return pack_head(MAGIC, head) + rows.tobytes() + sizes.tobytes()


def parse(tar: Tar, home: tuple[Folder, str] | bytes) -> TarIndex:
    """The index as its head states it. Raises `DamageError` with the cause alone."""
    try:
        head, rows_at = read_head(MAGIC, functools.partial(_read, home))
        size, blocks, end = int(head["size"]), np.frombuffer(head["blocks"], BLOCK_ROW), 0
        for _, count, offset, span, _ in blocks.tolist():
            if not (end <= offset and 0 < count <= span // 512 and (end := offset + span) <= size < 1 << 62):
                raise ValueError
        entry, strays = Entry(tar.name, size, str(head["version"])), [str(name) for name in head["strays"]]
        probe, sizes = int(head["probe"]), head.get("sizes")
        return TarIndex(tar, entry, probe, blocks, _contents(head), strays, home, rows_at, sizes)
    except MALFORMED:
        raise DamageError("it is damaged, or from a newer shardkit") from None


def _contents(head: dict[str, Any]) -> Contents:
    extensions = {
        str(name): ExtensionStats(int(members), bool(regular), int(low), int(high))
        for name, (members, regular, low, high) in head["traits"].items()
    }
    labels = {
        extension: Labels(int(numbered), int(highest), {str(name): int(n) for name, n in named.items()})
        for extension, (numbered, highest, named) in head.get("classes", {}).items()
    }
    if "classes" not in head and (cls := extensions.get("cls")) and _holds_classes(cls):
        labels["cls"] = Labels(cls.members, cls.high)
    if any(own.highest >= MOST_CLASSES for own in labels.values()):
        raise ValueError
    maps = {extension: list(map(str, words)) for extension, words in head.get("maps", {}).items()}
    return Contents(
        extensions, list(map(str, head.get("images", ()))), maps, labels, int(head.get("folders", 1))
    )


def _holds_classes(cls: ExtensionStats) -> bool:
    return cls.regular and cls.low >= -1 and cls.high < MOST_CLASSES


def _tells_enough(index: TarIndex) -> bool:
    """An older index does, if its tar has no dots in its names, further images, arrays or labels but numbers."""
    extensions = index.contents.extensions
    if not index.is_old or not index.samples:
        return True
    if any(role(x) or is_map(x) for x in extensions) or "npy" in map(ending, index.strays):
        return False
    if "cls" in extensions or "json" not in extensions:
        return _holds_classes(extensions.get("cls", ExtensionStats()))
    rows = index.rows(0)[:2].tolist()
    start = memoryview(_read((index.tar.folder, index.tar.name), rows[0][0], sum(rows[-1][:2]) - rows[0][0]))
    documents = (member for member in members_in(start) if member.name.lower().endswith(".json"))
    return all(glance(x, lambda at, n: start[at : at + n], "label").label is None for x in documents)


def _saved(tar: Tar, entry: Entry) -> TarIndex:
    """The index beside the tar. Copying changes a tar's version, so a copy is matched by its two ends."""
    index = parse(tar, (tar.folder, tar.name + SUFFIX))
    if index.entry.size != entry.size or (
        index.entry.version != entry.version and index.probe != _probe(tar, entry.size)
    ):
        raise DamageError("the tar has changed since it was indexed")
    return replace(index, entry=entry)


def _scanned(tar: Tar, entry: Entry) -> TarIndex:
    """The cached index, or else a new one."""
    folder, name = home = _cache_home(tar, entry)

    def cached() -> TarIndex | None:
        try:
            index = parse(tar, folder.read(name))
            for block in range(len(index.blocks)):
                index.rows(block)
            index.sizes()  # An older index fails here, and is replaced.
            # An ETag changes with the content, but a local file's time may not, so check its two ends.
            fresh = not isinstance(tar.folder, LocalFolder) or index.probe == _probe(tar, entry.size)
            return replace(index, home=home) if fresh and index.entry == entry else None
        except ShardkitError:
            return None

    if index := cached():
        return index
    with one_at_a_time(folder, name):
        return cached() or _cache(tar, entry, build(tar, entry))


def _cache_home(tar: Tar, entry: Entry) -> tuple[LocalFolder, str]:
    key = xxhash.xxh3_128_hexdigest(ascii((MAGIC, tar.describe(), entry.size, entry.version)).encode())
    return user_cache("indexes"), key


def _cache(tar: Tar, entry: Entry, data: bytes) -> TarIndex:
    index, home = parse(tar, data), _cache_home(tar, entry)
    return replace(index, home=home) if keep(*home, data) else index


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
