"""One pass over a foreign tar, which groups its members into samples and takes their checksums."""

from typing import NamedTuple

import numpy as np

from shardkit.errors import DamageError, MissingFileError
from shardkit.shards.foreign.members import ExtensionStats, image_among, split_name, stats_of
from shardkit.shards.foreign.tar import Member, walk
from shardkit.shards.format.index import SAMPLE_ROW, Rows, checksum
from shardkit.storage import cancel
from shardkit.storage.folder import Folder

MOST_FIELDS = 256
_READ_BYTES = 8 << 20
_LARGEST_SAMPLE = 2 << 30


class Scan(NamedTuple):
    rows: Rows
    extensions: dict[str, ExtensionStats]  # of every extension but the image's
    strays: list[str]  # members such as README.md, which belong to no sample


class _Group(NamedTuple):
    """Neighbouring members that share a key."""

    name: str
    row: tuple[int, int, int]
    extensions: dict[str, ExtensionStats] | None  # kept only where there is no image


def scan(folder: Folder, name: str, size: int) -> Scan:
    try:
        return _Scanner(folder, name, size).run()
    except MissingFileError:
        raise
    except DamageError as error:
        raise DamageError(f"{folder.describe(name)}: {str(error).rstrip('.')}.") from None


class _Scanner:
    def __init__(self, folder: Folder, name: str, size: int) -> None:
        self._folder, self._name, self._size = folder, name, size
        self._read_buffer, self._read_buffer_start = memoryview(b""), 0
        self._members: dict[str, Member] = {}  # of the sample being read, by extension
        self._key = ""
        self._seen: dict[str, frozenset[str]] = {}
        self._shapes: dict[frozenset[str], frozenset[str]] = {}  # so that equal sets are held once
        self._groups: list[_Group] = []
        self._extensions: dict[str, ExtensionStats] = {}

    def run(self) -> Scan:
        for member in walk(self._read, self._size):
            if (split := split_name(member.name)) is None:
                continue
            if split[0] != self._key:
                self._close_sample()
                self._key = split[0]
            if split[1] in self._members:
                raise DamageError(f"it holds {member.name!r} twice. Pack it again with each file once")
            self._members[split[1]] = member
        self._close_sample()
        if self._groups and all(group.extensions is not None for group in self._groups):
            raise DamageError(
                f"it holds no images (its first member is {self._groups[0].name!r}). Each sample needs a "
                "member such as KEY.jpg or KEY.png; a dataset that shardkit wrote is opened by its folder"
            )
        rows, strays = [], []
        for group in self._groups:
            # A group with the samples' other members has lost its image. Keep it, so that reading it fails.
            if group.extensions is None or group.extensions.keys() & self._extensions.keys():
                rows.append(group.row)
            else:
                strays.append(group.name)
        return Scan(np.array(rows, SAMPLE_ROW), self._extensions, strays)

    def _close_sample(self) -> None:
        if not (members := self._members):
            return
        shape = frozenset(members)
        if self._seen.setdefault(self._key, self._shapes.setdefault(shape, shape)) != shape:
            raise DamageError(
                f"the members of {self._key!r} are not adjacent. Pack it again in order of name, as with "
                "tar --sort=name"
            )
        try:
            image = image_among(members)
        except DamageError as error:
            raise DamageError(f"the sample {self._key!r}: {error}") from None
        extensions = {
            extension: stats_of(extension, self._read(member.offset, member.size))
            for extension, member in members.items()
            if extension not in (image, "seek")  # A foreign tar's seek index cannot be trusted.
        }
        if image:
            for extension, stats in extensions.items():
                self._extensions[extension] = stats.merged(self._extensions.get(extension, ExtensionStats()))
        if len(self._extensions) > MOST_FIELDS:
            raise DamageError(
                f"its members have over {MOST_FIELDS} extensions, such as .{next(iter(extensions))}. A key ends "
                "at the first dot of a name, so pack it again with no other dots in the names"
            )
        first, *_ = ordered = list(members.values())
        length = ordered[-1].end - first.start
        row = (first.start, length, checksum(self._read(first.start, length)))
        self._groups.append(_Group("" if image else first.name, row, None if image else extensions))
        self._members = {}

    def _read(self, offset: int, length: int) -> memoryview:
        """Reads ahead, and keeps the current sample, so that each byte is fetched once."""
        start, stop = self._read_buffer_start, self._read_buffer_start + len(self._read_buffer)
        if offset < start or offset + length > stop:
            cancel.check()
            keep = min([offset, *(member.start for member in self._members.values())])
            if offset + length - keep > _LARGEST_SAMPLE:
                raise DamageError(f"the sample {self._key!r} is larger than {_LARGEST_SAMPLE >> 30} GiB")
            if start <= keep <= stop + self._folder.gap:
                keep = min(keep, max(start, stop - 2048))  # The next sample's headers may lie just behind.
            held = self._read_buffer[keep - start :] if start <= keep <= stop else memoryview(b"")
            end = min(self._size, max(offset + length, keep + len(held) + _READ_BYTES))
            buffer = np.empty(end - keep, np.uint8).data
            buffer[: len(held)] = held
            self._folder.read_into(self._name, keep + len(held), buffer[len(held) :])
            self._read_buffer, self._read_buffer_start = buffer, keep
        return self._read_buffer[offset - self._read_buffer_start :][:length]
