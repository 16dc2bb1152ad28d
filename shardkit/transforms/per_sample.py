"""Runs the user's steps on each sample. Only a worker that has some imports this, and torch with it."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torchvision.transforms import v2

from shardkit.device.generators import Snapshot, restored, seed_all
from shardkit.errors import OptionError
from shardkit.fields.kinds import Kind
from shardkit.fields.legend import Flip
from shardkit.fields.move import MovedRuns
from shardkit.fields.objects import settle_objects
from shardkit.images.source import Source
from shardkit.nested import CONTAINERS, leaves, map_leaves
from shardkit.transforms import held, trial
from shardkit.transforms.albumentations import Albumentations, is_albumentations
from shardkit.transforms.classic import (
    children,
    interpolation_of,
    is_torchvision_v2,
    makes_tensors,
    name_of,
    with_children,
)
from shardkit.transforms.ending import Ending
from shardkit.transforms.foreign import Foreign, Surroundings
from shardkit.transforms.forms import Form, Work, as_tensors, from_pixels, in_form, size_of, to_tensor
from shardkit.transforms.postponed import Change, made
from shardkit.transforms.split import Plan, fixes_size
from shardkit.transforms.steps import (
    Annotations,
    ColorJitter,
    IoUCrop,
    Sanitize,
    Step,
    ToDtype,
    V2Step,
    blame,
)
from shardkit.transforms.torch_draws import TorchDraws
from shardkit.transforms.unread import LazySample, Unread, as_it_stands

Sample = dict[str, Any]
_SPECIAL: dict[type, type[Step]] = {
    v2.ToDtype: ToDtype,
    v2.ColorJitter: ColorJitter,
    v2.RandomIoUCrop: IoUCrop,
    v2.SanitizeBoundingBoxes: Sanitize,
}
_WARPS_ON_TENSORS = (None, "nearest", "nearest-exact", "bilinear")


def compile_steps(
    steps: Sequence[Any],
    annotations: Annotations,
    *,
    same_size: bool = False,
    may_defer: bool = False,
    converts: bool = False,
) -> list[Step]:
    """`same_size` says that all images start at one size, and `may_defer` that the result goes into a batch.

    `converts` says that a `ToTensor` or its like comes after these steps.
    """
    converts = converts or any(map(makes_tensors, steps))
    inner = functools.partial(compile_steps, annotations=annotations)

    def compiled(step: Any, around: Surroundings) -> Step:
        if children(step):
            nested = Surroundings([], around.same_size and fixes_size([step], True), False, around.converts)
            return _Container(step, annotations, lambda child: compiled(child, nested))
        if is_albumentations(step):
            return Albumentations(step, annotations)
        if isinstance(step, v2.SanitizeBoundingBoxes):
            return Sanitize(step, annotations)
        how = interpolation_of(step) if is_torchvision_v2(step) else "unknown"
        if how in _WARPS_ON_TENSORS or (how == "bicubic" and hasattr(step, "antialias")):
            return _SPECIAL.get(type(step), V2Step)(step, annotations)
        return Foreign(step, annotations, around, inner)

    return [
        compiled(
            step,
            Surroundings(
                list(steps[i + 1 :]), fixes_size(steps[:i], same_size), last and may_defer, converts
            ),
        )
        for i, step in enumerate(steps)
        for last in [i + 1 == len(steps)]
    ]


class _Container(Step):
    """`RandomApply` and its like draw as they always do, and pass the sample to the steps that they pick."""

    def __init__(self, step: Any, annotations: Annotations, compile_child: Callable[[Any], Step]) -> None:
        super().__init__(with_children(step, compile_child), annotations)
        self._draws = TorchDraws()
        self._chance = float(np.float32(step.p)) if type(step) is v2.RandomApply else 1.0
        self.can_postpone = type(step) is v2.RandomApply and all(
            s.can_postpone for s in self._step.transforms
        )

    def run(self, work: Work) -> None:
        if type(self._step) is not v2.RandomApply:
            self._step.forward(work)
        elif self._draws.chance() < self._chance:
            for step in self._step.transforms:
                step(work)

    def postpone(self, image: torch.Tensor) -> list[Change]:
        taken = self._step.transforms if self._draws.chance() < self._chance else ()
        return [change for step in taken for change in step.postpone(image)]

    def describe(self) -> str:
        return f"{self.name}({', '.join(child.describe() for child in self._step.transforms)})"


class UserSteps:
    """The worker's part of a transform, and `sample_transform`."""

    def __init__(
        self,
        plan: Plan,
        sample_transform: Callable[[Sample], Sample] | None,
        fields: Mapping[str, Kind],
        *,
        may_defer: bool,
        gives: Collection[str] | None = None,
        flip: Flip = None,
    ) -> None:
        self._plan, self._sample_transform = plan, sample_transform
        self._annotations = Annotations.of(fields, flip)
        self._may_defer = may_defer and not (plan.tail or plan.erasing or sample_transform)
        untouched = plan.free and not plan.decoder and not self._annotations.moved
        first = plan.worker[0] if plan.worker and untouched else None
        # Whether the image should come as a `Source`, since a user's class may hold its crops.
        self.takes_source = first is not None and held.swapped(first, _mark_pipelines) is not first
        self.notices: list[str] = []
        self._renames = self._keeps_image = False
        # The fields that no batch holds. Instance masks among them wait until sample_transform reads them.
        self._unwanted = set(fields).difference(gives) if gives and sample_transform else set()

    def __getstate__(self) -> dict[str, Any]:
        """Each worker compiles the steps for itself."""
        return {name: value for name, value in vars(self).items() if name not in ("_steps", "_ending")}

    def __call__(
        self, sample: Sample, seed: int, seconds: dict[str, float], clock: Callable[[], float]
    ) -> Sample:
        """Takes NumPy arrays, the image as (H, W, C), and gives tensors. `seconds` gains each step's time."""
        masks = {name: value for name, value in sample.items() if type(value) is MovedRuns}
        unread = {
            name: Unread(functools.partial(self._read, name, sample, seed))
            for name in self._unwanted.intersection(masks)
            if len(masks[name]) == len(sample.get("boxes", ())) and _repeatable(self._plan.worker)
        }
        drawn = {name: value.render() for name, value in masks.items() if name not in unread}
        given = {name: drawn.get(name, value) for name, value in sample.items() if name not in unread}
        stepped = self._stepped(given, seed, seconds, clock)
        sample = {**sample, **stepped, **unread} if unread else stepped
        if self._plan.erasing:
            sample["image"] = self._ended(sample["image"], defer=True)
        if self._sample_transform is not None:
            start = clock()
            sample = self._transform_sample(sample)
            seconds["sample_transform"] = seconds.get("sample_transform", 0.0) + clock() - start
        return sample

    def make_postponed(self, sample: Sample, seconds: dict[str, float], clock: Callable[[], float]) -> None:
        """A sample that came with a `Source` needs this after its call. Only the last step postpones views."""
        if self._may_defer:
            start = clock()
            sample["image"] = made(sample["image"])
            seconds[self._steps[-1].name] += clock() - start

    def _read(self, name: str, sample: Sample, seed: int) -> Any:
        """Masks as the steps would have left them, by the same draws. Later samples get theirs at once."""
        self._unwanted.discard(name)
        masks = sample[name].render()
        again = {"image": np.zeros_like(sample["image"]), "boxes": sample["boxes"], name: masks}
        with restored():
            return self._stepped(again, seed, {}, perf_counter)[name]

    def _stepped(
        self, sample: Sample, seed: int, seconds: dict[str, float], clock: Callable[[], float]
    ) -> Sample:
        seed_all(seed)
        image = sample["image"]
        work = Work(image if isinstance(image, Source) else from_pixels(image), notices=self.notices)
        work.sample, work.free = {name: to_tensor(value) for name, value in sample.items()}, self._plan.free
        for name in self._annotations.pairs:
            if name in sample and sample[name].ndim == 3:
                work.sample[name] = from_pixels(sample[name])
        for step in self._steps:
            start = clock()
            step(work)
            seconds[step.name] = seconds.get(step.name, 0.0) + clock() - start
        sample = work.sample
        sample["image"] = image = as_tensors(in_form(work.image, Form.TENSOR) if work.free else work.image)
        if self._annotations.per_object:  # Boxes that sample_transform returns are the user's, in any format.
            settle_objects(sample, self._annotations.per_object, *size_of(image))
            sample["boxes"] = torch.from_numpy(sample["boxes"])
        return sample

    def describe(self, channels: int) -> list[str]:
        """Each step with its form, as a copy of them settles it for a made-up image."""
        steps = UserSteps.__new__(UserSteps)
        vars(steps).update(self.__getstate__(), _sample_transform=None, notices=[])
        with contextlib.suppress(Exception):
            steps._plan = copy.deepcopy(self._plan)
        pixels = np.zeros((*(self._plan.decoded_size or trial.SIZE), channels), np.uint8)
        for seed in range(8 * any(map(children, self._plan.worker)) + 1):  # to reach the steps in containers
            with restored(), contextlib.suppress(Exception):
                steps({"image": Source.of(pixels) if self.takes_source else pixels}, seed, {}, perf_counter)
        return [step.describe() for step in steps._steps]

    @functools.cached_property
    def _steps(self) -> list[Step]:
        same_size = self._plan.decoded_size is not None
        return compile_steps(
            self._plan.worker,
            self._annotations,
            same_size=same_size,
            may_defer=self._may_defer,
            converts=self._plan.converts,
        )

    @functools.cached_property
    def _ending(self) -> tuple[Ending, list[Step]]:
        ending = Ending(self._plan.tail, self._plan.erasing)
        return ending, compile_steps(ending.steps, Annotations())

    def _ended(self, image: Any, *, defer: bool) -> Any:
        ending, steps = self._ending
        if defer and (deferred := ending.deferred(image)) is not None:
            return deferred
        work = Work(image, free=False)
        for step in steps:
            step(work)
        return work.image

    def _transform_sample(self, sample: Sample) -> Sample:
        """The device converts the field "image". If `sample_transform` returns none, it is converted here."""
        image, ends = sample["image"], bool(self._plan.tail)
        if not self._renames:
            if self._keeps_image or not ends:
                return self._call_sample_transform(sample)
            # A second call must not see what the first one changed in place.
            draws, fresh = Snapshot(), map_leaves(_cloned, sample)
            result = self._call_sample_transform(dict(sample))
            for name in self._annotations.pairs:  # The device finds a pair by its name.
                if name not in result and (pair := sample[name]).ndim == 3:
                    result = {n: self._ended(v, defer=True) if v is pair else v for n, v in result.items()}
            self._keeps_image = result.keys() >= {"image", *self._annotations.pairs}
            if "image" in result:
                self.notices += _views_left_unconverted(image, result)
                return result
            if _only_renames(sample, result):
                return {
                    name: self._ended(image, defer=True) if v is image else v for name, v in result.items()
                }
            self._renames = True
            draws.restore()
            sample, image = fresh, fresh["image"]
        return self._call_sample_transform({**sample, "image": self._ended(image, defer=False)})

    def _call_sample_transform(self, sample: Sample) -> Sample:
        assert self._sample_transform is not None
        lazy = any(type(value) is Unread for value in sample.values())
        try:
            result = self._sample_transform(LazySample(sample) if lazy else sample)
        except Exception as error:
            raise blame("sample_transform", error) from error
        if not isinstance(result, Mapping):
            raise OptionError(f"sample_transform must return the sample's dict, not {type(result).__name__}.")
        return {name: as_tensors(value) if name == "image" else value for name, value in as_it_stands(result)}


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _only_renames(sample: Sample, result: Sample) -> bool:
    """Whether the result has the image under a new name, and nothing that may have been made from it."""
    others = [value for value in result.values() if value is not sample["image"]]
    kept = {id(value) for name, value in sample.items() if name != "image"}
    made = [leaf for leaf in leaves(others) if getattr(leaf, "ndim", 0) >= 3 and id(leaf) not in kept]
    return len(others) < len(result) and not made


def _views_left_unconverted(image: Any, result: Sample) -> list[str]:
    moved = set(map(id, leaves(image))).difference(map(id, leaves(result["image"])))
    return [
        f'sample_transform moved a view to "{name}", and the closing conversion applies to "image" alone. '
        'To have all views converted, keep them all in "image", or return no such key.'
        for name, value in result.items()
        if isinstance(image, CONTAINERS) and isinstance(value, torch.Tensor) and id(value) in moved
    ]


def _repeatable(steps: Sequence[Any]) -> bool:
    """Whether all are torchvision's own, which keep no state and draw the same with masks as without."""
    return all(_repeatable(children(step)) if children(step) else is_torchvision_v2(step) for step in steps)


def _mark_pipelines(value: Any) -> Any:
    return name_of(value) if held.is_torchvision(value) else value
