"""Turns the field "keypoints", however a source lists it, into (K, J, 3) arrays that move with the image."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import OptionError, counted, some
from shardkit.fields.kinds import Kind
from shardkit.fields.legend import flip_by_names
from shardkit.nested import leaves
from shardkit.sources.files.text import Fault, parse_cell
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import Sample, Source

_VISIBLE = 2  # COCO's flag for a point that can be seen; 1 is one that is covered
_LARGEST_FRACTION = 2  # A point may lie outside its image.
_MAY_BE_POINTS = (Kind.VALUE, Kind.OBJECT_VALUE, Kind.TEXT)
_OR_KEEP = "or pass --field keypoints:keep to store them as they are"
_FORMS = f"Give each object its points as (J, 3) of x, y and visibility, or as (J, 2), {_OR_KEEP}"


def with_keypoints(source: Source, options: SourceOptions) -> Source:
    wanted, kind, has_boxes = options.keypoints, source.fields.get("keypoints"), "boxes" in source.fields
    names, flip = source.keypoint_names, source.flip
    if kind is Kind.KEYPOINTS and (isinstance(wanted, bool) or tuple(wanted) == names):
        return source
    may_be_points = kind in _MAY_BE_POINTS and "keypoints" not in options.stated_types
    if not wanted and (not may_be_points or _are_none(source)):
        return replace(source, keypoint_names=(), flip=None)
    if kind is None:
        raise OptionError(
            f'--keypoints: {source.description} has no "keypoints". Its fields are {some(source.fields, 20)}.'
        )
    if not isinstance(wanted, bool):
        names, flip = tuple(wanted), flip if len(wanted) == len(names) and flip else flip_by_names(wanted)
    names = names or tuple(map(str, range(_count(source))))
    source.keypoint_names, source.flip, largest = names, (0,) if len(names) == 1 else flip, 0.0

    def objects(sample: Sample) -> dict[str, Any]:
        nonlocal largest
        points = _points(sample, len(names), has_boxes)
        largest = max(largest, 0 if sample.relative_boxes else points[..., :2].max(initial=0))
        return {"keypoints": points} if has_boxes else _boxed(points)

    for split in source.splits:
        if (absent := source.absent.setdefault(split, set())) & {"boxes", "keypoints"}:
            absent |= {"keypoints"} if has_boxes else {"keypoints", "boxes"}
        else:
            source.change_values(split, objects)
    if 0 < largest <= 1:
        raise OptionError(
            f"The keypoints lie between 0 and 1. Multiply them by the image's size, {_OR_KEEP}."
        )
    source.fields |= {"boxes": Kind.BOXES, "keypoints": Kind.KEYPOINTS}
    source.notes.append(f"{counted(len(names), 'keypoint')} an object: {some(names, 6)}")
    if not has_boxes:
        source.notes.append("The source has no boxes, so each object got one around its keypoints")
    if source.flip is None:
        source.notes.append(
            "Nothing says which keypoints are left and right, so a flip swaps none. If some are, give them names "
            "such as left_eye and right_eye, or put flip_idx in YOLO's data.yaml"
        )
    return source


def _are_none(source: Source) -> bool:
    """Some tools give every object an empty list."""
    values = (sample.values.get("keypoints") for samples in source.splits.values() for sample in samples)
    return not any(isinstance(leaf, int | float) for value in values for leaf in leaves(_parsed(value)))


def _parsed(value: Any) -> Any:
    """A table's cell may spell the points of an image, or those of each box."""
    return list(map(parse_cell, value)) if isinstance(value, list) else parse_cell(value)


def _count(source: Source) -> int:
    """The points of an object, by the first that has some."""
    for entry in _all_entries(source):
        if entry.ndim == 2 and entry.shape[1] in (2, 3):
            return len(entry)
        if entry.ndim == 1 and len(entry) % 3 == 0 and np.isin(entry[2::3], (0, 1, 2)).all():
            return len(entry) // 3
        raise OptionError(
            f"An object's keypoints are {entry.size} numbers, and nothing says how many make a point. {_FORMS}."
        )
    raise OptionError(f"No object of {source.description} has keypoints that can be read. {_FORMS}.")


def _all_entries(source: Source) -> Iterator[NDArray[np.float64]]:
    for samples in source.splits.values():
        for sample in samples:
            try:
                yield from (entry for entry in _entries(sample, "boxes" in source.fields) if entry.size)
            except Fault:  # It is reported when the points are read.
                continue


def _entries(sample: Sample, has_boxes: bool) -> list[NDArray[np.float64]]:
    """Each object's numbers. An image with one object may list that one's points alone."""
    value = _parsed(sample.values.get("keypoints"))
    objects = len(sample.values.get("boxes") or ())
    try:
        if value is None or not len(value):
            return [np.empty(0)] * objects
        entries = [np.array(() if entry is None else entry, np.float64) for entry in value]
    except (ValueError, TypeError, OverflowError):
        raise Fault(f"its keypoints are not lists of numbers. {_FORMS}") from None
    alone = entries[0].shape in ((), (2,), (3,)) and (len(entries) != objects or not has_boxes)
    if alone and objects <= 1 and len({entry.shape for entry in entries}) == 1:
        entries = [np.array(entries)]
    if has_boxes and len(entries) != objects:
        raise Fault(
            f"it has {counted(objects, 'box')} and keypoints for {len(entries)}. Give some for each box"
        )
    return entries


def _points(sample: Sample, count: int, has_boxes: bool) -> NDArray[np.float64]:
    entries = _entries(sample, has_boxes)
    points = np.zeros((len(entries), count, 3))
    for own, entry in zip(points, entries):
        if entry.shape in ((count, 3), (3 * count,)):
            own[:] = entry.reshape(count, 3)
        elif entry.shape in ((count, 2), (2 * count,)):
            own[:, :2] = entry.reshape(count, 2)
            own[:, 2] = _VISIBLE * own[:, :2].any(1)  # Without a flag, (0, 0) marks a missing point.
        elif entry.size:
            raise Fault(
                f"an object's keypoints have the shape {entry.shape}, and others have {count}. {_FORMS}"
            )
    points[~np.isfinite(points).all(2) | (points[..., 2] <= 0)] = 0
    if sample.relative_boxes and points[..., :2].max(initial=0) > _LARGEST_FRACTION:
        raise Fault("its boxes are fractions of the image, and its keypoints are not. Give both in one unit")
    return points


def _boxed(points: NDArray[np.float64]) -> dict[str, Any]:
    """The objects that have a point, each in a box of the pixels that its points lie on."""
    points = points[points[..., 2].any(1)]
    seen = (own[own[:, 2] > 0, :2] for own in points)
    return {"keypoints": points, "boxes": [[*xy.min(0).tolist(), *(xy.max(0) + 1).tolist()] for xy in seen]}
