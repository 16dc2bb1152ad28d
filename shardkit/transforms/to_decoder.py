"""Says which of torchvision's and timm's steps the decoder can take over, and as which step of crops.py."""

from typing import Any

from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from shardkit.images.view import Border
from shardkit.transforms import crops
from shardkit.transforms.classic import interpolation_of, is_for_pillow, origin_of

SIZED = (v2.Resize, v2.CenterCrop, v2.RandomCrop, v2.RandomResizedCrop)
TIMM_CROP = "timm.data.transforms.RandomResizedCropAndInterpolation"


def to_decoder(step: Any, *, annotated: bool = False, pillow: bool = True) -> crops.Step | None:
    """`pillow` says that under `ImageFolder` the image would still be Pillow's, which always antialiases."""
    kind = type(step)
    if kind is v2.RandomHorizontalFlip:
        return crops.Flip(step.p)
    if kind is v2.RandomVerticalFlip:
        return crops.VerticalFlip(step.p)
    if kind is v2.Pad:
        sides = [step.padding] if isinstance(step.padding, int) else list(step.padding)
        left, top, right, bottom = sides * (4 // len(sides))
        return _pad(step, (left, right, top, bottom), annotated)
    if kind not in SIZED and origin_of(step) != TIMM_CROP:
        return None
    size: Any = tuple(step.size or ())
    if not all(type(side) is int and side > 0 for side in size):
        return None  # The step itself says what is wrong with it.
    if kind is v2.CenterCrop:
        return crops.CenterCrop(size)
    if kind is v2.RandomCrop:
        if not (step.padding or step.pad_if_needed):
            return crops.RandomCrop(size)
        pad = _pad(step, step.padding or (0, 0, 0, 0), annotated)
        return pad and crops.RandomCrop(size, pad, step.pad_if_needed)
    how = interpolation_of(step)
    if kind not in SIZED and isinstance(how, tuple) and [h.value for h in how] == ["bilinear", "bicubic"]:
        return crops.RandomResizedCrop(size, tuple(step.scale), tuple(step.ratio), None)
    antialiased = kind not in SIZED or step.antialias or (pillow and is_for_pillow(step))
    if not antialiased or how not in ("bilinear", "bicubic"):
        return None
    if kind is not v2.Resize:
        return crops.RandomResizedCrop(size, tuple(step.scale), tuple(step.ratio), how == "bicubic")
    if step.max_size is not None and size and (len(size) == 2 or step.max_size <= size[0]):
        return None
    return crops.Resize(size, step.max_size, how == "bicubic")


def _pad(step: Any, sides: Any, annotated: bool) -> crops.Pad | None:
    """`sides` are the left, right, top and bottom."""
    fill, ids = _fill(step.fill, tv_tensors.Image, Image.Image), _fill(step.fill, tv_tensors.Mask)
    if not all(type(side) is int and side >= 0 for side in sides) or fill is None:
        return None
    if annotated and (ids is None or len(ids) != 1 or step.padding_mode != "constant"):
        return None
    left, right, top, bottom = sides
    return crops.Pad(left, right, top, bottom, Border(step.padding_mode, fill, ids[0] if ids else 0))


def _fill(fill: Any, *types: type) -> tuple[int, ...] | None:
    """The levels that the first of these types is padded with, or None if they are not whole bytes."""
    if isinstance(fill, dict):
        fill = next((fill[key] for key in (*types, "others") if key in fill), "missing")
    levels = tuple(fill) if isinstance(fill, list | tuple) else (fill or 0,)
    return tuple(map(int, levels)) if levels and all(level in range(256) for level in levels) else None
