"""Brings tars to this machine, and lists their samples with the place where each image lies."""

import functools
import itertools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardkit.errors import DamageError, OptionError, ShardkitError, counted, some
from shardkit.fields.kinds import Kind
from shardkit.fields.move import Frame
from shardkit.shards.cache import uncached
from shardkit.shards.catalog import Catalog, check_sample, read_block
from shardkit.shards.columns import stored_column
from shardkit.shards.foreign.collection import labels_beside
from shardkit.shards.foreign.contents import Choices, Labels
from shardkit.shards.foreign.index import TarIndex, build, parse
from shardkit.shards.foreign.layout import ForeignLayout
from shardkit.shards.foreign.part import ForeignPart
from shardkit.shards.foreign.scan import ScatteredError
from shardkit.shards.foreign.tar import BrokenTarError, Tar, concurrency_of
from shardkit.shards.format.columns import ORIGINS, from_cells
from shardkit.shards.format.kept import kept_in
from shardkit.shards.format.part import Members, NativePart
from shardkit.shards.format.record import Layout, own_members
from shardkit.shards.join import Renumbered
from shardkit.shards.locate import Found
from shardkit.sources.files.archives import gathered, on_disk, uncompressed, unpack_into, unwrapped
from shardkit.sources.files.tar_masks import Palette
from shardkit.sources.sample import UNRECORDED, FileRange, MaskMaker, Problem, Sample, Source, StoredMask
from shardkit.storage.local import LocalFolder
from shardkit.storage.parallel import in_parallel

_Part = NativePart | ForeignPart


class TarReader:
    def __init__(self, scratch: Path, choices: Choices) -> None:
        self._scratch, self._choices = scratch, choices
        self._copies = itertools.count()
        self._paths: dict[str, Path] = {}  # where each tar is on this machine, by its name in messages
        self.palette = Palette()
        self.roots: list[Path] = []
        self.notes: list[str] = []
        self.problems: list[Problem] = []  # the tars that are unfinished

    def open(self, locations: Mapping[str, Found], *, alone: bool) -> dict[str, list[_Part]]:
        """Each split's parts, unless it has only unfinished tars. `alone` looks at no other tars for classes."""
        indexes = {name: self._each(self._index, tars) for name, (_, tars) in locations.items()}
        every = [index for own in indexes.values() for index in own]
        if strays := [name for index in every for name in index.strays]:
            self.notes.append(f"Left out members that go with no image, such as {strays[0]!r}")

        @functools.cache
        def labels(member: str) -> Labels:
            tars = [tar for _, own in locations.values() for tar in own]
            beside = Labels() if alone else labels_beside(tars, member, self._choices)
            return Labels.joined([beside, *(index.contents.labels[member] for index in every)])

        splits = {}
        for name, (folders, _) in locations.items():
            parts: list[_Part] = [NativePart(folder) for folder in folders]
            self.roots += [folder.path for folder in folders if isinstance(folder, LocalFolder)]
            if indexes[name]:
                parts.append(ForeignPart(indexes[name], self._choices, labels))
            splits[name] = parts
        return {name: parts for name, parts in splits.items() if parts}

    def as_folder(self, locations: Mapping[str, Found], read_folder: Callable[[Path], Source]) -> Source:
        """Unpack the tars, each split into a folder of its own, and read those files."""
        if any(folders for folders, _ in locations.values()):
            raise OptionError(
                "The option format does not apply to a dataset that shardkit wrote. Leave it out."
            )
        top, self.problems = self._scratch / "unpacked", []
        for split, (_, tars) in locations.items():
            self._each(functools.partial(unpack_into, folder=top / split), tars)
        if not top.exists():
            raise ShardkitError(": ".join(self.problems[0]) if self.problems else "The tars hold no files.")
        names = some(tar.describe() for _, tars in locations.values() for tar in tars)
        try:
            source = read_folder(top := unwrapped(top))
        except ShardkitError as error:
            cause = str(error).replace(f"{top}{os.sep}", "").replace(str(top), "the tar")
            raise type(error)(f"In the files of {names}: {cause}") from None
        source.description += f", in {names}"
        source.roots, source.problems = self.roots, self.problems + source.problems
        return source

    def samples(
        self, catalog: Catalog, problems: list[Problem], chosen: Members | None = None
    ) -> list[Sample]:
        """All the samples, or the chosen ones, in stored order."""
        samples: list[Sample] = []
        numbers = np.arange(catalog.samples) if chosen is None else np.sort(chosen)
        by_block = np.split(numbers, numbers.searchsorted(catalog.firsts[1:]))
        jobs = [(catalog, some, self._new_path()) for some in by_block if len(some)]
        origins = [origin for part in catalog.parts for origin in _origins(part)]
        block = functools.partial(self._block, origins)
        for results in in_parallel(block, jobs, catalog.parts[0].concurrency, "Reading samples"):
            samples += (result for result in results if isinstance(result, Sample))
            problems += (result for result in results if isinstance(result, Problem))
        return samples

    def _each(self, step: Callable[[Tar, Path], Any], tars: Sequence[Tar]) -> list[Any]:
        """Run a step on the plain local copy of each tar. One that is unfinished becomes a problem."""

        def attempt(job: tuple[Tar, Path]) -> Any:
            tar, copy = job
            try:
                if tar.describe() not in self._paths:
                    local = on_disk(tar, copy.with_suffix(".copy"))
                    self._paths[tar.describe()] = uncompressed(tar, local, copy)
                return step(tar, self._paths[tar.describe()])
            except BrokenTarError as error:
                return Problem(tar.describe(), str(error).removeprefix(f"{tar.describe()}: "))

        self.roots += [tar.folder.path / tar.name for tar in tars if isinstance(tar.folder, LocalFolder)]
        jobs = [(tar, self._new_path()) for tar in tars]
        results = list(in_parallel(attempt, jobs, min(8, concurrency_of(tars)) or 1, "Reading tars"))
        if problems := [result for result in results if isinstance(result, Problem)]:
            self.problems += problems
            self.notes.append(f"Left out {len(problems):,} of {counted(len(tars), 'tar')} as unfinished")
        return [result for result in results if not isinstance(result, Problem)]

    def _new_path(self) -> Path:
        return self._scratch / f"tars-{next(self._copies)}"

    def _index(self, tar: Tar, path: Path) -> TarIndex:
        def index(path: Path) -> TarIndex:
            here = Tar(_CopyFolder(path.parent, tar), path.name)
            return parse(here, build(here, here.folder.stat(here.name), self._choices))

        try:
            return index(path)
        except ScatteredError as error:
            return index(gathered(tar, path, error.members, self._new_path()))

    def _block(
        self, origins: list[Frame | None], job: tuple[Catalog, Members, Path]
    ) -> list[Sample | Problem]:
        catalog, numbers, copy = job
        part, block, first = catalog.locate(int(numbers[0]))
        members, each = np.unique(numbers - numbers[0] + first, return_inverse=True)
        try:
            found = read_block(part, block, members)
            path, offsets = _stored_at(part, block, members, [data for data, _ in found], copy)
        except DamageError as error:
            return [Problem(catalog.describe(sample), str(error)) for sample in numbers.tolist()]
        results: list[Sample | Problem] = []
        for sample, at in zip(numbers.tolist(), each.tolist()):
            (data, expected), offset = found[at], offsets[at]
            try:
                check_sample(data, expected)
                place = functools.partial(_place, data, path, offset, copy.with_suffix(".images"))
                made = _sample(part, catalog.layout_of(part), data, place, self.palette)
                made.origin = origins[sample]
                results.append(made)
            except DamageError as error:
                results.append(Problem(catalog.describe(sample, data), str(error)))
        return results


def _stored_at(
    part: Any, block: int, members: Members, samples: list[memoryview], copy: Path
) -> tuple[str, list[int]]:
    """The local file that holds a block's samples, and their offsets in it."""
    folder, name, rows = uncached(part).stored(block)
    if isinstance(folder, LocalFolder):
        return str(folder.path / name), rows["offset"][members].tolist()
    with LocalFolder(copy.parent).create(copy.name) as file:
        file.writelines(samples)
    return str(copy), np.cumsum([0, *map(len, samples)]).tolist()


class _CopyFolder(LocalFolder):
    """The folder of a tar's temporary copy. Messages name the original tar."""

    def __init__(self, path: Path, original: Tar) -> None:
        super().__init__(path)
        self._original = original

    def describe(self, name: str = "") -> str:
        return self._original.describe() if name else self._original.folder.describe()


def _origins(part: Any) -> list[Frame | None]:
    if (cells := stored_column(part, ORIGINS)) is None:
        return [UNRECORDED if part.layout.upright else None] * int(part.counts.sum())
    return [cell and Frame(*cell) for cell in from_cells(cells)]


def _sample(
    part: Any, layout: Layout, data: memoryview, place: Callable[[Any], FileRange], palette: Palette
) -> Sample:
    def placed(stored: Any) -> FileRange:
        found = place(stored.image)
        is_measured = part.layout.upright and (part.images.white or not part.images.sixteen_bit)
        return found._replace(seek=place(stored.seek)[1:3]) if is_measured else found

    fields: Mapping[str, Kind] = part.fields
    wanted: Collection[str] = [name for name in fields if name != "mask"]  # It is decoded by a worker.
    record = layout.parse(data, wanted)
    values = {name: record.values[name] for name in wanted if name != "image"}
    values |= {name: placed(values[name]) for name, kind in fields.items() if kind is Kind.PAIR}
    if isinstance(stored := part.layout, ForeignLayout):
        found = stored.members(data)
        image = next(x for x, member in found.items() if member.name == values["filename"])
        members = {x: bytes(member.body(data)) for x, member in found.items() if x != image}
        moved = {name: own for name, own in stored.extensions.items() if fields[name].geometric}
        names = {"image": image} | {name: x for name, own in moved.items() for x in own[::-1] if x in members}
        if "mask" in fields:
            values["mask"] = palette.mask(names["mask"], members[names["mask"]]) if "mask" in names else None
    else:
        members, names = kept_in(data, fields)
        if "mask" in fields:
            if (png := own_members(data).get(b"mask.png")) is None:
                raise DamageError("it lacks a field that the manifest lists")
            values["mask"] = StoredMask(bytes(png))
    if isinstance(layout, Renumbered) and "mask" in layout.names and values["mask"]:
        values["mask"] = functools.partial(_renumbered, layout, values["mask"])
    return Sample(values.pop("filename"), placed(record), values, members=members, member_names=names)


def _renumbered(layout: Renumbered, mask: MaskMaker, height: int, width: int) -> Any:
    return layout.value("mask", mask(height, width))


def _place(data: memoryview, path: str, offset: int, spare: Path, image: memoryview) -> FileRange:
    """Where an image lies, given that `data` lies at `offset`. One that was converted is added to `spare`."""
    # Only the addresses tell whether the image is a slice of `data`, and where it starts.
    start = np.frombuffer(image, np.uint8).ctypes.data - np.frombuffer(data, np.uint8).ctypes.data
    if not len(image) or 0 <= start < len(data):
        return FileRange(path, offset + start if len(image) else offset, len(image))
    try:
        with open(spare, "ab") as file:
            return FileRange(str(spare), file.tell(), file.write(image))
    except OSError as error:
        raise ShardkitError(
            f"Cannot write {spare}: {error.strerror}. Point TMPDIR at a disk with room."
        ) from None
