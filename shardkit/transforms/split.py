"""Splits a user's transform between the decoder, the worker and the batch, by the exact type of each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchvision import transforms as classic
from torchvision.transforms import v2

from shardkit.errors import OptionError
from shardkit.fields.kinds import FOLLOWERS
from shardkit.transforms import crops
from shardkit.transforms.classic import children, for_pillow, makes_tensors, name_of, origin_of, to_v2
from shardkit.transforms.ending import boxes_first, split_ending
from shardkit.transforms.to_decoder import SIZED, TIMM_CROP, to_decoder

Size = tuple[int, int]
_UNSIZING = (v2.RandomIoUCrop, v2.RandomResize, v2.RandomShortestSize, v2.RandomZoomOut, v2.ScaleJitter)
# Those of these that get no v2 twin, such as a subclass, would move the image from under its boxes and masks.
_CLASSIC_MOVERS = (
    *(classic.Resize, classic.CenterCrop, classic.RandomCrop, classic.RandomResizedCrop),
    *(classic.RandomHorizontalFlip, classic.RandomVerticalFlip, classic.Pad, classic.RandomRotation),
    *(classic.RandomAffine, classic.RandomPerspective, classic.ElasticTransform),
)
OR_WITHOUT_THEM = 'or load without them: fields=("image", "label"), and no sample_transform, which gets all'
_POLICIES = tuple(
    getattr(module, name)
    for module in (classic, v2)
    for name in ("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix", "FiveCrop", "TenCrop")
)


@dataclass(frozen=True)
class Plan:
    decoder: list[crops.Step]
    worker: list[Any]
    tail: list[Any]  # the closing conversion, which runs on the batch
    erasing: list[Any]  # the steps after it: a worker draws their rectangles, and the batch is erased
    decoder_names: list[str]
    fixes_size: bool  # whether all images come out at one size
    decoded_size: Size | None  # of the images that leave the decoder, where it is certain
    free: bool  # whether `ImageFolder` would still hold a Pillow image after the decoder's steps
    converts: bool  # whether `ToTensor` or its like comes after the worker's steps

    @property
    def size(self) -> Size | None:
        """Of the finished images, where it is certain."""
        return None if self.worker else self.decoded_size

    @property
    def blocker(self) -> tuple[Any, Any] | None:
        """A worker step, and a crop or resize behind it that the decoder could otherwise have taken."""
        blocked = [step for step in self.worker if type(step) in SIZED and to_decoder(step)]
        fast = any(not isinstance(step, crops.FLIPS) for step in self.decoder)
        return (self.worker[0], blocked[0]) if blocked and not fast else None

    @property
    def may_unblock(self) -> bool:
        """Whether that crop can go first. Geometry in another order is another transform."""
        ahead = self.worker[: self.worker.index(self.blocker[1])] if self.blocker else []
        return bool(ahead) and not any(
            isinstance(step, _CLASSIC_MOVERS) or type(step).__module__ == v2.Pad.__module__ for step in ahead
        )

    def explain_blocker(self) -> list[str]:
        if self.blocker is None:
            return []
        first, crop = map(name_of, self.blocker)
        fix = (
            f"Put {crop} first." if self.may_unblock else f"With {crop} first it would be faster, and differ."
        )
        return [f"{first} comes before {crop}, so whole images are decoded. {fix}"]


def split(transform: Any, *, annotated: bool, wide: bool, defers: bool = False) -> Plan:
    """`annotated` says that boxes or masks must move too, and `wide` that pixels start as uint16.

    `defers` says that nothing needs the erased image before the batch does.
    """
    steps = flatten(transform)
    for step in steps if annotated else ():
        refuse_lone_movers(step)
    fixed, free, decoder, names = fixes_size(steps, False), not wide, [], []
    while steps:
        if (taken := to_decoder(steps[0], annotated=annotated, pillow=free)) is not None:
            decoder.append(taken)
            names.append(name_of(steps[0]))
        elif not _leaves_pixels(steps[0], wide):
            break
        free = free and type(steps[0]) is not v2.ToImage
        del steps[0]
    worker, tail, erasing = split_ending(boxes_first(steps) if defers else steps)
    if erasing and not defers:
        worker, tail, erasing = steps, [], []
    sized = [step for step in decoder if not isinstance(step, crops.FLIPS)]
    size: Any = getattr(sized[-1], "size", ()) if sized else ()
    decoded_size = (size[0], size[1]) if len(size) == 2 else None
    converts = any(map(makes_tensors, steps[len(worker) :]))
    return Plan(decoder, worker, tail, erasing, names, fixed, decoded_size, free, converts)


def flatten(transform: Any) -> list[Any]:
    """A transform's steps in one list, as v2 steps where they have a twin."""
    steps = _flatten(transform)
    first = next((i for i, step in enumerate(steps) if makes_tensors(step)), 0)
    return [*map(for_pillow, steps[:first]), *steps[first:]]


def _flatten(transform: Any) -> list[Any]:
    if transform is None:
        return []
    if type(transform) in (classic.Compose, v2.Compose):
        transform = transform.transforms
    if type(transform) in (list, tuple, torch.nn.Sequential):
        return [step for child in transform for step in _flatten(child)]
    if isinstance(transform, type) or not callable(transform):
        fix = f"Call it: {transform.__name__}(...)." if isinstance(transform, type) else "Give a callable."
        raise OptionError(f"transform holds {transform!r}, which is not a step. {fix}")
    if type(step := to_v2(transform)) is v2.Compose:
        return _flatten(step)
    return [] if type(step) is v2.ToPureTensor else [step]


def _leaves_pixels(step: Any, wide: bool) -> bool:
    """Whether a step does nothing to a freshly decoded image."""
    if type(step) is v2.ToDtype:
        return step.dtype is (torch.uint16 if wide else torch.uint8)
    return type(step) in (v2.ToImage, v2.Identity)


def fixes_size(steps: Sequence[Any], fixed: bool) -> bool:
    """Whether all images leave these steps at one size. `fixed` says whether they all came at one."""
    for step in steps:
        if isinstance(step, SIZED) or origin_of(step) == TIMM_CROP:
            fixed = fixed or len(step.size or ()) == 2
        elif isinstance(step, _UNSIZING) or getattr(step, "expand", False) is True:
            fixed = False
        elif isinstance(step, v2.Compose):
            fixed = fixes_size(children(step), fixed)
        elif children(step):
            fixed = fixed and all(fixes_size([child], fixed) for child in children(step))
    return fixed


def refuse_lone_movers(step: Any) -> None:
    name = type(step).__name__
    if isinstance(step, _CLASSIC_MOVERS):
        base = next(kind.__name__ for kind in _CLASSIC_MOVERS if isinstance(step, kind))
        raise OptionError(
            f"The classic {name} would move the image and leave its {FOLLOWERS} behind. "
            f"Use torchvision.transforms.v2.{base}, {OR_WITHOUT_THEM}."
        )
    if isinstance(step, _POLICIES):
        raise OptionError(
            f"{name} moves the image and cannot move {FOLLOWERS}. Use v2 steps that can, such as "
            f"RandomAffine and RandomPhotometricDistort, {OR_WITHOUT_THEM}."
        )
    if isinstance(step, v2.ConvertBoundingBoxFormat) and getattr(step.format, "name", step.format) != "XYXY":
        raise OptionError(
            "A batch's boxes are always XYXY. Take ConvertBoundingBoxFormat out of transform, and convert "
            "them in your loop with torchvision.ops.box_convert."
        )
    if name == "SanitizeKeyPoints":
        raise OptionError(
            "Take SanitizeKeyPoints out of transform: a point that leaves the image gets visibility 0."
        )
    for child in children(step):
        refuse_lone_movers(child)
