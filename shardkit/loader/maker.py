"""Compressed samples in, one whole batch out. This is a worker's job; it needs torch only for hooks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, cast

import numpy as np

from shardkit.draws import hashes, uniforms
from shardkit.errors import DamageError, OptionError
from shardkit.images.decode import MODES, Pixels, decode, plain_jpeg
from shardkit.images.encoded import Encoded
from shardkit.images.render import Piece, Renderer
from shardkit.images.sums import image_sums
from shardkit.images.view import View
from shardkit.loader import geometry
from shardkit.loader.collate import MixedSizesError, collate, place
from shardkit.loader.task import Fault, Placed, Result, Slot
from shardkit.shards.catalog import check_sample
from shardkit.shards.fields import Kind
from shardkit.shards.objects import settle_objects
from shardkit.shards.record import Layout, Record, to_arrays

PHASES = ("checksum", "splice", "decode", "resize", "transform", "total")
_GROUP = 64
_DEVICE_SAMPLINGS = ("444", "422", "420", "440", "Gray")


@dataclass(frozen=True)
class Recipe:
    """Everything that a worker knows. It holds no storage and no secret."""

    seed: int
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


@dataclass(slots=True)
class _Job:
    """One sample on its way through the steps, each of which fills in more."""

    data: memoryview
    layout: Layout
    checksum: int | None
    draws: list[float]
    seed: int
    record: Record = field(init=False)
    header: tuple[int, int, str, str] | None = None  # of a plain JPEG; others tell their size when decoded
    moves: geometry.Moves = field(init=False)
    sample: dict[str, Any] = field(init=False)
    source: Piece | Pixels | None = None  # what the image is still to be made from
    # Not the error itself, whose traceback would hold the batch's slot in a cycle.
    refusal: tuple[type[Exception], str] | None = None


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
        self._needs_size = self._decodes or bool(self._moved)

    def make(self, rows: list[tuple[int, ...]], epoch: int, window: memoryview, slot: Slot) -> Result:
        start, result, recipe = perf_counter(), Result(), self._recipe
        self._seconds.update(dict.fromkeys(PHASES, 0.0))
        canvas = _Canvas(slot, len(rows), self._channels, self._dtype, recipe)
        samples: list[dict[str, Any]] = []
        kept = []
        for row, job in enumerate(self._jobs(rows, epoch, window)):
            try:
                samples.append(self._finish(job, canvas, len(samples)))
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

    def _jobs(self, rows: list[tuple[int, ...]], epoch: int, window: memoryview) -> Iterator[_Job]:
        """Work on an image's bytes flushes the interpreter out of the caches, so each step takes many samples."""
        jobs = []
        seeds = hashes(self._recipe.seed, epoch, "sample", [row[3] for row in rows])
        draws = uniforms(seeds, self._draws).tolist()
        for (offset, length, checksum, _, part), own, seed in zip(rows, draws, seeds.tolist()):
            layout, checksummed = self._recipe.layouts[part]
            jobs.append(
                _Job(window[offset : offset + length], layout, checksum if checksummed else None, own, seed)
            )
        while jobs:
            group, jobs = jobs[:_GROUP], jobs[_GROUP:]
            start = perf_counter()
            _each(group, _check)
            self._seconds["checksum"] += perf_counter() - start
            _each(group, self._open)
            if self._decodes:
                _each(group, self._cut)
            yield from group

    def _open(self, job: _Job) -> None:
        job.record = job.layout.parse(job.data, self._recipe.reads)
        if not self._needs_size:
            job.sample = to_arrays(self._annotations, job.record.values, 0, 0)
        elif header := plain_jpeg(job.record.image, job.layout.upright):
            job.header = header
            self._place(job, header[0], header[1])

    def _place(self, job: _Job, height: int, width: int) -> None:
        """Draw the moves for an image of this size, and give them to its boxes and masks."""
        job.moves = geometry.fold(self._recipe.steps, height, width, job.draws)
        job.sample = sample = to_arrays(self._annotations, job.record.values, height, width)
        for name in self._moved:
            move = geometry.move_boxes if name == "boxes" else geometry.move_masks
            sample[name] = move(sample[name], job.moves)

    def _cut(self, job: _Job) -> None:
        if job.header is None:
            return
        (height, width, _, sampling), view = job.header, cast(View, job.moves[0])
        encoded = self._recipe.product == "encoded" and sampling in _DEVICE_SAMPLINGS and len(job.moves) == 1
        piece = self._renderer.cut(job.record.image, job.record.seek, height, width, view, for_others=encoded)
        if encoded:
            view = view._replace(top=view.top - piece.top, left=view.left - piece.left)
            job.sample["image"] = Encoded(np.frombuffer(piece.jpeg, np.uint8), view)
        else:
            job.source = piece

    def _finish(self, job: _Job, canvas: "_Canvas", position: int) -> dict[str, Any]:
        if job.refusal:
            raise job.refusal[0](job.refusal[1])
        if not self._needs_size:
            return job.sample
        recipe, source, job.source = self._recipe, job.source, None
        if job.header is None:
            start = perf_counter()
            source = decode(job.record.image, recipe.mode, upright=job.layout.upright)
            self._seconds["decode"] += perf_counter() - start
            self._place(job, source.shape[0], source.shape[1])
        sample, size = job.sample, (job.moves[-1].out_height, job.moves[-1].out_width)
        if self._decodes and source is not None:
            out = canvas.image(position, size)
            self._render(source, job.moves, out)
            sample["image"] = Encoded(out, View.whole(*size)) if recipe.product == "encoded" else out
        if recipe.hooks is not None:
            start = perf_counter()
            sample = recipe.hooks(sample, job.seed)
            self._seconds["transform"] += perf_counter() - start
        elif recipe.product == "sums":
            start = perf_counter()
            sample["image"] = image_sums(sample["image"])
            self._seconds["transform"] += perf_counter() - start
        elif self._per_object:
            settle_objects(sample, self._per_object, *size)
        return sample

    def _render(self, source: Any, moves: geometry.Moves, out: Pixels) -> None:
        """`source` is pixels, or the `Piece` that was cut for the first move."""
        for move in moves:
            if isinstance(move, geometry.Padding):
                source = geometry.pad(source, move, 0)
                continue
            last = move is moves[-1]
            target = out if last else np.empty((move.out_height, move.out_width, self._channels), self._dtype)
            if isinstance(source, Piece):
                self._renderer.from_piece(source, target)
            else:
                self._renderer.from_pixels(source, move, target)
            source = target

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


def _check(job: _Job) -> None:
    if job.checksum is not None:
        check_sample(job.data, job.checksum)


def _each(jobs: list[_Job], step: Callable[[_Job], None]) -> None:
    for job in jobs:
        if job.refusal is None:
            try:
                step(job)
            except (DamageError, OptionError) as error:
                job.refusal = type(error), str(error)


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
