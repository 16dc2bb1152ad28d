"""A program: what is to be done to a stored image, as plain data. Any back end runs it to the same bytes."""

import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardkit.images.view import Move, Padding, UpsideDown, View


class Op(enum.IntEnum):
    """The first item of an operation that is a plain tuple. _native.pyi gives the other items."""

    VIEW = 0
    PAD = 1
    TRANSPOSE = 2
    WARP = 3
    TABLE = 4
    BRIGHTNESS = 5
    CONTRAST = 6
    SATURATION = 7
    SHARPNESS = 8
    HUE = 9
    GREY = 10
    AUTOCONTRAST = 11
    EQUALIZE = 12
    PERMUTE = 13
    BLUR = 14
    TORCH_BRIGHTNESS = 15
    TORCH_CONTRAST = 16
    TORCH_SATURATION = 17
    TORCH_SHARPNESS = 18
    TORCH_HUE = 19
    TORCH_GREY = 20
    TORCH_AUTOCONTRAST = 21
    TORCH_BLUR = 22
    TORCH_WARP = 23


Operation = View | Padding | UpsideDown | tuple[Any, ...]
Operations = tuple[Operation, ...]  # The first is a view of the stored image.

# These make each pixel from that pixel alone, so a later crop or mirror can go before them.
_PER_PIXEL = {Op.TABLE, Op.BRIGHTNESS, Op.SATURATION, Op.HUE, Op.GREY, Op.PERMUTE}
_PER_PIXEL |= {Op.TORCH_BRIGHTNESS, Op.TORCH_SATURATION, Op.TORCH_HUE, Op.TORCH_GREY}
_new = tuple.__new__


class Program(NamedTuple):
    source: Any  # a `Original`
    ops: Operations
    height: int  # These three are the result's.
    width: int
    channels: int

    @property
    def is_costly(self) -> bool:
        """Whether it does more than copy."""
        return len(self.ops) > 1 or self.ops[0].resizes  # type: ignore[union-attr]

    def then(self, op: tuple[Any, ...]) -> "Program":
        """With one more operation that is a plain tuple."""
        source, ops, *shape = self
        return _new(Program, (source, (*ops, op), *shape_after(op, *shape)))

    def moved(self, *moves: Move) -> "Program":
        ops = functools.reduce(_with_move, moves, self.ops)
        return _new(Program, (self.source, ops, moves[-1].out_height, moves[-1].out_width, self.channels))


def shape_after(op: Operation, height: int, width: int, channels: int) -> tuple[int, int, int]:
    if type(op) is not tuple:
        return op.out_height, op.out_width, channels  # type: ignore[union-attr]
    if (code := op[0]) in _PER_PIXEL:
        return height, width, op[1] if code is Op.GREY or code is Op.TORCH_GREY else channels
    if code is Op.WARP or code is Op.TORCH_WARP:
        return op[1], op[2], channels
    return (width, height, channels) if code is Op.TRANSPOSE else (height, width, channels)


def narrowed(moves: Sequence[Move]) -> Operations:
    """Operations that give the pixels of these moves, with each crop as early as it can be."""
    return functools.reduce(_with_move, moves[1:], (moves[0],))


def _with_move(ops: Operations, move: Move) -> Operations:
    if not isinstance(move, View):
        return (*ops, move)
    ops = _cropped(ops, *move[:4])
    ops = _mirrored(ops) if move.mirror_before else ops
    if not move.resizes:
        return ops
    if type(last := ops[-1]) is View and not last.resizes:
        return (*ops[:-1], _new(View, (*last[:5], *move[5:])))
    return (*ops, _new(View, (0, 0, move.height, move.width, False, *move[5:])))


def _cropped(ops: Operations, top: int, left: int, height: int, width: int) -> Operations:
    at = _last_not_per_pixel(ops)
    before, op, after = ops[:at], ops[at], ops[at + 1 :]
    if type(op) is View:
        return (*before, op.cropped(top, left, height, width), *after)
    if type(op) is UpsideDown:
        before = _cropped(before, op.out_height - top - height, left, height, width)
        return (*before, UpsideDown(height, width), *after)
    if type(op) is Padding and op.border.mode == "constant":
        inner_height, inner_width = _size(before)
        y, x = max(top - op.top, 0), max(left - op.left, 0)
        rows = min(top + height - op.top, inner_height) - y
        columns = min(left + width - op.left, inner_width) - x
        if rows > 0 and columns > 0:
            border = Padding(max(op.top - top, 0), max(op.left - left, 0), height, width, op.border)
            borders = [border] * ((rows, columns) != (height, width))
            return (*_cropped(before, y, x, rows, columns), *borders, *after)
    if (size := _size(ops)) == (height, width):
        return ops
    return (*ops[: at + 1], View.whole(*size).cropped(top, left, height, width), *after)


def _mirrored(ops: Operations) -> Operations:
    at = _last_not_per_pixel(ops)
    if type(op := ops[at]) is View:
        return (*ops[:at], op.mirrored(), *ops[at + 1 :])
    return (*ops, View.whole(*_size(ops)).mirrored())


def _last_not_per_pixel(ops: Operations) -> int:
    at = len(ops) - 1
    while type(ops[at]) is tuple and ops[at][0] in _PER_PIXEL:
        at -= 1
    return at


def _size(ops: Operations) -> tuple[int, int]:
    shape = (0, 0, 0)
    for op in ops:
        shape = shape_after(op, *shape)
    return shape[:2]
