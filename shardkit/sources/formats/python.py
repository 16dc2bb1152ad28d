"""Reads a torch or Hugging Face dataset, a webdataset pipeline, or any iterable of dicts or pairs."""

import contextlib
import os
import sys
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from shardkit.errors import DamageError, OptionError, ShardkitError, some
from shardkit.sources.files.spool import Spool
from shardkit.sources.files.text import Fault
from shardkit.sources.interpret import hugging_face, pipelines
from shardkit.sources.interpret.image_folders import files_of
from shardkit.sources.interpret.rows import Row, RowReader
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import FileRange, Problem, Sample, Source
from shardkit.sources.values.arrays import is_image, is_tensor
from shardkit.sources.values.shapes import note_empty_masks


def read_python(source: Any, options: SourceOptions, scratch: Path) -> Source:
    """Read the source once, into a file in `scratch`."""
    if options.box_format is None and _is_coco(source):
        options = options._replace(box_format="xywh")
    pipelines.refuse_endless(source)
    reader, folders = RowReader(options), files_of(source)
    datasets = hugging_face.splits_of(source) or {"": source}
    splits = {name: _Samples(reader, Spool(Path(tempfile.mkdtemp(dir=scratch)))) for name in datasets}
    for name, dataset in datasets.items():
        splits[name].fill(folders.rows() if folders else _rows(dataset, reader), _length(dataset))
    if any(samples.keys for samples in splits.values()):
        names = folders.classes if folders else _common_classes(datasets, reader)
        if not any(reader.label_key in samples.keys for samples in splits.values()) and names:
            reader.options = options._replace(label_column=None)  # Its labels all say "none".
        reader.settle(names or options.classes)
        for samples in splits.values():
            samples.check(reader.lacking(samples.keys) if len(splits) > 1 else set())
        if not reader.classes and hugging_face.is_dataset(source) and reader.label_key not in reader.kinds:
            reader.classes = names or []
    elif not any(samples.faults for samples in splits.values()):
        raise ShardkitError(
            f"The {type(source).__name__} gave no samples. A generator can be read only once."
        )
    found = Source(f"Python ({type(source).__name__})", dict(splits), reader.kinds, reader.classes)
    found.roots, found.notes = folders.roots if folders else [], reader.notes
    if folders and not folders.agree:
        found.notes.append("The ImageFolders have different classes, which are joined by name")
    for name, samples in splits.items():
        found.absent[name] = samples.absent
        found.problems += [
            Problem(f"{name} item {at}".lstrip(), cause) for at, cause in sorted(samples.faults)
        ]
        if samples.absent and samples:
            found.notes.append(
                f"{name} has no values for {some(sorted(samples.absent), 6)}, and is written without"
            )
    return found


def _rows(dataset: Any, reader: RowReader) -> Iterator[Any]:
    if hugging_face.is_dataset(dataset):
        return hugging_face.rows(dataset, reader.options)
    return pipelines.as_rows(_items(dataset), reader, is_pipeline=pipelines.from_webdataset(dataset))


def _common_classes(datasets: Mapping[str, Any], reader: RowReader) -> list[str] | None:
    lists = {
        name: names for name, data in datasets.items() if (names := _class_names(data, reader.label_key))
    }
    if len(set(map(tuple, lists.values()))) > 1:
        raise ShardkitError(f"The splits {some(lists)} list different classes. Give them one ClassLabel.")
    if hugging_face.is_dataset(first := next(iter(datasets.values()))):
        reader.notes += hugging_face.unused_classes(first, reader.label_key)
    return next(iter(lists.values()), None)


class _Samples(Sequence[Sample]):
    """Samples that are read from the spool on demand, so that memory does not grow with their size."""

    def __init__(self, reader: RowReader, spool: Spool) -> None:
        self._reader, self._spool = reader, spool
        self._good = array("q")  # the rows of the spool that have no fault
        self._root = ""  # the folder that holds every image that has a path
        self.faults: list[tuple[int, str]] = []  # each with its item's position
        self.keys: set[str] = set()  # those under which any row has a value
        self.absent: set[str] = set()  # the source's fields that these samples go without

    def fill(self, rows: Iterator[Any], length: int | None) -> None:
        items = tqdm(rows, desc="reading", total=length, leave=False, disable=None)
        with contextlib.closing(self._spool), items:
            for position, item in enumerate(items):
                try:
                    if isinstance(item, OSError | Fault):
                        raise item
                    row = self._reader.read(position, _as_dict(item, self._reader))
                except (Fault, ValueError, OSError, DamageError) as error:
                    self.faults.append((position, str(error)))
                else:
                    self._store(row)

    def _store(self, row: Row) -> None:
        self.keys.update(
            ["image"], row.geometry, row.pairs, (k for k, value in row.values.items() if value is not None)
        )
        if isinstance(row.image, str):
            folder = os.path.dirname(row.image)
            with contextlib.suppress(ValueError):  # Paths on two drives have no common folder.
                self._root = os.path.commonpath([self._root or folder, folder])
        try:
            image, *pairs = (
                x if isinstance(x, str) else self._spool.store(x) for x in (row.image, *row.pairs.values())
            )
            self._spool.append(row._replace(image=image, pairs=dict(zip(row.pairs, pairs))))
        except OSError as error:
            raise ShardkitError(
                f"Cannot set the source aside for shuffling: {error.strerror}. Point TMPDIR at a disk "
                "with room for it, or give the images as paths."
            ) from None

    def check(self, absent: set[str]) -> None:
        """Keep the rows that fit the fields, now that those are known."""
        self.absent, empty_masks = absent, 0
        for number in range(len(self._spool)):
            row = Row(*self._spool.row(number))
            try:
                masks = self._reader.values(row, absent).get("masks")
            except Fault as fault:
                self.faults.append((row.position, fault.cause))
            else:
                self._good.append(number)
                empty_masks += masks.shapes.count(()) if masks else 0
        self._reader.notes += note_empty_masks(empty_masks)

    def __len__(self) -> int:
        return len(self._good)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(*index.indices(len(self)))]
        row = Row(*self._spool.row(self._good[index]))
        values, size = self._reader.values(row, self.absent), row.geometry.get("size")
        image, *pairs = (x if isinstance(x, str) else FileRange(*x) for x in (row.image, *row.pairs.values()))
        values |= zip(row.pairs, pairs)
        filename = values.pop("filename", None)
        if filename is None and isinstance(image, str):
            filename = image.removeprefix(self._root).replace(os.sep, "/").lstrip("/")
        name = filename or str(row.position)
        return Sample(name, image, values, size and tuple(size), self._reader.relative_boxes)


def _as_dict(item: Any, reader: RowReader) -> dict[Any, Any]:
    """Torch datasets give (image, target), where the target is a class, a mask or a dict."""
    if isinstance(item, Mapping):
        return dict(item)
    image_key = reader.options.image_column or "image"
    if is_image(item):
        return {image_key: item}
    if not isinstance(item, tuple | list) or not item:
        raise Fault(f"it is a {type(item).__name__}. Give a dict with an 'image', or (image, label)")
    if hasattr(item, "_asdict"):
        return item._asdict()
    row = {image_key: item[0]} | {f"item{at}": value for at, value in enumerate(item[2:], 2)}
    if len(item) == 1:
        return row
    if isinstance(target := item[1], Mapping):
        return {("image_" if key == image_key else key): value for key, value in target.items()} | row
    if "target" in reader.options.paired.values():
        return row | {"target": target}
    return row | {"mask" if _is_mask(target, item[0]) else reader.label_key: target}


def _is_mask(target: Any, image: Any) -> bool:
    """Whether a target is a Pillow image, or a grid of the image's size as far as that is known."""
    if getattr(target, "ndim", 0) < 2:
        return isinstance(target, Image.Image)
    size = tuple(target.shape[-2:])
    if isinstance(image, np.ndarray) or is_tensor(image):
        return size in (tuple(image.shape[:2]), tuple(image.shape[-2:]))
    return not isinstance(image, Image.Image) or image.size[::-1] == size


def _items(source: Any) -> Iterator[Any]:
    """The source's items. One that fails to open is given as its error, so that the rest can be read."""
    if isinstance(source, Mapping | bytes) or not (
        isinstance(source, Iterable) or _length(source) is not None
    ):
        raise OptionError(
            f"source must be a path, a torch dataset or an iterable of dicts, not {type(source).__name__}."
        )
    elif isinstance(source, Iterable):
        yield from _as_generator(source)
    else:
        for position in range(len(source)):
            try:
                item = source[position]
            except OSError as error:
                item = error
            yield item


def _as_generator(items: Any) -> Any:
    """`map` and `filter` take a StopIteration from their function for the end. A generator makes it an error."""
    if type(items) not in (map, filter) or len(parts := items.__reduce__()) != 2:
        return items
    function, *inner = parts[1]
    if type(items) is filter:
        return (item for item in _as_generator(inner[0]) if (function or bool)(item))
    return (function(*arguments) for arguments in zip(*map(_as_generator, inner)))


def _length(source: Any) -> int | None:
    try:
        return len(source) if hasattr(source, "__getitem__") else None
    except TypeError:
        return None


def _is_coco(source: Any) -> bool:
    """Whether this is torchvision's CocoDetection with no transforms, whose boxes are still xywh."""
    coco = sys.modules.get("torchvision.datasets.coco")
    if coco is not None and type(source) is coco.CocoDetection:
        return source.transforms is None
    return hasattr(source, "indices") and _is_coco(getattr(source, "dataset", None))


def _class_names(source: Any, label_key: str) -> list[str] | None:
    """torchvision's `classes`, through a Subset or a ConcatDataset, or the names of a Hugging Face ClassLabel."""
    if getattr(source, "target_transform", None) is not None:
        return None  # The transform may have renumbered the labels.
    if hugging_face.is_dataset(source):
        return hugging_face.class_names(source, label_key)
    if hasattr(source, "cumulative_sizes"):
        first, *rest = (_class_names(part, label_key) for part in source.datasets)
        return first if all(names == first for names in rest) else None
    features = getattr(source, "features", None)
    names = getattr(features.get(label_key), "names", None) if isinstance(features, Mapping) else None
    names = names or getattr(source, "classes", None)
    if isinstance(names, list | tuple) and names:
        return [name[0] if isinstance(name, tuple) else str(name) for name in names]
    return _class_names(source.dataset, label_key) if hasattr(source, "indices") else None
