"""Finds fields that hold coordinates and cannot follow their image, and refuses a resize that would strand them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from shardkit.errors import OptionError, ShardkitError, some
from shardkit.fields.kinds import Kind
from shardkit.nested import leaves
from shardkit.shards.foreign.keys import IMAGES
from shardkit.sources.files.listing import image_sizes
from shardkit.sources.files.naming import plain_key
from shardkit.sources.files.spool import Spooled
from shardkit.sources.files.text import parse_cell
from shardkit.sources.interpret.boxes import box_keys
from shardkit.sources.interpret.points import POINT_KEYS, point_columns
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import Sample, Source

_NAMED = re.compile(r"(?i)point|landmark|joints|kpts|corner|polygon|segmentation|contour|shapes|box|\brle")
_NUMBERS = (Kind.INT, Kind.FLOAT, Kind.OBJECT_INT, Kind.OBJECT_FLOAT, Kind.VALUE, Kind.OBJECT_VALUE)
_FREE_FORM = (Kind.VALUE, Kind.OBJECT_VALUE, Kind.ARRAY, Kind.TENSOR, Kind.TEXT)
_SAMPLES_TO_SCAN = 500
_AS_KEYPOINTS = "Pass --keypoints to move them. "


def check_coordinates(source: Source, options: SourceOptions) -> None:
    """Giving a field a type says that it is to be stored as it is."""
    samples = [s for own in source.splits.values() for s in own[:: len(own) // _SAMPLES_TO_SCAN + 1]]
    typed = {plain_key(name) for name in options.stated_types}
    for names, fix in _groups(source, samples):
        if not typed.isdisjoint(map(plain_key, names)):
            source.unmoved -= set(names)
            continue
        listed = some(f'"{name}"' for name in names)
        if options.resizes:
            raise OptionError(
                f"Coordinates in {listed} would not follow the resize. {fix}Pass --field {names[0]}:keep to "
                "store them as they are, or leave out --resize."
            )
        note = f"{listed} is stored as it is: coordinates do not follow crops or flips. {fix}"
        source.notes.append(note.removesuffix(". "))


def _groups(source: Source, samples: list[Sample]) -> Iterator[tuple[list[str], str]]:
    """Fields that give coordinates together, each with a way to make them move if there is one."""
    numeric = [name for name, kind in source.fields.items() if kind in _NUMBERS]
    box = (box_keys(tuple(numeric)) or [[]])[0]
    points = [name for pair in point_columns(numeric).values() for name in pair if name not in box]
    for names, fix in ((box, ""), (points, _AS_KEYPOINTS)):
        if _are_pixels([sample.values.get(name) for sample in samples for name in names]):
            yield list(names), fix
    for name in (name for name, kind in source.fields.items() if kind in _FREE_FORM):
        having = [sample for sample in samples if sample.values.get(name) is not None]
        few = [] if name in IMAGES else having[:: len(having) // 8 + 1]  # A tar's `png` may be only a copy.
        if name in source.unmoved or any(_is_map(sample, name) for sample in few):
            source.unmoved.add(name)  # The manifest lists it, so that a loader refuses to crop without it.
            yield [name], f"If it is an image of whole numbers, pass --pair {name}={name} to move it. "
        elif any(_holds_coordinates(name, sample.values[name]) for sample in having):
            yield [name], _AS_KEYPOINTS * (name.lower() in POINT_KEYS)


def _are_pixels(value: Any) -> bool:
    """Fractions of the image's size stay right under a resize."""
    numbers = [leaf for leaf in leaves(value) if type(leaf) in (int, float)]
    return len(numbers) > 1 and any(number > 2 for number in numbers)


def _holds_coordinates(name: str, value: Any) -> bool:
    """Whether there are several numbers under a key that is named for coordinates, at any depth."""
    if _NAMED.search(name):
        value = value.load() if isinstance(value, Spooled) else parse_cell(value)
        value = value.ravel()[:1000].tolist() if isinstance(value, np.ndarray) else value
        return _are_pixels(value) or (isinstance(value, dict) and "counts" in value)
    if isinstance(value, dict):
        names = [str(key) for key in value]
        if (point_columns(names) or box_keys(tuple(names))) and _are_pixels(value):
            return True
        return any(_holds_coordinates(str(key), item) for key, item in value.items())
    return isinstance(value, list) and any(_holds_coordinates(name, item) for item in value[:4])


def _is_map(sample: Sample, name: str) -> bool:
    """Whether a value has an entry for each pixel of the image."""
    value: Any = sample.values.get(name)
    rows = isinstance(value, list) and value and isinstance(value[0], list)
    shape = (len(value), len(value[0])) if rows else tuple(getattr(value, "shape", ()))
    if len(shape) > 1 and max(shape) >= 16:
        with suppress(ShardkitError, OSError):  # The writer reports images that cannot be read.
            return any(size in (shape[:2], shape[-2:]) for size in image_sizes(sample.image))
    return False
