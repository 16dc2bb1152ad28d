"""Runs torchvision's own steps on a sample, natively where they can be, and names a step that fails."""

import copy
import functools
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import functional as classic_functional
from torchvision.transforms import v2

from shardkit.errors import DamageError, OptionError
from shardkit.fields.kinds import Kind
from shardkit.fields.legend import Flip
from shardkit.fields.objects import keep_objects
from shardkit.images import adjust
from shardkit.nested import map_leaves
from shardkit.transforms import kernels, keypoints, larger
from shardkit.transforms.classic import interpolation_of, is_for_pillow, is_torchvision_v2, name_of
from shardkit.transforms.forms import (
    PLAIN_MODES,
    Form,
    Work,
    as_tensors,
    describe,
    from_pixels,
    in_form,
    is_bytes,
    pixels_of,
    plain,
    size_of,
)
from shardkit.transforms.postponed import Change
from shardkit.transforms.torch_draws import TorchDraws

_ENDS_PILLOW = (v2.ToImage, v2.ToDtype, v2.Normalize, v2.ToPILImage)
# These draw by an image's shape alone, and keep that shape.
_POSTPONABLE = (
    v2.ColorJitter,
    v2.GaussianBlur,
    v2.RandomAdjustSharpness,
    v2.RandomAutocontrast,
    v2.RandomEqualize,
    v2.RandomGrayscale,
    v2.RandomHorizontalFlip,
    v2.RandomInvert,
    v2.RandomPosterize,
    v2.RandomSolarize,
    v2.RandomVerticalFlip,
)


class StepError(OptionError):
    """A step failed, and the message names it."""


@dataclass(frozen=True)
class Annotations:
    """The names of the fields that steps must keep on the image."""

    moved: tuple[str, ...] = ()
    per_object: tuple[str, ...] = ()
    pairs: tuple[str, ...] = ()  # These are among `moved` too.
    flip: Flip = None

    @classmethod
    def of(cls, fields: Mapping[str, Kind], flip: Flip = None) -> "Annotations":
        moved = tuple(name for name, kind in fields.items() if kind.geometric)
        pairs = tuple(name for name, kind in fields.items() if kind is Kind.PAIR)
        return cls(moved, tuple(name for name, kind in fields.items() if kind.per_object), pairs, flip)

    def within(self, work: Work) -> list[str]:
        return [name for name in self.moved if name in work.sample]


class Step:
    """One step of a transform, ready to run."""

    can_postpone = False

    def __init__(self, step: Any, annotations: Annotations) -> None:
        self.name = name_of(step)
        self._step, self._annotations = step, annotations

    def __call__(self, work: Work) -> Work:
        try:
            self.run(work)
        except (
            StepError,
            DamageError,
        ):  # An image that a class crops is decoded, and found damaged, in its step.
            raise
        except Exception as error:
            raise blame(f"The transform step {self.name}", error, describe(work.image)) from error
        return work

    def run(self, work: Work) -> None:
        """Replace the sample's image. On failure, `work.image` is what the step was given."""
        raise NotImplementedError

    def postpone(self, image: torch.Tensor) -> list[Change]:
        """Draw as `run` would for a uint8 image of this shape, and return what is left to do to its pixels."""
        raise NotImplementedError

    def describe(self) -> str:
        """The name, and the form that the step gets where that is not a tensor."""
        return self.name


class V2Step(Step):
    def __init__(self, step: Any, annotations: Annotations) -> None:
        super().__init__(copy.copy(step), annotations)
        kernels.admit(self._step)
        self._ends_pillow = isinstance(step, _ENDS_PILLOW)
        self._form = Form.PILLOW if _only_pillow_gives_its_pixels(step) else Form.TENSOR
        self._draws, forward = TorchDraws(), type(step).forward
        self._chance = float(np.float32(step.p)) if forward is v2.RandomInvert.forward else None
        self._plain_forward = (
            forward in (v2.Transform.forward, v2.RandomInvert.forward)
            and type(step).check_inputs is v2.Transform.check_inputs
            and torch.Tensor in step._transformed_types
        )
        self.can_postpone = self._plain_forward and type(step) in _POSTPONABLE

    def run(self, work: Work) -> None:
        if work.free:
            work.image = in_form(work.image, self._form)
            work.free = not self._ends_pillow
        if isinstance(work.image, np.ndarray) and type(self._step) is not v2.ToPILImage:
            work.image = as_tensors(work.image)
        self._apply(work)

    def describe(self) -> str:
        return f"{self.name} [{self._form}]" if self._form is Form.PILLOW else self.name

    def _apply(self, work: Work) -> None:
        if type(self._step) is v2.ToPILImage:  # It would convert a mask too.
            work.image = self._step(work.image)
        elif self._plain_forward and is_bytes(work.image) and not self._annotations.within(work):
            if (change := self._draw(work.image)) is not None:
                work.image = change(work.image)
        else:
            work.image = call_v2(self._step, work, self._annotations, kernels.mark)

    def postpone(self, image: torch.Tensor) -> list[Change]:
        change = self._draw(image)
        return [] if change is None else [functools.partial(self._blamed, change)]

    def _draw(self, image: torch.Tensor) -> Change | None:
        """The same draws and kernels as `forward`, which spends longer than most kernels on finding the image."""
        if self._chance is not None and self._draws.chance() >= self._chance:
            return None
        drawn = self._step.make_params([image])
        return lambda image: plain(self._step.transform(kernels.mark(image), drawn))

    def _blamed(self, change: Change, image: torch.Tensor) -> torch.Tensor:
        try:
            return change(image)
        except Exception as error:
            raise blame(f"The transform step {self.name}", error, describe(image)) from error


class ToDtype(V2Step):
    """Also stands for `ToTensor`, whose result is contiguous: the next step may call `view` on it."""

    def _apply(self, work: Work) -> None:
        image, to_tensor = work.image, is_for_pillow(self._step)
        if to_tensor and isinstance(image, Image.Image) and image.mode not in PLAIN_MODES:
            work.image = classic_functional.to_tensor(image)
            return
        work.image = as_tensors(image)
        if to_tensor and isinstance(work.image, torch.Tensor):
            work.image = work.image.contiguous()
        super()._apply(work)


class ColorJitter(V2Step):
    """One native call applies all four of its changes."""

    def _apply(self, work: Work) -> None:
        if self._annotations.pairs or not (is_bytes(work.image) and (change := self._draw(work.image))):
            return super()._apply(work)
        work.image = change(work.image)

    def _draw(self, image: torch.Tensor) -> Change | None:
        if not kernels.native_steps_are_exact():
            return super()._draw(image)
        drawn = self._draws.jitter(self._step)
        return lambda image: from_pixels(adjust.jitter(adjust.contiguous(pixels_of(image)), drawn))


class IoUCrop(V2Step):
    """`RandomIoUCrop` itself spends a dozen calls of torch's on each of its many trials."""

    def __init__(self, step: Any, annotations: Annotations) -> None:
        super().__init__(step, annotations)
        self._step.make_params = self._params

    def _params(self, inputs: list[Any]) -> dict[str, Any]:
        step, boxes, size = self._step, v2.get_bounding_boxes(inputs), v2.query_size(inputs)
        covered = boxes.dtype is torch.float32 and step.trials > 0 and step.min_scale <= step.max_scale
        if covered and step.min_scale * min(size) >= 2:
            return self._draws.iou_crop(step, boxes.numpy(), *size)
        return cast(dict[str, Any], v2.RandomIoUCrop.make_params(step, inputs))


class Sanitize(Step):
    """`SanitizeBoundingBoxes` itself would drop a box's label and leave its other values."""

    def run(self, work: Work) -> None:
        if "boxes" in work.sample:
            limits = {name: getattr(self._step, name) for name in ("min_size", "min_area")}
            _, keep = v2.functional.sanitize_bounding_boxes(_boxes(work), **limits)
            keep_objects(work.sample, self._annotations.per_object, keep.numpy())


def call_v2(step: Any, work: Work, annotations: Annotations, mark: Callable[[torch.Tensor], Any]) -> Any:
    """The image that a v2 step makes. It moves the sample's annotations and pairs too."""
    # Of several bare tensors, v2 would take only the first for an image.
    image = map_leaves(lambda x: mark(x) if isinstance(x, torch.Tensor) and x.ndim >= 3 else x, work.image)
    if not (names := annotations.within(work)):
        return plain(step(image))
    inputs = {name: _typed(name, work, annotations, mark) for name in names}
    size, pairs = size_of(work.image), [name for name in annotations.pairs if name in inputs]
    apart = {name: inputs.pop(name) for name in pairs if size_of(inputs[name]) != size}
    draws = torch.get_rng_state() if apart else None
    outputs = plain(step({"image": image, **inputs}))
    image = outputs.pop("image")
    if draws is not None:
        with torch.random.fork_rng(()):
            for name, pair in apart.items():
                torch.set_rng_state(draws)
                outputs[name] = plain(larger.follow(step, name, pair, size, size_of(image)))
    for name in pairs:
        outputs[name] = in_form(outputs[name], Form.TENSOR)
    if "keypoints" in inputs:
        points = outputs.pop("keypoints")
        if not is_torchvision_v2(step) and torch.equal(points, inputs["keypoints"]):
            _notice_if_left_behind(step, work, outputs["boxes"])
        keypoints.take_back(work, points.numpy(), size_of(image), annotations.flip)
    work.sample.update(outputs)
    return image


def _typed(name: str, work: Work, annotations: Annotations, mark: Callable[[torch.Tensor], Any]) -> Any:
    """A field in the type by which v2 knows what to do with it."""
    value = work.sample[name]
    if name == "boxes":
        return _boxes(work)
    if name == "keypoints":
        if not hasattr(v2, "SanitizeKeyPoints"):  # Older ones lack KeyPoints, or may clamp them to the image.
            raise StepError(
                "This torchvision is too old to move keypoints in a worker's steps. Upgrade it, or keep to crops, "
                "flips, resizes and Pad, which the decoder does."
            )
        size = size_of(work.image)
        return tv_tensors.KeyPoints(keypoints.with_probes(work, size), canvas_size=size)
    if name not in annotations.pairs or value.ndim == 2:
        return tv_tensors.Mask(value)
    return (
        in_form(value, Form.PILLOW)
        if isinstance(work.image, Image.Image) and is_bytes(value)
        else mark(value)
    )


def _notice_if_left_behind(step: Any, work: Work, boxes: torch.Tensor) -> None:
    if not np.array_equal(boxes, work.sample["boxes"]):
        work.notice(
            f"The transform step {name_of(step)} moved the boxes and not the keypoints. If it moves the image, "
            "have it transform tv_tensors.KeyPoints too."
        )


def blame(who: str, error: BaseException, given: str | None = None) -> StepError:
    """Call this while the error is being handled, so that its traceback can be shown."""
    text = f"{type(error).__name__}: {error}"
    if any(word in text for word in ("CUDA", "NVIDIA", "cuda")):
        text += "\nWorkers have no GPU. Pass work on the GPU as augment=, which runs in the training process."
    elif given is not None:
        text += (
            f"\nIt got {given}. If it needs another form, put v2.ToImage() before it for a (C, H, W) tensor, or "
            "v2.ToPILImage() for Pillow."
        )
    return StepError(f"{who} failed with {text}\n\n{traceback.format_exc().rstrip()}")


def _only_pillow_gives_its_pixels(step: Any) -> bool:
    """Pillow's nearest neighbour is not torch's, and Pillow always antialiases."""
    if not is_for_pillow(step) or not hasattr(step, "antialias"):
        return False
    return interpolation_of(step) == "nearest" or not step.antialias


def _boxes(work: Work) -> tv_tensors.BoundingBoxes:
    return tv_tensors.BoundingBoxes(work.sample["boxes"], format="XYXY", canvas_size=size_of(work.image))
