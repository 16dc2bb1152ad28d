"""What a worker makes of a batch's images. A loader chooses one class, and each batch gets an instance."""

import abc
from typing import Any

import numpy as np

from shardkit.fields.kinds import Kind
from shardkit.images.codecs import MODES, Pixels
from shardkit.images.sums import image_sums
from shardkit.loader.workers.collate import MixedSizesError, allocate, collate
from shardkit.loader.workers.messages import Placed, Slot


class Output(abc.ABC):
    holds_pixels = True  # whether the slot needs room for decoded images

    def __init__(self, slot: Slot, count: int, mode: str, stack: bool) -> None:
        self._slot, self._count, self._stack = slot, count, stack
        self._channels, self._dtype = MODES[mode]

    def room(self, position: int, size: tuple[int, int]) -> Pixels:
        """Memory to decode an image into. One that turns out damaged leaves its position to the next."""
        return np.empty((*size, self._channels), self._dtype)

    def room_for_view(self, position: int, number: int, shape: tuple[int, ...]) -> Pixels:
        """Memory for one of a sample's programs to write to: its row of the batch, if it fits the first sample's."""
        stacks = self._slot.stacks
        if self._stack and not position and number == len(stacks):
            placed, stacked = allocate(self._slot, (self._count, *shape), np.uint8, True)
            stacks.append((placed, list(stacked)))
        fits = number < len(stacks) and stacks[number][0].shape[1:] == shape
        return stacks[number][1][position] if fits else np.empty(shape, np.uint8)

    def keep(self, image: Pixels) -> Any:
        """What a sample holds of its decoded image."""
        return image

    @abc.abstractmethod
    def join(self, images: list[Any]) -> Any:
        """The batch's field, from what each sample holds."""


class Rendered(Output):
    """Pixels, decoded straight into the slot."""

    _stacked: Pixels | None = None

    def __init__(self, slot: Slot, count: int, mode: str, stack: bool) -> None:
        super().__init__(slot, count, mode, stack)
        self._placed: list[Placed] = []
        self._size = (0, 0)  # of the stacked images

    def room(self, position: int, size: tuple[int, int]) -> Pixels:
        if self._stacked is not None and size == self._size:
            return self._stacked[position]
        shape = (*size, self._channels)
        if not self._stack:
            placed, out = allocate(self._slot, shape, self._dtype, True)
            self._placed[position:] = [placed]
            return out
        if position:
            raise MixedSizesError(position, "image", size, self._size)
        placed, self._stacked = allocate(self._slot, (self._count, *shape), self._dtype, True)
        self._placed, self._size = [placed], size
        return self._stacked[0]

    def join(self, images: list[Any]) -> Any:
        if not self._stack:
            return self._placed[: len(images)]
        return self._placed[0]._replace(shape=(len(images), *self._placed[0].shape[1:]))


class Transformed(Output):
    """Whatever the user's steps return, or programs for the GPU."""

    def join(self, images: list[Any]) -> Any:
        return collate("image", Kind.IMAGE, images, self._slot, self._stack)


class Summed(Output):
    """Each image's channel sums, for statistics."""

    holds_pixels = False

    def keep(self, image: Pixels) -> Any:
        return image_sums(image)

    def join(self, images: list[Any]) -> Any:
        return np.array(images, np.int64).reshape(-1, self._channels, 5)
