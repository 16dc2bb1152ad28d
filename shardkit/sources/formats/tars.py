"""Reads tars to repack them: other people's, compressed or not, and datasets that shardkit wrote."""

import bz2
import functools
import gzip
import lzma
import os
import shutil
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardkit.errors import DamageError, ShardkitError, some
from shardkit.fields.kinds import Kind
from shardkit.shards.catalog import Catalog, check_sample, read_block
from shardkit.shards.foreign.index import TarIndex, build, parse
from shardkit.shards.foreign.members import decode_mask, members_by_extension
from shardkit.shards.foreign.part import ForeignPart
from shardkit.shards.foreign.tar import Tar, concurrency_of, is_header
from shardkit.shards.format.index import Rows
from shardkit.shards.format.manifest import MANIFEST_NAME
from shardkit.shards.format.names import JOB_NAME
from shardkit.shards.format.part import NativePart
from shardkit.shards.locate import NoShardsError, SplitsError, find, is_pattern, is_tar_name, open_splits
from shardkit.sources.files.naming import family, split_of_file
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import FileRange, Problem, Sample, Source
from shardkit.storage.folder import Folder
from shardkit.storage.local import LocalFolder
from shardkit.storage.parallel import in_parallel
from shardkit.storage.urls import local_path

_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_COPY_BYTES = 8 << 20
_Part = NativePart | ForeignPart


def is_tars(source: Any) -> bool:
    """Whether `read_tars` is the reader for this source. Every URL is, since no other reader takes one."""
    if isinstance(source, list | tuple):
        return bool(source) and all(isinstance(x, str | os.PathLike) and is_tars(x) for x in source)
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        return False
    if (path := local_path(source)) is None or path.startswith("pipe:"):
        return True
    if not os.path.isdir(path := os.path.expanduser(path)):
        return is_tar_name(path) or (not os.path.exists(path) and is_pattern(path) and ".tar" in path)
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


def read_tars(source: Any, options: SourceOptions, scratch: Path) -> Source:
    """Remote and compressed tars are first copied into `scratch`, since writing reads them in a new order."""
    try:
        locations = open_splits(source, options.storage_options)
    except NoShardsError as error:
        raise ShardkitError(
            f"{error.finding}. A source in an object store must be tars or a shardkit "
            "dataset: copy other files to a disk first."
        ) from None
    reader = _Reader(scratch)
    if "" in locations and not locations[""][0]:
        tars = locations[""][1]
        named = [split_of_file(tar.name) or "" for tar in tars]
        if len(set(map(family, named)) - {""}) > 1:
            if all(named) and isinstance(source, str | os.PathLike) and not is_pattern(os.fspath(source)):
                locations = {
                    n: ([], [t for t, own in zip(tars, named) if own == n]) for n in sorted(set(named))
                }
            else:
                reader.notes.append(
                    f"Tars named {some(sorted(set(named) - {''}))} are written together, not as splits. To "
                    "keep them apart, write each split's tars by their own pattern"
                )
    catalogs = {name: reader.open(*found) for name, found in locations.items()}
    native = all(not tars for _, tars in locations.values())
    result = Source("a shardkit dataset" if native else "WebDataset tars", {}, {}, roots=reader.roots)
    result.notes += reader.notes
    result.classes = max((catalog.classes for catalog in catalogs.values()), key=len)
    for catalog in catalogs.values():
        clash = any(result.fields.setdefault(name, kind) != kind for name, kind in catalog.fields.items())
        if clash or catalog.classes != result.classes[: len(catalog.classes)]:
            raise ShardkitError(
                f"{catalog.name} differs from the other splits in classes or fields. Repack it alone."
            )
    for name, catalog in catalogs.items():
        result.splits[name] = reader.samples(catalog, result.problems)
        result.absent[name] = set(result.fields) - set(catalog.fields)
    if not native and "label" not in result.fields:
        held = {os.path.dirname(sample.filename) for split in result.splits.values() for sample in split}
        if len(held) > 1:
            result.notes.append("Folders inside a tar are not classes. For labels from them, unpack it first")
    return result


class _Reader:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._copies = 0
        self._paths: dict[str, str] = {}  # where each tar is on this machine, by its name in messages
        self.roots: list[Path] = []
        self.notes: list[str] = []

    def open(self, folders: Sequence[Folder], tars: Sequence[Tar]) -> Catalog:
        parts: list[_Part] = [NativePart(folder) for folder in folders]
        self.roots += [folder.path for folder in folders if isinstance(folder, LocalFolder)]
        self.roots += [tar.folder.path / tar.name for tar in tars if isinstance(tar.folder, LocalFolder)]
        if tars:
            jobs = [(tar, self._new_path()) for tar in tars]
            indexes = list(in_parallel(self._index, jobs, min(8, concurrency_of(tars)), "Reading tars"))
            if strays := [name for index in indexes for name in index.strays]:
                self.notes.append(f"Left out members that go with no image, such as {strays[0]!r}")
            parts.append(ForeignPart(indexes))
        return Catalog(parts)

    def samples(self, catalog: Catalog, problems: list[Problem]) -> list[Sample]:
        samples: list[Sample] = []
        jobs = [(catalog, block, self._new_path()) for block in range(len(catalog.counts))]
        for results in in_parallel(self._block, jobs, catalog.parts[0].concurrency, "Reading samples"):
            samples += (result for result in results if isinstance(result, Sample))
            problems += (result for result in results if isinstance(result, Problem))
        return samples

    def _new_path(self) -> Path:
        self._copies += 1
        return self._scratch / f"tars-{self._copies}"

    def _index(self, job: tuple[Tar, Path]) -> TarIndex:
        tar, copy = job
        path = _unpacked(tar, _on_disk(tar, copy.with_suffix(".copy")), copy)
        self._paths[tar.describe()] = str(path)
        here = Tar(_CopyFolder(path.parent, tar), path.name)
        return parse(here, build(here, here.folder.stat(here.name)))

    def _block(self, job: tuple[Catalog, int, Path]) -> list[Sample | Problem]:
        catalog, number, copy = job
        first = int(catalog.firsts[number])
        part, block, _ = catalog.locate(first)
        try:
            found = read_block(part, block)
            path, offsets = self._stored_at(part, block, [data for data, _ in found], copy)
        except DamageError as error:
            count = int(catalog.counts[number])
            return [Problem(catalog.describe(first + member), str(error)) for member in range(count)]
        results: list[Sample | Problem] = []
        for sample, ((data, expected), offset) in enumerate(zip(found, offsets), first):
            try:
                check_sample(data, expected)
                results.append(_sample(part, data, path, offset))
            except DamageError as error:
                results.append(Problem(catalog.describe(sample, data), str(error)))
        return results

    def _stored_at(
        self, part: Any, block: int, samples: list[memoryview], copy: Path
    ) -> tuple[str, list[int]]:
        """The local file that holds a block's samples, and their offsets in it."""
        rows: Rows
        if isinstance(part, ForeignPart):
            index, inner = part.locate(block)
            path, rows = self._paths[index.tar.describe()], index.rows(inner)
        elif isinstance(part.folder, LocalFolder):
            path = str(part.folder.path / part.manifest.shards[part.blocks["shard"][block]].url)
            rows = part.rows(block)
        else:
            with LocalFolder(copy.parent).create(copy.name) as file:
                file.writelines(samples)
            return str(copy), np.cumsum([0, *map(len, samples)]).tolist()
        return path, rows["offset"].tolist()


class _CopyFolder(LocalFolder):
    """The folder of a tar's temporary copy. Messages name the original tar."""

    def __init__(self, path: Path, original: Tar) -> None:
        super().__init__(path)
        self._original = original

    def describe(self, name: str = "") -> str:
        return self._original.describe() if name else self._original.folder.describe()


def _on_disk(tar: Tar, copy: Path) -> Path:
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


def _unpacked(tar: Tar, path: Path, copy: Path) -> Path:
    """The path of a plain tar, or of the copy into which a compressed one is unpacked."""
    try:
        with open(path, "rb") as file:
            start = file.read(512)
        unpack = next((unpack for magic, unpack in _UNPACKERS.items() if start.startswith(magic)), None)
        if unpack is None or is_header(start):
            return path
        with unpack(path) as packed, open(copy, "wb") as plain:
            shutil.copyfileobj(packed, plain, 1 << 20)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise ShardkitError(f"Cannot unpack {tar.describe()} into {copy.parent}: {error}.") from None
    if not isinstance(tar.folder, LocalFolder):
        path.unlink()
    return copy


def _sample(part: Any, data: memoryview, path: str, offset: int) -> Sample:
    fields: Mapping[str, Kind] = part.fields
    wanted: Collection[str] = [name for name in fields if name != "mask"]
    record = part.layout.parse(data, wanted)
    values = {name: record.values[name] for name in wanted if name != "image"}
    if "label" in values and not 0 <= values["label"] < len(part.classes):
        raise DamageError(f"its label is {values['label']}, which is no class. Remove the .cls members")
    if "mask" in fields:  # Kept compressed until a worker needs it.
        if (mask := members_by_extension(data).get("mask.png")) is None:
            raise DamageError("it has no .mask.png member, as other samples do")
        values["mask"] = functools.partial(_mask, bytes(data[mask.offset : mask.offset + mask.size]))
    # The image is a slice of `data`, and only the addresses tell where it starts.
    start = np.frombuffer(record.image, np.uint8).ctypes.data - np.frombuffer(data, np.uint8).ctypes.data
    image = FileRange(path, offset + start if len(record.image) else offset, len(record.image))
    return Sample(values.pop("filename"), image, values)


def _mask(png: bytes, height: int, width: int) -> Any:
    try:
        mask = decode_mask(png)
    except Exception as error:  # Pillow raises nearly every type.
        raise DamageError(f"its mask cannot be read ({error})") from None
    return mask if mask.dtype == np.uint8 else mask.astype(np.uint16)
