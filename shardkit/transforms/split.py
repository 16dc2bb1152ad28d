"""Splits a user's transform between the decoder, the worker and the batch, by the exact type of each step."""

from dataclasses import dataclass
from typing import Any

import torch
from torchvision import transforms as classic
from torchvision.transforms import v2

from shardkit.errors import OptionError
from shardkit.transforms import crops
from shardkit.transforms.classic import children, name_of, to_v2

Size = tuple[int, int]
_SIZED = (v2.Resize, v2.CenterCrop, v2.RandomCrop, v2.RandomResizedCrop)
_UNSIZING = (v2.RandomIoUCrop, v2.RandomResize, v2.RandomShortestSize, v2.RandomZoomOut, v2.ScaleJitter)
# These take no boxes or masks, so on annotated data they would move the image from under them.
_CLASSIC_MOVERS = (
    *(classic.Resize, classic.CenterCrop, classic.RandomCrop, classic.RandomResizedCrop),
    *(classic.RandomHorizontalFlip, classic.RandomVerticalFlip, classic.Pad, classic.RandomRotation),
    *(classic.RandomAffine, classic.RandomPerspective, classic.ElasticTransform),
)
_POLICIES = tuple(
    getattr(module, name)
    for module in (classic, v2)
    for name in ("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix", "FiveCrop", "TenCrop")
)


@dataclass(frozen=True)
class Plan:
    decoder: list[crops.Step]
    worker: list[Any]
    tail: list[Any]
    decoder_names: list[str]
    fixes_size: bool  # whether all images come out at one size
    size: Size | None  # that size, where it is certain

    @property
    def blocker(self) -> tuple[Any, Any] | None:
        """A worker step, and a crop or resize behind it that the decoder could otherwise have taken."""
        blocked = [step for step in self.worker if type(step) in _SIZED and _for_decoder(step)]
        fast = any(not isinstance(step, crops.Flip) for step in self.decoder)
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


def split(transform: Any, *, annotated: bool, wide: bool) -> Plan:
    """`annotated` says that boxes or masks must move too, and `wide` that pixels start as uint16."""
    steps = flatten(transform)
    if annotated:
        for step in steps:
            _refuse_lone_movers(step)
    fixes_size = _fixes_size(steps, False)
    decoder, names = [], []
    while steps:
        if (taken := _for_decoder(steps[0])) is not None:
            decoder.append(taken)
            names.append(name_of(steps[0]))
        elif not _leaves_pixels(steps[0], wide):
            break
        del steps[0]
    tail: list[Any] = []
    while steps and (_for_tail(steps[-1]) or type(steps[-1]) is v2.ToImage):
        if _for_tail(step := steps.pop()):
            tail.insert(0, step)
    sized = [step for step in decoder if not isinstance(step, crops.Flip)]
    size = sized[-1].size if sized and not steps else ()
    return Plan(decoder, steps, tail, names, fixes_size, (size[0], size[1]) if len(size) == 2 else None)


def flatten(transform: Any) -> list[Any]:
    if transform is None:
        return []
    if type(transform) in (classic.Compose, v2.Compose):
        transform = transform.transforms
    if type(transform) in (list, tuple, torch.nn.Sequential):
        return [step for child in transform for step in flatten(child)]
    if isinstance(transform, type) or not callable(transform):
        fix = f"Call it: {transform.__name__}(...)." if isinstance(transform, type) else "Give a callable."
        raise OptionError(f"transform holds {transform!r}, which is not a step. {fix}")
    if type(step := to_v2(transform)) is v2.Compose:
        return flatten(step)
    return [] if type(step) is v2.ToPureTensor else [step]


def _leaves_pixels(step: Any, wide: bool) -> bool:
    """Whether a step does nothing to a freshly decoded image."""
    if type(step) is v2.ToDtype:
        return step.dtype is (torch.uint16 if wide else torch.uint8)
    return type(step) in (v2.ToImage, v2.Identity)


def _for_tail(step: Any) -> bool:
    return type(step) is v2.Normalize or (type(step) is v2.ToDtype and isinstance(step.dtype, torch.dtype))


def _for_decoder(step: Any) -> crops.Step | None:
    kind = type(step)
    if kind is v2.RandomHorizontalFlip:
        return crops.Flip(step.p)
    if kind not in _SIZED:
        return None
    size: Any = tuple(step.size or ())
    if not all(type(side) is int and side > 0 for side in size):
        return None  # torchvision says what is wrong with it.
    if kind is v2.CenterCrop:
        return crops.CenterCrop(size)
    if kind is v2.RandomCrop:
        return None if step.padding or step.pad_if_needed else crops.RandomCrop(size)
    how = getattr(step.interpolation, "value", step.interpolation)
    if not step.antialias or how not in ("bilinear", "bicubic", 2, 3):  # 2 and 3 are Pillow's numbers.
        return None
    bicubic = how in ("bicubic", 3)
    if kind is v2.RandomResizedCrop:
        return crops.RandomResizedCrop(size, tuple(step.scale), tuple(step.ratio), bicubic)
    if step.max_size is not None and size and (len(size) == 2 or step.max_size <= size[0]):
        return None
    return crops.Resize(size, step.max_size, bicubic)


def _fixes_size(steps: list[Any], fixed: bool) -> bool:
    for step in steps:
        if isinstance(step, _SIZED):
            fixed = fixed or len(step.size or ()) == 2
        elif isinstance(step, _UNSIZING) or getattr(step, "expand", False) is True:
            fixed = False
        elif isinstance(step, v2.Compose):
            fixed = _fixes_size(children(step), fixed)
        elif children(step):
            fixed = fixed and all(_fixes_size([child], fixed) for child in children(step))
    return fixed


def _refuse_lone_movers(step: Any) -> None:
    name = type(step).__name__
    labels_only = 'or load without them: fields=("image", "label"), and no sample_transform, which gets all'
    if isinstance(step, _CLASSIC_MOVERS):
        base = next(kind.__name__ for kind in _CLASSIC_MOVERS if isinstance(step, kind))
        raise OptionError(
            f"The classic {name} would move the image and leave its boxes and masks behind. "
            f"Use torchvision.transforms.v2.{base}, {labels_only}."
        )
    if isinstance(step, _POLICIES):
        raise OptionError(
            f"{name} moves the image and cannot move boxes or masks. Use v2 steps that can, such as "
            f"RandomAffine and RandomPhotometricDistort, {labels_only}."
        )
    if isinstance(step, v2.ConvertBoundingBoxFormat) and getattr(step.format, "name", step.format) != "XYXY":
        raise OptionError(
            "A batch's boxes are always XYXY. Take ConvertBoundingBoxFormat out of transform, and convert "
            "them in your loop with torchvision.ops.box_convert."
        )
    for child in children(step):
        _refuse_lone_movers(child)
