"""Turns classic torchvision steps into their v2 twins, so that the loader knows each step in one form."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torchvision import transforms as classic
from torchvision.transforms import v2

# These keep their arguments as attributes of the same names, and their twins take the same arguments.
_ALIKE = {
    getattr(classic, name): getattr(v2, name)
    for name in (
        *("Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop", "Pad", "FiveCrop", "TenCrop"),
        *("RandomHorizontalFlip", "RandomVerticalFlip", "RandomRotation", "RandomAffine"),
        *("RandomPerspective", "ColorJitter", "Grayscale", "RandomGrayscale", "GaussianBlur", "RandomInvert"),
        *(
            "RandomPosterize",
            "RandomSolarize",
            "RandomAdjustSharpness",
            "RandomAutocontrast",
            "RandomEqualize",
        ),
        *("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix", "RandomErasing"),
    )
}
_OTHERS: dict[type, Callable[[Any], Any]] = {
    classic.Normalize: lambda s: v2.Normalize(_floats(s.mean), _floats(s.std)),
    classic.ConvertImageDtype: lambda s: v2.ToDtype(s.dtype, scale=True),
    v2.ConvertImageDtype: lambda s: v2.ToDtype(s.dtype, scale=True),
    classic.PILToTensor: lambda s: v2.ToImage(),
    v2.PILToTensor: lambda s: v2.ToImage(),
    classic.Compose: lambda s: v2.Compose(list(s.transforms) or [v2.Identity()]),
    classic.RandomApply: lambda s: v2.RandomApply(list(s.transforms), s.p),
    classic.RandomChoice: lambda s: v2.RandomChoice(list(s.transforms), s.p),
    classic.RandomOrder: lambda s: v2.RandomOrder(list(s.transforms)),
    torch.nn.Sequential: lambda s: v2.Compose(list(s) or [v2.Identity()]),
}
_TIMM_TO_TENSOR = "timm.data.transforms.MaybeToTensor"  # It would leave a uint8 tensor unscaled.
_TIMM_TO_IMAGE = "timm.data.transforms.MaybePILToTensor"
_TO_TENSORS = (
    classic.ToTensor,
    classic.PILToTensor,
    getattr(v2, "ToTensor", None),
    v2.PILToTensor,
    v2.ToImage,
)
_WEIGHTS_PRESET = "torchvision.transforms._presets.ImageClassification"  # what `weights.transforms()` gives
_CONTAINERS = (v2.Compose, v2.RandomApply, v2.RandomChoice, v2.RandomOrder)


def to_v2(step: Any) -> Any:
    """The same step, with v2's types for those that the loader knows, inside containers too."""
    origin = origin_of(step)
    if type(step) in (classic.ToTensor, getattr(v2, "ToTensor", None)) or origin == _TIMM_TO_TENSOR:
        return _marked(v2.ToDtype(torch.float32, scale=True))
    if origin == _TIMM_TO_IMAGE:
        return v2.ToImage()
    if origin == _WEIGHTS_PRESET:
        resize = for_pillow(v2.Resize(step.resize_size, step.interpolation, antialias=step.antialias))
        scale, normalize = to_v2(classic.ToTensor()), v2.Normalize(step.mean, step.std)
        return v2.Compose([resize, v2.CenterCrop(step.crop_size), scale, normalize])
    if type(step) in _ALIKE:
        with contextlib.suppress(AttributeError, TypeError, ValueError):  # v2 refuses a few odd arguments.
            arguments = {name: getattr(step, name) for name in inspect.signature(type(step)).parameters}
            return for_pillow(_ALIKE[type(step)](**arguments))
    if type(step) in _OTHERS:
        step = _OTHERS[type(step)](step)
    return with_children(step, to_v2)


def for_pillow(step: Any) -> Any:
    """A step with its resizes marked as written for a Pillow image, whose pixels are then the right ones."""
    if children(step):
        return with_children(step, for_pillow)
    return _marked(copy.copy(step)) if is_torchvision_v2(step) and hasattr(step, "antialias") else step


def is_for_pillow(step: Any) -> bool:
    """Whether this is a marked resize, or the `ToDtype` that stands for a `ToTensor`."""
    return isinstance(step, v2.Transform) and "_for_pillow" in vars(step)


def makes_tensors(step: Any) -> bool:
    """Whether this is `ToTensor` or its like, which shows that the steps before it were written for Pillow."""
    if type(step) is v2.ToDtype:
        return is_for_pillow(step)
    return type(step) in _TO_TENSORS or origin_of(step) in (_TIMM_TO_TENSOR, _TIMM_TO_IMAGE)


def _marked(step: Any) -> Any:
    step._for_pillow = True
    return step


def is_torchvision_v2(step: Any) -> bool:
    """Whether all of a step's code is torchvision v2's own."""
    return type(step).__module__.startswith(v2.__name__) and type(step) is not v2.Lambda


def interpolation_of(step: Any) -> str | None:
    how = getattr(step, "interpolation", None)
    pillows_numbers = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
    return pillows_numbers.get(how) if isinstance(how, int) else getattr(how, "value", how)


def children(step: Any) -> list[Any]:
    return list(step.transforms) if isinstance(step, _CONTAINERS) else []


def with_children(step: Any, change: Callable[[Any], Any]) -> Any:
    """A container with each of its steps changed. The user's own stays as it is."""
    if not children(step):
        return step
    changed = copy.copy(step)
    changed._modules = {name: module for name, module in step._modules.items() if name != "transforms"}
    changed.transforms = [change(child) for child in children(step)]
    return changed


def origin_of(step: Any) -> str:
    """A step's class by name, so that libraries are known without importing them."""
    return f"{type(step).__module__}.{type(step).__name__}"


def name_of(step: Any) -> str:
    if hasattr(step, "__name__"):
        return str(step.__name__)
    size = getattr(step, "size", None)
    if isinstance(step, v2.Transform) and isinstance(size, list | tuple):
        return f"{type(step).__name__}({'x'.join(map(str, size))})"
    return type(step).__name__


def _floats(values: Any) -> list[float]:
    return torch.as_tensor(values, dtype=torch.float64).flatten().tolist()
