"""Reads a torch dataset, or any iterable of dicts or of (image, target) pairs."""

import contextlib
import os
import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from shardkit.errors import DamageError, OptionError, ShardkitError
from shardkit.sources.files.spool import Spool
from shardkit.sources.files.text import Fault
from shardkit.sources.interpret.rows import Row, RowReader
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import FileRange, Problem, Sample, Source
from shardkit.sources.values.arrays import is_image, is_tensor
from shardkit.sources.values.shapes import note_empty_masks


def read_python(source: Any, options: SourceOptions, scratch: Path) -> Source:
    """Read the source once, into a file in `scratch`."""
    if options.box_format is None and _is_coco(source):
        options = options._replace(box_format="xywh")
    reader = RowReader(options)
    samples = _Samples(reader, Spool(scratch))
    if samples.fill(source):
        reader.settle(_class_names(source, reader.label_key) or options.classes)
        samples.check()
    elif not samples.faults:
        raise ShardkitError(
            f"The {type(source).__name__} gave no samples. A generator can be read only once."
        )
    problems = [Problem(f"item {position}", cause) for position, cause in sorted(samples.faults)]
    roots = [Path(source.root)] if _is_plain_image_folder(source) else []
    description = f"Python ({type(source).__name__})"
    return Source(description, {"": samples}, reader.kinds, reader.classes, roots, reader.notes, problems)


class _Samples(Sequence[Sample]):
    """Samples that are read from the spool on demand, so that memory does not grow with their size."""

    def __init__(self, reader: RowReader, spool: Spool) -> None:
        self._reader, self._spool = reader, spool
        self._good = array("q")  # the rows of the spool that have no fault
        self._root = ""  # the folder that holds every image that has a path
        self.faults: list[tuple[int, str]] = []  # each with its item's position

    def fill(self, source: Any) -> int:
        """Put the source's items into the spool, and return how many it holds."""
        items = tqdm(_items(source), desc="reading", total=_length(source), leave=False, disable=None)
        with contextlib.closing(self._spool), items:
            for position, item in enumerate(items):
                try:
                    if isinstance(item, OSError):
                        raise item
                    row = self._reader.read(position, _as_dict(item, self._reader))
                except (Fault, ValueError, OSError, DamageError) as error:
                    self.faults.append((position, str(error)))
                else:
                    self._store(row)
        return len(self._spool)

    def _store(self, row: Row) -> None:
        if isinstance(row.image, str):
            folder = os.path.dirname(row.image)
            with contextlib.suppress(ValueError):  # Paths on two drives have no common folder.
                self._root = os.path.commonpath([self._root or folder, folder])
        try:
            image = row.image if isinstance(row.image, str) else self._spool.store(row.image)
            self._spool.append(row._replace(image=image))
        except OSError as error:
            raise ShardkitError(
                f"Cannot set the source aside for shuffling: {error.strerror}. Point TMPDIR at a disk "
                "with room for it, or give the images as paths."
            ) from None

    def check(self) -> None:
        """Keep the rows that fit the fields, now that those are known."""
        empty_masks = 0
        for number in range(len(self._spool)):
            row = Row(*self._spool.row(number))
            try:
                masks = self._reader.values(row).get("masks")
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
        values, size = self._reader.values(row), row.geometry.get("size")
        image = row.image if isinstance(row.image, str) else FileRange(*row.image)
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
    if _is_plain_image_folder(source):  # Its files are smaller, and load faster, than their pixels.
        for path, label in source.samples:
            name = Path(os.path.relpath(path, source.root)).as_posix()
            yield {"image": path, "label": label, "filename": name}
    elif isinstance(source, Mapping | bytes) or not (
        isinstance(source, Iterable) or _length(source) is not None
    ):
        raise OptionError(
            f"source must be a path, a torch dataset or an iterable of dicts, not {type(source).__name__}."
        )
    elif isinstance(source, Iterable):
        yield from source
    else:
        for position in range(len(source)):
            try:
                item = source[position]
            except OSError as error:
                item = error
            yield item


def _length(source: Any) -> int | None:
    try:
        return len(source) if hasattr(source, "__getitem__") else None
    except TypeError:
        return None


def _is_plain_image_folder(source: Any) -> bool:
    folder = sys.modules.get("torchvision.datasets.folder")
    return (
        folder is not None
        and type(source) is folder.ImageFolder
        and source.loader is folder.default_loader
        and source.transform is source.target_transform is None
    )


def _is_coco(source: Any) -> bool:
    """Whether this is torchvision's CocoDetection with no transforms, whose boxes are still xywh."""
    coco = sys.modules.get("torchvision.datasets.coco")
    if coco is not None and type(source) is coco.CocoDetection:
        return source.transforms is None
    return hasattr(source, "indices") and _is_coco(getattr(source, "dataset", None))


def _class_names(source: Any, label_key: str) -> list[str] | None:
    """torchvision's `classes`, through a Subset, or the names of a Hugging Face ClassLabel."""
    if getattr(source, "target_transform", None) is not None:
        return None  # The transform may have renumbered the labels.
    features = getattr(source, "features", None)
    names = getattr(features.get(label_key), "names", None) if isinstance(features, Mapping) else None
    names = names or getattr(source, "classes", None)
    if isinstance(names, list | tuple) and names:
        return [name[0] if isinstance(name, tuple) else str(name) for name in names]
    return _class_names(source.dataset, label_key) if hasattr(source, "indices") else None
