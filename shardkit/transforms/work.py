"""A sample between two steps, and the forms that its image may be in."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import functional

from shardkit.fields.legend import Flip
from shardkit.transforms.recording import is_channels_last


@dataclass(slots=True)
class Work:
    """Unlike a dict, torchvision's containers pass this on without looking inside."""

    image: Any
    sample: dict[str, Any]  # its other fields
    flip: Flip = None
    notices: list[str] = field(default_factory=list)  # warnings for the training process
    box_format: Any = "XYXY"
    own_boxes: bool = False  # whether a step has made them something other than corners in pixels

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)


def to_tensor(value: Any) -> Any:
    """An array of numbers as a tensor with the same axes. Anything else stays as it is."""
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OSU":
        return torch.from_numpy(np.require(value, requirements=["C", "W"]))
    return value


def channels_first(image: Any) -> Any:
    """A Pillow image, or an array that is (H, W) or has its channels last, as a (C, H, W) tensor."""
    if isinstance(image, Image.Image):
        return functional.pil_to_tensor(image)
    if isinstance(image, np.ndarray) and (image.ndim == 2 or is_channels_last(image)):
        return to_tensor(np.atleast_3d(image)).permute(2, 0, 1)
    return to_tensor(image)


def as_array(image: Any) -> Any:
    """An image in any form as a writable array with its channels last."""
    if isinstance(image, torch.Tensor):
        return np.ascontiguousarray((image.permute(1, 2, 0) if image.ndim == 3 else image).numpy())
    return np.array(image) if isinstance(image, Image.Image) else image


def dtype_of(image: Any) -> str:
    if isinstance(image, Image.Image):
        return {"F": "float32", "I": "int32"}.get(image.mode, "uint8")
    return str(getattr(image, "dtype", None)).removeprefix("torch.")


def describe(image: Any) -> str:
    """What a step got, for its error."""
    if isinstance(image, Image.Image):
        return f"a Pillow image in mode {image.mode}"
    if isinstance(image, torch.Tensor | np.ndarray):
        kind = "tensor" if isinstance(image, torch.Tensor) else "array"
        return f"a {dtype_of(image)} {kind} of shape {tuple(image.shape)}"
    return f"a {type(image).__name__}"
