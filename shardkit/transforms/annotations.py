"""Keeps a sample's boxes, masks, keypoints and pairs on its image, through one step.

A v2 step that takes them is handed them. Any other gets the image alone, and they follow the trail that it leaves.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchvision import transforms as classic
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2._utils import check_type

from shardkit.device.box_mean import box_mean
from shardkit.errors import OptionError
from shardkit.fields.keypoints import NO_SIDES
from shardkit.fields.kinds import FOLLOWERS, Kind
from shardkit.fields.legend import Flip
from shardkit.fields.move import by_kind
from shardkit.fields.objects import keep_objects, settle_objects
from shardkit.fields.pairs import multiple_of, scaled, size_fault
from shardkit.images.view import Move, Padding, UpsideDown, View
from shardkit.nested import CONTAINERS
from shardkit.transforms import albumentations, keypoints, known, larger
from shardkit.transforms.keeps import keeps_geometry
from shardkit.transforms.recording import (
    Change,
    Trail,
    active,
    running,
    size_of,
    trail_of,
    untracked,
    with_trail,
)
from shardkit.transforms.work import Work, as_array, to_tensor

OR_WITHOUT_THEM = 'or load without them: fields=("image", "label"), and no sample_transform, which gets all'


class UnfollowedError(OptionError):
    """Annotations cannot follow a step, and the message names it."""


@dataclass(frozen=True)
class Annotations:
    """The fields that steps must keep on the image."""

    kinds: Mapping[str, Kind]
    per_object: tuple[str, ...] = ()
    pairs: tuple[str, ...] = ()  # These are among `kinds` too.
    flip: Flip = None
    move_later: bool = False  # whether `Augment` will move them after the transform

    @classmethod
    def of(cls, fields: Mapping[str, Kind], flip: Flip = None, move_later: bool = False) -> "Annotations":
        kinds = {name: kind for name, kind in fields.items() if kind.geometric}
        per_object = tuple(name for name, kind in fields.items() if kind.per_object)
        return cls(
            kinds, per_object, tuple(n for n, kind in kinds.items() if kind is Kind.PAIR), flip, move_later
        )

    def check(self, step: Any) -> None:
        """Refuse a step that could run on no sample, or that no sample's annotations could follow."""
        if isinstance(step, v2.MixUp | v2.CutMix):
            raise OptionError(
                f"{known.name_of(step)} mixes a batch, and transform gets one image. Pass it as batch_transform=, "
                'with fields=("image", "label").'
            )
        if isinstance(step, known.SEVERAL_VIEWS) and self.kinds:
            raise _unfollowed(step, "returns several views")
        if type(step).__name__ == "SanitizeKeyPoints" and self.kinds:
            raise OptionError(
                "Take SanitizeKeyPoints out of transform: a point that leaves the image gets visibility 0."
            )
        for child in known.children(step):
            self.check(child)

    def runner(self, step: Any) -> Callable[[Work], Work]:
        """What runs the step on a sample."""
        run: Callable[[Any, Work], None] = self._alone
        if isinstance(step, v2.SanitizeBoundingBoxes):
            run = self._sanitize
        elif not self.kinds or (known.moves_nothing(step) and not self.pairs):
            run = _on_image
        elif inner := known.children(step):
            if type(step) is torch.nn.Sequential:
                return classic.Compose(list(map(self.runner, inner)))
            container = copy.copy(step)
            vars(container).update(transforms=list(map(self.runner, inner)), _modules={})
            return container
        elif known.takes_annotations(step):
            run = self._handed
        elif getattr(step, "func", None) is box_mean:
            step = keeps_geometry(step)

        def runner(work: Work) -> Work:
            run(step, work)
            return work

        return runner

    def settle(self, work: Work, size: tuple[int, int]) -> None:
        """Clip the boxes, and drop the objects that have left the image."""
        if (boxes := work.sample.get("boxes")) is None:
            return
        if work.own_boxes:
            keep_objects(work.sample, self.per_object, np.ones(len(boxes), bool))  # This only counts them.
        else:
            settle_objects(work.sample, self.per_object, *size)
            work.sample["boxes"] = torch.from_numpy(work.sample["boxes"])

    def _sanitize(self, step: Any, work: Work) -> None:
        """`SanitizeBoundingBoxes` itself would drop a box's label and leave its other values."""
        if "boxes" in work.sample:
            _, keep = v2.functional.sanitize_bounding_boxes(
                self._typed("boxes", work), min_size=step.min_size, min_area=step.min_area
            )
            keep_objects(work.sample, self.per_object, keep.numpy())

    def _alone(self, step: Any, work: Work) -> None:
        run = active.run
        assert run is not None
        run.start, run.hand_over = Change((), _same), functools.partial(self._hand_over, work)
        try:
            result = step(with_trail(work.image, (run.start,)))
            trail = trail_of(result) or self._trail_by_value(result)
            if trail is None or trail[0] is not run.start:
                several = isinstance(result, CONTAINERS)
                raise _unfollowed(step, "returns several values" if several else None)
        finally:
            run.start = run.hand_over = run.array = run.shown = None
        # torchvision's own steps change a pair's colours too, as v2 does those of a second image.
        colours = known.is_torchvision(step) and not isinstance(step, known.POLICIES)
        self._follow(trail, work, self.kinds, size_of(work.image), colours and step)
        work.image = result

    def _trail_by_value(self, result: Any) -> Trail | None:
        """A wrapper around Albumentations often makes the pipeline's array a tensor by hand."""
        run = active.run
        if (
            run is None
            or run.array is None
            or self.pairs
            or not isinstance(result, torch.Tensor | np.ndarray)
        ):
            return None
        _, array, trail = run.array
        pixels = as_array(
            torch.as_tensor(result.copy() if isinstance(result, np.ndarray) else result).float()
        )
        by_pipeline = trail[0].again is not _same
        for values in (pixels, np.moveaxis(pixels, -1, 0), np.moveaxis(pixels, 0, -1)) * by_pipeline:
            if values.shape == array.shape and any(
                np.allclose(values * n, array, atol=0.01) for n in (1, 255)
            ):
                return trail
        return None

    def _hand_over(self, work: Work, pipeline: Any, trail: Trail, data: dict[str, Any]) -> dict[str, Any]:
        """The annotations catch up with the image, and a new trail starts from the pipeline's result."""
        run = active.run
        assert run is not None
        with untracked(run):
            self._follow(trail, work, self.kinds, size_of(work.image), None)
        _require_corners(work)
        self.settle(work, size_of(data["image"]))
        with running(None):
            outputs = albumentations.with_annotations(pipeline, data, work, self.per_object, self.pairs)
        run.start = Change((), lambda pair: pair)
        outputs["image"] = work.image = with_trail(outputs["image"], (run.start,))
        return outputs

    def _follow(self, trail: Trail, work: Work, names: Any, size: tuple[int, int], colouring: Any) -> None:
        """`colouring` is the step, if pairs get its changes of colour."""
        moves, sample = [move for change in trail for move in change.moves], work.sample
        for name in names:
            kind, value = self.kinds[name], sample[name]
            times = multiple_of(size_of(value), size) if kind is Kind.PAIR else 1
            if not times and moves:
                raise OptionError(size_fault(name, size_of(value), size))
            if kind is Kind.PAIR and getattr(value, "ndim", 3) != 2:
                if times > 1 and isinstance(colouring, classic.RandomErasing):
                    raise OptionError(f'it cannot erase the larger pair "{name}" in the same place')
                for change in trail:
                    if change.moves and times > 1:
                        larger_moves = scaled(list(change.moves), times)
                        value = functools.reduce(functools.partial(larger.moved, name), larger_moves, value)
                    elif colouring or not change.colours:
                        value = change.again(value)
                sample[name] = value
            elif moves:
                _check_moves(kind, moves, work)
                sample[name] = to_tensor(by_kind(self.flip)[kind](value.numpy(), scaled(moves, times)))

    def _handed(self, step: Any, work: Work) -> None:
        run, size, own = active.run, size_of(work.image), not known.is_torchvision(step)
        assert run is not None
        if own or isinstance(step, v2.ConvertBoundingBoxFormat):
            self.settle(work, size)
        only_images = known.moves_nothing(step)
        names = (
            [n for n in self.pairs if getattr(work.sample[n], "ndim", 3) != 2] if only_images else self.kinds
        )
        inputs = {name: self._typed(name, work) for name in names}
        left = [name for name, value in inputs.items() if own and not _takes(step, value)]
        if len(left) == len(inputs) and own:
            return self._alone(step, work)
        # Of several plain tensors, v2 would take only the first for an image.
        plain = type(work.image) == torch.Tensor and bool(self.pairs)  # noqa: E721 (A lazy one is equal.)
        image = work.image.as_subclass(tv_tensors.Image) if plain else work.image
        apart = {
            name: inputs.pop(name) for name in self.pairs if name in inputs and size_of(inputs[name]) != size
        }
        before = {name: inputs[name].clone() for name in ("boxes", "keypoints") if own and name in inputs}
        draws, start = torch.get_rng_state() if apart else None, Change((), _same)
        run.start = start if own else None
        try:
            outputs = dict(step({"image": with_trail(image, (start,)) if own else image, **inputs}))
            image = outputs.pop("image")
            trail = trail_of(image) if own else None
        finally:
            run.start = None
        with torch.random.fork_rng((), enabled=bool(apart)):
            for name, pair in apart.items():
                torch.set_rng_state(draws)  # type: ignore[arg-type]
                outputs[name] = larger.follow(step, name, pair, size, size_of(image))
        trail = trail if trail and trail[0] is start else None
        moved = size_of(image) != size or any(change.moves for change in trail or ())
        if "boxes" in outputs:
            boxes = outputs["boxes"]
            work.box_format = getattr(boxes, "format", work.box_format)
            changed = "boxes" in before and not (
                boxes.shape == before["boxes"].shape and boxes.equal(before["boxes"])
            )
            work.own_boxes = (work.own_boxes and not isinstance(step, v2.ConvertBoundingBoxFormat)) or (
                getattr(work.box_format, "name", work.box_format) != "XYXY" or (changed and not moved)
            )
        if "keypoints" in before and moved and outputs["keypoints"].equal(before["keypoints"]):
            left.append("keypoints")  # The step may be older than `KeyPoints`.
        if "keypoints" in outputs and "keypoints" not in left:
            keypoints.take_back(work, outputs["keypoints"].numpy(), size_of(image))
        for name in outputs.keys() - {"keypoints", *left}:
            is_image = name in self.pairs and getattr(outputs[name], "ndim", 3) != 2 and not plain
            work.sample[name] = outputs[name] if is_image else _plain(outputs[name])
        if left and trail is None:
            raise _unfollowed(step, f'does not take "{left[0]}"')
        self._follow(trail or (), work, dict.fromkeys(left), size, None)
        work.image = _plain(image) if plain else image

    def _typed(self, name: str, work: Work) -> Any:
        """A field in the type by which v2 knows what to do with it."""
        value, kind, size = work.sample[name], self.kinds[name], size_of(work.image)
        if kind is Kind.BOXES:
            return tv_tensors.BoundingBoxes(value, format=work.box_format, canvas_size=size)
        if kind is Kind.KEYPOINTS:
            # Older ones lack KeyPoints, or may clamp them to the image.
            if not hasattr(v2, "SanitizeKeyPoints"):
                raise UnfollowedError(
                    "This torchvision is too old to move keypoints in v2's steps. Upgrade it, or use the classic ones."
                )
            return tv_tensors.KeyPoints(keypoints.with_probes(work, size), canvas_size=size)
        if kind is not Kind.PAIR or getattr(value, "ndim", 3) == 2:
            return tv_tensors.Mask(value)
        return value.as_subclass(tv_tensors.Image) if isinstance(value, torch.Tensor) else value


def _takes(step: Any, value: Any) -> bool:
    if isinstance(step, v2.Lambda):
        return isinstance(value, step.types)
    return bool(check_type(value, step._transformed_types))


def _same(image: Any) -> Any:
    return image


def _plain(value: Any) -> Any:
    return value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value


def _on_image(step: Any, work: Work) -> None:
    work.image = step(work.image)


def _require_corners(work: Work) -> None:
    if work.own_boxes:
        raise OptionError(
            "an earlier step changed the boxes' format or scale, so they cannot be moved. Put that last"
        )


def _check_moves(kind: Kind, moves: Sequence[Move], work: Work) -> None:
    if kind is Kind.BOXES:
        _require_corners(work)
    reflects = any(
        isinstance(move, Padding) and move.border.mode in ("reflect", "symmetric") for move in moves
    )
    if reflects and kind in (Kind.BOXES, Kind.KEYPOINTS):
        raise OptionError(
            "padding by reflection repeats objects, which get no boxes or keypoints. Pad with a constant"
        )
    mirrors = any(
        move.mirror_before
        if isinstance(move, View)
        else isinstance(move, UpsideDown) or getattr(move, "reflects", 0)
        for move in moves
    )
    if kind is Kind.KEYPOINTS and mirrors and work.flip is None:
        work.notice(NO_SIDES)


def _unfollowed(step: Any, fault: str | None) -> UnfollowedError:
    fault = fault or "does not make its image by operations whose geometry the loader knows"
    return UnfollowedError(
        f"The transform step {known.name_of(step)} {fault}, so its {FOLLOWERS} cannot follow. If it moves nothing, "
        f"wrap it: sk.keeps_geometry(step). If it does, move them all in sample_transform, {OR_WITHOUT_THEM}."
    )
