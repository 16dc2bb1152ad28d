"""Reads LabelMe: a JSON file of shapes and flags for each image."""

import base64
import io
import math
import zlib
from array import array
from typing import Any

import numpy as np

from shardkit.errors import counted
from shardkit.sources.collected import Annotation, Collected, stated_size
from shardkit.sources.files.listing import opened
from shardkit.sources.files.naming import folder_of, name_of, stem_of
from shardkit.sources.files.text import Fault, parse_json, read_text, shown
from shardkit.sources.interpret.points import Point, attach_points
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.columns import Notation
from shardkit.sources.values.shapes import Bitmap, Polygon, bounds, parse_polygon

_NO_AREA = ("point", "points", "line", "linestrip")
_LABELME_KEYS = ("version", "flags", "shapes", "imagePath", "imageData", "imageHeight", "imageWidth")
_OLD_KEYS = ("lineColor", "fillColor")
_CIRCLE_SIDES = 96


def sniff(document: Any) -> bool:
    return _has_shapes(document) and bool({"imagePath", "imageData", "version"} & document.keys())


def _has_shapes(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("shapes"), list)


def read(collected: Collected, files: list[str]) -> None:
    collected.notation = Notation(numbers_may_be_missing=True)
    flags: list[dict[str, Any]] = []
    kinds: set[str] = set()
    drawn: list[tuple[Annotation, list[Point]]] = []
    for file in files:
        with collected.reading(file):
            if not _has_shapes(record := parse_json(read_text(file))):
                raise Fault(
                    'it has no list of "shapes", so it is not LabelMe. Move it away, or pass --format.'
                )
            annotation = _annotation(collected, file, record)
            drawn.append((annotation, []))
            kinds |= _add_shapes(collected, annotation, record["shapes"], drawn[-1][1])
            collected.annotations.append(annotation)
            flags.append(record["flags"] if isinstance(record.get("flags"), dict) else {})
    if has_points := any(points for _, points in drawn):
        attach_points(collected, drawn)
    _add_flags(collected, flags)
    annotations = collected.annotations
    if unmoved := sum(len(annotation.extra["other_shapes"]) for annotation in annotations):
        collected.note(f'{counted(unmoved, "shape")} with no area, kept in "other_shapes"')
    empty = {key for key in ("group_id", "description", "object_flags") if not _is_used(annotations, key)}
    for annotation in annotations:
        annotation.per_object = {k: v for k, v in (annotation.per_object or {}).items() if k not in empty}
        if not unmoved:
            del annotation.extra["other_shapes"]
        if kinds <= {"rectangle"}:
            annotation.shapes = None
        if not kinds and not has_points:
            annotation.boxes = None


def _is_used(annotations: list[Annotation], key: str) -> bool:
    return any(value not in (None, "", []) for a in annotations for value in (a.per_object or {})[key])


def _annotation(collected: Collected, file: str, record: dict[str, Any]) -> Annotation:
    matcher, data = collected.matcher, None
    stated = str(record.get("imagePath") or "").replace("\\", "/")
    own = matcher.beside(file)
    if len(own) == 1:  # The file's own name comes first: imagePath is out of date once files are renamed.
        image = own[0]
    elif (stated and matcher.matches(stated, file)) or (stated and not record.get("imageData")):
        image = matcher.find(stated, file)
    elif record.get("imageData"):
        relative = matcher.relative(file)
        extension = name_of(stated).rpartition(".")[2] if "." in stated else "json"
        image = f"{folder_of(relative)}{stem_of(relative)}.{'jpg' if extension == 'json' else extension}"
        data = _decoded(record["imageData"], "imageData")
    else:
        image = matcher.find_beside(file)
    extra = {key: value for key, value in record.items() if key not in _LABELME_KEYS + _OLD_KEYS}
    size = stated_size(record.get("imageHeight"), record.get("imageWidth"))
    return Annotation(image, file, extra=extra, size=size, data=data)


def _decoded(text: Any, key: str) -> bytes:
    try:
        if data := base64.b64decode(text):
            return data
    except (ValueError, TypeError):
        pass
    raise Fault(f'"{key}" is not base64. Save the file again in LabelMe.')


def _add_shapes(
    collected: Collected, annotation: Annotation, shapes: list[Any], keypoints: list[Point]
) -> set[str]:
    """Shapes that share a label and a group are one object. Returns the kinds that have an area.

    The points go into `keypoints`.
    """
    kinds = set()
    others = annotation.extra["other_shapes"] = []
    objects: dict[Any, tuple[str, dict[str, Any], list[Polygon | Bitmap]]] = {}
    for number, shape in enumerate(shapes, 1):
        with collected.checking(annotation, f"shape {number}"):
            if not isinstance(shape, dict) or shape.get("label") in (None, ""):
                raise Fault('it has no "label". Give it one.')
            label, points = class_name(shape["label"]), parse_polygon(shape.get("points"))
            kind = str(shape.get("shape_type") or "polygon").strip().lower()
            if kind == "point" and len(points) == 2 and "other_shapes" not in collected.options.stated_types:
                keypoints.append(Point(label, shape.get("group_id"), *points))
                continue
            if kind in _NO_AREA:
                pairs = np.reshape(points, (-1, 2)).tolist()
                others.append({"label": label, "shape_type": kind, "points": pairs})
                continue
            part = _parse_part(kind, points, shape)
            kinds.add(kind)
            key = number if shape.get("group_id") is None else (label, str(shape["group_id"]))
            objects.setdefault(key, (label, shape, []))[2].append(part)
    firsts = [shape for _, shape, _ in objects.values()]
    annotation.labels = [label for label, _, _ in objects.values()]
    annotation.shapes = [parts for _, _, parts in objects.values()]
    annotation.boxes = [bounds(parts) for parts in annotation.shapes]
    annotation.per_object = {key: [shape.get(key) for shape in firsts] for key in ("group_id", "description")}
    annotation.per_object["object_flags"] = [_set_flags(shape.get("flags")) for shape in firsts]
    return kinds


def _parse_part(kind: str, points: Polygon, shape: dict[str, Any]) -> "Polygon | Bitmap":
    if kind in ("polygon", "oriented_rectangle", "rotation") or (kind == "rectangle" and len(points) == 8):
        if points:
            return points
    elif kind not in ("rectangle", "circle", "mask"):
        raise Fault(f"its shape_type {shown(kind)} is not known. Draw it as a polygon.")
    if len(points) != 4:
        raise Fault(f"it is a {kind} with {counted(len(points) // 2, 'point')}. Draw it again.")
    x1, y1, x2, y2 = points
    if kind == "rectangle":
        return array("d", (x1, y1, x2, y1, x2, y2, x1, y2))
    if kind == "circle":
        radius, turns = math.hypot(x2 - x1, y2 - y1), np.arange(_CIRCLE_SIDES) * 2 * np.pi / _CIRCLE_SIDES
        return array("d", np.stack((x1 + radius * np.cos(turns), y1 + radius * np.sin(turns)), 1).ravel())
    with opened(io.BytesIO(_decoded(shape.get("mask"), "mask")), "its mask") as image:
        if image.width * image.height > 1 << 28:
            raise Fault(f"its mask is {image.height}x{image.width}, which is too large. Draw it again.")
        return Bitmap(
            int(min(y1, y2)), int(min(x1, x2)), image.width, zlib.compress(image.convert("L").tobytes())
        )


def _set_flags(flags: Any) -> list[str]:
    return [class_name(name) for name, value in flags.items() if value] if isinstance(flags, dict) else []


def _add_flags(collected: Collected, flags: list[dict[str, Any]]) -> None:
    """Flags are the label where each image has exactly one and no shapes, and otherwise a field."""
    set_flags = [_set_flags(each) for each in flags]
    if all(len(names) == 1 for names in set_flags) and not any(
        annotation.boxes for annotation in collected.annotations
    ):
        for annotation, names in zip(collected.annotations, set_flags):
            annotation.label = names[0]
    elif any(flags):
        for annotation, names in zip(collected.annotations, set_flags):
            annotation.extra["flags"] = names
        collected.note('"flags" lists the flags that are set on each image')
