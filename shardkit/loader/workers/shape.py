"""What `fields=` makes of a batch's dict, or of a sample's for `collate_fn`."""

from collections.abc import Sequence
from typing import Any

import torch

from shardkit.errors import OptionError, printable
from shardkit.fields.kinds import Kind
from shardkit.shards.catalog import Catalog

TARGET_INDEX = "target.index"  # the samples' indexes, in a batch that is yet to be given its targets
_OR_OTHER_FIELDS = "To load them without it, name the others in fields=."


class Shape:
    def __init__(self, fields: Sequence[str] | None, catalog: Catalog, *, extensible: bool) -> None:
        """`extensible` says that sample_transform may add fields."""
        if fields is None:
            catalog.require(None, _OR_OTHER_FIELDS)
        self.fields = None if fields is None else _checked(fields, catalog, extensible)
        self.adds_index = "index" in (self.fields or ()) and "index" not in catalog.fields
        self.gives_targets = "target" in (self.fields or ())
        self.per_object = [name for name, kind in catalog.fields.items() if kind.per_object]
        self._has_ids = catalog.fields.get("image_id") is Kind.INT

    def of_batch(self, batch: dict[str, Any]) -> Any:
        if self.gives_targets and "target" not in batch:
            names = [name for name in self.per_object if name in batch]
            batch["target"] = [_target(dict(zip(names, row))) for row in zip(*(batch[n] for n in names))]
            self._identify(batch["target"], batch.get("image_id"), batch[TARGET_INDEX])
        return self._picked(batch)

    def of_sample(self, sample: dict[str, Any], index: int) -> Any:
        if self.adds_index:
            sample.setdefault("index", index)
        if self.gives_targets and "target" not in sample:
            sample["target"] = _target({name: sample[name] for name in self.per_object if name in sample})
            own = torch.tensor([own]) if isinstance(own := sample.get("image_id"), int) else own
            self._identify([sample["target"]], own, torch.tensor([index]))
        return self._picked(sample)

    def _picked(self, values: dict[str, Any]) -> Any:
        if self.fields is None:
            return values
        if missing := [name for name in self.fields if name not in values]:
            raise OptionError(f'fields asks for "{missing[0]}", which sample_transform did not return.')
        return tuple(values[name] for name in self.fields)

    def _identify(self, targets: list[dict[str, Any]], own: Any, indexes: torch.Tensor) -> None:
        """Give each the source's id if that is one whole number, and otherwise its sample's index."""
        if isinstance(own, torch.Tensor) and own.numel() == len(indexes) and not own.is_floating_point():
            indexes = own.flatten().long()
        elif own is None and self._has_ids:
            return  # sample_transform dropped them, and indexes would pass for the source's ids.
        for target, image_id in zip(targets, indexes.unbind()):
            target.setdefault("image_id", image_id)


def _target(objects: dict[str, Any]) -> dict[str, Any]:
    """What torchvision's detectors take. They read label 0 as background, and want tensors alone."""
    target = {name: value for name, value in objects.items() if isinstance(value, torch.Tensor)}
    boxes = target["boxes"]
    target["labels"] = (
        target["labels"] + 1 if "labels" in target else boxes.new_ones(len(boxes), dtype=torch.int64)
    )
    return target


def _checked(fields: Sequence[str], catalog: Catalog, extensible: bool) -> tuple[str, ...]:
    if isinstance(fields, str) or not isinstance(fields, Sequence) or not fields:
        raise OptionError(f'fields must be a tuple of names, such as ("image", "label"), not {fields!r}.')
    catalog.require([*fields, *("boxes", "labels") * ("target" in fields)], _OR_OTHER_FIELDS)
    known = [*catalog.fields, *["target"] * ("boxes" in catalog.fields)]
    for name in fields:
        if name not in (*known, "index") and not extensible:
            raise OptionError(
                f'{catalog.name} has no field "{printable(name)}". It has {", ".join(map(printable, known))}.'
            )
    return tuple(fields)
