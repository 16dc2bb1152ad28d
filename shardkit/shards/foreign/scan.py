"""One pass over a foreign tar, which groups its members into samples and takes their checksums."""

from typing import NamedTuple

import numpy as np

from shardkit.errors import DamageError, MissingFileError
from shardkit.shards.foreign.members import Trait, image_among, split_name, trait_of
from shardkit.shards.foreign.tar import Member, walk
from shardkit.shards.format.index import SAMPLE_ROW, Rows, checksum
from shardkit.storage import cancel
from shardkit.storage.folder import Folder

MOST_FIELDS = 256
_READ_BYTES = 8 << 20
_LARGEST_SAMPLE = 2 << 30


class Scan(NamedTuple):
    rows: Rows
    traits: dict[str, Trait]  # by extension, the images' left out
    strays: list[str]  # members such as README.md, which are like no sample


class _Group(NamedTuple):
    name: str
    row: tuple[int, int, int]
    traits: dict[str, Trait] | None  # kept only where there is no image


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
        self._window, self._window_start = memoryview(b""), 0
        self._members: dict[str, Member] = {}  # of the sample being read, by extension
        self._key = ""
        self._seen: dict[str, frozenset[str]] = {}
        self._shapes: dict[frozenset[str], frozenset[str]] = {}  # so that equal sets are held once
        self._groups: list[_Group] = []
        self._traits: dict[str, Trait] = {}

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
        if self._groups and all(group.traits is not None for group in self._groups):
            raise DamageError(
                f"it holds no images (its first member is {self._groups[0].name!r}). Each sample needs a "
                "member such as KEY.jpg or KEY.png; a dataset that shardkit wrote is opened by its folder"
            )
        rows, strays = [], []
        for group in self._groups:
            # One that is like the samples has lost its image. It stays, and reading it is an error.
            if group.traits is None or group.traits.keys() & self._traits.keys():
                rows.append(group.row)
            else:
                strays.append(group.name)
        return Scan(np.array(rows, SAMPLE_ROW), self._traits, strays)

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
        traits = {
            extension: trait_of(extension, self._read(member.offset, member.size))
            for extension, member in members.items()
            if extension not in (image, "seek")  # Nothing vouches for a seek index here.
        }
        if image:
            for extension, trait in traits.items():
                self._traits[extension] = trait.merged(self._traits.get(extension, Trait()))
        if len(self._traits) > MOST_FIELDS:
            raise DamageError(
                f"its members have over {MOST_FIELDS} extensions, such as .{next(iter(traits))}. A key ends "
                "at the first dot of a name, so pack it again with no other dots in the names"
            )
        first, *_ = ordered = list(members.values())
        length = ordered[-1].end - first.start
        row = (first.start, length, checksum(self._read(first.start, length)))
        self._groups.append(_Group("" if image else first.name, row, None if image else traits))
        self._members = {}

    def _read(self, offset: int, length: int) -> memoryview:
        """Reads ahead, and keeps the current sample, so that each byte is fetched once."""
        start, stop = self._window_start, self._window_start + len(self._window)
        if offset < start or offset + length > stop:
            cancel.check()
            keep = min([offset, *(member.start for member in self._members.values())])
            if offset + length - keep > _LARGEST_SAMPLE:
                raise DamageError(f"the sample {self._key!r} is larger than {_LARGEST_SAMPLE >> 30} GiB")
            if start <= keep <= stop + self._folder.gap:
                keep = min(keep, max(start, stop - 2048))  # The next sample's headers may lie just behind.
            held = self._window[keep - start :] if start <= keep <= stop else memoryview(b"")
            end = min(self._size, max(offset + length, keep + len(held) + _READ_BYTES))
            window = np.empty(end - keep, np.uint8).data
            window[: len(held)] = held
            self._folder.read_into(self._name, keep + len(held), window[len(held) :])
            self._window, self._window_start = window, keep
        return self._window[offset - self._window_start :][:length]
