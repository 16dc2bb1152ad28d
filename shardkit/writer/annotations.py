"""Boxes, masks and keypoints, moved onto the stored image."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DamageError, ShardkitError, counted
from shardkit.fields.keypoints import hide_outside, settled, turn_keypoints
from shardkit.fields.kinds import NO_CLASS, Kind
from shardkit.fields.legend import Flip
from shardkit.fields.move import Frame, clip_boxes, fit_ids, turn_boxes
from shardkit.fields.rle import from_runs, to_runs
from shardkit.sources.sample import Sample
from shardkit.sources.values.shapes import ShapeMask, size_of

BOTH = "both"  # Some of a source's images were annotated as stored, and others upright.
ASSUMED_UPRIGHT = "assumed_upright"  # an event
_ROUNDING = 1e-3  # of a pixel: a box that overshoots by less is clipped without a word


def draw_masks(sample: Sample, frame: Frame) -> tuple[dict[str, Any], str | None]:
    """The sample's values with its masks drawn, and the frame that its sizes show: "stored", "upright", or
    None if they fit both. Raises `ShardkitError` with the cause alone."""
    held = (frame.height, frame.width)
    stated = sample.stated_size if _has_geometry(sample) else None
    if stated is not None and tuple(stated) not in (frame.upright, held):
        raise DamageError(
            f"its annotations are for an image {stated[1]} wide and {stated[0]} high, and it is "
            f"{frame.upright[1]} wide and {frame.upright[0]} high. Use the image that was annotated, or "
            "export the annotations again"
        )
    if held == frame.upright:
        return _drawn(sample, held), None
    if stated is not None:
        return _drawn(sample, stated), "stored" if tuple(stated) == held else "upright"
    try:  # A mask's own size is a stated size too.
        as_stored = _drawn(sample, held)
    except ShardkitError:
        return _drawn(sample, frame.upright), "upright"
    try:
        return _drawn(sample, frame.upright), None
    except ShardkitError:
        return as_stored, "stored"


def note_on_frames(assumed: int) -> list[str]:
    note = (
        f"{counted(assumed, 'image')} that EXIF turns or mirrors, with nothing to show which way up they were "
        "annotated, taken as upright: if the tool ignored EXIF, pass --annotated-on stored"
    )
    return [note] if assumed else []


def fit_annotations(
    sample: Sample,
    fields: Mapping[str, Kind],
    frame: Frame,
    size: tuple[int, int],
    events: Counter[str],
    annotated_on: str | None,
    flip: Flip = None,
) -> dict[str, Any]:
    """The sample's values for a record whose image is upright and has this size."""
    values, shown = draw_masks(sample, frame)
    if shown is None and frame.orientation != 1 and _has_geometry(sample):
        if annotated_on == BOTH:
            raise DamageError(
                "EXIF turns or mirrors it, and some of the other images were annotated before their turn and "
                "some after it. Pass --annotated-on stored or --annotated-on upright"
            )
        events[ASSUMED_UPRIGHT] += annotated_on is None
        if (shown := annotated_on) == "stored":
            values = _drawn(sample, (frame.height, frame.width))
    sideways = shown == "stored"
    drawn_on = (frame.height, frame.width) if sideways else frame.upright
    orientation = frame.orientation if sideways else 1
    if sideways:
        events["turned_annotations"] += 1
    if "boxes" in fields:
        boxes = np.array(values.get("boxes") or (), np.float64).reshape(-1, 4)
        if not len(boxes):
            events["no_objects"] += 1
        if sample.relative_boxes:
            boxes *= drawn_on[::-1] * 2
        if sideways:
            boxes = turn_boxes(boxes, frame)
        if has_points := fields.get("keypoints") is Kind.KEYPOINTS:
            points = _fitted_points(sample, drawn_on, events)
            points = turn_keypoints(points, orientation, frame.upright, flip)
            points[..., :2] *= np.divide(size, frame.upright)[::-1]
            values["keypoints"] = list(points)
        values.update(_clipped(boxes, values, fields, frame.upright, size, events))
        if has_points:
            values["keypoints"] = np.array(values["keypoints"], "<f4").reshape(-1, *points.shape[1:])
    if "masks" in fields and (sideways or size != drawn_on):
        values["masks"] = [
            to_runs(fit_ids(from_runs(runs, *drawn_on), orientation, size)) for runs in values["masks"]
        ]
    if "mask" in fields:
        if values.get("mask") is None:
            events["no_mask"] += 1
            values["mask"] = np.full(size, NO_CLASS, np.uint8)
        else:
            drawing = sample.values["mask"]
            outlined = isinstance(drawing, ShapeMask) and any(drawing.shape) and not size_of([drawing.shape])
            if outlined and not values["mask"].any():
                events["outside_masks"] += 1
            values["mask"] = fit_ids(values["mask"], orientation, size)
    return values


def _fitted_points(sample: Sample, size: tuple[int, int], events: Counter[str]) -> NDArray[np.float64]:
    """In pixels of an image of this size, with those outside it hidden. One on its far edge is inside."""
    points, sides = np.array(sample.values["keypoints"], np.float64), np.array(size[::-1])
    xy = points[..., :2]
    xy *= sides if sample.relative_boxes else 1
    xy[:] = np.where(np.abs(xy - sides) < _ROUNDING, sides - 1, xy)
    seen = np.count_nonzero(points[..., 2])
    hide_outside(points, *size)
    events["hidden_keypoints"] += int(seen - np.count_nonzero(points[..., 2]))
    return settled(points, None)


def _has_geometry(sample: Sample) -> bool:
    """Whether anything in the sample is measured in pixels, or would be misplaced by a turn."""
    return bool(sample.values.get("boxes")) or sample.values.get("mask") is not None


def _drawn(sample: Sample, size: tuple[int, int]) -> dict[str, Any]:
    values = dict(sample.values)
    for name in ("mask", "masks"):
        if callable(values.get(name)):
            values[name] = values[name](*size)
    if values.get("mask") is not None and values["mask"].shape != tuple(size):
        found = "x".join(map(str, values["mask"].shape))
        raise DamageError(f"its mask is {found} and the image is {size[0]}x{size[1]}. Give them one size")
    if any(sum(runs) != size[0] * size[1] for runs in values.get("masks") or ()):
        raise DamageError(f"an instance mask does not fill the {size[0]}x{size[1]} image. Give them one size")
    return values


def _clipped(
    boxes: NDArray[np.float64],
    values: Mapping[str, Any],
    fields: Mapping[str, Kind],
    upright: tuple[int, int],
    size: tuple[int, int],
    events: Counter[str],
) -> dict[str, Any]:
    """The per-object fields, without the objects whose boxes have no area inside the image."""
    if not np.isfinite(boxes).all():
        raise DamageError("one of its boxes is not four finite numbers. Fix or remove the box")
    inside = clip_boxes(boxes, *upright)
    cut = (np.abs(inside - boxes) > _ROUNDING).any(axis=1)
    if size != upright:
        inside = inside * (size[::-1] * 2) / (upright[::-1] * 2)
    kept = (inside[:, 2] > inside[:, 0]) & (inside[:, 3] > inside[:, 1])
    events["clipped_boxes"] += int((cut & kept).sum())
    events["dropped_boxes"] += int((~kept).sum())
    objects = {name: values.get(name) or [] for name, kind in fields.items() if kind.per_object}
    objects["boxes"] = inside.tolist()
    for name, column in objects.items():
        if len(column) != len(boxes):
            raise DamageError(f"it has {len(boxes)} boxes and {len(column)} {name}. Give one for each box")
    return {name: [x for x, keep in zip(column, kept.tolist()) if keep] for name, column in objects.items()}
