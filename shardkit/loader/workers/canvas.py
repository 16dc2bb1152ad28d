"""One batch as it takes shape in its slot."""

from typing import Any

import numpy as np

from shardkit.errors import OptionError
from shardkit.fields.kinds import Kind
from shardkit.images.codecs import MODES, Pixels
from shardkit.images.view import Encoded
from shardkit.loader.workers.collate import MixedSizesError, collate, place
from shardkit.loader.workers.messages import Placed, Slot
from shardkit.loader.workers.recipe import Recipe


class Canvas:
    """Images are drawn straight into the slot, unless something comes after the decoder."""

    def __init__(self, recipe: Recipe, slot: Slot, count: int) -> None:
        self._recipe, self._slot, self._count = recipe, slot, count
        self._channels, self._dtype = MODES[recipe.mode]
        self._direct = recipe.hooks is None and recipe.product == "pixels"
        self._placed: list[Placed] = []
        self._stacked: Pixels | None = None
        self._size = (0, 0)  # of its images

    def image(self, position: int, size: tuple[int, int]) -> Pixels:
        """Room for an image. One that turns out damaged leaves its position to the next."""
        if self._stacked is not None and size == self._size:
            return self._stacked[position]
        shape = (*size, self._channels)
        if not self._direct:
            return np.empty(shape, self._dtype)
        if not self._recipe.stack:
            placed, out = place(self._slot, shape, self._dtype, True)
            self._placed[position:] = [placed]
            return out
        if position:
            raise MixedSizesError(position, "image", size, self._size)
        placed, self._stacked = place(self._slot, (self._count, *shape), self._dtype, True)
        self._placed, self._size = [placed], size
        return self._stacked[0]

    def batch(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        recipe = self._recipe
        names = list(samples[0] if samples else {**recipe.reads, **dict.fromkeys(recipe.gives or ())})
        if recipe.hooks is not None and any(sample.keys() != samples[0].keys() for sample in samples):
            raise OptionError("sample_transform must give every sample the same keys.")
        return {
            name: self._field(name, [sample[name] for sample in samples])
            for name in sorted(names, key=lambda name: name != "image")
            if recipe.gives is None or name in recipe.gives
        }

    def _field(self, name: str, values: list[Any]) -> Any:
        recipe, kind = self._recipe, self._recipe.reads.get(name)
        if not values and recipe.stack and kind in (Kind.IMAGE, Kind.MASK):
            channels = (self._channels,) if kind is Kind.IMAGE else ()
            return place(self._slot, (0, *recipe.empty_size, *channels), self._dtype, bool(channels))[0]
        if kind is not Kind.IMAGE or recipe.hooks is not None:
            return collate(name, kind, values, self._slot, recipe.stack)
        if recipe.product == "sums":
            return np.array(values, np.int64).reshape(-1, self._channels, 5)
        if recipe.product == "encoded":
            return self._encoded(values)
        if not recipe.stack:
            return self._placed[: len(values)]
        return self._placed[0]._replace(shape=(len(values), *self._placed[0].shape[1:]))

    def _encoded(self, images: list[Encoded]) -> list[Encoded]:
        sizes = [(image.view.out_height, image.view.out_width) for image in images]
        placed = []
        for row, (data, view) in enumerate(images):
            if self._recipe.stack and sizes[row] != sizes[0]:
                raise MixedSizesError(row, "image", sizes[row], sizes[0])
            note, out = place(self._slot, data.shape, np.uint8, False)
            out[...] = data
            placed.append(Encoded(note, view))  # type: ignore[arg-type]
        return placed
