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
from shardkit.sources.values.dialect import JSON, LABELLING_TOOL, Dialect
from shardkit.sources.values.shapes import bounds

LARGEST_FRACTION = 1.5  # relative boxes may hang over the edge

_NUMBERS = frozenset((int, float))
_FARTHEST = 1e9
_IMAGES_TO_TRY = 2000
_USUAL_OVERHANG = 0.1  # real boxes hang over the edge a little
# The share of the boxes that must miss their images to rule a format out. It is high for xywh, because real
# boxes that hang over the right or lower edge fit exactly as cxcywh.
_SHARE_THAT_RULES_OUT = {"xyxy": 0.02, "xywh": 0.1, "cxcywh": 0.005}
_FORMATS_BY_NAMES = {
    "xmin ymin xmax ymax": ("xyxy",),
    "x1 y1 x2 y2": ("xyxy",),
    "x0 y0 x1 y1": ("xyxy",),
    "left top right bottom": ("xyxy",),
    "xmin ymin w h": ("xywh",),
    "left top w h": ("xywh",),
    "cx cy w h": ("cxcywh",),
    "xc yc w h": ("cxcywh",),
    "xcenter ycenter w h": ("cxcywh",),
    "centerx centery w h": ("cxcywh",),
    "x y w h": ("xywh", "cxcywh"),
}


@functools.lru_cache(maxsize=64)
def box_keys(keys: tuple[str, ...]) -> tuple[list[str], tuple[str, ...]] | None:
    """The four of these keys that make a box, and the formats that their names allow."""
    plain = {}
    for key in sorted(keys, key=lambda key: ("box" in key.lower(), -len(key))):  # bbox_w wins, then w
        name = re.sub(r"^b?box|[\W_]", "", key.lower())
        plain[{"width": "w", "height": "h"}.get(name, name)] = key
    for names, formats in _FORMATS_BY_NAMES.items():
        if all(name in plain for name in names.split()):
            return [plain[name] for name in names.split()], formats
    return None


def is_fraction(box: list[float]) -> bool:
    return max(box) <= LARGEST_FRACTION and any(value % 1 for value in box)


def box_list(value: Any) -> list[Any]:
    """A record's boxes as a list, where it may hold several, one or none."""
    if is_missing(value) or value == []:
        return []
    return value if isinstance(value, list) and any(isinstance(item, list) for item in value) else [value]


def read_boxes(values: list[Any], dialect: Dialect) -> tuple[list[list[float]], tuple[str, ...]]:
    """Each box as four numbers, and the formats that are possible, which named numbers narrow down."""
    boxes = []
    formats: tuple[str, ...] = BOX_FORMATS
    for number, value in enumerate(values, 1):
        if isinstance(value, dict) and (named := box_keys(tuple(value))):
            value = [value[key] for key in named[0]]
            formats = tuple(name for name in formats if name in named[1])
        try:
            boxes.append(four_numbers(value, dialect))
        except Fault as fault:
            raise Fault(f"in object {number}, {fault.cause}" if len(values) > 1 else fault.cause) from None
    return boxes, formats


def four_numbers(value: Any, dialect: Dialect = JSON) -> list[float]:
    if isinstance(value, list | tuple) and len(value) == 4:
        numbers: Any = value
        if not _NUMBERS.issuperset(map(type, numbers)):
            numbers = [
                to_number(v, dialect.decimal) if isinstance(v, str) else v if type(v) in _NUMBERS else None
                for v in value
            ]
        try:
            if math.hypot(*numbers) < (math.inf if dialect.allows_impossible_boxes else _FARTHEST):
                return list(map(float, numbers))
        except (TypeError, OverflowError):
            pass
    raise Fault(f"the box {shown(value)} is not four numbers. Fix it.")


def to_corners(box: list[float], box_format: str, dialect: Dialect = JSON) -> list[float]:
    x, y, a, b = box
    if box_format == "xyxy":
        if (a < x or b < y) and not dialect.allows_impossible_boxes:
            raise Fault(f"the box {_plain(box)} ends before it starts, read as x1, y1, x2, y2. Fix it.")
        return box
    if (a < 0 or b < 0) and not dialect.allows_impossible_boxes:
        raise Fault(f"the box {_plain(box)} has a negative width or height. Fix it.")
    left, top = (x, y) if box_format == "xywh" else (x - a / 2, y - b / 2)
    if box_format == "xywh" or dialect.adds_size_to_corner:
        return [left, top, left + a, top + b]
    return [left, top, x + a / 2, y + b / 2]


def _plain(box: Iterable[float]) -> str:
    return f"[{', '.join(f'{v:g}' for v in box)}]"


def settle_boxes(collected: Collected, allowed: Sequence[str], usual: str | None = None) -> None:
    """Turn every record's boxes into corners. `usual` is the format that the files' tool writes."""
    settle_unit(collected)
    if not (annotations := [annotation for annotation in collected.good() if annotation.boxes]):
        return
    chosen = collected.options.box_format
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
    """Boxes are fractions of the image if most of them are. Those that may be percentages are not guessed."""
    annotations = [annotation for annotation in collected.good() if annotation.boxes]
    boxes = [box for annotation in annotations for box in annotation.boxes or ()]
    in_pixels = sum(max(box) > LARGEST_FRACTION for box in boxes)
    if 2 * in_pixels < len(boxes) and any(map(is_fraction, boxes)):
        collected.note("Boxes are read as fractions of the image's width and height")
        for annotation in annotations:
            annotation.relative = True
            if max(map(max, [*(annotation.boxes or ()), *map(bounds, annotation.shapes or ())])) > 2:
                collected.reject(annotation, "it is in pixels, and most boxes are fractions. Use one unit.")
    elif 50 < max(map(max, boxes), default=0) < 100.1:
        enough = 3 if any(value % 1 for box in boxes for value in box) else 20
        sizes = (min(size) for _, size in _sized(collected, annotations))
        if len(set(map(tuple, boxes))) >= enough and min(sizes, default=0) > 150:
            doubt = "No box passes 100, in far larger images. If they are percentages, divide them by 100"
            if not collected.options.box_format and collected.dialect is not LABELLING_TOOL:
                raise ShardkitError(f"{annotations[0].file}: {doubt}. If pixels, pass --box-format.")
            collected.note(doubt)


def _sized(collected: Collected, annotations: list[Annotation]) -> Iterator[tuple[Annotation, Any]]:
    """An even sample of the annotations, each with its image's size in the unit of its boxes."""
    frame = -1 if collected.options.annotated_on == "stored" else 0
    for annotation in annotations[:: len(annotations) // _IMAGES_TO_TRY + 1]:
        with suppress(Fault):  # The writer reports images that cannot be read.
            size = (1, 1) if annotation.relative else annotation.size
            yield annotation, size or collected.matcher.sizes(annotation.image)[frame]


def _infer_format(
    collected: Collected, annotations: list[Annotation], allowed: Sequence[str], usual: str | None
) -> str:
    """The one format in which the boxes lie inside their images. A few odd boxes decide nothing."""
    boxes = [(box, size) for a, size in _sized(collected, annotations) for box in a.boxes or ()]
    overhangs = {name: [_overhang(box, name, size) for box, size in boxes] for name in allowed}
    # A little overhang is usual, unless another format that starts at a corner has none.
    is_exact = any(max(overhangs[name], default=0) <= 0 for name in allowed if name != "cxcywh")
    limit = 0 if is_exact else _USUAL_OVERHANG
    misses = {name: sum(share > limit for share in overhangs[name]) for name in allowed}
    many = {name: min(len(boxes) / 3, max(2, _SHARE_THAT_RULES_OUT[name] * len(boxes))) for name in allowed}
    fitting = [name for name in allowed if not misses[name] or misses[name] < many[name]]
    if len(fitting) == 1:
        collected.note(f"Boxes are read as {fitting[0]}, the only format that fits the images")
        return fitting[0]
    if usual in fitting and "xyxy" not in fitting:
        collected.note(f"Boxes are read as {usual}, as is usual in these files; --box-format overrides")
        return str(usual)
    raise ShardkitError(
        f"{annotations[0].file}: the boxes, such as {_plain((annotations[0].boxes or [])[0])}, "
        f"{'could be ' + ' or '.join(fitting) if fitting else 'fit no format'}: of {len(boxes):,}, those outside "
        f"their images are {', '.join(f'{count:,} as {name}' for name, count in misses.items())}. Say which they "
        "are with --box-format (box_format=): xyxy is two corners, xywh the top left corner and the size, "
        "cxcywh the centre and the size."
    )


def _overhang(box: list[float], box_format: str, size: tuple[int, int]) -> float:
    """How far a box reaches past its image, beyond rounding, as a share of its own side."""
    try:
        x1, y1, x2, y2 = to_corners(box, box_format)
    except Fault:
        return math.inf
    rounding = 0.002 if size == (1, 1) else 1
    over_x, over_y = max(-x1, x2 - size[1]) - rounding, max(-y1, y2 - size[0]) - rounding
    return max(over_x / max(x2 - x1, rounding), over_y / max(y2 - y1, rounding))
