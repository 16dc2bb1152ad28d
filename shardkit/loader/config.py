"""A loader's options, checked and turned into what each stage needs."""

from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import torch

from shardkit.device.stage import DeviceStage
from shardkit.errors import OptionError, printable, warn
from shardkit.fields.kinds import Kind
from shardkit.images.codecs import MODES
from shardkit.images.render import native_resize_is_exact
from shardkit.loader.workers.spec import WorkerSpec
from shardkit.native import warn_if_missing
from shardkit.options import one_of
from shardkit.shards.catalog import Catalog
from shardkit.transforms.classic import name_of
from shardkit.transforms.crops import Flip, RandomResizedCrop, Resize
from shardkit.transforms.per_sample import UserSteps
from shardkit.transforms.split import split


class Setup:
    def __init__(
        self,
        catalog: Catalog,
        *,
        seed: int = 0,
        transform: Any = None,
        sample_transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        augment: Callable[[Any], Any] | None = None,
        fields: Sequence[str] | None = None,
        device: str | torch.device | None = None,
        memory_format: torch.memory_format = torch.channels_last,
        mode: str = "RGB",
        decode: str = "cpu",
        draft: bool = False,
        on_error: str = "raise",
    ) -> None:
        one_of("mode", mode, MODES)
        one_of("decode", decode, ("cpu", "device"))
        one_of("on_error", on_error, ("raise", "skip"))
        if sample_transform is not None and not callable(sample_transform):
            raise OptionError(f"sample_transform must be a function of a sample, not {sample_transform!r}.")
        self.catalog, self._sample_transform = catalog, sample_transform
        self.fields = (
            None if fields is None else _checked_fields(fields, catalog, sample_transform is not None)
        )
        self._target = [name for name, kind in catalog.fields.items() if kind.per_object]
        gives = self._with_needs(self.fields, augment) if self.fields else None
        everything = gives is None or sample_transform is not None
        reads = {name: kind for name, kind in catalog.fields.items() if everything or name in (gives or ())}
        annotated = any(kind.geometric for kind in reads.values())
        self.plan = plan = split(transform, annotated=annotated, wide=mode == "I;16")
        if annotated and plan.worker:
            reads["image"] = Kind.IMAGE
        runs_user_steps = "image" in reads and (bool(plan.worker) or sample_transform is not None)
        if decode == "device" and (runs_user_steps or mode != "RGB" or draft):
            raise OptionError(
                'With decode="device" workers never see pixels, so it works only in RGB, with no draft, no '
                "sample_transform and no worker step in transform. Move such steps to augment=."
            )
        if (
            draft
            and "image" in reads
            and not any(isinstance(s, Resize | RandomResizedCrop) for s in plan.decoder)
        ):
            warn("draft only speeds up a resize at the head of the transform, so here it does nothing.")
        largest = max(part.images.largest for part in catalog.parts)
        self.spec = WorkerSpec(
            seed=seed,
            layouts=[(part.layout, part.checksummed) for part in catalog.parts],
            reads=reads,
            gives=gives,
            steps=plan.decoder,
            user_steps=UserSteps(plan.worker, sample_transform, reads) if runs_user_steps else None,
            mode=mode,
            stack=plan.fixes_size or "boxes" not in catalog.fields,
            empty_size=plan.size or (max(largest[0], 1), max(largest[1], 1)),
            draft=draft,
            native_resize=native_resize_is_exact(),
            skip=on_error == "skip",
            product="encoded" if decode == "device" else "pixels",
        )
        self.stage = DeviceStage(
            device=device, memory_format=memory_format, tail=plan.tail, augment=augment, fields=reads
        )
        if not runs_user_steps:
            self.stage.check(MODES[mode][0], plan.size)
        warn_if_missing()

    def check_sizes(self, batch_size: int) -> None:
        """Refuse mixed sizes at the first batch, and not at whichever one happens to mix them."""
        spec, parts = self.spec, self.catalog.parts
        sizes = {size for part in parts for size in (part.images.smallest, part.images.largest)} - {(0, 0)}
        unchanged = spec.user_steps is None and all(isinstance(step, Flip) for step in spec.steps)
        stacks = spec.stack and any(kind in (Kind.IMAGE, Kind.MASK) for kind in spec.reads.values())
        if batch_size > 1 and stacks and unchanged and len(sizes) > 1:
            (low_h, *_, high_h), (low_w, *_, high_w) = (sorted(sides) for sides in zip(*sizes))
            raise OptionError(
                f"The images in {self.catalog.name} have different sizes ({low_h} to {high_h} high, {low_w} to "
                f"{high_w} wide), so they cannot be stacked. Add a step that fixes the size, such as "
                "transform=v2.Resize((224, 224)), or use batch_size=1."
            )

    def shape(self, batch: dict[str, Any]) -> Any:
        """A finished batch as the user asked for it."""
        if self.fields is None:
            return batch
        if "target" in self.fields and "target" not in batch:
            names = [name for name in self._target if name in batch]
            batch["target"] = [_target(dict(zip(names, row))) for row in zip(*(batch[n] for n in names))]
        if missing := [name for name in self.fields if name not in batch]:
            raise OptionError(f'fields asks for "{missing[0]}", which sample_transform did not return.')
        return tuple(batch[name] for name in self.fields)

    def pickled_spec(self) -> bytes:
        try:
            pickled: bytes = cloudpickle.dumps(self.spec)
            return pickled
        except Exception as error:
            named = [(f"The transform step {name_of(step)}", step) for step in self.plan.worker]
            for name, hook in [*named, ("sample_transform", self._sample_transform)]:
                try:
                    cloudpickle.dumps(hook)
                except Exception:
                    raise OptionError(
                        f"{name} cannot be sent to the workers: {error}. Have it open such things when it is "
                        "first called, or use num_workers=0."
                    ) from error
            raise

    def describe(self) -> list[str]:
        plan, spec = self.plan, self.spec
        decoder = plan.decoder_names + ["draft"] * spec.draft
        worker = [name_of(step) for step in plan.worker] + ["sample_transform"] * bool(self._sample_transform)
        decodes = "decoder (on the device)" if spec.product == "encoded" else "decoder"
        stages = {decodes: decoder, "worker": worker, "batch": self.stage.describe()}
        lines = [f"{where}: {', '.join(steps) or '-'}" for where, steps in stages.items()]
        return lines + plan.explain_blocker()

    def _with_needs(self, fields: tuple[str, ...], augment: Any) -> frozenset[str]:
        names = set(fields) | set(self._target if "target" in fields else ())
        kinds = [self.catalog.fields[name] for name in names if name in self.catalog.fields]
        if any(kind.per_object for kind in kinds):
            names.add("boxes")  # They decide which objects are left.
        if augment is not None and any(kind.per_object or kind.geometric for kind in kinds):
            names.add("image")
        return frozenset(names)


def _target(objects: dict[str, Any]) -> dict[str, Any]:
    """What torchvision's detectors take. They read label 0 as background, and want tensors alone."""
    target = {name: value for name, value in objects.items() if isinstance(value, torch.Tensor)}
    boxes = target["boxes"]
    target["labels"] = (
        target["labels"] + 1 if "labels" in target else boxes.new_ones(len(boxes), dtype=torch.int64)
    )
    return target


def _checked_fields(fields: Sequence[str], catalog: Catalog, extensible: bool) -> tuple[str, ...]:
    if isinstance(fields, str) or not isinstance(fields, Sequence) or not fields:
        raise OptionError(f'fields must be a tuple of names, such as ("image", "label"), not {fields!r}.')
    known = [*catalog.fields, *["target"] * ("boxes" in catalog.fields)]
    for name in fields:
        if name not in known and not extensible:
            raise OptionError(
                f'{catalog.name} has no field "{printable(name)}". It has {", ".join(map(printable, known))}.'
            )
    return tuple(fields)
