"""Turns classic torchvision steps into their v2 twins, so that the loader knows each step in one form."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torchvision import transforms as classic
from torchvision.transforms import v2

# On tensors the classic resizes round differently from v2's, and none of these moves boxes.
_TO_V2: dict[type, Callable[[Any], Any]] = {
    classic.Resize: lambda s: v2.Resize(s.size, s.interpolation, s.max_size, s.antialias),
    classic.CenterCrop: lambda s: v2.CenterCrop(s.size),
    classic.RandomCrop: lambda s: v2.RandomCrop(s.size, s.padding, s.pad_if_needed, s.fill, s.padding_mode),
    classic.RandomResizedCrop: lambda s: v2.RandomResizedCrop(
        s.size, s.scale, s.ratio, s.interpolation, s.antialias
    ),
    classic.RandomHorizontalFlip: lambda s: v2.RandomHorizontalFlip(s.p),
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
_WEIGHTS_PRESET = "torchvision.transforms._presets.ImageClassification"  # what `weights.transforms()` gives
_CONTAINERS = (v2.Compose, v2.RandomApply, v2.RandomChoice, v2.RandomOrder)


def to_v2(step: Any) -> Any:
    """The same step, with v2's types for those that the loader knows, inside containers too."""
    origin = f"{type(step).__module__}.{type(step).__name__}"
    if type(step) in (classic.ToTensor, getattr(v2, "ToTensor", None)) or origin == _TIMM_TO_TENSOR:
        return v2.ToDtype(torch.float32, scale=True)
    if origin == _WEIGHTS_PRESET:
        resize = v2.Resize(step.resize_size, step.interpolation, antialias=step.antialias)
        scale, normalize = v2.ToDtype(torch.float32, scale=True), v2.Normalize(step.mean, step.std)
        return v2.Compose([resize, v2.CenterCrop(step.crop_size), scale, normalize])
    if type(step) in _TO_V2:
        step = _TO_V2[type(step)](step)
    return with_children(step, to_v2)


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


def name_of(step: Any) -> str:
    if hasattr(step, "__name__"):
        return str(step.__name__)
    size = getattr(step, "size", None)
    if isinstance(step, v2.Transform) and isinstance(size, list | tuple):
        return f"{type(step).__name__}({'x'.join(map(str, size))})"
    return type(step).__name__


def _floats(values: Any) -> list[float]:
    return torch.as_tensor(values, dtype=torch.float64).flatten().tolist()
