"""Reads a transform's leading crops and flips off its steps, so that they need no Python for each sample.

If nothing but a conversion to floats follows them, no step runs in a worker at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torchvision import transforms as classic
from torchvision import tv_tensors
from torchvision.transforms import v2

from shardkit.images.view import Border
from shardkit.transforms import crops, known
from shardkit.transforms.known import name_of, origin_of

Size = tuple[int, int]
_PILLOWS_NUMBERS = {2: "bilinear", 3: "bicubic"}


@dataclass(frozen=True)
class Plan:
    decoder: list[crops.DecoderStep]
    decoder_names: list[str]
    form: type  # of the image after the decoder's steps: Pillow's, a tensor or a tv_tensors.Image
    planar: bool  # whether torch would have laid that tensor out in planes
    rest: list[Any]  # the steps after the decoder's
    tail: list[Any] | None  # those as v2's `ToDtype` and `Normalize`, if they only convert to floats
    fixes_size: bool  # whether all images come out at one size
    decoded_size: Size | None  # of the images that leave the decoder, where it is certain

    @property
    def size(self) -> Size | None:
        """Of the finished images, where it is certain."""
        return None if self.tail is None else self.decoded_size

    @property
    def late_crop(self) -> Any:
        """A crop or resize behind colour steps. If it came first, they would have fewer pixels to work on."""
        if all(isinstance(step, crops.FLIPS) for step in self.decoder):
            for at, step in enumerate(self.rest):
                if type(step) in known.SIZED:
                    return step if at and to_decoder(step, Image.Image) else None
                if known.is_torchvision(step) and not known.moves_nothing(step):
                    break
        return None


def split(transform: Any, *, annotated: bool, wide: bool) -> Plan:
    """`annotated` says that boxes or masks must move too, and `wide` that pixels start as uint16."""
    steps = known.flatten(transform)
    if steps and origin_of(steps[0]) == known.PRESET:
        steps[:1] = _preset_steps(steps[0])
    fixed, decoder, names, planar = known.fixes_size(steps, False), [], [], False
    form: type = torch.Tensor if wide else Image.Image
    while steps:
        step = steps[0]
        if (taken := to_decoder(step, form, annotated=annotated, wide=wide)) is not None:
            decoder.append(taken)
            names.append(name_of(step))
            pads = isinstance(taken, crops.Pad) or getattr(taken, "pad", None) is not None
            planar = planar or (
                form is not Image.Image and (pads or isinstance(taken, crops.RandomResizedCrop))
            )
        elif type(step) is v2.ToImage:
            form = tv_tensors.Image
        elif known.makes_bytes(step) and form is Image.Image:
            form = torch.Tensor
        elif not _does_nothing(step, wide):
            break
        del steps[0]
    sized = [step for step in decoder if not isinstance(step, crops.FLIPS)]
    size: Any = getattr(sized[-1], "size", ()) if sized else ()
    decoded_size = (size[0], size[1]) if len(size) == 2 else None
    return Plan(decoder, names, form, planar, steps, _as_tail(steps), fixed, decoded_size)


def _preset_steps(preset: Any) -> list[Any]:
    crop = [classic.Resize(preset.resize_size, preset.interpolation), classic.CenterCrop(preset.crop_size)]
    floats = [classic.ConvertImageDtype(torch.float32), classic.Normalize(preset.mean, preset.std)]
    return [*crop, classic.PILToTensor(), *floats]


def _does_nothing(step: Any, wide: bool) -> bool:
    return type(step) is v2.Identity or (
        type(step) is v2.ToDtype and step.dtype is (torch.uint16 if wide else torch.uint8)
    )


def _as_tail(steps: Sequence[Any]) -> list[Any] | None:
    tail: list[Any] = []
    for step in steps:
        if known.scales(step) and not tail:
            tail.append(v2.ToDtype(torch.get_default_dtype(), scale=True))
        elif type(step) in known.NORMALIZES:
            mean, std = (torch.as_tensor(values, dtype=torch.float64) for values in (step.mean, step.std))
            if any(values.shape[1:] not in ((), (1, 1)) for values in (mean, std)):
                return None
            tail.append(v2.Normalize(mean.flatten().tolist(), std.flatten().tolist()))
        elif type(step) in (v2.ToDtype, v2.ConvertImageDtype, classic.ConvertImageDtype):
            if not (isinstance(step.dtype, torch.dtype) and step.dtype.is_floating_point):
                return None
            tail.append(v2.ToDtype(step.dtype, scale=getattr(step, "scale", True)))
        elif type(step) is not v2.ToPureTensor:
            return None
    return tail


def to_decoder(
    step: Any, form: type, *, annotated: bool = False, wide: bool = False
) -> crops.DecoderStep | None:
    """The step of crops.py that does the same to an image in this form, if there is one."""
    kind, on_pillow = type(step), form is Image.Image
    if kind in (v2.RandomHorizontalFlip, classic.RandomHorizontalFlip):
        return crops.HorizontalFlip(step.p)
    if kind in (v2.RandomVerticalFlip, classic.RandomVerticalFlip):
        return crops.VerticalFlip(step.p)
    if kind in (v2.Pad, classic.Pad):
        return _pad(step, step.padding, form, annotated)
    if kind not in known.SIZED and origin_of(step) != known.TIMM_CROP:
        return None
    size: Any = (step.size,) if type(step.size) is int else tuple(step.size or ())
    if not all(type(side) is int and side > 0 for side in size) or len(size) > 2:
        return None  # The step itself says what is wrong with it.
    if kind in (v2.CenterCrop, classic.CenterCrop):
        return crops.CenterCrop(size)
    if kind in (v2.RandomCrop, classic.RandomCrop):
        if not (step.padding or step.pad_if_needed):
            return crops.RandomCrop(size)
        sides: Any = step.padding or 0
        if kind is v2.RandomCrop and step.padding:  # It keeps them as left, right, top and bottom.
            sides = [sides[0], sides[2], sides[1], sides[3]]
        pad = _pad(step, sides, form, annotated)
        return pad and crops.RandomCrop(size, pad, step.pad_if_needed)
    # On a uint8 tensor, the classic steps resize in floats.
    if not (
        on_pillow or (getattr(step, "antialias", True) is True and (wide or isinstance(step, v2.Transform)))
    ):
        return None
    how = step.interpolation
    if isinstance(how, tuple) and [getattr(each, "value", each) for each in how] == ["bilinear", "bicubic"]:
        return crops.RandomResizedCrop(size, tuple(step.scale), tuple(step.ratio), None, not on_pillow)
    how = _PILLOWS_NUMBERS.get(how) if isinstance(how, int) else getattr(how, "value", how)
    if how not in ("bilinear", "bicubic"):
        return None
    if kind not in (v2.Resize, classic.Resize):
        return crops.RandomResizedCrop(
            size, tuple(step.scale), tuple(step.ratio), how == "bicubic", not on_pillow
        )
    if step.max_size is not None and size and (len(size) == 2 or step.max_size <= size[0]):
        return None
    return crops.Resize(size, step.max_size, how == "bicubic", not on_pillow)


def _pad(step: Any, sides: Any, form: type, annotated: bool) -> crops.Pad | None:
    sides = [sides] if isinstance(sides, int) else list(sides) if isinstance(sides, list | tuple) else []
    fill, ids = _fill(step.fill, form), _fill(step.fill, tv_tensors.Mask)
    if (
        len(sides) not in (1, 2, 4)
        or not all(type(side) is int and side >= 0 for side in sides)
        or fill is None
    ):
        return None
    if annotated and (ids is None or len(ids) != 1 or step.padding_mode != "constant"):
        return None
    left, top, right, bottom = sides * (4 // len(sides))
    return crops.Pad(left, right, top, bottom, Border(step.padding_mode, fill, ids[0] if ids else 0))


def _fill(fill: Any, kind: type) -> tuple[int, ...] | None:
    """The levels that this type is padded with, or None if they are not whole bytes."""
    fill = known.for_type(fill, kind)
    levels = tuple(fill) if isinstance(fill, list | tuple) else (fill or 0,)
    return tuple(map(int, levels)) if levels and all(level in range(256) for level in levels) else None
