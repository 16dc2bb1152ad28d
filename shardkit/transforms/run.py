"""Takes one sample through the user's steps. Only a worker that has some imports this, and torch with it."""

import contextlib
import functools
import numbers
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as classic
from torchvision.transforms import v2

from shardkit.device.generators import restored
from shardkit.device.levels import as_levels, finished
from shardkit.errors import DamageError, OptionError
from shardkit.fields.move import MovedRuns
from shardkit.images.pillow_memory import CHANNELS, pixels_of
from shardkit.images.program import Program
from shardkit.images.source import Original, render_all
from shardkit.images.unconverted import Levels, Unconverted
from shardkit.nested import CONTAINERS, leaves, map_leaves
from shardkit.transforms import hooks, known
from shardkit.transforms.annotations import Annotations, UnfollowedError
from shardkit.transforms.generators import Generators
from shardkit.transforms.lazy_pillow import lazy_image, recorded
from shardkit.transforms.lazy_tensor import lazy_tensor, record_of, unwrapped
from shardkit.transforms.prefix import Plan
from shardkit.transforms.recording import SampleRun, active, running, size_of
from shardkit.transforms.work import Work, channels_first, describe, to_tensor

Sample = dict[str, Any]
# A step that wants more arguments than the image fails in one of these modules.
_STEP_CALLERS = (
    *(f"{__package__}.{name}" for name in ("annotations", "keeps", "shortcuts")),
    "torch.nn.",
    "torchvision.transforms.",
)


class Account(NamedTuple):
    """Of one batch. `Result` describes the fields."""

    seconds: dict[str, float]
    looks: dict[str, Any]
    notices: list[str]


class _Compiled(NamedTuple):
    steps: list[tuple[str, Callable[[Work], Work]]]
    idle: set[int]
    lazy_tensors: bool


class UserSteps:
    """The steps of a transform after the decoder's, and `sample_transform`."""

    def __init__(
        self,
        plan: Plan,
        sample_transform: Callable[[Sample], Sample] | None,
        annotations: Annotations,
        *,
        keeps_index: bool = False,
        for_stats: bool = False,
    ) -> None:
        self._plan, self._sample_transform, self._annotations = plan, sample_transform, annotations
        self._keeps_index, self._for_stats = keeps_index, for_stats
        self._is_new = True
        for step in plan.rest:
            annotations.check(step)

    def __getstate__(self) -> dict[str, Any]:
        """Each worker compiles the steps for itself."""
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("_compiled", "_generators", "account")
        }

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Call `record`, and run the programs that it gives, inside this."""
        self.account = Account(defaultdict(float), defaultdict(float), [])
        self._sources: list[weakref.ref[Original]] = []
        try:
            with hooks.diverted(trails=bool(self._annotations.kinds)):
                yield
        finally:
            for source in filter(None, (source() for source in vars(self).pop("_sources"))):
                source.outlive_sample()

    def record(self, sample: Sample, index: int, seed: int) -> Sample:
        """Takes the image as a program and the rest as arrays. Images that come back may still be programs."""
        program, annotations, compiled = sample["image"], self._annotations, self._compiled
        self._sources.append(weakref.ref(program.source))
        self._generators.seed(seed)
        run = SampleRun(program.source, compiled.lazy_tensors, compiled.idle)
        outer, active.seeding = active.seeding, (seed, [])
        try:
            fields = {name: self._field(name, value) for name, value in sample.items() if name != "image"}
            with running(run):
                work = Work(self._first_form(program), fields, annotations.flip, self.account.notices)
                self._run_steps(work, run)
            if annotations.per_object:
                annotations.settle(work, size_of(work.image))
            if work.own_boxes and annotations.move_later:
                raise OptionError(
                    "transform changes the boxes' format or scale, so Augment cannot crop or flip them."
                )
            images = {"image": work.image, **{name: fields[name] for name in annotations.pairs}}
            sample = {**sample, **fields, **{name: self._ended(image) for name, image in images.items()}}
            return sample if self._sample_transform is None else self._transform_sample(sample, index, images)
        finally:
            active.seeding = outer
            if self._is_new:  # A step may make its generator when it is first called.
                self._is_new = False
                del self._generators

    @property
    def needs_pixels(self) -> bool:
        """Whether this batch's samples may be decoded by the time that they are recorded."""
        return bool(self.account.looks or self._sample_transform or self._annotations.kinds)

    def warm_up(self) -> None:
        """Take each lock that a sample will, in a worker that has just been forked."""
        with self.batch():
            self._generators.seed(len(self._compiled.steps))

    def generators_restored(self) -> contextlib.AbstractContextManager[None]:
        return self._generators.restored()

    @functools.cached_property
    def _generators(self) -> Generators:
        return Generators(self._plan.rest, self._sample_transform)

    @functools.cached_property
    def _compiled(self) -> _Compiled:
        steps, compiled = self._plan.rest, []
        for step, following in zip(steps, [*steps[1:], None]):
            runner = self._annotations.runner(step)
            if known.is_albumentations(step) and _wants_a_tensor(following):
                runner = functools.partial(self._then_channels_first, runner)
            compiled.append((known.name_of(step), runner))
        return _Compiled(compiled, known.idle_steps(steps), not known.tests_exact_types(steps))

    def _then_channels_first(self, runner: Callable[[Work], Work], work: Work) -> Work:
        work.image = channels_first(runner(work).image)
        for name in self._annotations.pairs:
            if isinstance(work.sample[name], np.ndarray):
                work.sample[name] = channels_first(work.sample[name])
        return work

    def _field(self, name: str, value: Any) -> Any:
        if name in self._annotations.pairs and value.ndim == 3:
            return self._first_form(Original(value).program())
        return to_tensor(value.render() if type(value) is MovedRuns else value)

    def _first_form(self, program: Program) -> Any:
        form = self._plan.form
        if form is Image.Image:
            return lazy_image(program)
        if program.source.is_wide or not self._compiled.lazy_tensors:
            return finished(Unconverted(program.source.look(program)), self._plan.planar).as_subclass(form)
        return lazy_tensor(program, None, self._plan.planar, form)

    def _run_steps(self, work: Work, run: SampleRun) -> None:
        seconds, start = self.account.seconds, perf_counter()
        for run.step, runner in self._compiled.steps:
            given = run.given = work.image = unwrapped(work.image)
            try:
                runner(work)
                if work.image is None:
                    raise OptionError("it returned None, and must return the image")
            except (DamageError, UnfollowedError):  # A look decodes the image, and may find it damaged.
                raise
            except Exception as error:
                raise _blame(f"The transform step {run.step}", error, given) from error
            seconds[run.step] -= start - (start := perf_counter())
        for step, (spent, whole) in run.looks.items():
            self.account.looks[step] += np.array([1, whole, spent])

    def _ended(self, value: Any) -> Any:
        """A transform's result with its Pillow images and recorded tensors as `Unconverted`, and arrays as tensors."""
        if not isinstance(
            value, (*CONTAINERS, torch.Tensor, np.ndarray, np.generic, Image.Image, numbers.Number)
        ):
            raise OptionError(
                f"The image became a {type(value).__name__}. A transform must return a tensor, an array, a Pillow "
                "image, or a list, tuple or dict that holds some."
            )
        return map_leaves(self._ended_leaf, value)

    def _ended_leaf(self, leaf: Any) -> Any:
        if (record := record_of(leaf)) is not None:
            return Unconverted(record.images, record.levels, record.patches, record.values)
        if isinstance(leaf, torch.Tensor):
            return unwrapped(leaf).as_subclass(torch.Tensor)
        if isinstance(leaf, Image.Image):
            return (
                Unconverted(recorded(leaf) or pixels_of(leaf))
                if leaf.mode in CHANNELS
                else channels_first(leaf)
            )
        return channels_first(leaf) if self._for_stats else to_tensor(leaf)

    def _transform_sample(self, sample: Sample, index: int, images: Mapping[str, Any]) -> Sample:
        assert self._sample_transform is not None
        render_all([sample[name] for name in images])
        for name in images:
            sample[name] = map_leaves(
                lambda v: finished(v, bool(v.levels)) if type(v) is Unconverted else v, sample[name]
            )
        is_added, start = "index" not in sample, perf_counter()
        try:
            result = self._sample_transform({"index": index, **sample})
        except Exception as error:
            raise _blame("sample_transform", error) from error
        self.account.seconds["sample_transform"] += perf_counter() - start
        if not isinstance(result, Mapping):
            raise OptionError(f"sample_transform must return the sample's dict, not {type(result).__name__}.")
        result = {name: self._ended(value) if name == "image" else value for name, value in result.items()}
        if is_added and not self._keeps_index and result.get("index") is index:
            del result["index"]
        return result


def levels_of(plan: Plan, channels: int) -> Levels | None:
    """What steps that only convert make of each level, found by running them on an image that has all."""
    pixels = np.arange(256, dtype=np.uint8).repeat(channels).reshape(16, 16, channels)
    steps = UserSteps(plan, None, Annotations({}))
    with steps.batch(), restored():
        image = steps.record({"image": Original(pixels).program()}, 0, 0)["image"]
    return (
        image.levels
        if type(image) is Unconverted
        else as_levels(image)
        if image.is_floating_point()
        else None
    )


def _wants_a_tensor(step: Any) -> bool:
    """Whether a bare Albumentations pipeline's array must have its channels first for what follows it."""
    converts = (
        known.scales(step) or known.makes_bytes(step) or isinstance(step, classic.ToPILImage | v2.ToPILImage)
    )
    return step is None or (known.is_torchvision(step) and not converts)


def _blame(who: str, error: BaseException, given: Any = None) -> OptionError:
    """Call this while the error is being handled, so that its traceback can be shown."""
    text = f"{type(error).__name__}: {error}"
    if any(word in text for word in ("CUDA", "NVIDIA", "cuda")):
        text += "\nWorkers have no GPU. Pass work on the GPU as augment=, which runs in the training process."
    elif given is not None and not isinstance(error, OptionError):
        text += _advice(error, given)
    return OptionError(f"{who} failed with {text}\n\n{traceback.format_exc().rstrip()}")


def _advice(error: BaseException, given: Any) -> str:
    """The likely fix for a step that failed on this image."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
    if any(module.partition(".")[0] == "albumentations" for module in modules):
        return ""  # It works on arrays, and says what is wrong with them.
    if "required positional argument" in str(error) and modules[-1].startswith(_STEP_CALLERS):
        return (
            "\nA step is called with the image alone. v2's steps and Albumentations pipelines move its boxes and masks "
            "by themselves. Other work on a sample goes in sample_transform, and on a batch in batch_transform."
        )
    got = f"\nIt got {describe(given)}, as it would under ImageFolder."
    if "should be a float tensor" in str(error):
        return f"{got} Put ToTensor() or v2.ToDtype(torch.float32, scale=True) before Normalize."
    if any(isinstance(view, Image.Image | np.ndarray) for view in leaves(given)):
        return f"{got} If it was written for a (C, H, W) tensor, put v2.ToImage() before it."
    if isinstance(given, torch.Tensor) and not isinstance(
        error, RuntimeError
    ):  # which is torch's, of a tensor
        return (
            f"{got} If it was written for Pillow, put v2.ToPILImage() before it. To scale a tensor, use "
            "v2.ToDtype(torch.float32, scale=True)."
        )
    return got
