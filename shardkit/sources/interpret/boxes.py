"""Checks that each box is four numbers, works out their format and unit, and turns them into corners."""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from shardkit.errors import OptionError, ShardkitError
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.text import Fault, shown
from shardkit.sources.options import BOX_FORMATS
from shardkit.sources.values.columns import is_missing, to_number
from shardkit.sources.values.shapes import bounds

LARGEST_FRACTION = 1.5  # relative boxes may hang over the edge

_NUMBERS = frozenset((int, float))
_FARTHEST = 1e9
_IMAGES_TO_TRY = 2000
# The shares of the boxes that miss their images: under the first a format fits, and from the second it is out.
_FITS, _RULED_OUT = 0.02, 0.1
_FORMATS_BY_NAMES = {
    "xmin ymin xmax ymax": ("xyxy",),
    "x1 y1 x2 y2": ("xyxy",),
    "x0 y0 x1 y1": ("xyxy",),
    "left top right bottom": ("xyxy",),
    "xmin ymin w h": ("xywh",),
    "x1 y1 w h": ("xywh",),
    "left top w h": ("xywh",),
    "cx cy w h": ("cxcywh",),
    "xc yc w h": ("cxcywh",),
    "xcenter ycenter w h": ("cxcywh",),
    "centerx centery w h": ("cxcywh",),
    "x y w h": ("xywh", "cxcywh"),
}


@functools.lru_cache(maxsize=64)
def box_keys(keys: tuple[str, ...]) -> tuple[list[str], tuple[str, ...]] | None:
    """The four of these keys that make a box, and the formats that their names allow. More corners make none."""
    plain = {}
    for key in sorted(keys, key=lambda key: ("box" in key.lower(), -len(key))):  # bbox_w wins, then w
        name = re.sub(r"^b?box|[\W_]", "", key.lower())
        plain[{"width": "w", "height": "h"}.get(name, name)] = key
    for names, formats in _FORMATS_BY_NAMES.items():
        if all(name in plain for name in names.split()) and not {"x2", "x3", "y3"} <= plain.keys():
            return [plain[name] for name in names.split()], formats
    return None


def box_list(value: Any) -> list[Any]:
    """A record's boxes as a list, where it may hold several, one or none."""
    if is_missing(value) or value == []:
        return []
    return value if isinstance(value, list) and any(isinstance(item, list) for item in value) else [value]


def read_boxes(values: list[Any], decimal: str) -> tuple[list[list[float]], tuple[str, ...]]:
    """Each box as four numbers, and the formats that are possible, which named numbers narrow down."""
    boxes = []
    formats: tuple[str, ...] = BOX_FORMATS
    for number, value in enumerate(values, 1):
        if isinstance(value, dict) and (named := box_keys(tuple(value))):
            value = [value[key] for key in named[0]]
            formats = tuple(name for name in formats if name in named[1])
        try:
            boxes.append(four_numbers(value, decimal))
        except Fault as fault:
            raise Fault(f"in object {number}, {fault.cause}" if len(values) > 1 else fault.cause) from None
    return boxes, formats


def four_numbers(value: Any, decimal: str = "") -> list[float]:
    if isinstance(value, list | tuple) and len(value) == 4:
        numbers: Any = value
        if not _NUMBERS.issuperset(map(type, numbers)):
            numbers = [
                to_number(v, decimal) if isinstance(v, str) else v if type(v) in _NUMBERS else None
                for v in value
            ]
        try:
            if math.hypot(*numbers) < _FARTHEST:
                return list(map(float, numbers))
        except (TypeError, OverflowError):
            pass
    raise Fault(f"the box {shown(value)} is not four numbers. Fix it.")


def to_corners(box: list[float], box_format: str) -> list[float]:
    x, y, a, b = box
    if box_format == "xyxy":
        if a < x or b < y:
            raise Fault(
                f"the box {_plain(box)} ends before it starts, read as xyxy. Fix it, or see --box-format."
            )
        return box
    if a < 0 or b < 0:
        raise Fault(f"the box {_plain(box)} has a negative width or height. Fix it.")
    return [x, y, x + a, y + b] if box_format == "xywh" else [x - a / 2, y - b / 2, x + a / 2, y + b / 2]


def _plain(box: Iterable[float]) -> str:
    return f"[{', '.join(f'{v:g}' for v in box)}]"


def settle_boxes(collected: Collected, allowed: Sequence[str], usual: str | None = None) -> None:
    """Turn every record's boxes into corners. `usual` is the format that the files' tool writes."""
    settle_unit(collected)
    if not (annotations := [annotation for annotation in collected.good() if annotation.boxes]):
        return
    if not (chosen := collected.options.box_format) and not annotations[0].relative:
        _refuse_percentages(collected, annotations)
    if chosen and allowed and chosen not in allowed:
        raise OptionError(f"--box-format {chosen}: the boxes' own names say {' or '.join(allowed)}. Drop it.")
    if not chosen and len(allowed) == 1:
        chosen = allowed[0]
    chosen = chosen or _infer_format(collected, annotations, allowed or BOX_FORMATS, usual)
    for annotation in annotations:
        corners = []
        for number, box in enumerate(annotation.boxes or (), 1):
            try:
                corners.append(to_corners(box, chosen))
            except Fault as fault:
                collected.reject(annotation, f"in object {number}, {fault.cause}")
        annotation.boxes = corners


def settle_unit(collected: Collected) -> None:
    """Boxes are fractions of the image if most of them are."""
    annotations = [annotation for annotation in collected.good() if annotation.boxes]
    boxes = [box for annotation in annotations for box in annotation.boxes or ()]
    in_pixels = sum(max(box) > LARGEST_FRACTION for box in boxes)
    if 2 * in_pixels < len(boxes) and any(value % 1 for box in boxes for value in box):
        collected.note("Boxes are read as fractions of the image's width and height")
        for annotation in annotations:
            annotation.relative = True
            if max(map(max, [*(annotation.boxes or ()), *map(bounds, annotation.shapes or ())])) > 2:
                collected.reject(annotation, "it is in pixels, and most boxes are fractions. Use one unit.")


def _refuse_percentages(collected: Collected, annotations: list[Annotation]) -> None:
    boxes = [tuple(box) for annotation in annotations for box in annotation.boxes or ()]
    if 50 < max(map(max, boxes)) < 100.1:
        enough = 3 if any(value % 1 for box in boxes for value in box) else 20
        sizes = (min(size) for _, size in _sized(collected, annotations))
        if len(set(boxes)) >= enough and min(sizes, default=0) > 150:
            raise ShardkitError(
                f"{annotations[0].file}: no box passes 100, in far larger images. If they are percentages, "
                "divide them by 100. If pixels, pass --box-format."
            )


def _sized(collected: Collected, annotations: list[Annotation]) -> Iterator[tuple[Annotation, Any]]:
    """An even sample of the annotations, each with its image's size in the unit of its boxes."""
    frame = -1 if collected.options.annotated_on == "stored" else 0
    for annotation in annotations[:: len(annotations) // _IMAGES_TO_TRY + 1]:
        with suppress(Fault):  # The writer reports images that cannot be read.
            size = (1, 1) if annotation.relative else annotation.size
            yield annotation, size or collected.sizes(annotation)[frame]


def _infer_format(
    collected: Collected, annotations: list[Annotation], allowed: Sequence[str], usual: str | None
) -> str:
    """The one format in which the boxes lie inside their images. A few odd boxes decide nothing."""
    boxes = [(box, size) for a, size in _sized(collected, annotations) for box in a.boxes or ()]
    misses = {name: sum(not _is_inside(box, name, size) for box, size in boxes) for name in allowed}
    # Real boxes hang over the edge now and then, but not in a set that fits exactly from a corner.
    limit = _FITS if any(not misses[name] for name in allowed if name != "cxcywh") else _RULED_OUT
    fitting = [name for name in allowed if misses[name] <= limit * len(boxes)]
    if usual and usual in fitting and "xyxy" not in fitting:
        collected.note(f"Boxes are read as {usual}, as is usual in these files; --box-format overrides")
        return usual
    if len(fitting) == 1 and misses[fitting[0]] <= _FITS * len(boxes):
        collected.note(f"Boxes are read as {fitting[0]}, the only format that fits the images")
        return fitting[0]
    raise ShardkitError(
        f"{annotations[0].file}: the boxes, such as {_plain((annotations[0].boxes or [])[0])}, "
        f"{'could be ' + ' or '.join(fitting) if fitting else 'fit no format'}: of {len(boxes):,}, those outside "
        f"their images are {', '.join(f'{count:,} as {name}' for name, count in misses.items())}. Say which they "
        "are with --box-format (box_format=): xyxy is two corners, xywh the top left corner and the size, "
        "cxcywh the centre and the size."
    )


def _is_inside(box: list[float], box_format: str, size: tuple[int, int]) -> bool:
    try:
        x1, y1, x2, y2 = to_corners(box, box_format)
    except Fault:
        return False
    return max(-x1, -y1, x2 - size[1], y2 - size[0]) <= (
        0.002 if size == (1, 1) else 1
    )  # Rounding is allowed.
