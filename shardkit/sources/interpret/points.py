"""Gives each object the keypoints that a source names one by one, in one order for all."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from shardkit.fields.legend import flip_by_names
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.text import Fault, shown
from shardkit.sources.interpret.boxes import box_keys
from shardkit.sources.interpret.keys import pick
from shardkit.sources.values.columns import read_number

_NO_POINT = (0.0, 0.0, 0.0)
_UNNAMED = "object"  # the class of points that lie in no shape
_GROUP_THEM = "Give each object a group_id, or pass --field other_shapes:keep to store points as they are."
POINT_KEYS = ("keypoints", "landmarks", "joints", "points", "kpts", "corners")
_AXIS = re.compile(r"(?i:(?:^|(?<=[\W_\d]))[xy](?=$|[\W_\d]))|(?<=[a-z])[XY]$")


class Point(NamedTuple):
    """One that was drawn by itself, as in LabelMe."""

    name: str
    group: Any
    x: float
    y: float


def name_keypoints(collected: Collected, names: Iterable[str]) -> tuple[str, ...]:
    collected.keypoint_names = tuple(names)
    collected.flip = flip_by_names(collected.keypoint_names)
    return collected.keypoint_names


def point_columns(keys: Collection[str]) -> dict[str, tuple[str, str]]:
    """The keys such as nose_x and nose_y, or x1 and y1, by the name of the point that they give."""
    axes: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        if match := _AXIS.search(key):
            name = (key[: match.start()] + key[match.end() :].lstrip("_-. ")).strip("_-. ")
            axes[name or "point"][match[0].lower()] = key
    return {name: (own["x"], own["y"]) for name, own in axes.items() if len(own) == 2}


def take_landmarks(collected: Collected, keys: list[str]) -> list[str]:
    """Make "keypoints" of columns of x and y, or of a key such as "landmarks". Returns the keys that are left."""
    free = [key for key in keys if key not in collected.options.stated_types]
    other, box = pick(free, POINT_KEYS), box_keys(tuple(free))
    columns = {} if other else point_columns([key for key in free if not box or key not in box[0]])
    taken = {other} if other else set(chain(*columns.values()))
    for annotation in collected.good():
        row = annotation.extra
        if other in row:
            row["keypoints"] = row.pop(other)
        elif not taken.isdisjoint(row):
            with collected.checking(annotation):
                row["keypoints"] = [
                    [_coordinate(row.pop(key, None), collected.notation.decimal) for key in pair]
                    for pair in columns.values()
                ]
    name_keypoints(collected, columns)
    return [*(key for key in keys if key not in taken), "keypoints"] if taken else keys


def _coordinate(cell: Any, decimal: str) -> float:
    if not isinstance(number := read_number(cell, decimal), int | float | None):
        raise Fault(f"the coordinate {shown(cell)} is not a number. Fix it.")
    return math.nan if number is None else number


def merge_skeletons(collected: Collected, by_class: dict[str, list[str]]) -> None:
    """Where classes have different keypoints, each object gets those of all, with the others' hidden."""
    lists = list(dict.fromkeys(tuple(names) for names in by_class.values() if names))
    if len(lists) < 2:
        name_keypoints(collected, lists[0] if lists else ())
        return
    names = name_keypoints(collected, dict.fromkeys(name for own in lists for name in own))
    for annotation in collected.good():
        with collected.checking(annotation):
            entries = (annotation.per_object or {}).get("keypoints", [])
            for at, (label, entry) in enumerate(zip(annotation.labels or (), entries)):
                own = by_class.get(label, [])
                if entry and (not isinstance(entry, list) or len(entry) != 3 * len(set(own))):
                    raise Fault(f"a {label} does not have its category's {len(own)} keypoints. Fix it.")
                triples = {name: entry[3 * i : 3 * i + 3] for i, name in enumerate(own) if entry}
                entries[at] = [number for name in names for number in triples.get(name, _NO_POINT)]


def attach_points(collected: Collected, drawn: Sequence[tuple[Annotation, list[Point]]]) -> None:
    """A point belongs to the shape of its group or, if it has no group, to the one shape that it lies in."""
    given = collected.options.keypoints
    found = sorted({point.name for _, points in drawn for point in points}, key=_in_counting_order)
    names = name_keypoints(collected, found if isinstance(given, bool) else given)
    # Points that mark things of their own, as in counting: they repeat or stand beside shapes, and lie in none.
    loose = [(a.boxes or [], [p for p in points if p.group is None]) for a, points in drawn]
    dots = {
        name for boxes, own in loose for name, n in Counter(p.name for p in own).items() if boxes or n > 1
    }
    dots -= {p.name for _, points in drawn for p in points if p.group is not None}
    dots -= {p.name for boxes, own in loose for p in own if any(_holds(box, p) for box in boxes)}
    for annotation, points in drawn:
        with collected.checking(annotation):
            _attach(annotation, points, names, dots)


def _attach(annotation: Annotation, points: list[Point], names: tuple[str, ...], dots: set[str]) -> None:
    boxes, columns = annotation.boxes or [], annotation.per_object or {}
    groups = [None if group is None else str(group) for group in columns["group_id"]]
    objects: dict[Any, dict[str, Point]] = {at: {} for at in range(len(boxes))}
    for point in points:
        group = None if point.group is None else str(point.group)
        if point.name not in names:
            raise Fault(f"the point {shown(point.name)} is not among the names in keypoints=. Add it there.")
        if group is None and point.name in dots:
            objects[point] = {point.name: point}
            continue
        owners = [at for at, own in enumerate(groups) if own == group or group is None]
        if len(owners) > 1:
            owners = [at for at in owners if _holds(boxes[at], point)]
        if len(owners) != 1 and boxes and (group is None or group in groups):
            raise Fault(f"the point {shown(point.name)} lies in {len(owners)} of its shapes. {_GROUP_THEM}")
        if objects.setdefault(owners[0] if owners else group, {}).setdefault(point.name, point) is not point:
            raise Fault(f"one object has two points called {shown(point.name)}. {_GROUP_THEM}")
    for owner, own in list(objects.items())[len(boxes) :]:
        xs, ys = [point.x for point in own.values()], [point.y for point in own.values()]
        boxes.append([min(xs), min(ys), max(xs) + 1, max(ys) + 1])
        annotation.labels = [*(annotation.labels or ()), owner.name if isinstance(owner, Point) else _UNNAMED]
        annotation.shapes = [*(annotation.shapes or ()), ()]
        for key, column in columns.items():
            column.append(next(iter(own.values())).group if key == "group_id" else None)
    columns["keypoints"] = [
        [[own[name].x, own[name].y, 2.0] if name in own else list(_NO_POINT) for name in names]
        for own in objects.values()
    ]
    annotation.boxes, annotation.per_object = boxes, columns


def _holds(box: list[float], point: Point) -> bool:
    return box[0] <= point.x <= box[2] and box[1] <= point.y <= box[3]


def _in_counting_order(name: str) -> list[Any]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]{1,9})", name))]
