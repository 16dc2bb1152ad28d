"""Compressed samples in, one whole batch out. This is a worker's job; it needs torch only for hooks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from shardkit.draws import uniforms
from shardkit.errors import DamageError, OptionError
from shardkit.images.decode import MODES, Pixels, decode, plain_jpeg, splice
from shardkit.images.encoded import Encoded
from shardkit.images.render import Renderer
from shardkit.images.sums import image_sums
from shardkit.images.view import View
from shardkit.loader import geometry
from shardkit.loader.collate import MixedSizesError, collate, place
from shardkit.loader.task import Fault, Placed, Result, Slot
from shardkit.shards.catalog import check_sample
from shardkit.shards.fields import Kind
from shardkit.shards.index import Rows
from shardkit.shards.objects import settle_objects
from shardkit.shards.record import Layout, Record, to_arrays

PHASES = ("checksum", "splice", "decode", "resize", "transform", "total")
_DEVICE_SAMPLINGS = ("444", "422", "420", "440", "Gray")


@dataclass(frozen=True)
class Recipe:
    """Everything that a worker knows. It holds no storage and no secret."""

    layouts: list[tuple[Layout, bool]]  # for each part, and whether its samples have checksums
    reads: Mapping[str, Kind]  # the fields to take from a sample
    gives: frozenset[str] | None  # the fields to put in a batch; None for all that the hooks leave
    steps: list[geometry.Step]
    hooks: Callable[[dict[str, Any], int], dict[str, Any]] | None
    mode: str
    stack: bool  # whether images and masks are stacked, or listed
    empty_size: tuple[int, int]  # for a batch whose samples were all skipped
    draft: bool
    native_resize: bool
    skip: bool
    product: str = "pixels"  # or "encoded", for the device to decode, or "sums", for statistics


_Refusal = tuple[type[Exception], str]  # An error that was kept would hold the batch's slot in a cycle.


class _Opened(NamedTuple):
    record: Record
    upright: bool
    header: tuple[int, int, str, str] | None  # of a plain JPEG
    moves: geometry.Moves  # only with a header; other images tell their size when they are decoded
    draws: list[float]
    seed: int


class Maker:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._renderer = Renderer(
            recipe.mode, draft=recipe.draft, native_resize=recipe.native_resize, seconds=self._seconds
        )
        self._channels, self._dtype = MODES[recipe.mode]
        self._draws = sum(step.draws for step in recipe.steps)
        self._annotations = {name: kind for name, kind in recipe.reads.items() if kind is not Kind.IMAGE}
        self._moved = [name for name, kind in recipe.reads.items() if kind.geometric]
        self._per_object = [name for name, kind in recipe.reads.items() if kind.per_object]
        self.has_hooks = recipe.hooks is not None  # They can return what only cloudpickle can send.
        self._decodes = "image" in recipe.reads

    def make(self, rows: Rows, window: memoryview, slot: Slot) -> Result:
        start, result, recipe = perf_counter(), Result(), self._recipe
        self._seconds.update(dict.fromkeys(PHASES, 0.0))
        canvas = _Canvas(slot, len(rows), self._channels, self._dtype, recipe)
        samples: list[dict[str, Any]] = []
        kept = []
        # A decode flushes the interpreter out of the caches, so the bookkeeping is done first, in one go.
        draws = uniforms(rows["seed"], self._draws).tolist()
        for row, opened in enumerate([self._open(window, *pair) for pair in zip(rows.tolist(), draws)]):
            try:
                if not isinstance(opened, _Opened):
                    raise opened[0](opened[1])
                samples.append(self._sample(opened, canvas, len(samples)))
                kept.append(row)
            except DamageError as error:
                result.damage.append((row, str(error)))
                if not recipe.skip:
                    return result
            except OptionError as error:
                return Result(failure=Fault(row, str(error)))
        try:
            result.batch = self._collate(samples, canvas, slot)
        except OptionError as error:
            return Result(
                failure=Fault(kept[error.row] if isinstance(error, MixedSizesError) else None, str(error))
            )
        self._seconds["total"] = perf_counter() - start
        result.slot_size, result.seconds = slot.used, dict(self._seconds)
        return result

    def _open(self, window: memoryview, row: tuple[int, ...], draws: list[float]) -> _Opened | _Refusal:
        offset, length, checksum, seed, part = row
        data, (layout, checksummed) = window[offset : offset + length], self._recipe.layouts[part]
        try:
            if checksummed:
                start = perf_counter()
                check_sample(data, checksum)
                self._seconds["checksum"] += perf_counter() - start
            record = layout.parse(data, self._recipe.reads)
            header = plain_jpeg(record.image, layout.upright) if self._decodes or self._moved else None
            moves = geometry.fold(self._recipe.steps, *header[:2], draws) if header else []
        except (DamageError, OptionError) as error:
            return type(error), str(error)
        return _Opened(record, layout.upright, header, moves, draws, seed)

    def _sample(self, opened: _Opened, canvas: "_Canvas", position: int) -> dict[str, Any]:
        recipe, (record, upright, header, moves, draws, seed) = self._recipe, opened
        if not self._decodes and not self._moved:
            return to_arrays(self._annotations, record.values, 0, 0)
        pixels = None
        if header is not None:
            height, width = header[:2]
        else:
            start = perf_counter()
            pixels = decode(record.image, recipe.mode, upright=upright)
            height, width = pixels.shape[:2]
            self._seconds["decode"] += perf_counter() - start
            moves = geometry.fold(recipe.steps, height, width, draws)
        size = moves[-1].out_height, moves[-1].out_width
        sample = to_arrays(self._annotations, record.values, height, width)
        for name in self._moved:
            sample[name] = (geometry.move_boxes if name == "boxes" else geometry.move_masks)(
                sample[name], moves
            )

        if recipe.product == "encoded" and header and header[3] in _DEVICE_SAMPLINGS and len(moves) == 1:
            sample["image"] = self._encoded(record, height, width, moves[0])
        elif self._decodes:
            out = canvas.image(position, size)
            self._render(record, pixels, height, width, moves, out)
            sample["image"] = Encoded(out, View.whole(*size)) if recipe.product == "encoded" else out
        if recipe.hooks is not None:
            start = perf_counter()
            sample = recipe.hooks(sample, seed)
            self._seconds["transform"] += perf_counter() - start
        elif recipe.product == "sums":
            start = perf_counter()
            sample["image"] = image_sums(sample["image"])
            self._seconds["transform"] += perf_counter() - start
        elif self._per_object:
            settle_objects(sample, self._per_object, *size)
        return sample

    def _render(
        self,
        record: Record,
        pixels: Pixels | None,
        height: int,
        width: int,
        moves: geometry.Moves,
        out: Pixels,
    ) -> None:
        for move in moves:
            if isinstance(move, geometry.Padding):
                assert pixels is not None
                pixels = geometry.pad(pixels, move, 0)
                continue
            shape = (move.out_height, move.out_width, self._channels)
            target = out if move is moves[-1] else np.empty(shape, self._dtype)
            if pixels is None:
                self._renderer.from_jpeg(record.image, record.seek, height, width, move, target)
            else:
                self._renderer.from_pixels(pixels, move, target)
            pixels = target

    def _encoded(self, record: Record, height: int, width: int, view: Any) -> Encoded:
        start = perf_counter()
        region = (view.top, view.left, view.top + view.height, view.left + view.width)
        jpeg, top, left, _, _ = splice(record.image, record.seek, height, width, region)
        self._seconds["splice"] += perf_counter() - start
        return Encoded(np.frombuffer(jpeg, np.uint8), View(view.top - top, view.left - left, *view[2:]))

    def _collate(self, samples: list[dict[str, Any]], canvas: "_Canvas", slot: Slot) -> dict[str, Any]:
        recipe = self._recipe
        batch: dict[str, Any] = {}
        names = list(samples[0] if samples else {**recipe.reads, **dict.fromkeys(recipe.gives or ())})
        if recipe.hooks is not None and any(sample.keys() != samples[0].keys() for sample in samples):
            raise OptionError("sample_transform must give every sample the same keys.")
        for name in sorted(names, key=lambda name: name != "image"):
            if recipe.gives is not None and name not in recipe.gives:
                continue
            values, kind = [sample[name] for sample in samples], recipe.reads.get(name)
            if not samples and recipe.stack and kind in (Kind.IMAGE, Kind.MASK):
                channels = (self._channels,) if kind is Kind.IMAGE else ()
                batch[name] = place(slot, (0, *recipe.empty_size, *channels), self._dtype, bool(channels))[0]
            elif kind is not Kind.IMAGE or recipe.hooks is not None:
                batch[name] = collate(name, kind, values, slot, recipe.stack)
            elif recipe.product == "sums":
                batch[name] = np.array(values, np.int64).reshape(-1, self._channels, 5)
            elif recipe.product == "encoded":
                batch[name] = self._collate_encoded(values, slot)
            else:
                batch[name] = canvas.finished(len(samples))
        return batch

    def _collate_encoded(self, images: list[Encoded], slot: Slot) -> list[Encoded]:
        sizes = [(image.view.out_height, image.view.out_width) for image in images]
        placed = []
        for row, (data, view) in enumerate(images):
            if self._recipe.stack and sizes[row] != sizes[0]:
                raise MixedSizesError(row, "image", sizes[row], sizes[0])
            note, out = place(slot, data.shape, np.uint8, False)
            out[...] = data
            placed.append(Encoded(note, view))  # type: ignore[arg-type]
        return placed


class _Canvas:
    """Where a batch's images are drawn: straight into its slot, unless something comes after the decoder."""

    def __init__(self, slot: Slot, count: int, channels: int, dtype: Any, recipe: Recipe) -> None:
        self._slot, self._count, self._channels, self._dtype = slot, count, channels, dtype
        self._direct, self._stack = recipe.hooks is None and recipe.product == "pixels", recipe.stack
        self._placed: list[Placed] = []
        self._stacked: Pixels | None = None

    def image(self, position: int, size: tuple[int, int]) -> Pixels:
        """Room for an image. One that turns out damaged leaves its position to the next."""
        shape = (*size, self._channels)
        if not self._direct:
            return np.empty(shape, self._dtype)
        if not self._stack:
            placed, out = place(self._slot, shape, self._dtype, True)
            self._placed[position:] = [placed]
            return out
        if self._stacked is None or (position == 0 and self._stacked.shape[1:] != shape):
            placed, self._stacked = place(self._slot, (self._count, *shape), self._dtype, True)
            self._placed = [placed]
        if self._stacked.shape[1:] != shape:
            raise MixedSizesError(position, "image", size, self._stacked.shape[1:3])
        return self._stacked[position]

    def finished(self, count: int) -> Placed | list[Placed]:
        if not self._stack:
            return self._placed[:count]
        return self._placed[0]._replace(shape=(count, *self._placed[0].shape[1:]))
