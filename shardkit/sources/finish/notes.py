"""Notes on what a source of any format holds that its user may not expect."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardkit.errors import some
from shardkit.fields.kinds import Kind
from shardkit.sources.files.naming import family, folders_of, split_of_folder
from shardkit.sources.sample import Source

COORDINATES = re.compile(
    r"(?i)point|landmark|joints|polygon|segmentation|contour|shapes|encodedpixels|\brle|box|^x_?min$"
)
_LOOSE = (Kind.VALUE, Kind.OBJECT_VALUE, Kind.ARRAY, Kind.TENSOR)
_SAMPLES_TO_SCAN = 500
_SMALLEST_IMAGE = 16


def unmoved(name: str) -> str:
    return f'"{name}" is stored as it is: coordinates in it do not follow --resize, crops or flips'


def cautions(source: Source) -> list[str]:
    """Those that the source's notes lack."""
    return [note for note in (*_unmoved_fields(source), *_merged_splits(source)) if note not in source.notes]


def floats_merge(values: list[float]) -> bool:
    """Whether float32 makes different numbers one, beyond the chance meetings in a long column."""
    exact = np.unique(np.array(values, np.float64))
    exact = exact[np.abs(exact) < 3.4e38]
    rounded = exact.astype(np.float32)
    gaps = np.diff(exact)[rounded[1:] == rounded[:-1]]
    return bool(10 * len(gaps) > len(exact) or (gaps >= 0.01).any())


def _unmoved_fields(source: Source) -> Iterator[str]:
    loose = [name for name, kind in source.fields.items() if kind in _LOOSE]
    found = {name for name in loose if COORDINATES.search(name)}
    for samples in source.splits.values() if len(found) < len(loose) else ():
        for at in range(0, len(samples), len(samples) // _SAMPLES_TO_SCAN + 1):
            values = samples[at].values
            found.update([name for name in loose if name not in found and _is_placed(values.get(name))])
    return (unmoved(name) for name in loose if name in found)


def _is_placed(value: Any) -> bool:
    """Whether a value has a key that suggests coordinates, or a grid that could be an image."""
    if isinstance(value, np.ndarray):
        return sum(side >= _SMALLEST_IMAGE for side in value.shape) >= 2
    if isinstance(value, dict):
        return {"x", "y"} <= value.keys() or any(
            (isinstance(key, str) and COORDINATES.search(key)) or _is_placed(item)
            for key, item in value.items()
        )
    if not isinstance(value, list) or not value:
        return False
    grid = isinstance(value[0], list) and min(len(value), len(value[0])) >= _SMALLEST_IMAGE
    return grid or any(map(_is_placed, value[:4]))


def _merged_splits(source: Source) -> Iterator[str]:
    for split, samples in source.splits.items():
        if isinstance(samples, list) and family(split) in ("", "train"):
            folders = folders_of(sample.filename for sample in samples)
            held = {name for name in map(split_of_folder, folders) if name}
            if len(set(map(family, held))) > 1:
                yield (
                    f"Folders named {some(sorted(held))} are written together, not as splits. To keep them "
                    "apart, move them to the top of the source, as in train/CLASS/"
                )
