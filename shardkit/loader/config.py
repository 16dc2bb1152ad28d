"""A loader's options, and what they come to for one dataset."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch

from shardkit import native
from shardkit.device import decode
from shardkit.device.augment import Augment
from shardkit.device.convert import Conversion
from shardkit.device.stage import DeviceStage
from shardkit.device.transfer import pinned
from shardkit.errors import OptionError, printable, warn
from shardkit.fields.keypoints import NO_SIDES
from shardkit.fields.kinds import FOLLOWERS, Kind
from shardkit.images.codecs import MODES
from shardkit.images.run import TORCH_RESIZE, variants
from shardkit.loader.report import describe_looks, look_costs
from shardkit.loader.workers.collator import Collator, put_together
from shardkit.loader.workers.init import WorkerInit
from shardkit.loader.workers.outputs import Output, Rendered, Summed, Transformed
from shardkit.loader.workers.shape import Shape
from shardkit.loader.workers.spec import WorkerSpec
from shardkit.options import one_of
from shardkit.shards.catalog import Catalog
from shardkit.shards.depth import white_of
from shardkit.transforms import known, preview
from shardkit.transforms.annotations import OR_WITHOUT_THEM, Annotations
from shardkit.transforms.crops import FLIPS, RandomResizedCrop, Resize
from shardkit.transforms.keeps import keeps_geometry
from shardkit.transforms.known import name_of
from shardkit.transforms.prefix import Plan, split
from shardkit.transforms.run import UserSteps, levels_of
from shardkit.transforms.walk import fingerprint

_USUAL_SIZE = (375, 500)
_FUNCTIONS = {
    "sample_transform": "a sample",
    "collate_fn": "a list of samples",
    "batch_transform": "a batch",
    "worker_init_fn": "a worker's number",
}


@dataclass(frozen=True)
class LoaderConfig:
    """The options that decide what a batch holds. `WebLoader` describes them."""

    transform: Any = None
    sample_transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    augment: Callable[[Any], Any] | None = None
    batch_transform: Callable[[Any], Any] | None = None
    fields: Sequence[str] | None = None
    device: str | torch.device | None = None
    memory_format: torch.memory_format = torch.channels_last
    mode: str = "RGB"
    decode: str = "auto"
    draft: bool = False
    on_error: str = "raise"
    pin_memory: bool = False
    worker_init_fn: Callable[[int], object] | None = None
    dataset: Any = None  # for worker_init_fn
    # For statistics: images may differ in size, and workers give their sums where nothing needs the pixels.
    for_stats: bool = False

    def __post_init__(self) -> None:
        one_of("mode", self.mode, MODES)
        one_of("decode", self.decode, ("auto", "cpu", "device"))
        one_of("on_error", self.on_error, ("raise", "skip"))
        for name, argument in _FUNCTIONS.items():
            if (function := getattr(self, name)) is not None and (
                not callable(function) or (name == "batch_transform" and isinstance(function, type))
            ):
                raise OptionError(f"{name} must be a function of {argument}, not {function!r}.")
        if self.collate_fn is not None and self.augment is not None:
            raise OptionError(
                "augment cannot find the images in what collate_fn returns. Call it in batch_transform instead."
            )

    @property
    def in_workers(self) -> tuple[Any, ...]:
        """The user's code that makes each batch in a worker."""
        return self.transform, self.sample_transform, self.collate_fn


class Setup:
    """A config applied to a dataset: the transform's `plan`, the workers' `spec`, and the device `stage`."""

    def __init__(self, catalog: Catalog, config: LoaderConfig) -> None:
        self.catalog, self.config = catalog, config
        self._fingerprint = fingerprint(*config.in_workers)
        self.locks = self._fingerprint.locks
        per_sample, collates = config.sample_transform is not None, config.collate_fn is not None
        self.wanted = wanted = Shape(config.fields, catalog, extensible=per_sample)
        gives = self._with_needs(wanted.fields) if wanted.fields else None
        reads = {n: kind for n, kind in catalog.fields.items() if gives is None or per_sample or n in gives}
        annotated, wide = any(kind.geometric for kind in reads.values()), config.mode == "I;16"
        self.plan = plan = split(config.transform, annotated=annotated, wide=wide)
        if annotated and plan.tail is None:
            reads["image"] = Kind.IMAGE
        transformed = "image" in reads and (plan.tail is None or per_sample or collates)
        _check_augment(config.augment, plan, reads)
        _check_unmoved(
            sorted(catalog.unmoved & (reads.keys() if gives is None else gives)), plan, config.augment
        )
        flip, channels = catalog.legend.flip, MODES[config.mode][0]
        tail = [] if transformed else plan.tail or []
        if tail:  # These two say what is wrong with a conversion in better words than its steps do.
            Conversion(tail).check(channels)
            Conversion(tail).fold(torch.uint16 if wide else torch.uint8)
        levels = levels_of(plan, channels) if tail and not wide else None
        self.stage = DeviceStage(
            device=config.device,
            memory_format=config.memory_format,
            tail=tail if levels or wide else [],
            levels=levels,
            augment=config.augment,
            fields=reads,
            flip=flip,
        )
        if (
            flip is None
            and Kind.KEYPOINTS in reads.values()
            and any(isinstance(s, FLIPS) for s in plan.decoder)
        ):
            warn(NO_SIDES)
        user_steps = None
        if transformed:
            moves_later = isinstance(config.augment, Augment) and config.augment._moves
            user_steps = UserSteps(
                plan,
                config.sample_transform,
                Annotations.of(reads, flip, moves_later),
                keeps_index=wanted.adds_index,
                for_stats=config.for_stats,
            )
        resizes = [step for step in plan.decoder if isinstance(step, Resize | RandomResizedCrop)]
        if config.draft and "image" in reads and not resizes and plan.tail is not None:
            warn("draft only speeds up a resize, so here it does nothing.")
        # A worker with no steps to run must not import torch to find this out.
        by_torch = any(step.as_torch for step in resizes) and native.BUILT
        largest = max(part.images.largest for part in catalog.parts)
        stack = bool(plan.size) if config.for_stats else plan.fixes_size or "boxes" not in catalog.fields
        self.spec = WorkerSpec(
            layouts=[(layout, part.checksummed) for layout, part in zip(catalog.layouts, catalog.parts)],
            reads=reads,
            gives=None if collates else gives,
            steps=plan.decoder,
            user_steps=user_steps,
            output=Transformed if transformed else self._output(),
            mode=config.mode,
            stack=stack and not collates,
            empty_size=plan.size or (max(largest[0], 1), max(largest[1], 1)),
            draft=config.draft,
            variants={TORCH_RESIZE: variants[TORCH_RESIZE]} if by_torch else {},
            skip=config.on_error == "skip",
            whites=dict(enumerate(map(white_of, catalog.parts))) if "image" in reads and not wide else {},
            flip=flip,
            collator=config.collate_fn and Collator(config.collate_fn, wanted, reads),
            init=config.worker_init_fn and WorkerInit(config.worker_init_fn, config.dataset),
        )
        if not transformed:
            self.stage.check(channels, plan.size)
        native.warn_if_missing()

    def current(self) -> "Setup":
        """This one, unless something that the user's steps can reach has changed since it was made."""
        unchanged = self._fingerprint == fingerprint(*self.config.in_workers)
        return self if unchanged else Setup(self.catalog, self.config)

    @property
    def gives_sums(self) -> bool:
        """Whether a batch's "image" holds each image's channel sums in place of its pixels."""
        return self.spec.output is Summed

    def check_sizes(self, batch_size: int) -> None:
        """Refuse mixed sizes at the first batch, and not at whichever one happens to mix them."""
        spec, parts = self.spec, self.catalog.parts
        sizes = {size for part in parts for size in (part.images.smallest, part.images.largest)} - {(0, 0)}
        unchanged = spec.user_steps is None and all(isinstance(step, FLIPS) for step in spec.steps)
        stacks = spec.stack and any(
            kind in (Kind.IMAGE, Kind.MASK, Kind.PAIR) for kind in spec.reads.values()
        )
        if batch_size > 1 and stacks and unchanged and len(sizes) > 1:
            (low_h, *_, high_h), (low_w, *_, high_w) = (sorted(sides) for sides in zip(*sizes))
            raise OptionError(
                f"The images in {self.catalog.name} have different sizes ({low_h} to {high_h} high, {low_w} to "
                f"{high_w} wide), so they cannot be stacked. Add a step that fixes the size, such as "
                "transform=v2.Resize((224, 224)), pad them in a collate_fn, or use batch_size=1."
            )

    def shape(self, batch: dict[str, Any]) -> Any:
        """A finished batch as the user asked for it."""
        shaped = put_together(batch) if self.spec.collator else self.wanted.of_batch(batch)
        return pinned(shaped) if self.config.pin_memory and self.stage.device.type == "cpu" else shaped

    def pickled_spec(self) -> bytes:
        try:
            pickled: bytes = cloudpickle.dumps(self.spec)
            return pickled
        except Exception as error:
            named = [(f"The transform step {name_of(step)}", step) for step in self.plan.rest]
            named += [(name, getattr(self.config, name)) for name in _FUNCTIONS if name != "batch_transform"]
            for name, hook in named:
                try:
                    cloudpickle.dumps(hook)
                except Exception:
                    raise OptionError(
                        f"{name} cannot be sent to the workers: {error}. Have it open such things when it is "
                        "first called, or use num_workers=0."
                    ) from error
            raise

    def describe(self, looks: Mapping[str, Mapping[str, float]] | None) -> list[str]:
        """`looks` are those that were measured, if any batch has been made."""
        plan, spec = self.plan, self.spec
        decoder = plan.decoder_names + ["draft"] * spec.draft
        worker = list(map(name_of, plan.rest)) if spec.user_steps else []
        worker += [name for name in ("sample_transform", "collate_fn") if getattr(self.config, name)]
        stages = {"decoder": decoder, "worker": worker, "batch": self.stage.describe()}
        stages["batch"] += ["batch_transform"] * (self.config.batch_transform is not None)
        lines = [f"{where}: {', '.join(steps) or '-'}" for where, steps in stages.items()]
        if (
            spec.user_steps
            and plan.rest
            and (looks := self._previewed if looks is None else looks) is not None
        ):
            lines += describe_looks(looks) or ["No step looks at the pixels."]
        return lines

    @functools.cached_property
    def _previewed(self) -> dict[str, dict[str, float]] | None:
        sizes = [(height, width) for part in self.catalog.parts for height, width, _ in part.images.common]
        looks = preview.preview_looks(self.plan, self.config.mode, [*sizes, _USUAL_SIZE][0])
        return None if looks is None else look_costs(looks, preview.IMAGES)

    def _output(self) -> type[Output]:
        if (
            self.config.for_stats
            and not self.plan.tail
            and self.stage.device.type == "cpu"
            and not decode.has_kernels(self.stage.device)
        ):
            return Summed
        return Rendered

    def _with_needs(self, fields: tuple[str, ...]) -> frozenset[str]:
        """These fields, and the others that are needed to get them right."""
        names = set(fields) | set([*self.wanted.per_object, "image_id"] if "target" in fields else ())
        kinds = [self.catalog.fields[name] for name in names if name in self.catalog.fields]
        if any(kind.per_object for kind in kinds):
            names.add("boxes")  # They decide which objects are left.
        if self.config.augment is not None and any(kind.per_object or kind.geometric for kind in kinds):
            names.add("image")
        return frozenset(names)


def _check_augment(augment: Any, plan: Plan, fields: Mapping[str, Kind]) -> None:
    if isinstance(augment, Augment) and type(augment).__call__ is Augment.__call__:
        if (augment._colours or augment._normalises) and any(
            type(step) in known.NORMALIZES for step in plan.rest
        ):
            fault = "jitter colours" if augment._colours else "normalise again"
            raise OptionError(
                f"augment runs after transform, so it would {fault} after Normalize. "
                "Take Normalize out of transform, and give Augment its mean= and std=."
            )
    elif callable(augment) and any(kind.geometric for kind in fields.values()):
        still = known.moves_nothing(augment) and Kind.PAIR not in fields.values()
        if not (still or isinstance(augment, keeps_geometry)):
            raise OptionError(
                f"augment={name_of(augment)} gets only the images, so their {FOLLOWERS} cannot follow it. If it moves "
                "nothing, pass augment=sk.keeps_geometry(...). If it does, use a bare sk.Augment, move them all in "
                f"sample_transform, {OR_WITHOUT_THEM}."
            )


def _check_unmoved(names: list[str], plan: Plan, augment: Any) -> None:
    steps = [
        step for step in (*plan.rest, augment) if step is not None and not isinstance(step, keeps_geometry)
    ]
    moves = (x._moves if isinstance(x, Augment) else not known.moves_nothing(x) for x in steps)
    if names and (plan.decoder or any(moves)):
        raise OptionError(
            f'"{printable(names[0])}" lies on the image and cannot follow the transform, since some samples lack it '
            "or it holds no pixels or class ids. Leave it out of fields=, or move both in sample_transform."
        )
