"""Gives a step's draws or moves to a pair that is larger than its image. v2 itself takes images of one size."""

from typing import Any

import torch
from PIL import Image
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from shardkit.errors import OptionError
from shardkit.fields.pairs import multiple_of, size_fault
from shardkit.images.view import Move, Padding, UpsideDown, View
from shardkit.transforms.known import for_type, is_torchvision
from shardkit.transforms.recording import size_of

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
    if kind in _AT_ANY_SIZE or (is_torchvision(step) and kind.__module__ not in _IN_PIXELS):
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


def moved(name: str, pair: Any, move: Move) -> Any:
    """A pair after one move that was scaled to its size."""
    if isinstance(move, View):
        pair = F.crop(pair, *move[:4])
        pair = F.horizontal_flip(pair) if move.mirror_before else pair
        how = v2.InterpolationMode.BICUBIC if move.bicubic else v2.InterpolationMode.BILINEAR
        return F.resize(pair, [move.out_height, move.out_width], how)
    if isinstance(move, UpsideDown):
        return F.vertical_flip(pair)
    if isinstance(move, Padding):
        height, width = size_of(pair)
        sides = [move.left, move.top, move.out_width - width - move.left, move.out_height - height - move.top]
        return F.pad(
            pair, sides, list(move.border.levels) if any(move.border.levels) else None, move.border.mode
        )
    if not isinstance(pair, Image.Image):
        raise OptionError(
            f'it cannot warp the larger pair "{name}" as a tensor. Put it before ToTensor or ToImage'
        )
    method = Image.Transform.AFFINE if len(move.matrix) == 6 else Image.Transform.PERSPECTIVE
    return pair.transform((move.out_width, move.out_height), method, move.matrix, Image.Resampling.BILINEAR)


def _padded(step: Any, pair: Any, sides: Any, times: int) -> Any:
    return F.pad(pair, [times * side for side in sides], for_type(step.fill, type(pair)), step.padding_mode)
