"""Turns stored samples into one batch. This is a worker's job, and needs torch only for a user's steps."""

import contextlib
import functools
from collections.abc import Iterator
from time import perf_counter
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from shardkit.draws import hashes, uniforms
from shardkit.errors import DamageError, OptionError
from shardkit.fields.kinds import Kind
from shardkit.fields.move import by_kind
from shardkit.fields.objects import settle_objects
from shardkit.fields.pairs import Paired
from shardkit.images.codecs import MODES, Pixels, decode
from shardkit.images.jpeg import plain_size
from shardkit.images.pillow import WHITE
from shardkit.images.program import narrowed
from shardkit.images.render import Piece, Renderer
from shardkit.images.run import variants
from shardkit.images.source import JpegOriginal, Original, render_all
from shardkit.images.unconverted import Unconverted
from shardkit.images.view import View
from shardkit.loader.order.runs import SAMPLE_MASK
from shardkit.loader.workers import packing
from shardkit.loader.workers.collate import MixedSizesError, allocate, collate, placed_array
from shardkit.loader.workers.handover import hand_over, take_over
from shardkit.loader.workers.in_flight import InFlight, each, groups
from shardkit.loader.workers.messages import BatchFailure, Job, Result, Slot, Task, TaskRows
from shardkit.loader.workers.outputs import Output, Rendered, Transformed
from shardkit.loader.workers.pairs import PairDecoder
from shardkit.loader.workers.raw import RawBatches
from shardkit.loader.workers.spec import WorkerSpec
from shardkit.shards.catalog import check_sample
from shardkit.shards.format.record import to_arrays
from shardkit.transforms import crops

_PHASES = ("checksum", "splice", "decode", "resize", "transform", "total")
_GROUP_BYTES = 8 << 20  # of the samples whose spliced JPEGs are held together
_GROUP_PIXELS = 1 << 20  # that recorded samples may hold before their programs run


class BatchDecoder:
    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._seconds = dict.fromkeys(_PHASES, 0.0)
        self._renderer = Renderer(spec.mode, draft=spec.draft, seconds=self._seconds)
        variants.update(spec.variants)
        self._channels, self._dtype = MODES[spec.mode]
        self._draws = sum(step.draws for step in spec.steps)
        self._moved = {name: kind for name, kind in spec.reads.items() if kind.geometric}
        self._move, self._pairs = by_kind(spec.flip), PairDecoder(self._renderer, spec.mode, self._seconds)
        self._unmoved = {n: kind for n, kind in spec.reads.items() if n not in ("image", *self._moved)}
        self._per_object = [name for name, kind in spec.reads.items() if kind.per_object]
        self.has_user_steps = spec.user_steps is not None  # Their results may need cloudpickle.
        self._decodes = "image" in spec.reads
        self._paired = [name for name, kind in spec.reads.items() if kind is Kind.PAIR]
        self._needs_size = self._decodes or bool(self._moved)
        self._raw = RawBatches(spec, self._seconds) if RawBatches.may_serve(spec) else None

    def make(self, rows: TaskRows, task: Task, read_buffer: memoryview, slot: Slot) -> Result:
        steps = self._spec.user_steps
        with steps.batch() if steps else contextlib.nullcontext():
            return self._make(rows, task, read_buffer, slot)

    def _make(self, rows: TaskRows, task: Task, read_buffer: memoryview, slot: Slot) -> Result:
        portion, epoch = task.job == Job.PORTION, task.epoch
        start, result, spec = perf_counter(), Result(), self._spec
        self._seconds.update(dict.fromkeys(_PHASES, 0.0))
        seeds = hashes(task.seed, epoch, "sample", rows[:, 3])
        draws = uniforms(seeds, self._draws)
        if (
            self._raw
            and not portion
            and (batch := self._raw.make(rows, draws, read_buffer, slot)) is not None
        ):
            seconds, routes = {**self._seconds, "total": perf_counter() - start}, {"stored raw": len(rows)}
            return Result(batch, slot_size=slot.used, seconds=seconds, routes=routes if task.on_gpu else {})
        output = self._output(task)(slot, len(rows), spec.mode, spec.stack and not portion)
        samples: list[dict[str, Any]] = []
        kept = []
        items = self._in_flight(rows, seeds, draws, read_buffer, cuts=type(output) is not Transformed)
        for row, item in enumerate(self._transformed(items, output) if self.has_user_steps else items):
            try:
                if not (item.refusal or self.has_user_steps):
                    self._render(item, output, len(samples))
                if not item.refusal and type(output) is Transformed:
                    views = [item.sample.get(name) for name in ("image", *self._paired)]
                    if task.on_gpu:
                        route = packing.pack_sample(views[0], item.source)
                        result.routes[route] = result.routes.get(route, 0) + 1
                    render_all(
                        views, None if task.on_gpu else functools.partial(output.room_for_view, len(samples))
                    )
                index, seed, sample = item.number & SAMPLE_MASK, item.seed, item.take()
                samples.append(spec.collator.prepared(sample, index, seed) if spec.collator else sample)
                kept.append(row)
            except DamageError as error:
                result.damage.append((row, str(error)))
                if not spec.skip:
                    return result
            except OptionError as error:
                return Result(failure=BatchFailure(row, str(error)))
        try:
            result.batch = (self._hand_over if portion else self._collate)(samples, output, slot)
        except OptionError as error:
            return Result(
                failure=BatchFailure(
                    kept[error.row] if isinstance(error, MixedSizesError) else None, str(error)
                )
            )
        self._seconds["total"] = perf_counter() - start
        result.slot_size, result.seconds = slot.used, dict(self._seconds)
        if spec.user_steps is not None:
            result.step_seconds, result.looks, result.notices = spec.user_steps.account
        return result

    def join(self, rows: TaskRows, task: Task, read_buffer: memoryview, slot: Slot) -> Result:
        """The batch that `make` gives for the samples of these portions. A failure's row counts those alone."""
        start, spec = perf_counter(), self._spec
        spans = [read_buffer[offset : offset + length] for offset, length in rows[:, :2].tolist()]
        owned = [(s, memory) for memory, pickled in zip(spans[::2], spans[1::2]) for s in take_over(pickled)]
        output = self._output(task)(slot, len(owned), spec.mode, spec.stack)
        try:
            for position, (sample, memory) in enumerate(owned):
                if type(output) is Rendered and (placed := sample.get("image")) is not None:
                    pixels = placed_array(placed, np.dtype(self._dtype), np.frombuffer(memory, np.uint8))
                    output.room(position, placed.shape[:2])[...] = pixels
            batch = self._collate([sample for sample, _ in owned], output, slot)
        except OptionError as error:
            return Result(failure=BatchFailure(getattr(error, "row", None), str(error)))
        return Result(batch, slot_size=slot.used, seconds={"total": perf_counter() - start})

    def _output(self, task: Task) -> type[Output]:
        return Transformed if task.on_gpu else self._spec.output

    def _hand_over(self, samples: list[dict[str, Any]], output: Output, slot: Slot) -> dict[str, Any]:
        if type(output) is Rendered and self._decodes:  # Those pixels are in the slot already.
            samples = [{**sample, "image": placed} for sample, placed in zip(samples, output.join(samples))]
        if (gives := self._spec.gives) is not None:
            samples = [{name: value if name in gives else None for name, value in s.items()} for s in samples]
        return {"samples": hand_over(samples, slot, users_values=self.has_user_steps)}

    def _in_flight(
        self,
        rows: TaskRows,
        seeds: NDArray[np.uint64],
        draws: NDArray[np.float64],
        read_buffer: memoryview,
        *,
        cuts: bool,
    ) -> Iterator[InFlight]:
        """The samples, checked and parsed. `cuts` says that their crops are known, and spliced too."""
        items = (
            InFlight(
                read_buffer[at : at + length], layout, checksum if checked else None, own, seed, number, part
            )
            for (at, length, checksum, number, part), own, seed in zip(
                rows.tolist(), draws.tolist(), seeds.tolist()
            )
            for layout, checked in [self._spec.layouts[part]]
        )
        for group in groups(items, InFlight.stored_bytes, _GROUP_BYTES):
            start = perf_counter()
            each(group, _check, parses=True)
            self._seconds["checksum"] += perf_counter() - start
            each(group, self._open, parses=True)
            if self._decodes and cuts:
                each(group, self._cut, parses=True)
            yield from group

    def _transformed(self, items: Iterator[InFlight], output: Output) -> Iterator[InFlight]:
        """The samples, with the user's steps recorded."""
        steps, seconds = self._spec.user_steps, self._seconds
        assert steps is not None

        def recorded(item: InFlight) -> InFlight:
            each([item], lambda item: self._render(item, output, 0))
            start, counted = perf_counter(), sum(seconds.values())
            each([item], record)
            in_looks = sum(seconds.values()) - counted
            seconds["transform"] += perf_counter() - start - in_looks
            return item

        def record(item: InFlight) -> None:
            item.sample = steps.record(item.sample, item.number & SAMPLE_MASK, item.seed)

        def held(item: InFlight) -> int:
            """A JPEG that no step has looked at is still compressed."""
            return item.pixels() if steps.needs_pixels or not item.is_jpeg else 0

        for group in groups(map(recorded, items), held, _GROUP_PIXELS):
            yield from group

    def _open(self, item: InFlight) -> None:
        item.record = image, seek, values = item.layout.parse(item.data, self._spec.reads)
        item.sample = to_arrays(self._unmoved, values, 0, 0)
        if self._needs_size and (size := plain_size(image, seek, item.layout.upright)):
            item.size, item.moves = size, crops.fold(self._spec.steps, size[0], size[1], item.draws)
            item.is_jpeg = True

    def _cut(self, item: InFlight) -> None:
        if item.size is not None:
            view = cast(View, (narrowed(item.moves) if item.moves[1:] else item.moves)[0])
            item.piece = self._renderer.cut(item.record.image, item.record.seek, *item.size, view)

    def _render(self, item: InFlight, output: Output, position: int) -> None:
        """Gives the item's sample its image, and the fields that move with it."""
        spec, sample = self._spec, item.sample
        source: Piece | Pixels | None = item.piece
        item.piece = None
        if not self._needs_size:
            return
        if item.size is None:
            source = self._decode(item)
            item.size = source.shape[0], source.shape[1]
            item.moves = crops.fold(spec.steps, *item.size, item.draws)
        moves = item.moves
        size = moves[-1].out_height, moves[-1].out_width
        if self._moved:
            for name, value in to_arrays(self._moved, item.record.values, *item.size, as_runs=True).items():
                if type(value) is Paired:
                    sample[name] = self._pairs.decode(name, value, item.layout.upright, item.size, moves)
                else:
                    sample[name] = self._move[self._moved[name]](value, moves)
            item.sample = sample = {
                name: sample[name] for name in spec.reads if name in sample
            }  # in their order
        if type(output) is Transformed:
            if source is None:
                item.source = JpegOriginal(item.record.image, item.record.seek, item.size, self._renderer)
            else:
                item.source = Original(cast(Pixels, source), self._renderer)
            program = item.source.program(moves)
            sample["image"] = program if self.has_user_steps else Unconverted(program)
        elif source is not None and self._decodes:
            out = output.room(position, size)
            self._renderer.render(source, narrowed(moves) if moves[1:] else moves, out)
            if output.holds_pixels:
                sample["image"] = out
            else:
                start = perf_counter()
                sample["image"] = output.keep(out)
                self._seconds["transform"] += perf_counter() - start
        if self._per_object and not self.has_user_steps:
            settle_objects(sample, self._per_object, *size)

    def _decode(self, item: InFlight) -> Pixels:
        start = perf_counter()
        white = self._spec.whites.get(item.part, WHITE)
        pixels = decode(item.record.image, self._spec.mode, upright=item.layout.upright, white=white)
        self._seconds["decode"] += perf_counter() - start
        return pixels

    def _collate(self, samples: list[dict[str, Any]], output: Output, slot: Slot) -> dict[str, Any]:
        spec, batch = self._spec, {}
        if spec.collator:
            return spec.collator.batch(samples, slot)
        names = list(samples[0] if samples else {**spec.reads, **dict.fromkeys(spec.gives or ())})
        if self.has_user_steps and any(sample.keys() != samples[0].keys() for sample in samples):
            raise OptionError("sample_transform must give every sample the same keys.")
        for name in sorted(names, key=lambda name: name != "image"):
            if spec.gives is not None and name not in spec.gives:
                continue
            kind, values = spec.reads.get(name), [sample[name] for sample in samples]
            if not values and spec.stack and kind in (Kind.IMAGE, Kind.MASK, Kind.PAIR):
                channels = () if kind is Kind.MASK else (self._channels,)
                batch[name] = allocate(slot, (0, *spec.empty_size, *channels), self._dtype, bool(channels))[0]
            elif kind is Kind.IMAGE:
                batch[name] = output.join(values)
                packing.join(batch[name], slot)
            else:
                batch[name] = collate(name, kind, values, slot, spec.stack)
        return batch


def _check(item: InFlight) -> None:
    if item.checksum is not None:
        check_sample(item.data, item.checksum)
