"""Reads a torch or Hugging Face dataset, a webdataset pipeline, or any iterable of dicts or pairs."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from shardkit.errors import DamageError, OptionError, ShardkitError, some
from shardkit.sources.collected import Collected
from shardkit.sources.files.spool import Spool
from shardkit.sources.files.text import Fault
from shardkit.sources.interpret import hugging_face, pipelines
from shardkit.sources.interpret.image_folders import files_of
from shardkit.sources.interpret.multi_label import label_set
from shardkit.sources.interpret.records import interpret
from shardkit.sources.interpret.rows import RowReader
from shardkit.sources.values.arrays import is_image, is_tensor
from shardkit.sources.values.classes import MOST_CLASSES, are_numbers, class_name


def read_python(collected: Collected, source: Any) -> None:
    """Read the source once. Its pixels, arrays and bytes go into a temporary file."""
    pipelines.refuse_endless(source)
    folders, datasets = files_of(source), hugging_face.splits_of(source) or {"": source}
    with contextlib.closing(Spool(collected.scratch)) as spool:
        reader = RowReader(collected, spool)
        for split, dataset in datasets.items():
            _read_split(
                reader, split, folders.rows() if folders else _rows(dataset, reader), _length(dataset)
            )
    if not collected.annotations and not collected.problems:
        raise ShardkitError(
            f"The {type(source).__name__} gave no samples. A generator can be read only once."
        )
    collected.description = f"Python ({type(source).__name__})"
    collected.notes += [f"{count:,} {change}" for change, count in reader.changes.items()]
    if folders:
        collected.roots += folders.roots
    if folders and not folders.agree:
        collected.note("The ImageFolders have different classes, which are joined by name")
    collected.classes = own = folders.classes if folders else _common_classes(datasets, reader)
    options = collected.options
    if own and not any(reader.label_key in a.extra for a in collected.annotations):
        options = options._replace(label_column=None)  # Its labels all say "none".
    usual = "xywh" if _is_coco(source) else "xyxy" if reader.has_corners else None
    collected.options = options._replace(box_format=options.box_format or usual)
    interpret(collected)
    _number_labels(collected, own, reader.names_labels)


def _rows(dataset: Any, reader: RowReader) -> Iterator[Any]:
    if hugging_face.is_dataset(dataset):
        return hugging_face.rows(dataset, reader.collected.options)
    return pipelines.as_rows(_items(dataset), reader, is_pipeline=pipelines.from_webdataset(dataset))


def _read_split(reader: RowReader, split: str, rows: Iterator[Any], length: int | None) -> None:
    with tqdm(rows, desc="reading", total=length, leave=False, disable=None) as items:
        for position, item in enumerate(items):
            where = f"{split} item {position}".lstrip()
            try:
                if isinstance(item, OSError | Fault):
                    raise item
                annotation = reader.read(_as_dict(item, reader), where, position)
            except (Fault, ValueError, OSError, DamageError) as error:
                reader.collected.problem(where, "", str(error))
            else:
                annotation.split = split
                reader.collected.annotations.append(annotation)


def _common_classes(datasets: Mapping[str, Any], reader: RowReader) -> list[str] | None:
    lists = {
        name: names for name, data in datasets.items() if (names := _class_names(data, reader.label_key))
    }
    if len(set(map(tuple, lists.values()))) > 1:
        raise ShardkitError(f"The splits {some(lists)} list different classes. Give them one ClassLabel.")
    if hugging_face.is_dataset(first := next(iter(datasets.values()))):
        reader.collected.notes += hugging_face.unused_classes(first, reader.label_key)
    return next(iter(lists.values()), None)


def _number_labels(collected: Collected, own: list[str] | None, are_text: bool) -> None:
    """A dataset's whole numbers are places in its class list, so they keep their values whatever the gaps."""
    names = (
        name for a in collected.good() for name in (a.label, *(a.labels or ()), *label_set(collected, a))
    )
    labels, listed = set(filter(None, names)), own or collected.options.classes
    if labels and not are_text and are_numbers(labels) and (own or not collected.classes):
        if not listed and min(numbers := list(map(int, labels))) >= 0 and max(numbers) < MOST_CLASSES:
            listed = list(map(str, range(max(numbers) + 1)))
        if listed:
            collected.classes, collected.numbers = listed, {str(at): at for at in range(len(listed))}
    elif own and labels != {"object"}:
        collected.numbers = {class_name(name): at for at, name in enumerate(own)}
    elif own:
        collected.classes = None
    collected.names_masks = bool(own) and not any(annotation.label for annotation in collected.good())


def _as_dict(item: Any, reader: RowReader) -> dict[Any, Any]:
    """Torch datasets give (image, target), where the target is a class, a mask or a dict."""
    if isinstance(item, Mapping):
        return dict(item)
    image_key = reader.collected.options.image_column or "image"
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
    if "target" in reader.collected.options.paired.values():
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
