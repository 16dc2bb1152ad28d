"""Makes a whole batch at once, where its images are stored raw at one size and are only cropped, padded and flipped."""

from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit import native
from shardkit.errors import DamageError, OptionError
from shardkit.images.codecs import MODES, NPY_MAGIC, decode
from shardkit.loader.workers.collate import allocate, collate
from shardkit.loader.workers.lookups import COPYING, fold_batch
from shardkit.loader.workers.messages import Slot, TaskRows
from shardkit.loader.workers.outputs import Rendered
from shardkit.loader.workers.spec import WorkerSpec
from shardkit.shards.catalog import check_sample
from shardkit.shards.format.index import checksum
from shardkit.shards.format.record import NativeLayout, to_arrays
from shardkit.shards.join import Renumbered


class RawBatches:
    """It reports no fault. A batch with anything unusual in it is left to the decoder of single samples."""

    def __init__(self, spec: WorkerSpec, seconds: dict[str, float]) -> None:
        self._spec, self._seconds = spec, seconds
        self._channels, self._dtype = MODES[spec.mode]
        self._others = {name: kind for name, kind in spec.reads.items() if name not in ("image", "label")}

    @staticmethod
    def may_serve(spec: WorkerSpec) -> bool:
        return (
            native.BUILT
            and spec.output is Rendered
            and spec.stack
            and "image" in spec.reads
            and all(isinstance(step, COPYING) for step in spec.steps)
            and all(type(getattr(layout, "stored", layout)) is NativeLayout for layout, _ in spec.layouts)
            and not any(kind.geometric or kind.per_object for kind in spec.reads.values())
        )

    def make(
        self, rows: TaskRows, draws: NDArray[np.float64], read_buffer: memoryview, slot: Slot
    ) -> dict[str, Any] | None:
        """The batch, or None with the slot untouched."""
        spec = self._spec
        try:
            if not len(rows) or (found := self._scan(rows, read_buffer)) is None:
                return None
            size, starts, labels = found
            lookups = fold_batch(spec.steps, *size, draws)
            fill, *other_fills = lookups.fills or {(0,)}
            if other_fills or len(fill) not in (1, self._channels) or not self._intact(rows, read_buffer):
                return None
            others = self._other_values(rows, read_buffer)
        except (DamageError, OptionError):
            return None
        start = perf_counter()
        shape = (len(rows), lookups.rows.shape[1], lookups.columns.shape[1], self._channels)
        placed, out = allocate(slot, shape, self._dtype, True)
        border = np.full(self._channels, fill, self._dtype)
        native.gather(read_buffer, starts, size, lookups.rows, lookups.columns, border, out)
        self._seconds["resize"] += perf_counter() - start
        batch: dict[str, Any] = {"image": placed}
        for name, kind in spec.reads.items():
            if name in self._others:
                batch[name] = collate(name, kind, [values[name] for values in others], slot, True)
            elif name == "label":
                batch[name] = labels
        return batch

    def _scan(
        self, rows: TaskRows, read_buffer: memoryview
    ) -> tuple[tuple[int, int], NDArray[np.int64], NDArray[np.int64]] | None:
        """The images' size, where each one's pixels start, and the labels, if all are like the first."""
        offset, length, expected, _, part = rows[0, :5].tolist()
        first = read_buffer[offset : offset + length]
        image = self._spec.layouts[part][0].parse(first, ()).image
        if image[: len(NPY_MAGIC)] != NPY_MAGIC:
            return None
        check_sample(first, expected)
        pixels = decode(image, None)
        if (pixels.shape[2], pixels.dtype) != (self._channels, self._dtype):
            return None
        header, found = image[: len(image) - pixels.nbytes], np.empty((len(rows), 2), np.int64)
        try:
            native.scan_raw(read_buffer, rows[:, :2].astype(np.int64, "C"), header, len(image), found)
        except ValueError:
            return None
        starts, labels = found[:, 0].copy(), found[:, 1].copy()
        if "label" in self._spec.reads and labels.min() < 0:
            return None
        for part, (layout, _) in enumerate(self._spec.layouts if "label" in self._spec.reads else ()):
            if isinstance(layout, Renumbered):
                own = rows[:, 4] == part
                labels[own] = layout.value("label", labels[own])
        return (pixels.shape[0], pixels.shape[1]), starts, labels

    def _intact(self, rows: TaskRows, read_buffer: memoryview) -> bool:
        start = perf_counter()
        ranges = map(slice, rows[:, 0].tolist(), (rows[:, 0] + rows[:, 1]).tolist())
        intact = list(map(checksum, map(read_buffer.__getitem__, ranges))) == rows[:, 2].tolist()
        self._seconds["checksum"] += perf_counter() - start
        return bool(intact)

    def _other_values(self, rows: TaskRows, read_buffer: memoryview) -> list[dict[str, Any]]:
        if not (others := self._others):
            return []
        layouts = self._spec.layouts
        return [
            to_arrays(others, layouts[part][0].parse(read_buffer[at : at + length], others).values, 0, 0)
            for at, length, part in rows[:, [0, 1, 4]].tolist()
        ]
