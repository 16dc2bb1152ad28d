"""Gives a v2 step's draws to a pair that is larger than its image. v2 itself takes images of one size."""

from typing import Any

import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from shardkit.errors import OptionError
from shardkit.fields.pairs import multiple_of, size_fault
from shardkit.transforms.classic import is_torchvision_v2
from shardkit.transforms.forms import size_of

_RESIZES = (v2.Resize, v2.RandomResize, v2.RandomShortestSize, v2.ScaleJitter)
_IN_PIXELS = (v2.Pad.__module__, v2.RandomErasing.__module__)  # Their steps draw sizes and places.
_AT_ANY_SIZE = (v2.RandomHorizontalFlip, v2.RandomVerticalFlip, v2.JPEG)  # the exceptions among them


def follow(step: Any, name: str, pair: Any, before: tuple[int, int], after: tuple[int, int]) -> Any:
    """The pair, for an image that the step took from one size to another.

    torch's generator must be as it was before that, so that the step draws the same again.
    """
    if not (times := multiple_of(size_of(pair), before)):
        raise OptionError(size_fault(name, size_of(pair), before))
    kind, size = type(step), [times * side for side in after]
    if kind in _AT_ANY_SIZE or (is_torchvision_v2(step) and kind.__module__ not in _IN_PIXELS):
        return step(pair)
    if kind is v2.RandomRotation and step.center is None and not step.expand:
        return step(pair)
    if kind in _RESIZES:
        return F.resize(pair, size, step.interpolation, antialias=step.antialias)
    if kind is v2.CenterCrop:
        corner = (
            round((old - new) / 2) if new <= old else -((new - old) // 2) for old, new in zip(before, after)
        )
        return F.crop(pair, *(times * side for side in corner), *size)
    if kind is v2.Pad:
        return _padded(step, pair, [step.padding] if isinstance(step.padding, int) else step.padding, times)
    if kind not in (v2.RandomCrop, v2.RandomResizedCrop):
        raise OptionError(
            f'it cannot give the pair "{name}", which is {times} times as large as the image, the same change. '
            "Crops, flips, resizes, Pad, RandomRotation and colour steps can"
        )
    drawn = step.make_params([torch.empty(1, 1, 1).expand(1, *before)])
    rectangle = [times * drawn[key] for key in ("top", "left", "height", "width")]
    if kind is v2.RandomResizedCrop:
        return F.resized_crop(pair, *rectangle, size, step.interpolation, step.antialias)
    return F.crop(_padded(step, pair, drawn["padding"], times) if drawn["needs_pad"] else pair, *rectangle)


def _padded(step: Any, pair: Any, sides: Any, times: int) -> Any:
    fill = step.fill.get(type(pair), step.fill.get("others")) if isinstance(step.fill, dict) else step.fill
    return F.pad(pair, [times * side for side in sides], fill, step.padding_mode)
