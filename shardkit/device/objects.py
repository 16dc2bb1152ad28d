"""Keeps boxes and masks on their objects when the image is cropped or mirrored."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkit.device.recipe import FLIP, LEFT, TOP
from shardkit.errors import OptionError, printable
from shardkit.shards.fields import Kind


def settle_objects(sample: dict[str, Any], per_object: Collection[str], height: int, width: int) -> None:
    """Clip one sample's boxes, and drop those with no area along with their entries in `per_object`."""
    if sample.get("boxes") is None:
        return
    # NumPy takes a fifth of torch's time on a handful of numbers.
    limits = np.array([width, height, width, height], np.float32)
    boxes = np.minimum(np.maximum(np.asarray(sample["boxes"], np.float32).reshape(-1, 4), 0), limits)
    keep = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    if not keep.all():
        for name in per_object:
            if name != "boxes" and sample.get(name) is not None:
                sample[name] = _kept(name, sample[name], keep)
        boxes = boxes[keep]
    sample["boxes"] = torch.from_numpy(boxes)


def _kept(name: str, entries: Any, keep: NDArray[np.bool_]) -> Any:
    if len(entries) != len(keep):
        raise OptionError(
            f'a sample has {len(keep)} boxes and {len(entries)} entries in "{printable(name)}". '
            "A step that adds or removes boxes must do the same to every field with one entry a box."
        )
    if isinstance(entries, torch.Tensor):
        return entries[torch.from_numpy(keep)]
    if isinstance(entries, np.ndarray):
        return entries[keep]
    return [entry for entry, kept in zip(entries, keep) if kept]


def move_annotations(
    batch: dict[str, Any],
    fields: Mapping[str, Kind],
    draws: NDArray[np.float32],
    sizes: list[tuple[int, int]],
    crop: tuple[int, int] | None,
) -> None:
    """Give a batch's boxes and masks, on the host, the crops and flips drawn for images of these sizes."""
    kinds = {name: kind for name, kind in fields.items() if name in batch}
    if not any(kind.geometric for kind in kinds.values()):
        return
    per_object = [name for name, kind in kinds.items() if kind.per_object]
    moved: dict[str, list[Any]] = {name: [] for name, k in kinds.items() if k.geometric or k.per_object}
    for i, (top, left, flip) in enumerate(draws[:, [TOP, LEFT, FLIP]].astype(int).tolist()):
        height, width = crop or sizes[i]
        sample = {name: batch[name][i] for name in moved}
        for name, value in sample.items():
            if value is None or not kinds[name].geometric:
                continue
            if kinds[name] is Kind.BOXES:
                boxes = np.asarray(value, np.float32).reshape(-1, 4) - np.float32([left, top, left, top])
                if flip:
                    boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
                sample[name] = torch.from_numpy(boxes)
                continue
            if tuple(value.shape[-2:]) != sizes[i]:
                raise OptionError(
                    f'Augment cannot move "{printable(name)}" with its image: it is '
                    f"{tuple(value.shape[-2:])} and the image is {sizes[i]}. Resize the two together."
                )
            window = value[..., top : top + height, left : left + width]
            sample[name] = window.flip(-1) if flip else window.contiguous()
        settle_objects(sample, per_object, height, width)
        for name, value in sample.items():
            moved[name].append(value)
    for name, values in moved.items():
        stacked = kinds[name] is Kind.MASK and (crop is not None or isinstance(batch[name], torch.Tensor))
        batch[name] = torch.stack(values) if stacked else values
