"""Runs a program in C, in one call. An operation that the C cannot give the right bytes for goes to the reference.

Those bytes depend on the installed Pillow and torch, and on the processor. So each kind of operation is compared with
the reference before its first use.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from shardkit import native
from shardkit.images import reference
from shardkit.images.codecs import Pixels
from shardkit.images.program import Op, Operation, shape_after
from shardkit.images.view import Padding, UpsideDown, View

PILLOW_RESIZE, TORCH_RESIZE = "Pillow's resize", "torch's resize"
_ACROSS_FIRST, _DOWN_FIRST, _AS_TORCH = range(3)  # the C's roundings
_PROBE = (32, 38)  # Whole vectors: past the last, torch's own contrast is not always fused.
_SKEW = (0.9137, 0.3119, -2.7183, -0.2861, 1.0472, 3.1416)
_RESIZES = [(20, 70, False), (53, 17, False), (11, 35, True), (25, 34, False), (24, 34, True), (23, 34, True)]
# The values of the cases to compare. Round factors put many results on a whole number, where rounding shows.
_CASES: dict[Any, list[tuple[Any, ...]]] = {
    Op.WARP: [(*_PROBE, _SKEW, resample, (9, 99, 199)) for resample in (0, 2, 3)],
    **{code: [(0.3,), (0.7,), (1.6,)] for code in (Op.BRIGHTNESS, Op.CONTRAST, Op.SATURATION, Op.SHARPNESS)},
    Op.HUE: [(0,), (231,)],
    Op.GREY: [(1,)],
    **{code: [()] for code in (Op.AUTOCONTRAST, Op.EQUALIZE, Op.TORCH_AUTOCONTRAST)},
    Op.BLUR: [(0.4, 0.4), (1.7, 2.9)],
    Op.TORCH_BRIGHTNESS: [(1.1,)],
    Op.TORCH_CONTRAST: [(0.73,)],
    Op.TORCH_SATURATION: [(0.3,), (1.6,)],
    Op.TORCH_HUE: [(-0.1,)],
    Op.TORCH_GREY: [(1,)],
    # These put many sources halfway between two pixels.
    Op.TORCH_WARP: [(*_PROBE, (2, 1, -0.5, 1, 1, 0), how, (9.0, 99.0, 199.0), how) for how in (False, True)],
}
_TWO_VARIANTS = (PILLOW_RESIZE, Op.TORCH_WARP)


class _Variants(dict[Any, bool | None]):
    """For each kind of operation, which variant of the C is exact here, or None if none is.

    True says that Pillow's resize may go down first, or that torch's warp has a fused matrix product.
    """

    def __missing__(self, kind: Any) -> bool | None:
        cases: list[Operation] = [(kind, *values) for values in _CASES.get(kind, ())]
        if kind in (PILLOW_RESIZE, TORCH_RESIZE):
            cases = [View.whole(*_PROBE).resized(*resize, kind == TORCH_RESIZE) for resize in _RESIZES]
        variants = (False, True)[: 1 + (kind in _TWO_VARIANTS)]
        self[kind] = next((v for v in variants if all(_agrees(op, v) for op in cases)), None)
        return self[kind]


variants = _Variants()


def run(
    pixels: Pixels, ops: Sequence[Operation], out: Pixels, top: int = 0, left: int = 0, shrink: int = 1
) -> None:
    """`pixels` hold the stored image from (top, left) on, at 1/shrink of its size."""
    if _ran_natively(pixels, ops, out, top, left, shrink):
        return
    for op in ops:
        result = np.empty(shape_after(op, *pixels.shape), pixels.dtype)
        if not _ran_natively(pixels, [op], result, top, left, shrink):
            here = op._replace(top=op.top - top, left=op.left - left) if isinstance(op, View) else op
            result = reference.apply(pixels, here)
        pixels, top, left, shrink = result, 0, 0, 1
    out[...] = pixels


def _ran_natively(
    pixels: Pixels, ops: Sequence[Operation], out: Pixels, top: int, left: int, shrink: int
) -> bool:
    if not native.BUILT or pixels.itemsize > 1:
        return False
    encoded = []
    for op in ops:
        if type(op) is View:
            variant = variants[TORCH_RESIZE if op.as_torch else PILLOW_RESIZE] if op.resizes else False
            # Some Pillows have a rule of their own for very narrow images. A draft is approximate anyway.
            if shrink == 1 and (variant is None or (op.height > 100 * op.width and op.resizes)):
                return False
            encoded.append(encoded_view(op, bool(variant), top, left, shrink))
            top, left, shrink = 0, 0, 1
        elif type(op) is UpsideDown:
            encoded.append((Op.TRANSPOSE, Image.Transpose.FLIP_TOP_BOTTOM))
        elif type(op) is Padding:
            if op.border.mode != "constant" or len(op.border.levels) not in (1, pixels.shape[2]):
                return False
            encoded.append((Op.PAD, *op[:4], (op.border.levels * 3)[:3]))
        elif (variant := variants[op[0]]) is None:
            return False
        else:
            encoded.append((*op, variant) if op[0] is Op.TORCH_WARP else op)
    try:
        native.run(np.ascontiguousarray(pixels), encoded, out)
    except (ValueError, OverflowError):
        return False
    return True


def encoded_view(view: View, may_go_down: bool, top: int, left: int, shrink: int) -> tuple[Any, ...]:
    y, x, height, width, before, new_height, new_width, out_top, out_left, rows, columns, after = view[:12]
    down_first = may_go_down and height - new_height > max(2 * (width - new_width), 0)
    return (
        Op.VIEW,
        ((y - top) / shrink, height / shrink, new_height, out_top, rows),
        ((x - left) / shrink, width / shrink, new_width, out_left, columns, before, after),
        view.bicubic,
        _AS_TORCH if view.as_torch else _DOWN_FIRST if down_first else _ACROSS_FIRST,
    )


def _agrees(op: Operation, variant: bool) -> bool:
    pixels = np.random.default_rng(0).integers(3, 250, (*_PROBE, 3), np.uint8)
    ours = np.empty(shape_after(op, *pixels.shape), np.uint8)
    encoded = encoded_view(op, variant, 0, 0, 1) if isinstance(op, View) else op
    with contextlib.suppress(ValueError):
        native.run(pixels, [(*encoded, variant) if encoded[0] is Op.TORCH_WARP else encoded], ours)
        return np.array_equal(ours, reference.apply(pixels, op))
    return False
