"""Runs the user's steps on each sample. Only a worker that has some imports this, and torch with it."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from shardkit.device.generators import seed_all
from shardkit.errors import OptionError
from shardkit.fields.kinds import Kind
from shardkit.fields.objects import keep_objects, settle_objects
from shardkit.transforms.classic import children, name_of, with_children

Sample = dict[str, Any]


class UserSteps:
    def __init__(
        self,
        steps: Sequence[Any],
        sample_transform: Callable[[Sample], Sample] | None,
        fields: Mapping[str, Kind],
    ) -> None:
        self._moved = [name for name, kind in fields.items() if kind.geometric]
        self._per_object = [name for name, kind in fields.items() if kind.per_object]
        self._steps = [(name_of(step), self._adapt(step)) for step in steps]
        self._sample_transform = sample_transform

    def __call__(self, sample: Sample, seed: int) -> Sample:
        """Takes NumPy arrays, the image as (H, W, C), and gives tensors."""
        seed_all(seed)
        sample = {name: _to_tensor(value) for name, value in sample.items()}
        sample["image"] = sample["image"].permute(2, 0, 1)
        for name, step in self._steps:
            with _blamed(f"The transform step {name}"):
                sample = step(_Whole(sample)).sample
        sample["image"] = as_image(sample["image"])
        if self._per_object:  # Boxes that sample_transform returns are the user's, in whatever format.
            settle_objects(sample, self._per_object, *_size(sample["image"]))
            sample["boxes"] = torch.from_numpy(sample["boxes"])
        if self._sample_transform is not None:
            with _blamed("sample_transform"):
                sample = self._sample_transform(sample)
            if not isinstance(sample, Mapping):
                raise OptionError(
                    f"sample_transform must return the sample's dict, not {type(sample).__name__}."
                )
            sample = {name: as_image(value) if name == "image" else value for name, value in sample.items()}
        return sample

    def _adapt(self, step: Any) -> Callable[["_Whole"], "_Whole"]:
        if children(step):  # A container passes whatever it is given on to the steps that it picks.
            adapted: Callable[[_Whole], _Whole] = with_children(step, self._adapt)
            return adapted
        if isinstance(step, v2.SanitizeBoundingBoxes):
            return _Sanitize(step, self._per_object)
        moves_all = isinstance(step, v2.Transform) and not isinstance(step, v2.Lambda | v2.ToPILImage)
        return _V2Step(step, self._moved) if moves_all else _ImageStep(step, bool(self._moved))


class _Whole:
    """Hides a sample from v2's containers, which would look inside a dict."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample


class _V2Step:
    def __init__(self, step: Any, moved: list[str]) -> None:
        self._step, self._moved = step, moved

    def __call__(self, whole: _Whole) -> _Whole:
        sample, step = whole.sample, self._step
        image = sample["image"]
        if isinstance(image, np.ndarray) or type(step) is v2.ToDtype:
            image = as_image(image)
        image = _marked(image)
        if not self._moved:
            sample["image"] = _plain(step(image))
            return whole
        inputs = {"image": image}
        for name in self._moved:
            inputs[name] = _boxes(sample) if name == "boxes" else tv_tensors.Mask(sample[name])
        sample.update({name: _plain(value) for name, value in step(inputs).items()})
        return whole


class _Sanitize:
    """SanitizeBoundingBoxes would drop a box's label and leave its other values."""

    def __init__(self, step: Any, per_object: list[str]) -> None:
        self._step, self._per_object = step, per_object

    def __call__(self, whole: _Whole) -> _Whole:
        if "boxes" in whole.sample:
            limits = {name: getattr(self._step, name) for name in ("min_size", "min_area")}
            _, keep = v2.functional.sanitize_bounding_boxes(_boxes(whole.sample), **limits)
            keep_objects(whole.sample, self._per_object, keep.numpy())
        return whole


class _ImageStep:
    def __init__(self, step: Any, annotated: bool) -> None:
        self._step, self._annotated = step, annotated

    def __call__(self, whole: _Whole) -> _Whole:
        given = whole.sample["image"]
        before = _size(given)
        whole.sample["image"] = image = self._step(given)
        if isinstance(given, torch.Tensor) and isinstance(image, np.ndarray) and _channels_first(image):
            raise OptionError(f"it returned an array of shape {image.shape}, and arrays must be (H, W, C)")
        if image is None:
            raise OptionError("it returned None, and must return the image")
        if self._annotated and _size(image) != before:
            raise OptionError(
                f"it turned a {before} image into {_size(image)} and left its boxes and masks behind. "
                "Use a v2 step, or move them all in sample_transform."
            )
        return whole


def as_image(image: Any) -> Any:
    """What a step returned, as a (C, H, W) tensor or a sequence of them."""
    if isinstance(image, np.ndarray):  # These are (H, W, C) or (H, W) by convention.
        return _to_tensor(np.atleast_3d(image)).permute(2, 0, 1)
    if isinstance(image, Image.Image):
        return v2.functional.pil_to_tensor(image)
    if isinstance(image, list | tuple):
        return [as_image(view) for view in image]
    if not isinstance(image, torch.Tensor):
        raise OptionError(
            f"The image became a {type(image).__name__}. A transform must return a tensor, an array, a Pillow "
            "image or a list of those; use sample_transform to return more."
        )
    return _plain(image)


@contextlib.contextmanager
def _blamed(who: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if any(word in text for word in ("CUDA", "NVIDIA", "cuda")):
            text += (
                "\nWorkers have no GPU. Pass work on the GPU as augment=, which runs in the training process."
            )
        elif who != "sample_transform":
            text += "\nSteps get the image as a CHW tensor. Put v2.ToPILImage() before one that needs Pillow."
        raise OptionError(f"{who} failed with {text}\n\n{traceback.format_exc().rstrip()}") from error


def _boxes(sample: Sample) -> tv_tensors.BoundingBoxes:
    return tv_tensors.BoundingBoxes(sample["boxes"], format="XYXY", canvas_size=_size(sample["image"]))


def _channels_first(array: NDArray[Any]) -> bool:
    return array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]


def _size(image: Any) -> Any:
    if isinstance(image, Image.Image):
        return image.height, image.width
    if isinstance(image, np.ndarray):
        return image.shape[:2]
    return tuple(image.shape[-2:]) if isinstance(image, torch.Tensor) else type(image).__name__


def _to_tensor(value: Any) -> Any:
    return (
        torch.from_numpy(np.require(value, requirements=["C", "W"]))
        if isinstance(value, np.ndarray)
        else value
    )


def _marked(image: Any) -> Any:
    """Of several bare tensors, v2 would take only the first for an image."""
    if isinstance(image, list | tuple):
        return [_marked(view) for view in image]
    return (
        image.as_subclass(tv_tensors.Image) if isinstance(image, torch.Tensor) and image.ndim >= 3 else image
    )


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.as_subclass(torch.Tensor) if isinstance(value, tv_tensors.TVTensor) else value
