"""The workers' half of the GPU back end: packs photos with their programs, and joins them into one buffer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NewType

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardkit import native
from shardkit.images.jpeg import Buffer
from shardkit.images.program import Op, Operation, Operations
from shardkit.images.run import PILLOW_RESIZE, TORCH_RESIZE, encoded_view, variants
from shardkit.images.view import Padding, UpsideDown, View

SCRATCH_CAP = 256 << 20  # in bytes, as native/pack/pack.h has it
Photo = NewType("Photo", bytes)  # laid out as native/pack/layout.h says

_HAVE_KERNELS = frozenset(code for code in Op if code <= Op.BLUR or code is Op.TORCH_BLUR)


class UncoveredError(Exception):
    """The kernels cannot give this sample the CPU path's bytes. Its text is a short reason."""


class Plan(NamedTuple):
    """How the kernels turn a joined buffer into tensors."""

    size: int  # the buffer's bytes
    scratch: int
    shapes: list[tuple[int, int, int, int]]  # each output's (N, H, W, C)
    # Each has its kernel, blocks and threads, the offset and number of its jobs, and the output that it may write.
    launches: list[tuple[int, int, int, int, int, int]]


def pack_jpeg(jpeg: Buffer, seek: Buffer, programs: Sequence[Operations]) -> Photo:
    """One sample's views, in RGB. Only the part of the file that they read is copied."""
    if not len(seek):
        raise UncoveredError("no seek index")
    encoded = _encoded(programs, 3)
    try:
        return Photo(native.pack_jpeg(jpeg, seek, encoded))
    except ValueError as error:
        raise UncoveredError(str(error)) from None


def pack_pixels(pixels: NDArray[Any], programs: Sequence[Operations]) -> Photo:
    """The same for uint8 (H, W, 1 or 3) pixels."""
    encoded = _encoded(programs, pixels.shape[-1])
    try:
        return Photo(native.pack_pixels(np.ascontiguousarray(pixels), encoded))
    except ValueError as error:
        raise UncoveredError(str(error)) from None


def join(outputs: Sequence[Sequence[tuple[Photo, int]]], take: Callable[[int], NDArray[np.uint8]]) -> Plan:
    """Fill `take(size)`. Each output is a tensor, whose rows are given as (photo, number of its view)."""
    if not all(outputs):
        raise ValueError("an output must have a row")
    photos = {id(photo): photo for output in outputs for photo, _ in output}
    numbers = {key: number for number, key in enumerate(photos)}
    rows = [(i, numbers[id(photo)], view) for i, output in enumerate(outputs) for photo, view in output]
    return Plan(*native.join_photos(tuple(photos.values()), tuple(rows), take))


def _encoded(programs: Sequence[Operations], channels: int) -> tuple[tuple[tuple[Any, ...], ...], ...]:
    if not native.BUILT:
        raise UncoveredError("no C extension")
    encoded = []
    for ops in programs:
        own, now = [], channels
        for op in ops:
            own.append(_encoded_op(op, now))
            now = op[1] if op[0] is Op.GREY else now
        encoded.append(tuple(own))
    return tuple(encoded)


def _encoded_op(op: Operation, channels: int) -> tuple[Any, ...]:
    """The kernels copy the C, so what images/run.py leaves to the reference is not covered."""
    if type(op) is View:
        if not op.resizes:
            return encoded_view(op, False, 0, 0, 1)
        if op.height > 100 * op.width:
            raise UncoveredError("a very narrow resize")
        return encoded_view(op, _variant(TORCH_RESIZE if op.as_torch else PILLOW_RESIZE), 0, 0, 1)
    if type(op) is UpsideDown:
        return Op.TRANSPOSE, Image.Transpose.FLIP_TOP_BOTTOM
    if type(op) is Padding:
        if op.border.mode != "constant" or len(op.border.levels) not in (1, channels):
            raise UncoveredError("no kernel for a border that is not one colour")
        return Op.PAD, *op[:4], (op.border.levels * 3)[:3]
    if op[0] not in _HAVE_KERNELS:
        raise UncoveredError(f"no kernel for {Op(op[0]).name}")
    _variant(op[0])
    return op


def _variant(kind: Any) -> bool:
    if (variant := variants[kind]) is None:
        raise UncoveredError(f"{getattr(kind, 'name', kind)} rounds another way here")
    return variant
