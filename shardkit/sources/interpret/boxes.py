"""Boxes: check that each is four numbers, tell which four they are, and turn them into corners."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from shardkit.errors import OptionError, ShardkitError
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.listing import image_sizes
from shardkit.sources.files.text import Fault, locate, shown
from shardkit.sources.values.columns import to_number

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")
LARGEST_FRACTION = 1.5  # relative boxes may hang over the edge

_NUMBERS = frozenset((int, float))
_FARTHEST = 1e9
_IMAGES_TO_TRY = 1000
_USUAL_OVERHANG = 0.1  # real boxes hang over the edge a little
_NAMED = {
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
    for key in sorted(keys, key=lambda key: ("box" in key.lower(), -len(key))):  # bbox_w, then w, then width
        name = re.sub(r"^b?box|[\W_]", "", key.lower())
        plain[{"width": "w", "height": "h"}.get(name, name)] = key
    for names, formats in _NAMED.items():
        if all(name in plain for name in names.split()):
            return [plain[name] for name in names.split()], formats
    return None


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
            raise Fault(f"the box {_plain(box)} ends before it starts, read as x1, y1, x2, y2. Fix it.")
        return box
    if a < 0 or b < 0:
        raise Fault(f"the box {_plain(box)} has a negative width or height. Fix it.")
    return [x, y, x + a, y + b] if box_format == "xywh" else [x - a / 2, y - b / 2, x + a / 2, y + b / 2]


def _plain(box: Iterable[float]) -> str:
    return f"[{', '.join(f'{v:g}' for v in box)}]"


def settle_boxes(collected: Collected, allowed: Sequence[str], usual: str | None = None) -> None:
    """Turn the collected's boxes into corners. `usual` is what the tool that made the files writes."""
    annotations = [annotation for annotation in collected.good() if annotation.boxes]
    if not annotations:
        return
    boxes = [box for annotation in annotations for box in annotation.boxes or ()]
    if all(max(box) <= LARGEST_FRACTION for box in boxes) and any(v % 1 for box in boxes for v in box):
        collected.notes.append("Boxes are read as fractions of the image's width and height")
        for annotation in annotations:
            annotation.relative = True
    chosen = collected.options.box_format
    if chosen and allowed and chosen not in allowed:
        raise OptionError(f"--box-format {chosen}: the boxes' own names say {' or '.join(allowed)}. Drop it.")
    if not chosen:
        chosen = (
            allowed[0] if len(allowed) == 1 else _infer(collected, annotations, allowed or BOX_FORMATS, usual)
        )
    for annotation in annotations:
        corners = []
        for number, box in enumerate(annotation.boxes or (), 1):
            try:
                corners.append(to_corners(box, chosen))
            except Fault as fault:
                collected.reject(annotation, f"in object {number}, {fault.cause}")
        annotation.boxes = corners


def _infer(
    collected: Collected, annotations: list[Annotation], allowed: Sequence[str], usual: str | None
) -> str:
    ruled_out: dict[str, str] = {}
    overhanging = set()
    stride = len(annotations) // _IMAGES_TO_TRY + 1
    for tried, annotation in enumerate(
        annotation for start in range(stride) for annotation in annotations[start::stride]
    ):
        if tried >= _IMAGES_TO_TRY and len(ruled_out) >= len(allowed) - 1:
            break
        try:
            size = (
                (1, 1)
                if annotation.relative
                else annotation.size or image_sizes(collected.matcher.path(annotation.image))[0]
            )
        except Fault:
            continue  # the writer reports it
        for name in set(allowed) - ruled_out.keys():
            share, box = max((_overhang(box, name, size), box) for box in annotation.boxes or ())
            if share > 0:
                overhanging.add(name)
            if share > _USUAL_OVERHANG:
                where = locate(collected.matcher.relative(annotation.file), annotation.where)
                ruled_out[name] = f"as {name}, {_plain(box)} ({where}) does not lie in its image"
    fitting = [name for name in allowed if name not in ruled_out]
    # Boxes that hang over the right or lower edge as xywh often fit as cxcywh, so that proves nothing.
    if (exact := [name for name in fitting if name not in overhanging]) in (["xyxy"], ["xywh"]):
        fitting = exact
    if len(fitting) == 1:
        collected.notes.append(f"Boxes are read as {fitting[0]}, the only format that fits the images")
        return fitting[0]
    if usual in fitting and "xyxy" not in fitting:
        collected.notes.append(
            f"Boxes are read as {usual}, as is usual in these files; --box-format overrides"
        )
        return str(usual)
    first = annotations[0]
    found = (
        f"could be {' or '.join(fitting)}"
        if fitting
        else f"fit no format: {'; '.join(map(ruled_out.__getitem__, allowed))}"
    )
    raise ShardkitError(
        f"{first.file}: the boxes, such as {_plain((first.boxes or [])[0])}, {found}. Say which they are "
        "with --box-format (box_format=): xyxy is two corners, xywh the top left corner and the size, "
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
