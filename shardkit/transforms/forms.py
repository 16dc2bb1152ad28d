"""The forms in which a step may get an image, and the sample as it passes from step to step."""

import enum
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from shardkit.errors import OptionError
from shardkit.images.pillow_steps import adopt, from_pillow, to_pillow
from shardkit.images.source import Source
from shardkit.images.unconverted import Unconverted
from shardkit.images.view import View
from shardkit.nested import CONTAINERS, items_of, leaves, map_leaves, rebuilt

MOST_CHANNELS = 4  # An axis that is longer is taken for a side of the image.
PLAIN_MODES = ("RGB", "L")


class Form(enum.StrEnum):
    TENSOR = "tensor"  # uint8 (C, H, W)
    PILLOW = "Pillow"


@dataclass(slots=True)
class Work:
    """One sample between two steps. Unlike a dict, v2's containers pass it on without looking inside."""

    image: Any
    sample: dict[str, Any] = field(default_factory=dict)  # its other fields
    # Whether `ImageFolder` would still hold a Pillow image here. If so, each step gets the form that it needs.
    # If not, the user's own steps have chosen the form, and it is left as it is.
    free: bool = True
    notices: list[str] = field(default_factory=list)  # warnings for the training process

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)


def in_form(image: Any, form: Form) -> Any:
    """A free image, or each of several views, in this form."""
    if type(image) is torch.Tensor:
        return image if form is Form.TENSOR or not is_bytes(image) else to_pillow(pixels_of(image))
    if isinstance(image, Image.Image):
        if form is Form.PILLOW or image.mode not in PLAIN_MODES:
            return adopt(image)
        return torch.from_numpy(from_pillow(image).transpose(2, 0, 1))
    if isinstance(image, Source):
        return in_form(from_pixels(image.render([View.whole(*image.size)])), form)
    return map_leaves(lambda view: in_form(view, form), image) if isinstance(image, CONTAINERS) else image


def is_bytes(image: Any) -> bool:
    """Whether this is a tensor that a Pillow image could be made of."""
    return type(image) is torch.Tensor and image.dtype is torch.uint8 and image.shape[:-2] in ((1,), (3,))


def is_plain_pillow(image: Any) -> bool:
    """Whether this is a Pillow image that loses nothing as a tensor, or holds some and no other images."""
    if isinstance(image, Image.Image):
        return image.mode in PLAIN_MODES
    if not isinstance(image, CONTAINERS):
        return False
    views = [leaf for leaf in leaves(image) if isinstance(leaf, Image.Image | torch.Tensor)]
    return bool(views) and all(map(is_plain_pillow, views))


def is_sound(value: Any, *, arrays_first: bool) -> bool:
    """Whether every image in a step's result has its channels where they belong.

    `arrays_first` lets an array have them first. From Pillow that takes a deliberate step, but from a tensor it
    is what `np.array(image)` gives by mistake.
    """
    for leaf in leaves(value):
        if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim >= 3:
            first, last = (leaf.shape[axis] <= MOST_CHANNELS for axis in (-3, -1))
            if not (first if isinstance(leaf, torch.Tensor) else last or (first and arrays_first)):
                return False
    return True


def from_pixels(pixels: Any) -> torch.Tensor:
    """(H, W, C) or (H, W) pixels as a (C, H, W) tensor."""
    if not pixels.flags.carray:  # contiguous and writable
        pixels = pixels.copy()
    return torch.from_numpy(pixels.transpose(2, 0, 1) if pixels.ndim == 3 else pixels[None])


def pixels_of(image: torch.Tensor) -> Any:
    """A (C, H, W) tensor as (H, W, C) pixels, in the same memory."""
    return image.numpy().transpose(1, 2, 0)


def as_tensors(value: Any) -> Any:
    """A transform's result with its images as (C, H, W) tensors, and its other arrays as tensors too."""
    if not isinstance(value, (*CONTAINERS, torch.Tensor, np.ndarray, Image.Image, Unconverted)):
        raise OptionError(
            f"The image became a {type(value).__name__}. A transform must return a tensor, an array, a Pillow "
            "image, or a list, tuple or dict that holds some."
        )
    return _as_tensors(value, next(leaves(value), None))


def _as_tensors(value: Any, first: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return plain(value)
    if isinstance(value, Image.Image):
        return (
            in_form(value, Form.TENSOR) if value.mode in PLAIN_MODES else v2.functional.pil_to_tensor(value)
        )
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OSU":
        # An array of two axes is a grey image if the first value is one too. Beside a colour image it is a mask.
        grey = (
            value.ndim == 2
            and isinstance(first, np.ndarray)
            and (first.ndim, first.dtype) == (2, value.dtype)
        )
        return from_pixels(value) if grey or channels_last(value) else to_tensor(value)
    if isinstance(value, CONTAINERS):
        return rebuilt(value, [_as_tensors(item, first) for item in items_of(value)])
    return value


def channels_last(array: Any) -> bool:
    return array.ndim == 3 and not array.shape[0] <= MOST_CHANNELS < array.shape[2]


def to_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(np.require(value, requirements=["C", "W"]))
    return value


def plain(value: Any) -> Any:
    """Without torchvision's subclasses, whose every operation is slow."""
    if isinstance(value, tv_tensors.TVTensor):
        return value.as_subclass(torch.Tensor)
    return map_leaves(plain, value) if isinstance(value, CONTAINERS) else value


def size_of(image: Any) -> Any:
    """An image's (height, width), or the name of what it is instead."""
    if isinstance(image, Image.Image):
        return image.height, image.width
    if isinstance(image, Source):
        return image.size
    if isinstance(image, np.ndarray) and (image.ndim < 3 or channels_last(image)):
        return image.shape[:2]
    if isinstance(image, torch.Tensor | np.ndarray):
        return tuple(image.shape[-2:])
    return type(image).__name__


def describe(image: Any) -> str:
    """What a step got, for its error."""
    if isinstance(image, Image.Image):
        return f"a Pillow image in mode {image.mode}"
    if isinstance(image, torch.Tensor | np.ndarray):
        kind = "tensor" if isinstance(image, torch.Tensor) else "array"
        return f"a {str(image.dtype).removeprefix('torch.')} {kind} of shape {tuple(image.shape)}"
    return "the undecoded image" if isinstance(image, Source) else f"a {type(image).__name__}"
