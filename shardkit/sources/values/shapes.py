"""Reads polygons, COCO's RLE and bitmaps, and draws them as the run lengths that shards store."""

import math
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import ShardkitError
from shardkit.fields.rle import from_runs, to_runs
from shardkit.sources.files.text import Fault, shown

_SUBPIXELS = 5  # COCO traces an outline on a grid this many times finer than the pixels
_FARTHEST = 1e7
_LONGEST_OUTLINE = 20_000_000


class Rle(NamedTuple):
    height: int
    width: int
    counts: "str | array[int]"  # as in the file: compressed or not


class Bitmap(NamedTuple):
    """A small mask, and where it lies in the image."""

    top: int
    left: int
    width: int
    pixels: bytes  # zlib, a byte a pixel


Polygon: TypeAlias = "array[float]"  # x, y, x, y...
Shape: TypeAlias = "Sequence[Polygon | Rle | Bitmap]"  # the union of its parts


@dataclass(frozen=True, slots=True)
class ObjectMasks:
    """Draws the "masks" of a sample."""

    shapes: Sequence[Shape]
    relative: bool = False  # whether polygons are in fractions of the image

    def __call__(self, height: int, width: int) -> list[list[int]]:
        return [draw(shape, height, width, self.relative) for shape in self.shapes]


@dataclass(frozen=True, slots=True)
class ShapeMask:
    """Draws the "mask" of a sample: 1 inside the shape and 0 outside."""

    shape: Shape
    relative: bool = False

    def __call__(self, height: int, width: int) -> NDArray[np.uint8]:
        return np.ascontiguousarray(from_runs(draw(self.shape, height, width, self.relative), height, width))


@dataclass(frozen=True, slots=True)
class ClassMask:
    """Draws the "mask" of a sample from its objects. Where they overlap, the later one shows."""

    shapes: Sequence[Shape]
    ids: Sequence[int]

    def __call__(self, height: int, width: int) -> NDArray[Any]:
        mask = np.zeros((height, width), np.uint8 if max(self.ids, default=0) < 256 else np.uint16)
        for shape, number in zip(self.shapes, self.ids):
            mask[ShapeMask(shape)(height, width) != 0] = number
        return mask


def parse_shape(value: Any) -> Shape:
    """RLE, a polygon (flat, or as points), or a list of those."""
    if isinstance(value, dict):
        return (parse_rle(value),)
    if not value and not isinstance(value, int | float):
        return ()
    if not isinstance(value, list):
        raise Fault(f"the mask {shown(value)} is neither polygons nor RLE. Fix it.")
    if len(value) == 1 and type(value[0]) is list and len(value[0]) > 2:
        return (parse_polygon(value[0]),)
    if not isinstance(value[0], list | dict) or is_point(value[0]):
        return (parse_polygon(value),)
    return tuple(parse_rle(p) if isinstance(p, dict) and "counts" in p else parse_polygon(p) for p in value)


def is_point(value: Any) -> bool:
    if isinstance(value, dict):
        return "x" in value and "y" in value
    return isinstance(value, list) and len(value) == 2 and not isinstance(value[0], list | dict)


def parse_polygon(value: Any) -> Polygon:
    try:
        flat = value
        if value and type(value[0]) in (list, dict):
            flat = [
                v for x, y in ((p["x"], p["y"]) if isinstance(p, dict) else p for p in value) for v in (x, y)
            ]
        try:
            polygon = array("d", flat)
        except TypeError:
            flat = polygon = array("d", map(float, flat if isinstance(flat, list) else ()))
            if not polygon:
                raise
        if len(polygon) % 2 == 0 and math.hypot(*flat) < _FARTHEST:
            return polygon
    except (TypeError, ValueError, KeyError, OverflowError):
        pass
    raise Fault(f"the polygon {shown(value)} is not pairs of x and y in the image. Fix it.")


def parse_rle(value: dict[str, Any]) -> Rle:
    try:
        height, width = map(int, value["size"])
        counts = value["counts"]
        if isinstance(counts, bytes):
            counts = counts.decode()
        if not isinstance(counts, str):
            if float in map(type, counts):
                counts = [int(n) if isinstance(n, float) and n.is_integer() else n for n in counts]
            counts = array("q", counts)
        runs = Rle(height, width, counts)
        lengths = _lengths(runs)
    except (TypeError, ValueError, KeyError, OverflowError):
        raise Fault(f'{shown(value)} is not RLE with a "size" and valid "counts". Fix it.') from None
    area = height * width
    if min(height, width) < 1 or lengths.min(initial=0) < 0 or float(lengths.sum(dtype=np.float64)) != area:
        raise Fault(
            f"the counts of an RLE mask do not add up to its size, {height}x{width}. Export it again."
        )
    return runs


def _lengths(runs: Rle) -> NDArray[np.int64]:
    """The run lengths, decoded if they are in COCO's compressed text."""
    if not isinstance(runs.counts, str):
        return np.asarray(runs.counts, np.int64)
    # Five bits a character, low bits first; bit 5 says that more follow, and the last bit 4 is the sign.
    codes = np.frombuffer(runs.counts.encode("ascii"), np.uint8) - np.uint8(48)
    if not len(codes) or codes.max() > 63 or codes[-1] > 31:
        raise ValueError("not compressed counts")
    ends = np.flatnonzero(codes < 32) + 1
    starts = np.concatenate(([0], ends[:-1]))
    digits = (codes & 31).astype(np.int64)
    digits[codes >> 4 == 1] -= 32
    lengths = np.add.reduceat(digits << 5 * (np.arange(len(codes)) - starts.repeat(ends - starts)), starts)
    # From the fourth on, each is stored as a difference from the one two before.
    lengths[1::2] = lengths[1::2].cumsum()
    lengths[2::2] = lengths[2::2].cumsum()
    return lengths


def size_of(shapes: Sequence[Shape]) -> set[tuple[int, int]]:
    """The image sizes that these shapes state."""
    return {part[:2] for shape in shapes for part in shape if isinstance(part, Rle)}


def bounds(shape: Shape) -> list[float]:
    """The box around a shape, as x1, y1, x2, y2."""
    xs: list[float] = []
    ys: list[float] = []
    for part in shape:
        if isinstance(part, Bitmap):
            xs += part.left, part.left + part.width
            ys += part.top, part.top + len(zlib.decompress(part.pixels)) // part.width
        elif not isinstance(part, Rle):
            xs += part[0::2]
            ys += part[1::2]
        elif len(edges := _edges(part, part.height, part.width, False)):
            left, top = np.divmod(edges[0::2], part.height)
            right, bottom = np.divmod(edges[1::2] - 1, part.height)
            xs += left.min(), right.max() + 1
            ys += (0, part.height) if (left != right).any() else (top.min(), bottom.max() + 1)
    return [float(v) for v in (min(xs), min(ys), max(xs), max(ys))] if xs else [0.0] * 4


def draw(shape: Shape, height: int, width: int, relative: bool = False) -> list[int]:
    """The shape's run lengths in an image of this size."""
    parts = [_edges(part, height, width, relative) for part in shape]
    edges = parts[0] if len(parts) == 1 else _union(parts)
    edges = edges[edges < height * width]
    return np.diff(np.concatenate(([0], edges, [height * width]))).tolist()


def _edges(part: "Polygon | Rle | Bitmap", height: int, width: int, relative: bool) -> NDArray[np.int64]:
    """Where each run of ones starts and stops, counting pixels down the columns. Overlaps cancel out."""
    if isinstance(part, Rle):
        if part[:2] != (height, width):
            raise ShardkitError(
                f"an RLE mask is {part.height}x{part.width} and its image is {height}x{width}. "
                "Export the masks at the image's size."
            )
        flips = _lengths(part).cumsum()
    elif isinstance(part, Bitmap):
        rows, columns = (
            np.frombuffer(zlib.decompress(part.pixels), np.uint8).reshape(-1, part.width).nonzero()
        )
        rows, columns = rows + part.top, columns + part.left
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        canvas = np.zeros((height, width), bool, order="F")
        canvas[rows[inside], columns[inside]] = True
        flips = np.cumsum(to_runs(canvas))
    else:
        points = np.asarray(part).reshape(-1, 2)
        flips = _crossings(points * (width, height) if relative else points, height, width)
    positions, times = np.unique(flips[flips < height * width], return_counts=True)
    edges = positions[times & 1 == 1]
    return np.append(edges, height * width) if len(edges) & 1 else edges


def _crossings(points: NDArray[np.float64], height: int, width: int) -> NDArray[np.int64]:
    """Where the outline passes the middle of a pixel column. It rounds exactly as pycocotools does."""
    start = (points * _SUBPIXELS + 0.5).astype(np.int64)
    end = np.concatenate((start[1:], start[:1]))
    span = np.abs(end - start)
    steps = span.max(axis=1, initial=0)
    if steps.sum() > _LONGEST_OUTLINE:
        raise ShardkitError("a polygon's outline is millions of pixels long. Check its coordinates.")
    # Each side is walked along its longer axis, from the lower end.
    side = np.arange(len(start))
    major = (span[:, 0] < span[:, 1]).astype(np.intp)
    backward = start[side, major] > end[side, major]
    low, high = np.where(backward[:, None], end, start), np.where(backward[:, None], start, end)
    slope = (high - low)[side, 1 - major] / np.maximum(steps, 1)

    def each(values: NDArray[Any]) -> NDArray[Any]:
        return values.repeat(steps + 1)

    t = np.arange((steps + 1).sum()) - each(np.cumsum(steps + 1) - steps - 1)
    along = each(low[side, major]) + t
    across = (each(low[side, 1 - major]) + each(slope) * t + 0.5).astype(np.int64)
    steep = each(major == 1)
    x, y = np.where(steep, across, along), np.where(steep, along, across)
    at = np.flatnonzero((x[1:] != x[:-1]) & (t[1:] > 0))
    column, offset = np.divmod(np.minimum(x[at], x[at + 1]), _SUBPIXELS)
    keep = (offset == _SUBPIXELS // 2) & (column >= 0) & (column < width)
    row = (np.minimum(y[at], y[at + 1])[keep] + _SUBPIXELS // 2) // _SUBPIXELS
    return column[keep] * height + row.clip(0, height)


def _union(parts: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    edges = np.concatenate([np.empty(0, np.int64), *parts])
    if not len(edges):
        return edges
    order = np.argsort(edges[0::2])
    starts, stops = edges[0::2][order], np.maximum.accumulate(edges[1::2][order])
    apart = starts[1:] > stops[:-1]
    return np.stack((starts[np.append(True, apart)], stops[np.append(apart, True)]), axis=1).ravel()
