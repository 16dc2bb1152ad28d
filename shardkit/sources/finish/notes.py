"""Notes for the summary, on things in a source of any format that its user may not expect."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardkit.errors import some
from shardkit.fields.kinds import Kind
from shardkit.sources.files.naming import family, folders_of, split_of_folder
from shardkit.sources.sample import Source
from shardkit.sources.values.columns import Column, is_id_name, to_number

_COORDINATES = re.compile(
    r"(?i)point|landmark|joints|polygon|segmentation|contour|shapes|encodedpixels|\brle|box|^x_?min$"
)
_FREE_FORM = (Kind.VALUE, Kind.OBJECT_VALUE, Kind.ARRAY, Kind.TENSOR)
_SAMPLES_TO_SCAN = 500
_SMALLEST_IMAGE = 16


def general_notes(source: Source) -> list[str]:
    return [*_unmoved_fields(source), *_merged_splits(source)]


def note_on_numbers(key: str, column: Column, text_is_meant: bool) -> Iterator[str]:
    if column.kind is Kind.FLOAT and not column.faults and _floats_merge(column.values):
        yield (
            f'"{key}" loads as float32, which cannot tell some of its numbers apart; to keep every digit, '
            f"pass --field {key}:text"
        )
    may_be_numbers = column.kind is Kind.TEXT and not text_is_meant and not is_id_name(key)
    if may_be_numbers and all(text and to_number(text) is not None for text in column.values):
        yield f'"{key}" holds numbers as text; to load numbers, pass --field {key}:float'


def _floats_merge(values: list[float]) -> bool:
    """Whether float32 would make distinct numbers equal, more often than chance does in a long column."""
    exact = np.unique(np.array(values, np.float64))
    exact = exact[np.abs(exact) < 3.4e38]
    rounded = exact.astype(np.float32)
    gaps = np.diff(exact)[rounded[1:] == rounded[:-1]]
    return bool(10 * len(gaps) > len(exact) or (gaps >= 0.01).any())


def _unmoved_fields(source: Source) -> Iterator[str]:
    """Name the fields that seem to hold coordinates, by their names or by a sample of their values."""
    for name, kind in source.fields.items():
        named = kind in (*_FREE_FORM, Kind.TEXT) and _COORDINATES.search(name)
        if named or (kind in _FREE_FORM and any(map(_holds_coordinates, _some_values(source, name)))):
            fix = ". Pass --keypoints to move them" * (name == "keypoints")
            yield f'"{name}" is stored as it is: coordinates in it do not follow --resize, crops or flips{fix}'


def _some_values(source: Source, name: str) -> Iterator[Any]:
    for samples in source.splits.values():
        for at in range(0, len(samples), len(samples) // _SAMPLES_TO_SCAN + 1):
            yield samples[at].values.get(name)


def _holds_coordinates(value: Any) -> bool:
    """Whether a value has a key that suggests coordinates, or a grid that could be an image."""
    if isinstance(value, np.ndarray):
        return sum(side >= _SMALLEST_IMAGE for side in value.shape) >= 2
    if isinstance(value, dict):
        return {"x", "y"} <= value.keys() or any(
            (isinstance(key, str) and _COORDINATES.search(key)) or _holds_coordinates(item)
            for key, item in value.items()
        )
    if not isinstance(value, list) or not value:
        return False
    grid = isinstance(value[0], list) and min(len(value), len(value[0])) >= _SMALLEST_IMAGE
    return grid or any(map(_holds_coordinates, value[:4]))


def _merged_splits(source: Source) -> Iterator[str]:
    """Warn where one split holds folders of several, as from cat/train/ and cat/test/."""
    for split, samples in source.splits.items():
        if isinstance(samples, list) and family(split) in ("", "train"):
            folders = folders_of(sample.filename for sample in samples)
            held = {name for name in map(split_of_folder, folders) if name}
            if len(set(map(family, held))) > 1:
                yield (
                    f"Folders named {some(sorted(held))} are written together, not as splits. To keep them "
                    "apart, move them to the top of the source, as in train/CLASS/"
                )
