"""What the loader knows of a step by its type alone."""

import dis
import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torchvision import transforms as classic
from torchvision import tv_tensors
from torchvision.transforms import v2

from shardkit.errors import OptionError
from shardkit.transforms.walk import reachable


@functools.cache
def _both(*names: str) -> tuple[type, ...]:
    return tuple(getattr(module, name) for name in names for module in (classic, v2) if hasattr(module, name))


COMPOSES = (*_both("Compose"), torch.nn.Sequential)
CONTAINERS = (*COMPOSES, *_both("RandomApply", "RandomChoice", "RandomOrder"))
SIZED = _both("Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop")
POLICIES = _both("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix")
SEVERAL_VIEWS = _both("FiveCrop", "TenCrop")
NORMALIZES = _both("Normalize")
TIMM_CROP = "timm.data.transforms.RandomResizedCropAndInterpolation"
PRESET = "torchvision.transforms._presets.ImageClassification"  # what `weights.transforms()` gives
_UNSIZING = (v2.RandomIoUCrop, v2.RandomResize, v2.RandomShortestSize, v2.RandomZoomOut, v2.ScaleJitter)
_ALBUMENTATIONS_SIZED = (
    *("Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop"),
    *("RandomSizedCrop", "RandomSizedBBoxSafeCrop", "CropNonEmptyMaskIfExists"),
)
_ALBUMENTATIONS_UNSIZING = (
    "RandomScale",
    "BBoxSafeRandomCrop",
    "RandomCropFromBorders",
    "RandomCropNearBBox",
)
_STILL_MODULES = (v2.ColorJitter.__module__, v2.ToImage.__module__)
_STILL = _both(
    *("ColorJitter", "Grayscale", "RandomGrayscale", "GaussianBlur", "GaussianNoise", "JPEG"),
    *("RandomInvert", "RandomPosterize", "RandomSolarize", "RandomAdjustSharpness", "RandomAutocontrast"),
    *("RandomEqualize", "RandomErasing", "ConvertImageDtype", "ToTensor", "Normalize", "Identity"),
)


def origin_of(step: Any) -> str:
    """A step's class by name, so that libraries are known without importing them."""
    return f"{type(step).__module__}.{type(step).__name__}"


def name_of(step: Any) -> str:
    size = getattr(step, "size", None) if type(step) in SIZED else None
    if size is not None:
        return f"{type(step).__name__}({'x'.join(map(str, [size] if isinstance(size, int) else size))})"
    if inner := children(step):
        return f"{type(step).__name__}({', '.join(map(name_of, inner))})"
    return str(getattr(getattr(step, "func", step), "__name__", type(step).__name__))


def children(step: Any) -> list[Any]:
    if type(step) not in CONTAINERS:
        return []
    return list(step if type(step) is torch.nn.Sequential else step.transforms)


def flatten(transform: Any) -> list[Any]:
    """A transform's steps in one list."""
    if transform is None:
        return []
    if type(transform) in (*COMPOSES, list, tuple):
        return [
            step
            for child in children(transform) or getattr(transform, "transforms", transform)
            for step in flatten(child)
        ]
    if isinstance(transform, type) and any("__call__" in vars(kind) for kind in transform.__mro__):
        raise OptionError(
            f"transform holds {transform!r}, which is not a step. Call it: {transform.__name__}(...)."
        )
    if not callable(transform):
        raise OptionError(f"transform holds {transform!r}, which is not a step. Give a callable.")
    return [transform]


def is_torchvision(step: Any) -> bool:
    """Whether all of a step's code is torchvision's own."""
    return type(step).__module__.startswith(classic.__name__) and type(step) not in _both("Lambda")


def is_albumentations(step: Any) -> bool:
    bases = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(step).__mro__)
    return any(
        base in (("albumentations", "BaseCompose"), ("albumentations", "BasicTransform")) for base in bases
    )


def scales(step: Any) -> bool:
    """Whether this is `ToTensor`, or timm's form of it."""
    return type(step) in _both("ToTensor") or origin_of(step) == "timm.data.transforms.MaybeToTensor"


def makes_bytes(step: Any) -> bool:
    """Whether this makes a Pillow image its uint8 tensor."""
    return (
        type(step) in _both("PILToTensor", "ToImage")
        or origin_of(step) == "timm.data.transforms.MaybePILToTensor"
    )


def for_type(setting: Any, kind: type) -> Any:
    """A v2 step's `fill` or `dtype` for inputs of this type. It may be one for all, or a dict."""
    return setting.get(kind, setting.get("others")) if isinstance(setting, dict) else setting


def takes_annotations(step: Any) -> bool:
    """Whether this is a v2 step to hand them to. A `Lambda` is meant for the image, unless it names their types."""
    if isinstance(step, v2.Lambda):
        kinds = tv_tensors.BoundingBoxes, tv_tensors.Mask, getattr(tv_tensors, "KeyPoints", tv_tensors.Mask)
        return any(issubclass(kind, step.types) for kind in kinds) and not issubclass(
            torch.Tensor, step.types
        )
    return isinstance(step, v2.Transform) and not isinstance(step, POLICIES)


def moves_nothing(step: Any) -> bool:
    if inner := children(step):
        return all(map(moves_nothing, inner))
    if type(step) is v2.ToDtype:
        return isinstance(step.dtype, torch.dtype)
    return type(step) in _STILL or type(step).__module__ in _STILL_MODULES


def fixes_size(steps: Sequence[Any], fixed: bool) -> bool:
    """Whether all images leave these steps at one size. `fixed` says whether they all came at one."""
    for step in steps:
        if isinstance(step, SIZED) or origin_of(step) == TIMM_CROP:
            fixed = fixed or (not isinstance(step.size, int) and len(step.size or ()) == 2)
        elif isinstance(step, _UNSIZING) or (is_torchvision(step) and getattr(step, "expand", False) is True):
            fixed = False
        elif is_albumentations(step):
            fixed = _albumentations_fixes_size(step, fixed)
        elif type(step) in COMPOSES:
            fixed = fixes_size(children(step), fixed)
        else:
            fixed = origin_of(step) == PRESET or (
                fixed and all(fixes_size([child], fixed) for child in children(step))
            )
    return fixed


def _albumentations_fixes_size(step: Any, fixed: bool) -> bool:
    name, inner = type(step).__name__, getattr(step, "transforms", ())
    if name in ("Compose", "ReplayCompose", "Sequential") and step.p == 1:
        return fixes_size(inner, fixed)
    if name in _ALBUMENTATIONS_SIZED and step.p == 1:
        return True
    return (
        fixed and name not in _ALBUMENTATIONS_UNSIZING and all(fixes_size([child], True) for child in inner)
    )


def idle_steps(steps: Sequence[Any]) -> set[int]:
    """The ids of the `ToDtype` steps that a `ToImage` or its like follows, with no `Normalize` between."""
    idle: set[int] = set()
    for pipeline in [
        list(steps),
        *(children(value) for value in reachable(steps) if type(value) in COMPOSES),
    ]:
        waiting: list[int] = []
        for step in pipeline:
            inside = list(reachable(step))
            if any(scales(value) or makes_bytes(value) or _names_a_conversion(value) for value in inside):
                idle.update(waiting)
            waiting += [id(value) for value in inside if type(value) is v2.ToDtype]
            if any(type(value) in (*NORMALIZES, *_both("ToPILImage")) for value in inside):
                waiting.clear()
    return idle


def _names_a_conversion(value: Any) -> bool:
    return type(value) is types.CodeType and not {"to_tensor", "pil_to_tensor", "to_image"}.isdisjoint(
        value.co_names
    )


def tests_exact_types(steps: Sequence[Any]) -> bool:
    """Whether their code may ask `type(image) is torch.Tensor`, the one test that a lazy tensor fails."""
    codes = (value for value in reachable(steps) if type(value) is types.CodeType)
    return any(
        not {"type", "__class__"}.isdisjoint(code.co_names)
        and (any(op.opname == "IS_OP" for op in dis.get_instructions(code)) or "__name__" in code.co_names)
        for code in codes
    )
