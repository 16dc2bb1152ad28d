"""Reads tars to repack them: other people's, compressed or not, and datasets that shardkit wrote."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from shardkit.errors import OptionError, ShardkitError, some
from shardkit.fields.kinds import Kind
from shardkit.shards.foreign.members import Choices
from shardkit.shards.foreign.part import ForeignPart
from shardkit.shards.foreign.tar import is_header
from shardkit.shards.format.manifest import MANIFEST_NAME
from shardkit.shards.format.names import JOB_NAME
from shardkit.shards.locate import (
    NoShardsError,
    SplitsError,
    find,
    is_tar_name,
    names_several,
    open_splits,
)
from shardkit.shards.subsets import open_data
from shardkit.sources.files.naming import family, split_of_file
from shardkit.sources.files.tar_reader import TarReader
from shardkit.sources.interpret.pairs import name_pairs
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import Problem, Sample, Source
from shardkit.storage.urls import local_path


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
    reader = TarReader(scratch, choices)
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
    _note_storage(result, parts)
    result.notes += reader.notes
    result.problems += reader.problems
    classes = [catalog.classes for catalog in catalogs.values()]
    by_name = any(getattr(part.layout, "numbers", None) for part in parts)  # Each split may lack some names.
    result.classes = sorted(set().union(*classes)) if by_name else max(classes, key=len)
    for catalog in catalogs.values():
        catalog.require()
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


def _note_storage(source: Source, parts: Sequence[Any]) -> None:
    source.white = max(part.images.white for part in parts)
    source.encoding = "raw" if all(part.images.encodings.keys() == {"npy"} for part in parts) else "keep"


def _extension(member: str) -> str:
    return member.lower().lstrip(".")


def read_dataset(dataset: Any, scratch: Path) -> Source:
    """A `Dataset`, or a Subset or ConcatDataset of those. Its samples keep their bytes."""
    _, catalog, samples, _ = open_data(dataset)
    catalog.require()
    reader = TarReader(scratch, Choices())
    result = Source("a shardkit Dataset", {}, dict(catalog.fields), list(catalog.classes), reader.roots)
    for part in catalog.parts:
        reader.adopt(part)
    result.absent[""] = set()
    _note_storage(result, catalog.parts)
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
