"""Quicker ways to call torchvision's commonest steps on an image that records, with the same draws and programs.

Without them, most of a recipe's time outside the decoder goes on torchvision's own Python. Each is compared with its
step before its first use, and left out if this torchvision does otherwise.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torchvision import transforms as classic
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2._utils import check_type

from shardkit.device.generators import restored
from shardkit.images.program import Op, Program
from shardkit.images.source import Original
from shardkit.images.view import View
from shardkit.transforms.lazy_pillow import lazy_image, program_of, recorded
from shardkit.transforms.lazy_tensor import record_of, with_levels
from shardkit.transforms.recording import UNRECORDED, Function, SampleRun, active, running
from shardkit.transforms.tables import key_of
from shardkit.transforms.torch_draws import TorchDraws

_JITTERS = (Op.BRIGHTNESS, Op.CONTRAST, Op.SATURATION, Op.HUE)
_BICUBIC = {
    InterpolationMode.BILINEAR: False,
    InterpolationMode.BICUBIC: True,
    "bilinear": False,
    "bicubic": True,
}
_CONVERSIONS = (v2.ToDtype, v2.Normalize, classic.Normalize)
_DECLINED = object()  # A shortcut gives this before it has drawn anything.
_draws = TorchDraws()
_agree: dict[Function, bool] = {}


@functools.lru_cache(maxsize=256)
def _single(chance: float) -> float:
    """torch compares a draw with a probability in float32."""
    return float(np.float32(chance))


def _program(image: Any) -> Program:
    return program_of(image)  # type: ignore[return-value]


def _resized_crop(step: Any, image: Any) -> Any:
    bicubic = _BICUBIC.get(step.interpolation)
    if (
        bicubic is None
        or step.antialias is False
        or not all(type(side) is int and side > 0 for side in step.size)
    ):
        return _DECLINED
    program, (height, width) = _program(image), step.size
    crop = _draws.resized_crop(step, program.height, program.width)
    return lazy_image(program.moved(crop.resized(height, width, bicubic)), image)


def _mirror(step: Any, image: Any) -> Any:
    if _draws.uniform() >= _single(step.p):
        return image
    return lazy_image(_program(image).moved(View.whole(image.height, image.width).mirrored()), image)


def _grey(step: Any, image: Any) -> Any:
    if _draws.uniform() >= _single(step.p):
        return image
    return lazy_image((program := _program(image)).then((Op.GREY, program.channels)), image)


def _jitter(step: Any, image: Any) -> Any:
    if image.mode != "RGB" or not (step.brightness or step.contrast or step.saturation or step.hue):
        return _DECLINED
    program = _program(image)
    ops = [
        (_JITTERS[kind], int(factor * 255) % 256 if kind == 3 else factor)
        for kind, factor in _draws.jitter(step)
    ]
    return lazy_image(Program(program.source, (*program.ops, *ops), *program[2:]), image)


def _apply(step: Any, image: Any) -> Any:
    drawn, chance = _draws.uniform(), _single(step.p)
    if drawn < chance or (drawn == chance and type(step) is classic.RandomApply):
        for child in step.transforms:
            image = child(image)
    return image


def _rand_augment(step: Any, image: Any) -> Any:
    size = image.height, image.width
    for _ in range(step.num_ops):
        name, (magnitudes, signed) = tuple(step._AUGMENTATION_SPACE.items())[
            _draws.below(len(step._AUGMENTATION_SPACE))
        ]
        magnitude = _magnitude(magnitudes, step.num_magnitude_bins, step.magnitude, *size)
        if magnitude is not None and signed and _draws.uniform() <= 0.5:
            magnitude = -magnitude
        image = step._apply_image_or_video_transform(
            image, name, magnitude or 0.0, interpolation=step.interpolation, fill=step._fill
        )
    return image


@functools.lru_cache(maxsize=256)
def _magnitude(magnitudes: Function, bins: int, chosen: int, height: int, width: int) -> float | None:
    return None if (all_of_them := magnitudes(bins, height, width)) is None else float(all_of_them[chosen])


def _any_v2(step: Any, image: Any) -> Any:
    """`forward` takes longer to find the image among its inputs than most steps take to record."""
    step.check_inputs([image])
    if not check_type(image, step._transformed_types):
        return _DECLINED
    if isinstance(step, v2._transform._RandomApplyTransform) and _draws.uniform() >= _single(step.p):
        return image
    return step.transform(image, step.make_params([image]))


def converted(step: Any, image: Any) -> Any:
    """`Normalize` or `ToDtype` on a lazy tensor, or None. The step itself converts the levels."""
    kind = type(step)
    if kind not in _CONVERSIONS or record_of(image) is None or not _is_plain(step):
        return None
    try:
        values = (step.dtype, step.scale) if kind is v2.ToDtype else (step.mean, step.std, step.inplace)
        return with_levels(image, image.plain_type, (kind, *map(key_of, values)), step.forward)
    except UNRECORDED:
        return None


def _is_plain(step: Any) -> bool:
    return not (step._forward_hooks or step._forward_pre_hooks or "forward" in vars(step))


def _iou_crop(step: Any, inputs: list[Any]) -> Any:
    """`RandomIoUCrop` itself spends a dozen calls of torch's on each of its many trials."""
    boxes, size = v2.get_bounding_boxes(inputs), v2.query_size(inputs)
    corners = boxes.dtype is torch.float32 and boxes.format is tv_tensors.BoundingBoxFormat.XYXY
    covered = corners and step.trials > 0 and 2 <= step.min_scale * min(size) <= step.max_scale * min(size)
    return _draws.iou_crop(step, boxes.numpy(), *size) if covered else None


def rows() -> Iterator[tuple[Any, str, Function]]:
    """For the table of hooks."""
    steps: list[tuple[Function, Any]] = [
        (_any_v2, step)
        for step in (
            v2.GaussianBlur(3),
            v2.RandomSolarize(9),
            v2.RandomErasing(),
            v2.ToImage(),
            v2.RandomVerticalFlip(),
        )
    ]
    steps.append((_rand_augment, v2.RandAugment(6)))
    for module in classic, v2:
        steps += [
            (_resized_crop, module.RandomResizedCrop((5, 6), (0.5, 1.5))),
            (_mirror, module.RandomHorizontalFlip()),
            (_grey, module.RandomGrayscale(0.5)),
            (_jitter, module.ColorJitter(0.4, 0.3, 0.2, 0.1)),
            (_apply, module.RandomApply([module.RandomInvert()])),
        ]
    for shortcut, step in steps:
        yield type(step), "__call__", functools.partial(_calling, shortcut, step)
    yield v2.RandomIoUCrop, "make_params", _drawing_iou_crops


def _calling(shortcut: Function, example: Any, real: Function) -> Function:
    kind, tensors_too = type(example), shortcut is _any_v2

    def results(call: Function) -> Any:
        image = lazy_image(Original(np.zeros((30, 40, 3), np.uint8)).program())
        result = call(example, v2.functional.to_image(image).float() if kind is v2.RandomErasing else image)
        record = record_of(result)
        return (record.images.ops, record.patches) if record else getattr(recorded(result), "ops", None)

    def call(step: Any, *inputs: Any, **options: Any) -> Any:
        run = active.run
        if run and not run.start and type(step) is kind and len(inputs) == 1 and not options:
            records = recorded(image := inputs[0]) or (tensors_too and record_of(image))
            quick = records and _is_plain(step) and _agrees(call, results, shortcut, real)
            if quick and (result := shortcut(step, image)) is not _DECLINED:
                return result
        return real(step, *inputs, **options)

    return call


def _drawing_iou_crops(real: Function) -> Function:
    def results(make_params: Function) -> Any:
        boxes = tv_tensors.BoundingBoxes(
            [[4.0, 5, 30, 20], [20, 9, 38, 28]], format="XYXY", canvas_size=(30, 40)
        )
        return str(sorted(make_params(v2.RandomIoUCrop(trials=5), [boxes]).items()))

    def make_params(step: Any, inputs: list[Any]) -> Any:
        quick = active.run and _agrees(make_params, results, _iou_crop, real)
        return real(step, inputs) if not quick or (params := _iou_crop(step, inputs)) is None else params

    return make_params


def _agrees(hook: Function, results: Function, shortcut: Function, real: Function) -> bool:
    """Whether both give the same results, and leave the generator in the same state."""
    if (found := _agree.get(hook)) is None:
        # Private names change.
        with restored(), running(SampleRun()), contextlib.suppress(AttributeError, TypeError):
            outcomes = []
            for call in shortcut, real:
                torch.default_generator.manual_seed(0)
                outcomes.append([(results(call), _draws.uniform()) for _ in range(8)])
        found = _agree[hook] = len(outcomes) == 2 and outcomes[0] == outcomes[1]
    return found and torch.get_default_dtype() is torch.float32
