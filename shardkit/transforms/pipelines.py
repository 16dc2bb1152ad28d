"""Fast equivalents of the pipelines that a user's class holds, which its own `__call__` then runs."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

from shardkit.errors import OptionError
from shardkit.images.source import Source
from shardkit.images.unconverted import Unconverted
from shardkit.images.view import Moves
from shardkit.nested import leaves, map_leaves
from shardkit.transforms import crops, held
from shardkit.transforms.albumentations import Albumentations
from shardkit.transforms.classic import for_pillow, makes_tensors, origin_of
from shardkit.transforms.ending import Ending, split_ending
from shardkit.transforms.forms import Form, Work, from_pixels, in_form, is_bytes, is_plain_pillow, size_of
from shardkit.transforms.postponed import Postponed, blank
from shardkit.transforms.split import flatten, refuse_lone_movers
from shardkit.transforms.steps import Annotations, Step
from shardkit.transforms.to_decoder import TIMM_CROP, to_decoder
from shardkit.transforms.torch_draws import TorchDraws

Compile = Callable[[list[Any]], list[Step]]


class Sealed:
    """An undecoded image or an unconverted result, for a class that does nothing but pass it on.

    v2's steps, a `hasattr` and a `try` would silently pass such an object by. So a look at its type, or for an
    attribute, breaks the seal.
    """

    __slots__ = ("_broken", "_content")

    def __init__(self, content: Source | Unconverted) -> None:
        self._content, self._broken = content, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        self._broken = True
        return Sealed

    def __getattr__(self, name: str) -> Any:
        self._broken = True
        raise AttributeError(name)


@dataclass
class Call:
    """The call of a user's class that is under way, for its pipelines to see."""

    work: Work | None = None
    form: Form = Form.TENSOR  # in which the class takes images
    defers: bool = False  # whether the class only passes results on, so that they can stay uint8
    latest: Any = None  # the image that the boxes and masks lie on
    followed: bool = True  # whether each pipeline got the image that the last one made
    pipelines: int = 0  # how many were called
    sealed: list[Sealed] = field(default_factory=list)

    def seal(self, content: Source | Unconverted) -> Sealed:
        self.sealed.append(Sealed(content))
        return self.sealed[-1]

    def unseal(self, result: Any) -> Any:
        """The class's result with its unconverted images. It raises if the class needed real ones."""
        sealed, self.sealed = self.sealed, []
        if not sealed:
            return result
        looked = any(seal._broken for seal in sealed)
        result = map_leaves(lambda leaf: leaf._content if type(leaf) is Sealed else leaf, result)
        if looked or any(isinstance(leaf, Source) for leaf in leaves(result)):
            raise OptionError("it needs a real image")
        return result


class StandIn:
    """Answers for the user's pipeline. Reading or setting an attribute reaches the original."""

    def __init__(self, original: Any, call: Call, annotations: Annotations, compile_steps: Compile) -> None:
        vars(self).update(
            _original=original, _call=call, _annotations=annotations, _compile=compile_steps, _fast=None
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_original" not in vars(self):
            raise AttributeError(name)
        vars(self)["_fast"] = None  # The class may change what it gets, so the next call looks again.
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)["_fast"] = None
        setattr(self._original, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)  # so that `isinstance` answers as it did

    def __iter__(self) -> Iterator[Any]:
        return iter(self._original)

    def __len__(self) -> int:
        return len(self._original)

    def __bool__(self) -> bool:
        return bool(self._original)

    def __getitem__(self, index: Any) -> Any:
        return self._original[index]

    def _run(self, given: Any, work: Work, run: Callable[[Work], Any]) -> Any:
        """Moves the sample's boxes and masks too, if `given` is the image that they lie on."""
        call = self._call
        assert call.work is not None
        call.pipelines += 1
        work.notices = call.work.notices
        if not self._annotations.within(call.work) or size_of(given) != size_of(call.latest):
            return run(work)
        work.sample = call.work.sample
        call.followed = call.followed and _same_image(given, call.latest)
        call.latest = run(work)
        return call.latest


class TorchvisionStandIn(StandIn):
    def __call__(self, *inputs: Any, **options: Any) -> Any:
        call = self._call
        given: Any = inputs[0] if len(inputs) == 1 and not options else None
        undecoded = type(given) is Sealed and isinstance(given._content, Source)
        if call.work is None or not (
            undecoded or type(given) is torch.Tensor or isinstance(given, Image.Image)
        ):
            return self._original(*inputs, **options)
        if undecoded:
            work, form = Work(given._content), call.form
        elif isinstance(given, Image.Image):
            work, form = Work(given, free=is_plain_pillow(given)), Form.PILLOW
        else:
            # In a class that takes Pillow images, a tensor is one that the class made on purpose.
            free = call.work.free and call.form is Form.TENSOR and is_bytes(given)
            work, form = Work(given, free=free), Form.TENSOR
        if self._fast is None or self._fast.form is not form or self._fast.settings.have_changed():
            vars(self)["_fast"] = _Pipeline(self._original, form, self._annotations, self._compile)
        return self._run(given, work, lambda work: self._fast(work, call))


class AlbumentationsStandIn(StandIn):
    def __call__(self, *inputs: Any, **data: Any) -> Any:
        if self._call.work is None or inputs or data.keys() != {"image"}:
            self._call.followed = False
            return self._original(*inputs, **data)
        if self._fast is None:
            vars(self)["_fast"] = Albumentations(self._original, self._annotations)
        work = Work(data["image"], free=False)
        return {"image": self._run(work.image, work, lambda work: self._fast(work).image)}


class _Pipeline:
    def __init__(self, original: Any, form: Form, annotations: Annotations, compile_steps: Compile) -> None:
        """`form` is that of the image that the class gives it."""
        self.form, self.settings, steps = form, held.Settings(original), flatten(original)
        if form is Form.PILLOW and not any(map(makes_tensors, steps)):
            steps = list(map(for_pillow, steps))
        for step in steps if annotations.moved else ():
            refuse_lone_movers(step)
        self._steps, self._draws = compile_steps(steps), TorchDraws()
        self._leading: list[tuple[Any, crops.Step]] = []
        while len(self._leading) < len(steps) and (crop := to_decoder(step := steps[len(self._leading)])):
            self._leading.append((step, crop))
        ahead, tail, erasing = split_ending(steps)
        self._ahead, self._ending = len(ahead), Ending(tail, erasing)
        self._between = self._steps[len(self._leading) : self._ahead]
        self._postpones = self._ending.defers and all(step.can_postpone for step in self._between)

    def __call__(self, work: Work, call: Call) -> Any:
        done = 0
        if isinstance(source := work.image, Source):
            moves = self._moves(source)
            if call.defers and self._postpones and source.dtype == np.uint8:
                return call.seal(self._postponed(Postponed(source, moves)))
            work.image, done = from_pixels(source.render(moves)), len(self._leading)
        for step in self._steps[done : self._ahead]:
            step(work)
        if call.defers and (image := self._ending.deferred(in_form(work.image, Form.TENSOR))) is not None:
            return call.seal(image)
        for step in self._steps[self._ahead :]:
            step(work)
        return in_form(work.image, self.form) if work.free else work.image

    def _postponed(self, view: Postponed) -> Unconverted:
        """All draws are made now, in their usual order."""
        image = blank(*view.shape)
        for step in self._between:
            view.changes += step.postpone(image)
        return replace(cast(Unconverted, self._ending.deferred(image)), images=view)

    def _moves(self, source: Source) -> Moves:
        """Each step draws as it does on a decoded image, since a class may seed two calls to crop alike."""
        drawn: list[crops.Step] = []
        for step, crop in self._leading:
            if crop.draws == 0:
                drawn.append(crop)
            elif isinstance(crop, crops.FLIPS):
                drawn += [type(crop)(1.0)] * (self._draws.chance() < crop.probability)
            else:
                last = crops.fold(drawn, *source.size, _ANY_DRAWS)[-1] if drawn else None
                size = (last.out_height, last.out_width) if last else source.size
                drawn += _drawn_crop(step, crop, size, self._draws)
        return crops.fold(drawn, *source.size, _ANY_DRAWS)


_ANY_DRAWS = [0.5] * 64  # A flip whose probability is 1 still takes a draw.


def _drawn_crop(step: Any, crop: Any, size: tuple[int, int], draws: TorchDraws) -> list[crops.Step]:
    if type(step) is v2.RandomResizedCrop:
        return [draws.resized_crop(crop, *size), crops.Resize(crop.size, None, crop.bicubic)]
    image = blank(1, *size)
    if origin_of(step) == TIMM_CROP:
        rectangle = step.get_params(image, step.scale, step.ratio)
        bicubic = random.choice((False, True)) if crop.bicubic is None else crop.bicubic
        return [crops.Crop(*rectangle), crops.Resize(crop.size, None, bicubic)]
    drawn = step.make_params([image])
    fixed = crops.Crop(drawn["top"], drawn["left"], drawn["height"], drawn["width"])
    left, top, right, bottom = drawn["padding"]
    return [crops.Pad(left, right, top, bottom, crop.pad.border), fixed] if drawn["needs_pad"] else [fixed]


def _same_image(one: Any, other: Any) -> bool:
    """`np.array(image)` is still the image."""
    return one is other or (isinstance(one, np.ndarray) and np.array_equal(one, np.asarray(other)))
