"""One batch as it takes shape in its slot."""

from typing import Any

import numpy as np

from shardkit.errors import OptionError
from shardkit.fields.kinds import Kind
from shardkit.images.codecs import MODES, Pixels
from shardkit.images.view import Encoded
from shardkit.loader.workers.collate import MixedSizesError, allocate, collate
from shardkit.loader.workers.messages import Placed, Slot
from shardkit.loader.workers.spec import WorkerSpec


class Canvas:
    """Images are drawn straight into the slot, unless something comes after the decoder."""

    def __init__(self, spec: WorkerSpec, slot: Slot, count: int) -> None:
        self._spec, self._slot, self._count = spec, slot, count
        self._channels, self._dtype = MODES[spec.mode]
        self._direct = spec.user_steps is None and spec.product == "pixels"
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
        if not self._spec.stack:
            placed, out = allocate(self._slot, shape, self._dtype, True)
            self._placed[position:] = [placed]
            return out
        if position:
            raise MixedSizesError(position, "image", size, self._size)
        placed, self._stacked = allocate(self._slot, (self._count, *shape), self._dtype, True)
        self._placed, self._size = [placed], size
        return self._stacked[0]

    def batch(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        spec = self._spec
        names = list(samples[0] if samples else {**spec.reads, **dict.fromkeys(spec.gives or ())})
        if spec.user_steps is not None and any(sample.keys() != samples[0].keys() for sample in samples):
            raise OptionError("sample_transform must give every sample the same keys.")
        return {
            name: self._field(name, [sample[name] for sample in samples])
            for name in sorted(names, key=lambda name: name != "image")
            if spec.gives is None or name in spec.gives
        }

    def _field(self, name: str, values: list[Any]) -> Any:
        spec, kind = self._spec, self._spec.reads.get(name)
        if not values and spec.stack and kind in (Kind.IMAGE, Kind.MASK):
            channels = (self._channels,) if kind is Kind.IMAGE else ()
            return allocate(self._slot, (0, *spec.empty_size, *channels), self._dtype, bool(channels))[0]
        if kind is not Kind.IMAGE or spec.user_steps is not None:
            return collate(name, kind, values, self._slot, spec.stack)
        if spec.product == "sums":
            return np.array(values, np.int64).reshape(-1, self._channels, 5)
        if spec.product == "encoded":
            return self._encoded(values)
        if not spec.stack:
            return self._placed[: len(values)]
        return self._placed[0]._replace(shape=(len(values), *self._placed[0].shape[1:]))

    def _encoded(self, images: list[Encoded]) -> list[Encoded]:
        sizes = [(image.view.out_height, image.view.out_width) for image in images]
        placed = []
        for row, (data, view) in enumerate(images):
            if self._spec.stack and sizes[row] != sizes[0]:
                raise MixedSizesError(row, "image", sizes[row], sizes[0])
            note, out = allocate(self._slot, data.shape, np.uint8, False)
            out[...] = data
            placed.append(Encoded(note, view))  # type: ignore[arg-type]
        return placed
