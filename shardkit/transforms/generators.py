"""Seeds the generators that steps keep for themselves, which would otherwise draw alike in every worker."""

import contextlib
import random
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from shardkit.device.generators import restored, seed_all
from shardkit.transforms.known import is_albumentations
from shardkit.transforms.walk import GENERATORS, parts_of, reachable

_GOLDEN = 0x9E3779B97F4A7C15
_OPENCV_DRAWS = ("randn", "randu", "randShuffle", "kmeans")


class Generators:
    """The global ones, and those that these steps can reach."""

    def __init__(self, *steps: Any) -> None:
        found = list(reachable(*steps))
        # Albumentations' are seeded as each pipeline is called.
        # Some of Cython's types have no text for a module's name, which `is_albumentations` would read.
        holders = [value for value in found if any(map(_is_generator, parts_of(value)))]
        theirs = {id(part) for value in holders if is_albumentations(value) for part in parts_of(value)}
        self._own = [
            value.bit_generator if isinstance(value, np.random.Generator) else value
            for value in found
            if _is_generator(value) and id(value) not in theirs and _can_be_seeded(value)
        ]
        self._opencv = _opencv_if_drawn_from(found)

    def seed(self, seed: int) -> None:
        if self._opencv is not None:
            self._opencv.setRNGSeed(seed >> 33)  # It takes a C int.
        for number, generator in enumerate(self._own, 1):
            own = (seed + number * _GOLDEN) % 2**64
            if isinstance(generator, np.random.BitGenerator):
                generator.state = type(generator)(own).state
            elif isinstance(generator, np.random.RandomState) and _is_twister(generator):
                generator.seed([own >> 32, own % 2**32])  # This is many times faster than the next.
            elif isinstance(generator, np.random.RandomState):
                generator.set_state(
                    np.random.RandomState(type(generator._bit_generator)(own)).get_state(legacy=False)
                )
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(own)
            else:
                generator.seed(own)
        seed_all(seed)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """With no workers they are the script's own, and it may draw from them too."""
        with contextlib.ExitStack() as stack, restored():
            for generator in self._own:
                if isinstance(generator, np.random.BitGenerator):
                    stack.callback(setattr, generator, "state", generator.state)
                elif isinstance(generator, random.Random):
                    stack.callback(generator.setstate, generator.getstate())
                elif isinstance(generator, np.random.RandomState):
                    stack.callback(generator.set_state, generator.get_state(legacy=False))
                else:
                    stack.callback(generator.set_state, generator.get_state())
            yield


def _opencv_if_drawn_from(found: Sequence[Any]) -> Any:
    """Its generator cannot be put back afterwards, so it is seeded only for steps that would move it anyway."""
    if (cv2 := sys.modules.get("cv2")) is None:
        return None
    names = {name for value in found if type(value) is types.CodeType for name in value.co_names}
    reached = set(map(id, found))
    as_attribute = ("cv2" in names or id(cv2) in reached) and not names.isdisjoint(_OPENCV_DRAWS)
    return cv2 if as_attribute or any(id(getattr(cv2, name)) in reached for name in _OPENCV_DRAWS) else None


def _is_generator(value: Any) -> bool:
    return issubclass(type(value), GENERATORS)


def _is_twister(generator: np.random.RandomState) -> bool:
    return isinstance(generator._bit_generator, np.random.MT19937)


def _can_be_seeded(generator: Any) -> bool:
    on_device = isinstance(generator, torch.Generator) and generator.device.type != "cpu"
    return not (on_device or isinstance(generator, random.SystemRandom))
