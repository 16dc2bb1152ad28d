"""Reads tars to repack them: other people's, compressed or not, and datasets that shardkit wrote."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardkit.errors import DamageError, OptionError, ShardkitError, counted, some
from shardkit.fields.kinds import Kind
from shardkit.shards.catalog import Catalog, check_sample, read_block
from shardkit.shards.foreign.index import TarIndex, build, parse
from shardkit.shards.foreign.keys import MASK
from shardkit.shards.foreign.members import Choices, ForeignLayout, decode_mask
from shardkit.shards.foreign.part import ForeignPart
from shardkit.shards.foreign.scan import ScatteredError
from shardkit.shards.foreign.tar import BrokenTarError, Tar, concurrency_of, is_header
from shardkit.shards.format.index import Rows
from shardkit.shards.format.manifest import MANIFEST_NAME
from shardkit.shards.format.names import JOB_NAME
from shardkit.shards.format.part import Members, NativePart
from shardkit.shards.locate import (
    Found,
    NoShardsError,
    SplitsError,
    find,
    is_tar_name,
    names_several,
    open_splits,
)
from shardkit.shards.subsets import open_data
from shardkit.sources.files.archives import gathered, on_disk, uncompressed, unpack_into, unwrapped
from shardkit.sources.files.naming import family, split_of_file
from shardkit.sources.interpret.pairs import name_pairs
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import FileRange, Problem, Sample, Source
from shardkit.storage.folder import Folder
from shardkit.storage.local import LocalFolder
from shardkit.storage.parallel import in_parallel
from shardkit.storage.urls import local_path

_Part = NativePart | ForeignPart
_ANY_TAR = ForeignLayout({}, {})  # enough to list the members of our own samples


def is_tars(source: Any) -> bool:
    """Whether `read_tars` is the reader for this source. Every URL is, since no other reader takes one."""
    if isinstance(source, list | tuple):
        return bool(source) and all(isinstance(x, str | os.PathLike) and is_tars(x) for x in source)
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        return False
    if (path := local_path(source)) is None or path.startswith("pipe:"):
        return True
    if not os.path.isdir(path := os.path.expanduser(path)):
        return is_tar_name(path) or (names_several(path) and ".tar" in path) or _starts_as_tar(path)
    if any(os.path.exists(os.path.join(path, name)) for name in (MANIFEST_NAME, JOB_NAME)):
        return True
    try:
        find(path, None)
    except NoShardsError:
        return False
    except SplitsError:
        return True
    except ShardkitError:  # Such as a subfolder that cannot be listed: the reader of images will say so.
        return any(map(is_tar_name, os.listdir(path)))
    return True


def _starts_as_tar(path: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return is_header(file.read(512))
    return False


def read_tars(
    source: Any, options: SourceOptions, scratch: Path, read_folder: Callable[[Path], Source]
) -> Source:
    """Remote and compressed tars are first copied into `scratch`, since writing reads them in a new order.

    Tars of class folders, and any that are given with a format, are unpacked there for `read_folder`.
    """
    try:
        locations = open_splits(source, options.storage_options)
    except NoShardsError as error:
        raise ShardkitError(
            f"{error.finding}. A source in an object store must be tars or a shardkit "
            "dataset: copy other files to a disk first."
        ) from None
    native = all(not tars for _, tars in locations.values())
    pairs = tuple((name, _extension(member)) for name, member in options.paired.items() if not native)
    choices = Choices(_extension(options.image_column or ""), options.label_column or Choices().label, pairs)
    reader = _Reader(scratch, choices)
    if options.format:
        return reader.as_folder(locations, read_folder)
    if "" in locations and not locations[""][0]:
        tars = locations[""][1]
        named = [split_of_file(tar.name) or "" for tar in tars]
        if len(set(map(family, named)) - {""}) > 1:
            if all(named) and isinstance(source, str | os.PathLike) and not names_several(os.fspath(source)):
                locations = {
                    n: ([], [t for t, own in zip(tars, named) if own == n]) for n in sorted(set(named))
                }
            else:
                reader.notes.append(
                    f"Tars named {some(sorted(set(named) - {''}))} are written together, not as splits. To "
                    "keep them apart, write each split's tars by their own pattern"
                )
    opened = {name: reader.open(*found) for name, found in locations.items()}
    if not (catalogs := {name: catalog for name, catalog in opened.items() if catalog}):
        raise ShardkitError(": ".join(reader.problems[0]))
    parts = [part for catalog in catalogs.values() for part in catalog.parts]
    if any(map(_has_class_folders, parts)) and all(isinstance(part, ForeignPart) for part in parts):
        return reader.as_folder(locations, read_folder)
    if options.image_column and native:
        raise OptionError("--image-column does not apply to a dataset that shardkit wrote. Leave it out.")
    if options.label_column and not any(getattr(part.layout, "label_key", "") for part in parts):
        raise OptionError(
            f"--label-column {options.label_column}: not every sample has a .json member with a class name or "
            "number under that key, or the samples have .cls members too."
        )
    result = Source("a shardkit dataset" if native else "WebDataset tars", {}, {}, roots=reader.roots)
    result.notes += reader.notes
    result.problems += reader.problems
    classes = [catalog.classes for catalog in catalogs.values()]
    by_name = any(getattr(part.layout, "numbers", None) for part in parts)  # Each split may lack some names.
    result.classes = sorted(set().union(*classes)) if by_name else max(classes, key=len)
    for catalog in catalogs.values():
        clash = any(result.fields.setdefault(name, kind) != kind for name, kind in catalog.fields.items())
        numbered = not all(getattr(part.layout, "numbers", None) for part in catalog.parts)
        if clash or (numbered and catalog.classes != result.classes[: len(catalog.classes)]):
            raise ShardkitError(
                f"{catalog.name} differs from the other splits in classes or fields. Repack it alone."
            )
        if names := catalog.legend.keypoint_names:
            if result.keypoint_names and (result.keypoint_names, result.flip) != catalog.legend[:2]:
                raise ShardkitError(
                    f"{catalog.name} differs from the other splits in its keypoints. Repack it alone."
                )
            result.keypoint_names, result.flip = names, catalog.legend.flip
        result.category_ids |= zip(catalog.classes, catalog.legend.category_ids)
    for name, catalog in catalogs.items():
        result.absent[name] = set(result.fields) - set(catalog.fields)
        result.splits[name] = samples = reader.samples(catalog, result.problems)
        if "label" in catalog.fields:
            result.splits[name] = _labelled(samples, catalog.classes, name, result)
    if "label" in result.fields and all("label" in absent for absent in result.absent.values()):
        del result.fields["label"]
        result.classes = []
    if native and options.keypoints and result.fields.get("keypoints", Kind.KEYPOINTS) is not Kind.KEYPOINTS:
        raise ShardkitError(
            "--keypoints: this dataset was written without it, so a resize or an EXIF turn may have left its "
            "keypoints behind. Write it from its source again."
        )
    return name_pairs(result, options.paired) if native else result


def _extension(member: str) -> str:
    return member.lower().lstrip(".")


def read_dataset(dataset: Any, scratch: Path) -> Source:
    """A `Dataset`, or a Subset or ConcatDataset of those. Its samples keep their bytes."""
    _, catalog, samples, _ = open_data(dataset)
    reader = _Reader(scratch, Choices())
    result = Source("a shardkit Dataset", {}, dict(catalog.fields), list(catalog.classes), reader.roots)
    for part in catalog.parts:
        reader.adopt(part)
    result.absent[""] = set()
    result.keypoint_names, result.flip = catalog.legend.keypoint_names, catalog.legend.flip
    result.category_ids |= zip(catalog.classes, catalog.legend.category_ids)
    result.splits[""] = found = reader.samples(catalog, result.problems, samples)
    if "label" in catalog.fields:
        result.splits[""] = _labelled(found, catalog.classes, "", result)
    return result


def _has_class_folders(part: Any) -> bool:
    return isinstance(part, ForeignPart) and part.contents.has_class_folders(int(part.counts.sum()))


def _labelled(samples: list[Sample], classes: list[str], split: str, source: Source) -> list[Sample]:
    """A split's samples, numbered by the source's classes. One that has only -1, for "none", loses the field."""
    if samples and all(sample.values["label"] == -1 for sample in samples):
        source.absent[split].add("label")
        source.notes.append(f"Every label of {split or 'the source'} is -1, so it is written without labels")
        for sample in samples:
            del sample.values["label"]
        return samples
    numbers = {name: number for number, name in enumerate(source.classes)}
    same, kept = classes == source.classes[: len(classes)], []
    for sample in samples:
        if 0 <= (label := sample.values["label"]) < len(classes):
            sample.values["label"] = label if same else numbers[classes[label]]
            kept.append(sample)
        else:
            cause = f"its label is {label}, which is no class, and other samples have one"
            source.problems.append(Problem(sample.filename, cause))
    return kept


class _Reader:
    def __init__(self, scratch: Path, choices: Choices) -> None:
        self._scratch, self._choices = scratch, choices
        self._copies = 0
        self._paths: dict[str, Path] = {}  # where each tar is on this machine, by its name in messages
        self.roots: list[Path] = []
        self.notes: list[str] = []
        self.problems: list[Problem] = []  # the tars that are unfinished

    def open(self, folders: Sequence[Folder], tars: Sequence[Tar]) -> Catalog | None:
        """None if there are only unfinished tars."""
        parts: list[_Part] = [NativePart(folder) for folder in folders]
        self.roots += [folder.path for folder in folders if isinstance(folder, LocalFolder)]
        if indexes := self._each(self._index, tars):
            if strays := [name for index in indexes for name in index.strays]:
                self.notes.append(f"Left out members that go with no image, such as {strays[0]!r}")
            parts.append(part := ForeignPart(indexes, self._choices))
            self.notes += () if self._choices.image else part.doubts()
        return Catalog(parts) if parts else None

    def as_folder(self, locations: Mapping[str, Found], read_folder: Callable[[Path], Source]) -> Source:
        """Unpack the tars, each split into a folder of its own, and read those files."""
        if any(folders for folders, _ in locations.values()):
            raise OptionError(
                "The option format does not apply to a dataset that shardkit wrote. Leave it out."
            )
        top, self.problems = self._scratch / "unpacked", []
        for split, (_, tars) in locations.items():
            self._each(functools.partial(self._unpack, top / split), tars)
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

    def adopt(self, part: Any) -> None:
        """Note where a part that is already open lies on this machine, if it does."""
        part = getattr(part, "part", part)  # behind a cache
        if isinstance(part, NativePart) and isinstance(part.folder, LocalFolder):
            self.roots.append(part.folder.path)
        for tar in (index.tar for index in getattr(part, "indexes", ())):
            if isinstance(tar.folder, LocalFolder):
                self._paths[tar.describe()] = tar.folder.path / tar.name
                self.roots.append(tar.folder.path / tar.name)

    def samples(
        self, catalog: Catalog, problems: list[Problem], chosen: Members | None = None
    ) -> list[Sample]:
        """All the samples, or the chosen ones, in stored order."""
        samples: list[Sample] = []
        numbers = np.arange(catalog.samples) if chosen is None else np.sort(chosen)
        by_block = np.split(numbers, numbers.searchsorted(catalog.firsts[1:]))
        jobs = [(catalog, some, self._new_path()) for some in by_block if len(some)]
        for results in in_parallel(self._block, jobs, catalog.parts[0].concurrency, "Reading samples"):
            samples += (result for result in results if isinstance(result, Sample))
            problems += (result for result in results if isinstance(result, Problem))
        return samples

    def _each(self, step: Callable[[Tar, Path], Any], tars: Sequence[Tar]) -> list[Any]:
        """Run a step on the plain local copy of each tar. One that is unfinished becomes a problem."""

        def attempt(job: tuple[Tar, Path]) -> Any:
            tar, copy = job
            try:
                if tar.describe() not in self._paths:
                    self._paths[tar.describe()] = uncompressed(
                        tar, on_disk(tar, copy.with_suffix(".copy")), copy
                    )
                return step(tar, copy)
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
        self._copies += 1
        return self._scratch / f"tars-{self._copies}"

    def _unpack(self, folder: Path, tar: Tar, copy: Path) -> None:
        unpack_into(tar, self._paths[tar.describe()], folder)

    def _index(self, tar: Tar, copy: Path) -> TarIndex:
        def index(path: Path) -> TarIndex:
            self._paths[tar.describe()] = path
            here = Tar(_CopyFolder(path.parent, tar), path.name)
            return parse(here, build(here, here.folder.stat(here.name), self._choices))

        try:
            return index(path := self._paths[tar.describe()])
        except ScatteredError as error:
            return index(gathered(tar, path, error.members, copy.with_suffix(".sorted")))

    def _block(self, job: tuple[Catalog, Members, Path]) -> list[Sample | Problem]:
        catalog, numbers, copy = job
        part, block, first = catalog.locate(int(numbers[0]))
        members, each = np.unique(numbers - numbers[0] + first, return_inverse=True)
        try:
            found = read_block(part, block, members)
            path, offsets = self._stored_at(part, block, members, [data for data, _ in found], copy)
        except DamageError as error:
            return [Problem(catalog.describe(sample), str(error)) for sample in numbers.tolist()]
        results: list[Sample | Problem] = []
        for sample, at in zip(numbers.tolist(), each.tolist()):
            (data, expected), offset = found[at], offsets[at]
            try:
                check_sample(data, expected)
                place = functools.partial(_place, data, path, offset, copy.with_suffix(".images"))
                results.append(_sample(part, data, place))
            except DamageError as error:
                results.append(Problem(catalog.describe(sample, data), str(error)))
        return results

    def _stored_at(
        self, part: Any, block: int, members: Members, samples: list[memoryview], copy: Path
    ) -> tuple[str, list[int]]:
        """The local file that holds a block's samples, and their offsets in it."""
        rows: Rows
        if isinstance(part, ForeignPart) and part.locate(block)[0].tar.describe() in self._paths:
            index, inner = part.locate(block)
            path, rows = str(self._paths[index.tar.describe()]), index.rows(inner)
        elif isinstance(part, NativePart) and isinstance(part.folder, LocalFolder):
            path = str(part.folder.path / part.manifest.shards[part.blocks["shard"][block]].url)
            rows = part.rows(block)
        else:
            with LocalFolder(copy.parent).create(copy.name) as file:
                file.writelines(samples)
            return str(copy), np.cumsum([0, *map(len, samples)]).tolist()
        return path, rows["offset"][members].tolist()


class _CopyFolder(LocalFolder):
    """The folder of a tar's temporary copy. Messages name the original tar."""

    def __init__(self, path: Path, original: Tar) -> None:
        super().__init__(path)
        self._original = original

    def describe(self, name: str = "") -> str:
        return self._original.describe() if name else self._original.folder.describe()


def _sample(part: Any, data: memoryview, place: Callable[[memoryview], FileRange]) -> Sample:
    fields: Mapping[str, Kind] = part.fields
    wanted: Collection[str] = [name for name in fields if name != "mask"]
    record = part.layout.parse(data, wanted)
    values = {name: record.values[name] for name in wanted if name != "image"}
    if "mask" in fields:  # Kept compressed until a worker needs it.
        members = (part.layout if isinstance(part.layout, ForeignLayout) else _ANY_TAR).members(data)
        if (mask := members.get(MASK)) is None:
            raise DamageError("it has no .mask.png member, as other samples do")
        values["mask"] = functools.partial(_mask, bytes(data[mask.offset : mask.offset + mask.size]))
    values |= {name: place(values[name].image) for name, kind in fields.items() if kind is Kind.PAIR}
    return Sample(values.pop("filename"), place(record.image), values)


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


def _mask(png: bytes, height: int, width: int) -> Any:
    try:
        mask = decode_mask(png)
    except DamageError as error:
        raise DamageError(f"its mask cannot be read ({error})") from None
    return mask if mask.dtype == np.uint8 else mask.astype(np.uint16)
