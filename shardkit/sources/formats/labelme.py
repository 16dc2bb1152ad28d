"""LabelMe: a JSON file of shapes and flags for each image."""

import base64
import io
import math
import zlib
from array import array
from typing import Any

import numpy as np

from shardkit.errors import counted
from shardkit.sources.collected import Draft, Entry
from shardkit.sources.files.listing import opened
from shardkit.sources.files.naming import folder_of, name_of, stem_of
from shardkit.sources.files.text import Fault, parse_json, read_text, shown
from shardkit.sources.formats.sidecars import describe_files
from shardkit.sources.interpret.keys import stated_size
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.columns import Dialect
from shardkit.sources.values.shapes import Bitmap, Polygon, bounds, parse_polygon

_NO_AREA = ("point", "points", "line", "linestrip")
_OWN_KEYS = ("version", "flags", "shapes", "imagePath", "imageData", "imageHeight", "imageWidth")
_OLD_KEYS = ("lineColor", "fillColor")
_CIRCLE_SIDES = 96


def read_labelme(draft: Draft, files: list[str]) -> None:
    draft.dialect = Dialect(strict=False)
    draft.description = f"LabelMe ({describe_files(draft, files)})"
    flags: list[dict[str, Any]] = []
    kinds: set[str] = set()
    for file in files:
        try:
            record = parse_json(read_text(file))
            if not isinstance(record, dict) or not isinstance(record.get("shapes"), list):
                raise Fault(
                    'it has no list of "shapes", so it is not LabelMe. Move it away, or pass --format.'
                )
            entry = _entry(draft, file, record)
        except Fault as fault:
            draft.problem(file, "", fault)
            draft.accounted.update(draft.finder.beside(file))
            continue
        kinds |= _add_shapes(draft, entry, record["shapes"])
        draft.entries.append(entry)
        flags.append(record["flags"] if isinstance(record.get("flags"), dict) else {})
    _add_flags(draft, flags)
    entries = draft.entries
    if unmoved := sum(len(entry.extra["other_shapes"]) for entry in entries):
        draft.notes.append(
            f'{counted(unmoved, "shape")} with no area (points and lines), kept in "other_shapes"'
        )
    empty = {key for key in ("group_id", "description", "object_flags") if not _is_used(entries, key)}
    for entry in entries:
        entry.per_object = {k: v for k, v in (entry.per_object or {}).items() if k not in empty}
        if not unmoved:
            del entry.extra["other_shapes"]
        if kinds <= {"rectangle"}:
            entry.shapes = None
        if not kinds:
            entry.boxes = None


def _is_used(entries: list[Entry], key: str) -> bool:
    return any(value not in (None, "", []) for entry in entries for value in (entry.per_object or {})[key])


def _entry(draft: Draft, file: str, record: dict[str, Any]) -> Entry:
    finder, data = draft.finder, None
    stated = str(record.get("imagePath") or "").replace("\\", "/")
    own = finder.beside(file)
    if len(own) == 1:  # imagePath is stale once files are renamed
        image = own[0]
    elif (stated and finder.matches(stated, file)) or (stated and not record.get("imageData")):
        image = finder.find(stated, file)
    elif record.get("imageData"):
        relative = finder.relative(file)
        extension = (
            name_of(stated).rpartition(".")[2] if "." in stated and not stated.endswith(".json") else "jpg"
        )
        image, data = (
            f"{folder_of(relative)}{stem_of(relative)}.{extension}",
            _decoded(record["imageData"], "imageData"),
        )
    else:
        image = finder.find_beside(file)
    extra = {key: value for key, value in record.items() if key not in _OWN_KEYS + _OLD_KEYS}
    size = stated_size(record.get("imageHeight"), record.get("imageWidth"))
    return Entry(image, file, extra=extra, size=size, data=data)


def _decoded(text: Any, key: str) -> bytes:
    try:
        if data := base64.b64decode(text):
            return data
    except (ValueError, TypeError):
        pass
    raise Fault(f'"{key}" is not base64. Save the file again in LabelMe.')


def _add_shapes(draft: Draft, entry: Entry, shapes: list[Any]) -> set[str]:
    """Shapes that share a label and a group are one object. Returns the kinds that have an area."""
    kinds = set()
    others = entry.extra["other_shapes"] = []
    objects: dict[Any, tuple[str, dict[str, Any], list[Polygon | Bitmap]]] = {}
    for number, shape in enumerate(shapes, 1):
        try:
            if not isinstance(shape, dict) or shape.get("label") in (None, ""):
                raise Fault('it has no "label". Give it one.')
            label, kind = (
                class_name(shape["label"]),
                str(shape.get("shape_type") or "polygon").strip().lower(),
            )
            points = parse_polygon(shape.get("points"))
            if kind in _NO_AREA:
                others.append(
                    {"label": label, "shape_type": kind, "points": np.reshape(points, (-1, 2)).tolist()}
                )
                continue
            part = _part(kind, points, shape)
        except Fault as fault:
            draft.reject(entry, fault, f"shape {number}")
            continue
        kinds.add(kind)
        key = number if shape.get("group_id") is None else (label, str(shape["group_id"]))
        objects.setdefault(key, (label, shape, []))[2].append(part)
    firsts = [shape for _, shape, _ in objects.values()]
    entry.labels = [label for label, _, _ in objects.values()]
    entry.shapes = [parts for _, _, parts in objects.values()]
    entry.boxes = [bounds(parts) for parts in entry.shapes]
    entry.per_object = {key: [shape.get(key) for shape in firsts] for key in ("group_id", "description")}
    entry.per_object["object_flags"] = [_raised(shape.get("flags")) for shape in firsts]
    return kinds


def _part(kind: str, points: Polygon, shape: dict[str, Any]) -> "Polygon | Bitmap":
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


def _raised(flags: Any) -> list[str]:
    return [class_name(name) for name, value in flags.items() if value] if isinstance(flags, dict) else []


def _add_flags(draft: Draft, flags: list[dict[str, Any]]) -> None:
    raised = [_raised(each) for each in flags]
    if all(len(names) == 1 for names in raised) and not any(entry.boxes for entry in draft.entries):
        for entry, names in zip(draft.entries, raised):
            entry.label = names[0]
    elif any(flags):
        for entry, names in zip(draft.entries, raised):
            entry.extra["flags"] = names
        draft.notes.append('"flags" lists the flags that are set on each image')
