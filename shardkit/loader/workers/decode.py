"""Compressed samples in, one whole batch out. This is a worker's job; it needs torch only for hooks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, cast

import numpy as np

from shardkit.draws import hashes, uniforms
from shardkit.errors import DamageError, OptionError
from shardkit.fields.objects import settle_objects
from shardkit.images.codecs import MODES, Pixels, decode, plain_jpeg, plain_size
from shardkit.images.render import Piece, Renderer
from shardkit.images.sums import image_sums
from shardkit.images.view import Encoded, View
from shardkit.loader.workers.canvas import Canvas
from shardkit.loader.workers.collate import MixedSizesError
from shardkit.loader.workers.messages import Fault, Result, Slot
from shardkit.loader.workers.recipe import Recipe
from shardkit.shards.catalog import check_sample
from shardkit.shards.format.record import Layout, Record, to_arrays
from shardkit.transforms import crops as geometry

_PHASES = ("checksum", "splice", "decode", "resize", "transform", "total")
_GROUP_BYTES = 8 << 20  # of the samples whose spliced JPEGs are held together
_DEVICE_SAMPLINGS = ("444", "422", "420", "440", "Gray")


@dataclass(slots=True)
class _Job:
    """One sample on its way through the steps, each of which fills in more."""

    data: memoryview
    layout: Layout
    checksum: int | None
    draws: list[float]
    seed: int
    record: Record = field(init=False)
    size: tuple[int, int] | None = None  # of a plain JPEG; others tell theirs when they are decoded
    moves: geometry.Moves = field(init=False)
    sample: dict[str, Any] = field(init=False)
    piece: Piece | None = None  # what is left to decode of a plain JPEG
    # Not the error itself, whose traceback would hold the batch's slot in a cycle.
    refusal: tuple[type[Exception], str] | None = None


class Maker:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._seconds = dict.fromkeys(_PHASES, 0.0)
        self._renderer = Renderer(
            recipe.mode, draft=recipe.draft, native_resize=recipe.native_resize, seconds=self._seconds
        )
        self._channels, self._dtype = MODES[recipe.mode]
        self._draws = sum(step.draws for step in recipe.steps)
        self._moved = {name: kind for name, kind in recipe.reads.items() if kind.geometric}
        self._unmoved = {n: kind for n, kind in recipe.reads.items() if n not in ("image", *self._moved)}
        self._per_object = [name for name, kind in recipe.reads.items() if kind.per_object]
        self.has_hooks = recipe.hooks is not None  # They can return what only cloudpickle can send.
        self._decodes = "image" in recipe.reads
        self._needs_size = self._decodes or bool(self._moved)

    def make(self, rows: list[tuple[int, ...]], epoch: int, window: memoryview, slot: Slot) -> Result:
        start, result, recipe = perf_counter(), Result(), self._recipe
        self._seconds.update(dict.fromkeys(_PHASES, 0.0))
        canvas = Canvas(recipe, slot, len(rows))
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
            result.batch = canvas.batch(samples)
        except OptionError as error:
            return Result(
                failure=Fault(kept[error.row] if isinstance(error, MixedSizesError) else None, str(error))
            )
        self._seconds["total"] = perf_counter() - start
        result.slot_size, result.seconds = slot.used, dict(self._seconds)
        return result

    def _jobs(self, rows: list[tuple[int, ...]], epoch: int, window: memoryview) -> Iterator[_Job]:
        """Work on an image's bytes drives the interpreter from the caches, so a step takes many samples."""
        group, held = [], 0
        seeds = hashes(self._recipe.seed, epoch, "sample", [row[3] for row in rows])
        draws = uniforms(seeds, self._draws).tolist()
        for (offset, length, checksum, _, part), own, seed in zip(rows, draws, seeds.tolist()):
            layout, checksummed = self._recipe.layouts[part]
            group.append(
                _Job(window[offset : offset + length], layout, checksum if checksummed else None, own, seed)
            )
            if (held := held + length) >= _GROUP_BYTES:
                yield from self._prepared(group)
                group, held = [], 0
        yield from self._prepared(group)

    def _prepared(self, group: list[_Job]) -> list[_Job]:
        start = perf_counter()
        _each(group, _check)
        self._seconds["checksum"] += perf_counter() - start
        _each(group, self._open)
        if self._decodes:
            _each(group, self._cut)
        return group

    def _open(self, job: _Job) -> None:
        job.record = image, seek, values = job.layout.parse(job.data, self._recipe.reads)
        job.sample = to_arrays(self._unmoved, values, 0, 0)
        if self._needs_size and (size := plain_size(image, seek, job.layout.upright)):
            job.size, job.moves = size, geometry.fold(self._recipe.steps, size[0], size[1], job.draws)

    def _cut(self, job: _Job) -> None:
        if job.size is None:
            return
        (image, seek, _), view = job.record, cast(View, job.moves[0])
        encoded = self._recipe.product == "encoded" and len(job.moves) == 1 and _device_decodes(image)
        piece = self._renderer.cut(image, seek, job.size[0], job.size[1], view, for_others=encoded)
        if encoded:
            view = view._replace(top=view.top - piece.top, left=view.left - piece.left)
            job.sample["image"] = Encoded(np.frombuffer(piece.jpeg, np.uint8), view)
        else:
            job.piece = piece

    def _finish(self, job: _Job, canvas: Canvas, position: int) -> dict[str, Any]:
        if job.refusal:
            raise job.refusal[0](job.refusal[1])
        recipe, sample = self._recipe, job.sample
        source: Piece | Pixels | None = job.piece
        job.sample, job.piece = {}, None  # The job lasts as long as its group, and must not keep the image.
        if not self._needs_size:
            return sample
        if job.size is None:
            start = perf_counter()
            source = decode(job.record.image, recipe.mode, upright=job.layout.upright)
            self._seconds["decode"] += perf_counter() - start
            job.size = source.shape[0], source.shape[1]
            job.moves = geometry.fold(recipe.steps, *job.size, job.draws)
        last = job.moves[-1]
        size = last.out_height, last.out_width
        if self._moved:  # Not a step of its own: a group's masks at their full size might not fit in memory.
            for name, value in to_arrays(self._moved, job.record.values, *job.size).items():
                sample[name] = (geometry.move_boxes if name == "boxes" else geometry.move_masks)(
                    value, job.moves
                )
            sample = {name: sample[name] for name in recipe.reads if name in sample}  # the fields' order
        if source is not None and self._decodes:
            out = canvas.image(position, size)
            if type(source) is Piece and len(job.moves) == 1:
                self._renderer.from_piece(source, out)
            else:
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


def _check(job: _Job) -> None:
    if job.checksum is not None:
        check_sample(job.data, job.checksum)


def _device_decodes(jpeg: memoryview) -> bool:
    header = plain_jpeg(jpeg, True)
    return header is not None and header[3] in _DEVICE_SAMPLINGS


def _each(jobs: list[_Job], step: Callable[[_Job], None]) -> None:
    for job in jobs:
        if job.refusal is None:
            try:
                step(job)
            except (DamageError, OptionError) as error:
                job.refusal = type(error), str(error)
