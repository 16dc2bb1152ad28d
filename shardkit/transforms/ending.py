"""Leaves a pipeline's closing conversion to the device, with the `RandomErasing` that may follow it."""

from collections.abc import Sequence
from typing import Any

import torch
from torchvision.transforms import v2

from shardkit.device.convert import Conversion
from shardkit.device.ops import check_channels
from shardkit.images.unconverted import Patch, Unconverted
from shardkit.transforms.classic import origin_of
from shardkit.transforms.forms import is_bytes

_ON_BOXES = (v2.SanitizeBoundingBoxes, v2.ConvertBoundingBoxFormat, v2.ClampBoundingBoxes)
_TIMM_ERASING = "timm.data.random_erasing.RandomErasing"


def split_ending(steps: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The steps before the ending, its `ToDtype` and `Normalize` steps, and the erasing steps after those."""
    ahead, tail, erasing = list(steps), [], []  # type: list[Any], list[Any], list[Any]
    while ahead and (type(ahead[-1]) is v2.RandomErasing or origin_of(ahead[-1]) == _TIMM_ERASING):
        erasing.insert(0, ahead.pop())
    while ahead and (_converts(ahead[-1]) or type(ahead[-1]) is v2.ToImage):
        if _converts(step := ahead.pop()):
            tail.insert(0, step)
    return (ahead, tail, erasing) if tail or not erasing else (list(steps), [], [])


def boxes_first(steps: Sequence[Any]) -> list[Any]:
    """The closing steps that touch only boxes, moved ahead of the conversion so that it can be the ending."""
    ahead, on_boxes = list(steps), list[Any]()
    while ahead and type(ahead[-1]) in _ON_BOXES:
        on_boxes.insert(0, ahead.pop())
    start = len(ahead)
    while start and (_converts(ahead[start - 1]) or type(ahead[start - 1]) is v2.ToImage):
        start -= 1
    return [*ahead[:start], *on_boxes, *ahead[start:]]


def _converts(step: Any) -> bool:
    return type(step) is v2.Normalize or (type(step) is v2.ToDtype and isinstance(step.dtype, torch.dtype))


class Ending:
    def __init__(self, tail: Sequence[Any], erasing: Sequence[Any]) -> None:
        self.steps, self._erasing = [*tail, *erasing], erasing
        converts = bool(tail) and type(tail[0]) is v2.ToDtype and tail[0].dtype.is_floating_point
        unfused, ops = Conversion(tail).fold(torch.uint8) if converts else ([], None)
        self._ops = None if unfused else ops
        self.defers = self._ops is not None  # for uint8 images

    def deferred(self, image: Any) -> Unconverted | None:
        """The image with what is left to do to it, or None if the steps must run on it here."""
        if self._ops is None or not is_bytes(image):
            return None
        check_channels("Normalize", self._ops.mean, self._ops.std, len(image))
        canvas = _Canvas(image.shape, self._ops.dtype)
        for step in self._erasing:
            if type(step) is not v2.RandomErasing:
                step(canvas)
            elif torch.rand(1) < step.p and (drawn := step.make_params([image]))["v"] is not None:
                top, left = drawn["i"], drawn["j"]
                canvas[:, top : top + drawn["h"], left : left + drawn["w"]] = drawn["v"]
        values = torch.cat(canvas.values) if canvas.values else None
        return Unconverted(image, self._ops, tuple(canvas.patches), values)


class _Canvas:
    """Stands for the float image, and notes what an erasing step writes to it."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)
        self.patches: list[Patch] = []
        self.values: list[torch.Tensor] = []

    def size(self) -> torch.Size:
        return self.shape

    def __setitem__(self, where: tuple[slice, ...], values: torch.Tensor) -> None:
        _, rows, columns = where
        height, width = rows.stop - rows.start, columns.stop - columns.start
        self.patches.append(Patch(0, rows.start, columns.start, height, width, tuple(values.shape)))
        self.values.append(values.to(self.dtype).flatten())
