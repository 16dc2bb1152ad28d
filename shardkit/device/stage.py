"""The last stage of the loader: a host batch goes to the device, and is converted and augmented there."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkit.device.augment import Augment
from shardkit.device.convert import Conversion, describe_conversion
from shardkit.device.decode import decoded
from shardkit.device.fused import apply_fused, describe_images
from shardkit.device.generators import generators_for, restored, seed_all
from shardkit.device.levels import finish, only_scales
from shardkit.device.objects import move_annotations, pair_multiple
from shardkit.device.ops import COLUMNS, LEFT, TOP
from shardkit.device.transfer import checked_device, upload_all
from shardkit.draws import hashes, uniforms
from shardkit.errors import OptionError, some, warn
from shardkit.fields.keypoints import NO_SIDES
from shardkit.fields.kinds import FOLLOWERS, Kind
from shardkit.fields.legend import Flip
from shardkit.images.codecs import MOST_CHANNELS
from shardkit.images.unconverted import Levels, Unconverted, Unstacked
from shardkit.nested import CONTAINERS, items_of, map_leaves, rebuilt


@dataclass
class Pending:
    """A batch on its way. It can be dropped at any time."""

    batch: dict[str, Any]
    seed: int
    draws: NDArray[np.float32] | None = None
    table: torch.Tensor | None = None  # the draws on the device
    multiples: dict[str, int] = field(default_factory=dict)  # of each pair's sides to its image's
    arrived: torch.cuda.Event | None = None
    blocks: list[torch.Tensor] = field(default_factory=list)  # what the side stream allocated


class DeviceStage:
    """Both `send` and `receive` run in the training loop's thread.

    With CUDA, `send` comes a batch early, and copies and decodes on a side stream. `receive` launches what is left of
    the conversion.
    """

    def __init__(
        self,
        *,
        device: str | torch.device | None,
        memory_format: torch.memory_format = torch.channels_last,
        tail: Sequence[Any],
        levels: Levels | None = None,
        augment: Callable[[Any], Any] | None,
        fields: Mapping[str, Kind],
        flip: Flip = None,
    ) -> None:
        """`levels` are what `tail` makes of uint8. They are exact, and serve unless `Augment` can fuse the tail."""
        self.device = checked_device(device)
        if memory_format not in (torch.channels_last, torch.contiguous_format):
            raise OptionError(
                f"memory_format must be torch.channels_last or contiguous_format, not {memory_format!r}."
            )
        if augment is not None and (not callable(augment) or isinstance(augment, type)):
            raise OptionError(f"augment must be sk.Augment(...) or a function of a batch, not {augment!r}.")
        self._memory_format = memory_format
        self._tail = Conversion(tail)
        fused = isinstance(augment, Augment) and type(augment).__call__ is Augment.__call__
        self._augment = augment if fused and isinstance(augment, Augment) else None
        self._hook = None if fused else augment
        self._levels = None if fused else levels
        self.augments = augment is not None
        self._fields, self._flip = dict(fields), flip
        self._pairs = [name for name, kind in fields.items() if kind is Kind.PAIR]
        if self._augment and self._augment._flip and flip is None and Kind.KEYPOINTS in fields.values():
            warn(NO_SIDES)
        self._stream: torch.cuda.Stream | None = None
        changes = self.augments or tail or self._pairs or Kind.MASK in fields.values()
        self._only_passes_on = self.device.type == "cpu" and not changes and levels is None

    def check(self, channels: int | None, size: Sequence[int] | None) -> None:
        """Refuse now what images with these channels and this (height, width) would make fail later."""
        if channels is not None:
            self._tail.check(channels)
        if self._augment:
            self._augment._check(channels, size)

    def describe(self) -> list[str]:
        lines = []
        if self.device.type == "cuda":
            lines.append(f"copy to {self.device} on a side stream")
        elif self.device.type != "cpu":
            lines.append(f"copy to {self.device}")
        lines += describe_conversion(self._tail.steps)
        if self._augment or self._hook is not None:
            shown = getattr(self._hook, "__name__", None) or repr(self._augment or self._hook)
            lines.append(" ".join(shown.split()))
        return lines

    def start(self) -> None:
        """Call in the training thread before a pass: only that thread knows which GPU a bare "cuda" means."""
        if self.device.type == "cuda" and self._stream is None:
            index = torch.cuda.current_device() if self.device.index is None else self.device.index
            self.device = torch.device("cuda", index)
            self._stream = torch.cuda.Stream(self.device)

    def send(self, batch: dict[str, Any], seeds: NDArray[np.uint64] | None) -> Pending:
        """`seeds` has one for each sample. Only a stage that `augments` needs them."""
        self.start()
        pending = Pending(dict(batch), 0 if seeds is None else int(np.bitwise_xor.reduce(seeds)))
        if self._only_passes_on and _is_finished(batch.get("image"), self._memory_format):
            return pending
        with contextlib.ExitStack() as streams:
            if self._stream is not None:
                streams.enter_context(torch.cuda.device(self.device))
                streams.enter_context(torch.cuda.stream(self._stream))
            if "image" in batch:
                planar, scales = self._memory_format == torch.contiguous_format, self._augment is None
                pending.batch["image"] = decoded(
                    batch["image"], self.device, planar, self._levels, scales=scales, blocks=pending.blocks
                )
            if self._augment and seeds is not None and _has_images(batch):
                self._plan(self._augment, pending, seeds)
            self._transfer(pending)
            if self._stream is None:
                self._convert(pending)
            else:
                pending.arrived = self._stream.record_event()
        return pending

    def receive(self, pending: Pending) -> dict[str, Any]:
        if pending.arrived is not None:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(pending.arrived)
            # Otherwise a later batch could be copied into this memory while the model still reads it.
            for block in pending.blocks:
                if block.layout == torch.strided:
                    block.record_stream(stream)
            self._convert(pending)
        batch, pending.batch, pending.blocks = pending.batch, {}, []
        if self._hook is not None and _has_images(batch):
            generators = generators_for(self.device)
            with restored(generators):
                seed_all(pending.seed, generators)  # So that a user's `augment` resumes exactly too.
                batch["image"] = self._hook(batch["image"])
            if batch["image"] is None:
                raise OptionError("augment returned None. It must return the batch of images.")
        return batch

    def _plan(self, augment: Augment, pending: Pending, seeds: NDArray[np.uint64]) -> None:
        """Draw Augment's parameters, and move the annotations while dropping a box needs no device."""
        for name in ("image", *self._pairs):  # Augment scales uint8 in its own pass.
            if name in pending.batch:
                pending.batch[name] = _each(pending.batch[name], _unless_only_scaled, Unconverted)
        images, moves = _unconverted(pending.batch["image"]), augment._moves
        if _is_plain(images):
            sizes = describe_images("Augment", images)[2]
        else:
            if moves and any(kind.geometric and name in pending.batch for name, kind in self._fields.items()):
                raise OptionError(
                    "transform gives several views of a sample, so Augment's crop and flip cannot move its "
                    f"{FOLLOWERS}. Leave those out of fields, or crop and flip in transform."
                )
            return
        pending.draws = augment._draw(uniforms(seeds, COLUMNS), sizes)
        if moves:
            each = [(height, width) for height, width in np.broadcast_to(sizes, (len(seeds), 2)).tolist()]
            pairs = self._paired_images(pending.batch)  # These are cropped on the device, as the images are.
            for name in pairs if augment._crop else ():
                pending.multiples[name] = pair_multiple(
                    name, (x.shape[-2:] for x in _unconverted(pending.batch[name])), each
                )
            fields = {name: kind for name, kind in self._fields.items() if name not in pairs}
            move_annotations(pending.batch, fields, pending.draws, each, augment._crop, self._flip)

    def _paired_images(self, batch: dict[str, Any]) -> list[str]:
        """The batch's pairs, but for those that are 16-bit grey."""
        return [
            name
            for name in self._pairs
            if _is_plain(_unconverted(batch.get(name))) and _has_images(batch, name)
        ]

    def _transfer(self, pending: Pending) -> None:
        batch = pending.batch
        if self.device.type != "cpu":
            pending.batch = upload_all(batch, self.device, pending.blocks)
        # On the model's own stream, this small copy would hold the GPU up for a sixth of the kernel's time.
        if self._stream is not None and pending.draws is not None and self._augment and self._augment._random:
            pending.table = upload_all(torch.from_numpy(pending.draws), self.device, pending.blocks)

    def _convert(self, pending: Pending) -> None:
        batch = pending.batch
        for name in ("image", *self._pairs):
            if name in batch:
                batch[name] = _each(
                    batch[name], lambda images: finish(images, self._memory_format), Unconverted
                )
        if "image" in batch:
            batch["image"] = _stacked(batch["image"], self._memory_format)
        if pending.draws is not None:
            batch["image"] = self._converted(batch["image"], pending.draws, pending.table)
        elif _has_images(batch):
            numbers = itertools.count()
            batch["image"] = _each(
                batch["image"], lambda views: self._views(views, pending.seed, next(numbers))
            )
        for name in self._paired_images(batch):
            if pending.draws is not None:
                batch[name] = self._converted(
                    batch[name], pending.draws, None, pending.multiples.get(name, 1)
                )
            else:
                batch[name] = _each(batch[name], lambda pairs: self._views(pairs, pending.seed, 0))
        for name, kind in self._fields.items():
            if kind is Kind.MASK and name in batch:
                batch[name] = _each(batch[name], lambda m: m if m.is_floating_point() else m.long())

    def _views(self, views: torch.Tensor, seed: int, number: int) -> torch.Tensor:
        """One tensor of a batch of any structure: a transform may give many views of each sample."""
        if self._levels is not None and views.dtype is torch.uint8:  # The kernels convert what they decode.
            return finish(Unconverted(views, self._levels), self._memory_format)
        if self._levels is not None or not (self._augment or self._tail.steps):
            return self._laid_out(views)
        if views.ndim < 3:
            if self._augment:
                describe_images("Augment", views)
            return functools.reduce(lambda x, step: step(x), self._tail.steps, views)
        images, draws = views[None].flatten(0, -4) if views.ndim != 4 else views, None
        if self._augment:
            seeds = hashes(seed, number, "views", np.arange(len(images)))
            draws = self._augment._draw(uniforms(seeds, COLUMNS), np.array([tuple(images.shape[2:])]))
        out = self._converted(images, draws)
        return out if views.ndim == 4 else out.view(*views.shape[:-3], *out.shape[1:])

    def _converted(
        self,
        images: Any,
        draws: NDArray[np.float32] | None,
        table: torch.Tensor | None = None,
        times: int = 1,
    ) -> Any:
        """`times` scales the crop, for a pair that is larger than its image."""
        dtype, channels, _ = describe_images("Augment", images)
        self.check(channels, None)
        unfused, fused_ops = self._tail.fold(dtype)
        for step in unfused:
            images, dtype = _each(images, step), getattr(step, "dtype", dtype)
        if self._augment:
            fused_ops = self._augment._fused(dtype, fused_ops)
        if fused_ops is None:
            return self._laid_out(images)
        if times > 1 and draws is not None and fused_ops.crop:
            fused_ops = fused_ops._replace(crop=(times * fused_ops.crop[0], times * fused_ops.crop[1]))
            draws = draws.copy()
            draws[:, [TOP, LEFT]] *= times
        return apply_fused(images, fused_ops, draws, self._memory_format, table)

    def _laid_out(self, images: torch.Tensor) -> torch.Tensor:
        applies = (
            images.ndim == 4 and images.shape[1] <= MOST_CHANNELS
        ) or self._memory_format == torch.contiguous_format
        return images.contiguous(memory_format=self._memory_format) if applies else images


def _is_finished(images: Any, memory_format: torch.memory_format) -> bool:
    return (
        type(images) is torch.Tensor
        and images.ndim == 4
        and images.is_contiguous(memory_format=memory_format)
    )


def _unconverted(value: Any) -> Any:
    return _each(value, lambda waiting: waiting.images, Unconverted)


def _unless_only_scaled(waiting: Unconverted) -> Any:
    return (
        waiting.images if waiting.levels and only_scales(waiting.levels) and not waiting.patches else waiting
    )


def _has_images(batch: dict[str, Any], name: str = "image") -> bool:
    images = batch.get(name)
    return bool(images) if isinstance(images, list) else images is not None


def _stacked(value: Any, memory_format: torch.memory_format) -> Any:
    if type(value) is Unstacked:
        if len(sizes := {"x".join(map(str, image.shape)) for image in value}) > 1:
            raise OptionError(f"A batch has images of {some(sorted(sizes))}. Add a step that fixes the size.")
        return torch.stack(value).contiguous(memory_format=memory_format)
    if isinstance(value, CONTAINERS):
        return rebuilt(value, [_stacked(item, memory_format) for item in items_of(value)])
    return value


def _is_plain(images: Any) -> bool:
    """Whether there is one image a sample."""
    if isinstance(images, list):
        return all(isinstance(image, torch.Tensor) and image.ndim == 3 for image in images)
    return isinstance(images, torch.Tensor) and images.ndim == 4


def _each(value: Any, function: Callable[[Any], torch.Tensor], kind: type = torch.Tensor) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, value)
