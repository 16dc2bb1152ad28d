"""Runs a step that the loader does not know: a function, a user's class, or another library's step."""

import contextlib
import copy
import functools
import pickle
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from shardkit.device.generators import Snapshot
from shardkit.errors import DamageError, OptionError
from shardkit.fields.kinds import FOLLOWERS
from shardkit.images.source import Source
from shardkit.images.unconverted import Unconverted
from shardkit.nested import CONTAINERS, leaves, map_leaves
from shardkit.transforms import held, trial
from shardkit.transforms.albumentations import is_albumentations, reseed
from shardkit.transforms.classic import makes_tensors, origin_of
from shardkit.transforms.forms import (
    Form,
    Work,
    channels_last,
    describe,
    in_form,
    is_plain_pillow,
    is_sound,
    pixels_of,
    size_of,
)
from shardkit.transforms.pipelines import AlbumentationsStandIn, Call, Compile, TorchvisionStandIn
from shardkit.transforms.split import OR_WITHOUT_THEM
from shardkit.transforms.steps import Annotations, Step, StepError, blame, call_v2

_PILLOW_ONLY = "timm.data.auto_augment."  # Its rarest operations could slip through a trial.


@dataclass(frozen=True)
class Surroundings:
    """What a step's place in its transform allows."""

    later: list[Any]  # the steps after it
    same_size: bool  # whether every image comes to it at one size
    may_defer: bool  # whether its result goes straight into a batch
    converts: bool  # whether a `ToTensor` or its like comes after it


@dataclass(frozen=True)
class _Way:
    """One way of calling the step."""

    form: Form | None  # None gives it the image as it is.
    undecoded: bool = False
    defers: bool = False


@dataclass(frozen=True)
class _Verdict:
    way: _Way
    fallback: _Way | None = None  # for a branch that the trial missed
    takes_pillow: bool = False
    stays_free: bool = False  # whether it makes Pillow images of Pillow images
    sound: bool = False
    pipelines: int = 0  # how many of its pipelines get the undecoded image


class Foreign(Step):
    """The first image that reaches it sets off a trial, whose picture is the same in every worker."""

    def __init__(
        self, step: Any, annotations: Annotations, around: Surroundings, compile_steps: Compile
    ) -> None:
        super().__init__(step, annotations)
        self._around, self._compile, self._call = around, compile_steps, Call()
        self._moves_all = isinstance(step, v2.Transform) and not isinstance(step, v2.Lambda)
        self._fast = step if self._moves_all else held.swapped(step, self._stand_in)
        self._unseeded = held.reachable(step, is_albumentations)
        self._verdict: _Verdict | None = None
        self._still: bool | None = None

    def run(self, work: Work) -> None:
        if not work.free:
            self._run_as(work, _Way(None))
            return
        verdict = self._verdict = self._verdict or self._judge(work)
        way = verdict.way
        if verdict.takes_pillow and not way.undecoded and is_plain_pillow(work.image):
            way = _Way(Form.PILLOW)  # Neighbours that share a form convert once.
        if way.undecoded and not isinstance(work.image, Source):
            way = _Way(way.form, defers=way.defers)
        if way.undecoded and verdict.pipelines > 1:
            work.image.expect_several_crops()
        if verdict.fallback is None or way == verdict.fallback:
            self._run_as(work, way)
        else:
            way = self._run_or_fall_back(work, way, verdict.fallback, verdict.sound)
        work.free = (verdict.stays_free or way.form is Form.PILLOW) and _could_be_pillow(work.image, way)

    def describe(self) -> str:
        if self._verdict is None:
            return self.name
        way = self._verdict.way
        notes = ["crops in the decoder"] * way.undecoded + ["converts on the batch"] * way.defers
        return f"{self.name} [{', '.join(notes or [str(way.form)])}]"

    def _run_or_fall_back(self, work: Work, way: _Way, fallback: _Way, sound: bool) -> _Way:
        """The second run repeats the first one's draws, or a rare branch would become rarer still."""
        draws, sample = Snapshot(), dict(work.sample)
        image = map_leaves(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, work.image)
        first = ""
        try:
            self._run_as(work, way)
            if not sound or is_sound(work.image, arrays_first=way.form is Form.PILLOW):
                return way
        except DamageError:
            raise
        except Exception as error:
            first = f"{type(error).__name__}: {error}"
        draws.restore()
        work.image = image
        work.sample.update(sample)
        try:
            self._run_as(work, fallback)
        except (StepError, DamageError):
            raise
        except Exception as error:
            given = describe(work.image) + (f", after a {way.form} failed with {first}" if first else "")
            raise blame(f"The transform step {self.name}", error, given) from error
        return fallback

    def _run_as(self, work: Work, way: _Way) -> None:
        if way.form is not None and not way.undecoded:
            work.image = in_form(work.image, way.form)
        given, call = work.image, self._call
        for pipeline in self._unseeded:
            reseed(pipeline)
        if self._moves_all:
            work.image = call_v2(
                self._step, work, self._annotations, lambda x: x.as_subclass(tv_tensors.Image)
            )
            return
        vars(call).update(vars(Call(work, way.form or Form.TENSOR, way.defers, given)))
        try:
            result = call.unseal(self._fast(call.seal(given) if way.undecoded else given))
        finally:
            latest, call.work, call.latest, call.sealed = call.latest, None, None, []
        if result is None:
            raise OptionError("it returned None, and must return the image")
        if way.form is Form.TENSOR and _is_scrambled(result) and isinstance(given, torch.Tensor):
            raise OptionError(f"it returned an array of shape {result.shape}, and arrays must be (H, W, C)")
        if self._annotations.within(work):
            self._check_annotations(work, way, latest, result)
        work.image = result

    def _check_annotations(self, work: Work, way: _Way, latest: Any, result: Any) -> None:
        if size_of(result) != size_of(latest):
            made = "returns several values" if isinstance(result, CONTAINERS) else "changes the image's size"
            raise StepError(
                f"The transform step {self.name} {made}, and would leave its {FOLLOWERS} behind. "
                f"Use v2 steps on one image, move them all in sample_transform, {OR_WITHOUT_THEM}."
            )
        if self._call.pipelines and self._call.followed and result is latest:
            return
        for name in self._annotations.pairs:
            work.notice(
                f'The transform step {self.name} gets only the image, so the pair "{name}" misses what it does. '
                "To change both, use v2 steps or sample_transform."
            )
        if self._still is None:
            picture = trial.picture_like(work.image, same_size=self._around.same_size)
            outcome = self._twin._try(picture, way, free=work.free)
            self._still = trial.holds_still(picture, outcome)
            if not self._still:
                work.notices.append(
                    f"The loader cannot tell whether the transform step {self.name} moves the image. If it does, "
                    f"the {FOLLOWERS} stay behind: use v2 steps, or move them all in sample_transform."
                )

    def _judge(self, work: Work) -> _Verdict:
        if origin_of(self._step).startswith(_PILLOW_ONLY):
            return _Verdict(_Way(Form.PILLOW))
        image, twin, plain_ways = work.image, self._twin, {form: _Way(form) for form in Form}
        shown = (
            torch.empty(image.channels, *image.size, dtype=torch.uint8)
            if isinstance(image, Source)
            else image
        )
        for same_size in sorted({self._around.same_size, True}):  # A step may need images of their real size.
            picture = trial.picture_like(in_form(shown, Form.TENSOR), same_size=same_size)
            outcomes = {form: twin._try(picture, way) for form, way in plain_ways.items()}
            if any(outcomes.values()):
                break
        pillow = outcomes[Form.PILLOW]
        if pillow and self._fast is not self._step and not twin._takes_tensors(picture):
            outcomes[Form.TENSOR] = None  # Only the stand-ins of its pipelines took one.
        converts = self._around.converts or bool(held.reachable(self._step, makes_tensors))
        form = trial.choose(picture, outcomes[Form.TENSOR], pillow, self._run_later_steps, converts)
        if form is None:
            form = Form.TENSOR
            work.notices.append(
                f"The transform step {self.name} gets a (C, H, W) tensor, and gives other pixels or axes than on "
                "the Pillow image that ImageFolder would give it. If it was written for Pillow, put "
                "v2.ToPILImage() before it. If not, put v2.ToImage() there."
            )
        chosen, way = outcomes[form], plain_ways[form]
        may_need_pillow = form is Form.TENSOR and (pillow is not None or chosen is None)
        fallback = plain_ways[Form.PILLOW] if may_need_pillow else None
        if chosen is not None and self._fast is not self._step and not self._annotations.moved:
            for undecoded, defers in (True, True), (True, False), (False, True):
                if (undecoded and not isinstance(image, Source)) or (defers and not self._around.may_defer):
                    continue
                outcome = twin._try(picture, faster := _Way(form, undecoded, defers))
                if outcome is None or outcome.signature != chosen.signature:
                    continue
                if not defers or any(isinstance(leaf, Unconverted) for leaf in leaves(outcome.results)):
                    way, fallback = faster, fallback or way
                    break
        alike = pillow is not None and chosen is not None and pillow.signature == chosen.signature
        stays_free = alike and pillow is not None and is_plain_pillow(pillow.results)
        takes_pillow, sound = trial.agree(chosen, pillow), bool(chosen and chosen.sound)
        return _Verdict(way, fallback, takes_pillow, stays_free, sound, twin._call.pipelines)

    def _takes_tensors(self, picture: Any) -> bool:
        """Whether the user's step does, as it was written."""
        tensor = in_form(copy.deepcopy(picture), Form.TENSOR)
        return trial.attempt(lambda: self._step(tensor), Form.TENSOR, seeds=1) is not None

    def _try(self, picture: Any, way: _Way, *, free: bool = True) -> trial.Outcome | None:
        def run() -> Any:
            image = map_leaves(copy.deepcopy, picture)
            if way.undecoded:
                image = Source.of(np.ascontiguousarray(pixels_of(image)))
            work = Work(image, free=free)
            self._run_as(work, way)
            return work.image

        return trial.attempt(run, way.form)

    @functools.cached_property
    def _twin(self) -> "Foreign":
        """This step over a copy of the user's, so that a trial leaves no trace in its counters or caches."""
        return Foreign(_copied(self._step), Annotations(), self._around, self._compile)

    def _run_later_steps(self, image: Any) -> Any:
        work = Work(copy.deepcopy(image), free=False)
        for step in self._compile(_copied(self._around.later)):
            step(work)
        return work.image

    def _stand_in(self, value: Any) -> Any:
        if held.is_torchvision(value):
            return TorchvisionStandIn(value, self._call, self._annotations, self._compile)
        if self._annotations.moved and is_albumentations(value):
            return AlbumentationsStandIn(value, self._call, self._annotations, self._compile)
        return value


def _copied(step: Any) -> Any:
    with contextlib.suppress(Exception):  # With no workers, a step need not be one that can be copied.
        return pickle.loads(cloudpickle.dumps(step))
    return step


def _is_scrambled(result: Any) -> bool:
    return isinstance(result, np.ndarray) and result.ndim == 3 and not channels_last(result)


def _could_be_pillow(image: Any, way: _Way) -> bool:
    if way.form is Form.PILLOW:
        return is_plain_pillow(image)
    return any(isinstance(view, torch.Tensor | Image.Image) for view in leaves(image))
