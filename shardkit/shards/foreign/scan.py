"""One pass over a foreign tar, which groups its members into samples and takes their checksums."""

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DamageError, MissingFileError
from shardkit.fields.pairs import multiple_of
from shardkit.shards.foreign.contents import Choices, Contents, Labels
from shardkit.shards.foreign.keys import (
    IMAGES,
    ending,
    image_among,
    is_map,
    is_named,
    split_name,
    split_names,
)
from shardkit.shards.foreign.members import ExtensionStats, Glance, glance
from shardkit.shards.foreign.tar import Member, walk
from shardkit.shards.format.index import SAMPLE_ROW, Rows, checksum
from shardkit.storage import cancel
from shardkit.storage.folder import Folder

_READ_BYTES = 8 << 20
_MOST_HELD = 64 << 20  # A larger sample is read a second time, for its checksum.
_LARGEST_SAMPLE = 2 << 30
_MOST_FIELDS = 256
_LEAST_SIDE = 16  # of a map that has only the image's shape
SIZE_ROW = np.dtype(("<u4", 2))


class Scan(NamedTuple):
    rows: Rows
    sizes: NDArray[np.uint32]  # each upright image's height and width
    contents: Contents
    strays: list[str]  # members such as README.md, which belong to no sample


class ScatteredError(DamageError):
    """A sample's members are not adjacent."""

    members: list[Member]  # all of the tar's, in an order in which they would be


_Sample = dict[str, Glance]  # by extension


def scan(folder: Folder, name: str, size: int, choices: Choices) -> Scan:
    try:
        return _Scanner(folder, name, size, choices).run()
    except MissingFileError:
        raise
    except DamageError as error:
        error.args = (f"{folder.describe(name)}: {str(error).rstrip('.')}.",)
        raise


class _Scanner:
    def __init__(self, folder: Folder, name: str, size: int, choices: Choices) -> None:
        self._folder, self._name, self._size, self._choices = folder, name, size, choices
        self._read_buffer, self._read_buffer_start = memoryview(b""), 0
        self._paired = {member for _, member in choices.pairs}
        self._keep = 0  # where the sample being read starts
        self._checksums: dict[tuple[int, int], int] = {}  # by offset and length

    def run(self) -> Scan:
        samples = self._grouped(self._walk())
        images = list(map(self._image, samples))
        if samples and not any(images):
            raise DamageError(self._no_images(samples[0]))
        contents = self._contents([(sample, image) for sample, image in zip(samples, images) if image])
        rows, sizes, strays = [], [], []
        for sample, image in zip(samples, images):
            first, *_ = members = [seen.member for seen in sample.values()]
            # A group with the samples' other members has lost its image. Keep it, so that reading it fails.
            if image or any(extension in contents.extensions for extension in sample):
                rows.append(self._row(first, members[-1]))
                sizes.append((image and sample[image].size) or (0, 0))
            else:
                strays.append(first.name)
        return Scan(np.array(rows, SAMPLE_ROW), np.array(sizes, np.uint64).astype("<u4"), contents, strays)

    def _walk(self) -> list[Glance]:
        """Every member. Neighbours that share a name up to its first dot get their checksum on the way."""
        seen: list[Glance] = []
        key, first = "", 0

        def close() -> None:
            if seen and seen[-1].member.end - seen[first].member.start <= _MOST_HELD:
                self._row(seen[first].member, seen[-1].member)

        for member in walk(self._read, self._size):
            if (split := split_name(member.name)) is None:
                continue
            if split[0] != key:
                close()
                key, first, self._keep = split[0], len(seen), member.start
            seen.append(glance(member, self._read, self._choices.label_key))
        close()
        self._keep = self._size
        return seen

    def _grouped(self, seen: list[Glance]) -> list[_Sample]:
        names = [one.member.name for one in seen]
        splits = split_names(names, {self._choices.image, *self._paired} - {""})
        samples: list[_Sample] = []
        shapes: dict[str, _Sample] = {}  # Joined tars may use a key again, for a sample of the same shape.
        for key, neighbours in itertools.groupby(zip(splits, seen), lambda pair: pair[0][0]):
            sample: _Sample = {}
            samples.append(sample)
            for (_, extension), one in neighbours:
                if sample.setdefault(extension, one) is not one:
                    raise DamageError(
                        f"it holds {one.member.name!r} twice. Pack it again with each file once"
                    )
            if shapes.setdefault(key, sample).keys() != sample.keys():
                raise _scattered(key, [key for key, _ in splits], seen)
        return samples

    def _image(self, sample: _Sample) -> str | None:
        if wanted := self._choices.image:
            return next((extension for extension in sample if is_named(extension, (wanted,))), None)
        unpaired = [x for x in sample if not is_named(x, self._paired)] if self._paired else sample
        return image_among(unpaired, {x for x in sample if ending(x) == "npy" and sample[x].stats.regular})

    def _contents(self, samples: list[tuple[_Sample, str]]) -> Contents:
        """What the samples hold. Each comes with the extension of its image."""
        extensions: dict[str, ExtensionStats] = defaultdict(ExtensionStats)
        maps: dict[str, set[str]] = defaultdict(set)
        for sample, image in samples:
            for extension, seen in sample.items():
                if extension in (image, "seek"):  # A foreign tar's seek index cannot be trusted.
                    continue
                extensions[extension] = seen.stats.merged(extensions[extension])
                if is_map(extension):
                    maps[extension] |= _map_words(seen, sample[image])
            if len(extensions) > _MOST_FIELDS:
                raise DamageError(
                    f"its members have over {_MOST_FIELDS} extensions, such as .{next(reversed(extensions))}. Pack "
                    "it again with one dot in each name, or repack it with `shardkit write --format flat`"
                )
        return Contents(
            dict(extensions),
            sorted({image for _, image in samples}),
            {extension: sorted(words) for extension, words in maps.items()},
            {
                x: Labels.of([sample[x].label for sample, _ in samples if x in sample])
                for x in ("cls", "json")
            },
            len({sample[image].member.name.rpartition("/")[0] for sample, image in samples}),
        )

    def _no_images(self, first: _Sample) -> str:
        name = next(iter(first.values())).member.name
        if self._choices.image:
            return (
                f"no member is named KEY.{self._choices.image} (its first is {name!r}). Check --image-column"
            )
        return (
            f"it holds no images (its first member is {name!r}). Each sample needs a member such as KEY.jpg; "
            "an image in KEY.npy must be uint8 with 1 or 3 channels, or uint16 with 1"
        )

    def _row(self, first: Member, last: Member) -> tuple[int, int, int]:
        span = first.start, last.end - first.start
        if span[1] > _LARGEST_SAMPLE:
            raise DamageError(f"the sample of {first.name!r} is larger than {_LARGEST_SAMPLE >> 30} GiB")
        if span not in self._checksums:
            self._checksums[span] = checksum(self._read(*span))
        return *span, self._checksums[span]

    def _read(self, offset: int, length: int) -> memoryview:
        """Reads ahead, and keeps the current sample, so that each byte is fetched once."""
        start, stop = self._read_buffer_start, self._read_buffer_start + len(self._read_buffer)
        if offset < start or offset + length > stop:
            cancel.check()
            keep = min(offset, self._keep) if offset + length - self._keep <= _MOST_HELD else offset
            if start <= keep <= stop + self._folder.gap:
                keep = min(keep, max(start, stop - 2048))  # The next sample's headers may lie just behind.
            held = self._read_buffer[keep - start :] if start <= keep <= stop else memoryview(b"")
            end = min(self._size, max(offset + length, keep + len(held) + _READ_BYTES))
            buffer = np.empty(end - keep, np.uint8).data
            buffer[: len(held)] = held
            self._folder.read_into(self._name, keep + len(held), buffer[len(held) :])
            self._read_buffer, self._read_buffer_start = buffer, keep
        return self._read_buffer[offset - self._read_buffer_start :][:length]


def _map_words(further: Glance, image: Glance) -> set[str]:
    """What `Contents.maps` says of a further picture or array."""
    words = {further.bands, *["by grey"] * (image.bands == "grey")}
    if further.size is None or image.size is None:  # A damaged picture says nothing of the others.
        return (
            {"unfit"} if further.size is None and ending(further.member.name.lower()) not in IMAGES else set()
        )
    (low, high), (short, long) = sorted(further.size), sorted(image.size)  # EXIF may turn only one of them.
    if multiple_of((low, high), (short, long)) or multiple_of((short, long), (low, high)):
        return words if low == short else words | {"scaled"}
    # A depth sensor has fewer pixels than the camera, and its sides may be rounded.
    is_depth = abs(low * long - high * short) < long and low >= _LEAST_SIDE and further.bands != "colour"
    return {"other"} if is_depth else words | {"unfit"}


def _scattered(key: str, keys: list[str], seen: list[Glance]) -> ScatteredError:
    error = ScatteredError(
        f"the members of {key!r} are not adjacent. Repack it with `shardkit write`, or pack it again in "
        "order of name, as with tar --sort=name"
    )
    error.members = [seen[at].member for at in sorted(range(len(seen)), key=keys.__getitem__)]
    return error
