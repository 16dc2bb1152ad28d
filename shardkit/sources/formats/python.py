"""A torch dataset, or any iterable of dicts or of (image, target) pairs."""

import contextlib
import functools
import os
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from shardkit.errors import DamageError, OptionError, ShardkitError
from shardkit.fields.kinds import Kind
from shardkit.options import one_of
from shardkit.sources.files.spool import Row, Spool, as_dict, given, unpack_mask
from shardkit.sources.interpret.boxes import BOX_FORMATS
from shardkit.sources.interpret.rows import nested_masks
from shardkit.sources.sample import Problem, Sample, Source
from shardkit.sources.values.python_fields import Field, ValuesSeen, decide_classes, decide_fields

_GEOMETRY = {"boxes": Kind.BOXES, "masks": Kind.OBJECT_MASKS, "mask": Kind.MASK}


@dataclass
class _Seen:
    columns: dict[str, ValuesSeen] = field(default_factory=lambda: defaultdict(ValuesSeen))
    geometry: set[str] = field(default_factory=set)
    filled: set[str] = field(default_factory=set)  # keys that held more than nothing or an empty list
    with_objects: int = 0
    root: str | None = None  # the folder that holds every image that has a path
    problems: list[tuple[int, str]] = field(default_factory=list)

    def add(self, row: Row, class_keys: tuple[str, str]) -> None:
        objects = len(row.geometry.get("boxes", ()))
        self.with_objects += bool(objects)
        self.geometry.update(row.geometry)
        for key, value in row.values.items():
            self.columns[key].see(value, objects, is_class=key in class_keys)
            if value is not None and not (isinstance(value, list) and not value):
                self.filled.add(key)
        if isinstance(row.image, bytes):
            folder = os.path.dirname(os.fsdecode(row.image))
            with contextlib.suppress(ValueError):  # Another drive.
                self.root = os.path.commonpath([self.root or folder, folder])


class _Samples(Sequence[Sample]):
    """Read from the spool on demand, so that memory does not grow with the rows' size."""

    def __init__(
        self, spool: Spool, fields: list[Field], seen: _Seen, numbers: Mapping[int | str, int]
    ) -> None:
        self._spool, self._fields, self._numbers = spool, fields, numbers
        self._geometry, self._root = seen.geometry, seen.root
        self._good = array("q")
        for number in range(len(spool)):
            row = spool.row(number)
            try:
                self._sample(row)
                self._good.append(number)
            except ValueError as error:
                seen.problems.append((row.position, str(error)))

    def __len__(self) -> int:
        return len(self._good)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[i] for i in range(*place.indices(len(self)))]
        return self._sample(self._spool.row(self._good[place]))

    def _sample(self, row: Row) -> Sample:
        for name in self._geometry.intersection(_GEOMETRY, row.values):
            if (value := row.values[name]) is not None and not (isinstance(value, Sized) and not len(value)):
                raise ValueError(f"its {name!r} is {value!r:.60}, and unlike that of other items. Fix it")
        boxes = row.geometry.get("boxes", [])
        values = {f.name: f.value(row.values.get(f.key), len(boxes), self._numbers) for f in self._fields}
        if "boxes" in self._geometry:
            values["boxes"] = boxes
        if (
            "masks" in self._geometry
            and self._spool.nested
            and not isinstance(row.geometry.get("masks"), list)
        ):
            values["masks"] = nested_masks(row.geometry.get("masks"), len(boxes))
        elif "masks" in self._geometry:
            masks = row.geometry.get("masks", [])
            if len(masks) != len(boxes):
                raise ValueError(f"it has {len(boxes)} boxes and {len(masks)} masks. Give one for each box")
            values["masks"] = functools.partial(given, masks)
        if "mask" in self._geometry:
            mask = row.geometry.get("mask")
            values["mask"] = mask and functools.partial(unpack_mask, *mask)
        image = self._spool.image(row)
        filename = values.pop("filename", None)
        if filename is None and isinstance(image, str):
            filename = image.removeprefix(self._root or "").replace(os.sep, "/").lstrip("/")
        size = row.geometry.get("size")
        return Sample(filename or str(row.position), image, values, size and tuple(size))


def read_python(
    source: Any,
    *,
    spool: Path,
    classes: list[str] | None = None,
    box_format: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    field_types: Mapping[str, str] | None = None,
) -> Source:
    """Read the source once, into `spool`. `classes` names numbered labels where the source does not."""
    if box_format is not None:
        one_of("box_format", box_format, BOX_FORMATS)
    label_key = label_column or "label"
    box_format = box_format or ("xywh" if _is_coco(source) else None)
    rows, seen = Spool(spool, box_format, image_column, field_types or ()), _Seen()
    _fill(rows, seen, source, image_column, label_key)
    if not len(rows) and not seen.problems:
        raise ShardkitError(
            f"The {type(source).__name__} gave no samples. A generator can be read only once."
        )
    geometry = [name for name in _GEOMETRY if name in seen.geometry]
    taken = {*geometry, *(rows.nested - seen.filled)}
    columns = {key: column for key, column in seen.columns.items() if key not in taken}
    with_objects = seen.with_objects if "boxes" in geometry else -1
    fields = (
        decide_fields(columns, len(rows), with_objects, label_key, field_types or {}) if len(rows) else []
    )
    if label_column and len(rows) and not any(f.kind is Kind.CLASS for f in fields):
        raise OptionError(
            f"label_column={label_column!r} names no key that holds class names or whole numbers. "
            f"The keys are {', '.join(columns) or 'none but the image'}."
        )
    labelled = [f.key for f in fields if f.kind in (Kind.CLASS, Kind.OBJECT_CLASS)]
    names, numbers = decide_classes(
        {value for key in labelled for value in columns[key].class_values},
        (_class_names(source, label_key) or classes) if labelled else None,
    )
    samples = _Samples(rows, fields, seen, numbers)
    kinds = {"image": Kind.IMAGE, "filename": Kind.TEXT}
    kinds |= {name: _GEOMETRY[name] for name in geometry}
    kinds |= {f.name: f.kind for f in fields}
    notes = [f"{count:,} {change}" for change, count in rows.changes.items()]
    notes += [
        f"The key {f.key!r} is stored as {f.name!r}, because {f.key!r} means something else in a batch."
        for f in fields
        if f.name not in (f.key, "label")
    ]
    problems = [Problem(f"item {position}", cause) for position, cause in sorted(seen.problems)]
    roots = [Path(source.root)] if _is_plain_image_folder(source) else []
    return Source(f"Python ({type(source).__name__})", {"": samples}, kinds, names, roots, notes, problems)


def _fill(rows: Spool, seen: _Seen, source: Any, image_key: str | None, label_key: str) -> None:
    items = tqdm(_items(source), desc="reading", total=_length(source), leave=False, disable=None)
    with contextlib.closing(rows), items:
        for position, item in enumerate(items):
            try:
                if isinstance(item, OSError):
                    raise item
                row, image = rows.digest(position, as_dict(item, image_key, label_key))
            except (ValueError, OSError, DamageError) as error:
                seen.problems.append((position, str(error)))
                continue
            try:
                rows.append(row, image)
            except OSError as error:
                raise ShardkitError(
                    f"Cannot set the source aside for shuffling: {error.strerror}. Point TMPDIR at a disk "
                    "with room for it, or give the images as paths."
                ) from None
            seen.add(row, (label_key, "labels"))


def _items(source: Any) -> Iterator[Any]:
    """An image that a dataset fails to open comes as its error, since the others can still be read."""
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
    """torchvision's CocoDetection, with its targets as the file has them."""
    coco = sys.modules.get("torchvision.datasets.coco")
    if coco is not None and type(source) is coco.CocoDetection:
        return source.transforms is None
    return hasattr(source, "indices") and _is_coco(getattr(source, "dataset", None))


def _class_names(source: Any, label_key: str) -> list[str] | None:
    """torchvision's `classes`, through a Subset, or the names of a Hugging Face ClassLabel."""
    if getattr(source, "target_transform", None) is not None:
        return None  # Its numbers may no longer be places in the list.
    features = getattr(source, "features", None)
    names = getattr(features.get(label_key), "names", None) if isinstance(features, Mapping) else None
    names = names or getattr(source, "classes", None)
    if isinstance(names, list | tuple) and names:
        return [name[0] if isinstance(name, tuple) else str(name) for name in names]
    return _class_names(source.dataset, label_key) if hasattr(source, "indices") else None
