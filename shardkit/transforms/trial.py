"""Finds the form that a user's step was written for, by trying a copy of it on a made-up picture."""

import contextlib
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from shardkit.device.generators import restored, seed_all
from shardkit.images.unconverted import Unconverted
from shardkit.nested import leaves, map_leaves
from shardkit.transforms.forms import (
    MOST_CHANNELS,
    Form,
    as_tensors,
    from_pixels,
    in_form,
    is_plain_pillow,
    is_sound,
    size_of,
)

SIZE = (240, 320)  # of the picture, where the images' own size varies
_SEEDS = 8  # A branch that these miss is caught when it fails, and run again in the other form.
_SAME_PIXELS = 0.02  # the mean difference, as a share of the range, that rounding can explain
_SAME_GRAIN = 0.3  # the correlation of fine detail above which a picture has not moved


@dataclass(frozen=True)
class Outcome:
    """What a step made of the picture under each seed."""

    results: list[Any]
    sound: bool
    random: bool  # whether it drew random numbers

    @property
    def signature(self) -> list[Any]:
        return [[_signature(leaf) for leaf in leaves(result)] for result in self.results]


def picture_like(image: Any, *, same_size: bool) -> Any:
    """Noise with the form, type and channels of an image, or of each of several views."""

    def noise(view: Any) -> Any:
        if not isinstance(size := size_of(view), tuple) or len(size) != 2:
            return view
        channels = len(view.getbands()) if isinstance(view, Image.Image) else len(as_tensors(view))
        shape = (*(size if same_size else SIZE), channels)
        pixels = from_pixels(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        if isinstance(view, Image.Image):
            return in_form(pixels[:3], Form.PILLOW).convert(view.mode)
        dtype = as_tensors(view).dtype
        pixels = (pixels / 255 if dtype.is_floating_point else pixels).to(dtype)
        return pixels if isinstance(view, torch.Tensor) else pixels.permute(1, 2, 0).numpy()

    return map_leaves(noise, image)


def attempt(call: Callable[[], Any], form: Form | None, seeds: int = _SEEDS) -> Outcome | None:
    """None if any seed raises. The user's generators are left as they were."""
    results, drew = [], False
    with restored(), warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        for seed in range(seeds):
            seed_all(seed << 32)
            untouched = _next_draws()
            seed_all(seed << 32)
            results.append(call())
            drew = drew or _next_draws() != untouched
        sound = all(is_sound(result, arrays_first=form is Form.PILLOW) for result in results)
        return Outcome(results, sound, drew)
    return None


def choose(
    picture: Any, tensor: Outcome | None, pillow: Outcome | None, rest: Callable[[Any], Any], converts: bool
) -> Form | None:
    """A step keeps the tensor, unless only Pillow gives what `ImageFolder` would. None if nothing tells.

    `rest` runs the later steps, and `converts` says that a `ToTensor` or its like is still to come.
    """
    if pillow is None or tensor is None:
        return Form.TENSOR if pillow is None else Form.PILLOW
    if tensor.signature == pillow.signature:
        if agree(tensor, pillow):
            return Form.TENSOR
        # A step that looks at its input's type may do nothing to the form that it was not written for.
        idle = _untouched(picture, pillow)
        if is_plain_pillow(pillow.results) and idle == len(_pictures(pillow.results)):
            return Form.TENSOR
        return Form.PILLOW if converts or _untouched(picture, tensor) > idle else None
    if not tensor.sound:
        return Form.PILLOW
    if not pillow.sound:  # It may be (H, W, C) on purpose, for a later step to put right.
        ends = [attempt(lambda o=o: rest(o.results[0]), Form.PILLOW) for o in (tensor, pillow)]  # type: ignore[misc]
        if ends[1] is None:
            return Form.TENSOR
        if ends[0] is None or not ends[0].sound:
            return Form.PILLOW
        channels_last = any(
            made.shape[-1] <= MOST_CHANNELS for made in _pictures(ends[1].results) if made.ndim
        )
        return None if channels_last and not ends[1].sound else Form.TENSOR
    # v2's steps for tensors pass a Pillow image by, so one that comes out as it went in proves nothing.
    passed_by = all(isinstance(leaf, Image.Image) for leaf in leaves(pillow.results))
    return Form.TENSOR if passed_by else Form.PILLOW


def agree(one: Outcome | None, other: Outcome | None) -> bool:
    """Whether both made the same pictures, but for rounding."""
    if one is None or other is None or one.signature != other.signature:
        return False
    return all(map(_close, _pictures(one.results), _pictures(other.results)))


def _close(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.shape != other.shape:
        return False
    one, other = (picture.float().nan_to_num() for picture in (one, other))
    return bool((one - other).abs().mean() <= _SAME_PIXELS * (other.max() - other.min()))


def _untouched(picture: Any, outcome: Outcome) -> int:
    given = _pictures(picture)
    return sum(any(torch.equal(made, view) for view in given) for made in _pictures(outcome.results))


def _pictures(value: Any) -> list[torch.Tensor]:
    kinds = torch.Tensor | np.ndarray | Image.Image
    found = (as_tensors(leaf) for leaf in leaves(value) if isinstance(leaf, kinds))
    return [leaf.detach() for leaf in found if isinstance(leaf, torch.Tensor) and leaf.numel()]


def holds_still(picture: Any, outcome: Outcome | None) -> bool:
    """Whether a step surely leaves every pixel in its place. One with random branches may not."""
    if outcome is None or outcome.random or size_of(outcome.results[0]) != size_of(picture):
        return False
    before, after, *others = (_grey(image) for image in (picture, *outcome.results))
    if not all(np.array_equal(after, other, equal_nan=True) for other in others):
        return False
    with np.errstate(all="ignore"):
        return bool(abs(np.corrcoef(before.ravel(), after.ravel())[0, 1]) > _SAME_GRAIN)


def _grey(image: Any) -> Any:
    tensor = as_tensors(image)
    return tensor.detach().double().reshape(-1, *tensor.shape[-2:]).mean(0).numpy()


def _next_draws() -> tuple[float, ...]:
    return torch.rand(1).item(), random.random(), np.random.random()


def _signature(leaf: Any) -> Any:
    """What must agree between two forms: types and the order of axes, and values that have lost their axes."""
    if isinstance(leaf, Unconverted):
        return "tensor", str(leaf.ops.dtype), _axes(leaf.images.shape)
    if isinstance(leaf, Image.Image):
        leaf = as_tensors(leaf)
    if not isinstance(leaf, torch.Tensor | np.ndarray):
        return type(leaf).__name__
    kind = "tensor" if isinstance(leaf, torch.Tensor) else "array"
    return kind, str(leaf.dtype), _axes(leaf.shape) if leaf.ndim > 1 else leaf.tolist()


def _axes(shape: Any) -> tuple[int, ...]:
    return tuple(min(side, MOST_CHANNELS + 1) for side in shape)
