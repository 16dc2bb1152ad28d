"""Reads tars to repack them: other people's, compressed or not, and datasets that shardkit wrote."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardkit.errors import OptionError, ShardkitError
from shardkit.fields.kinds import Kind
from shardkit.shards.cache import uncached
from shardkit.shards.catalog import Catalog
from shardkit.shards.foreign.contents import Choices
from shardkit.shards.foreign.part import ForeignPart
from shardkit.shards.foreign.tar import is_header
from shardkit.shards.format.manifest import MANIFEST_NAME
from shardkit.shards.format.names import JOB_NAME
from shardkit.shards.join import Join
from shardkit.shards.locate import (
    NoShardsError,
    SplitsError,
    find,
    is_tar_name,
    names_several,
    open_splits,
)
from shardkit.shards.subsets import open_data
from shardkit.sources.files.tar_reader import TarReader
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import Problem, Sample, Source
from shardkit.storage.local import LocalFolder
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
    choices = Choices(_extension(options.image_column or ""), options.label_column or "", pairs)
    reader = TarReader(scratch, choices)
    if options.format:
        return reader.as_folder(locations, read_folder)
    if not (splits := reader.open(locations, alone=options.classes is not None)):
        raise ShardkitError(": ".join(reader.problems[0]))
    parts = [part for own in splits.values() for part in own]
    foreign = [part for part in parts if isinstance(part, ForeignPart)]
    if foreign == parts and any(part.has_class_folders for part in foreign):
        return reader.as_folder(locations, read_folder)
    for part in foreign if not (choices.image or choices.pairs) else ():
        part.require_one_image()
    if options.image_column and native:
        raise OptionError("--image-column does not apply to a dataset that shardkit wrote. Leave it out.")
    if options.label_column and "json" not in (getattr(part.layout, "label_member", "") for part in parts):
        raise OptionError(
            f"--label-column {options.label_column}: no sample has a .json member with a class name or number "
            "under that key, or the samples have .cls members too."
        )
    for name in dict.fromkeys(name for part in parts for name in part.fields):  # A split may lack a field.
        Join([part for part in parts if name in part.fields]).require([name], "Or repack each split alone.")
    classes = Join(parts).classes
    catalogs = {name: Catalog(own, classes) for name, own in splits.items()}
    result = _source("a shardkit dataset" if native else "WebDataset tars", reader, catalogs)
    if "label" in result.fields and all("label" in absent for absent in result.absent.values()):
        del result.fields["label"]
        result.classes = []
    if native and options.keypoints and result.fields.get("keypoints", Kind.KEYPOINTS) is not Kind.KEYPOINTS:
        raise ShardkitError(
            "--keypoints: this dataset was written without it, so a resize or an EXIF turn may have left its "
            "keypoints behind. Write it from its source again."
        )
    if native and (new := [name for name in options.paired if result.fields.get(name) is not Kind.PAIR]):
        raise OptionError(f"--pair {new[0]}: a written dataset keeps the pairs that it has. Leave it out.")
    return result


def _extension(member: str) -> str:
    return member.lower().lstrip(".")


def read_dataset(dataset: Any, scratch: Path) -> Source:
    """A `Dataset`, or a Subset or ConcatDataset of those. Its samples keep their bytes."""
    _, catalog, samples, *_ = open_data(dataset)
    reader = TarReader(scratch, Choices())
    for part in map(uncached, catalog.parts):
        places = (
            [index.tar[:2] for index in part.indexes]
            if isinstance(part, ForeignPart)
            else [(part.folder, "")]
        )
        reader.roots += [folder.path / name for folder, name in places if isinstance(folder, LocalFolder)]
    return _source("a shardkit Dataset", reader, {"": catalog}, samples)


def _source(description: str, reader: TarReader, catalogs: dict[str, Catalog], chosen: Any = None) -> Source:
    """The splits' catalogs have one list of classes."""
    fields = {name: kind for catalog in catalogs.values() for name, kind in catalog.fields.items()}
    classes = list(next(iter(catalogs.values())).classes)
    source = Source(description, {}, fields, classes, reader.roots, reader.notes, reader.problems)
    images = [part.images for catalog in catalogs.values() for part in catalog.parts]
    source.white = max(summary.white for summary in images)
    source.encoding = "raw" if all(summary.encodings.keys() == {"npy"} for summary in images) else "keep"
    for name, catalog in catalogs.items():
        catalog.require()
        if catalog.legend.keypoint_names:
            source.keypoint_names, source.flip = catalog.legend[:2]
        source.category_ids |= zip(classes, catalog.legend.category_ids)
        source.unmoved |= catalog.unmoved
        source.absent[name] = set(fields) - set(catalog.fields)
        samples = reader.samples(catalog, source.problems, chosen)
        source.splits[name] = _labelled(samples, name, source) if "label" in catalog.fields else samples
    source.notes += reader.palette.finish()
    return source


def _labelled(samples: list[Sample], split: str, source: Source) -> list[Sample]:
    """A split's samples that have a class. A split that has only -1, for "none", loses the field."""
    if samples and all(sample.values["label"] == -1 for sample in samples):
        source.absent[split].add("label")
        source.notes.append(f"Every label of {split or 'the source'} is -1, so it is written without labels")
        for sample in samples:
            del sample.values["label"]
        return samples
    cause = "its label is -1, which is no class, and other samples have one"
    source.problems += (Problem(sample.filename, cause) for sample in samples if sample.values["label"] < 0)
    return [sample for sample in samples if sample.values["label"] >= 0]
