"""Keeps boxes and masks on their objects when the image is cropped or mirrored."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkit.device.ops import FLIP, LEFT, TOP
from shardkit.errors import OptionError, printable
from shardkit.fields.kinds import Kind
from shardkit.fields.objects import settle_objects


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
                boxes = np.asarray(value, np.float32).reshape(-1, 4) - np.array([left, top] * 2, np.float32)
                if flip:
                    boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
                sample[name] = boxes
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
            moved[name].append(torch.from_numpy(value) if isinstance(value, np.ndarray) else value)
    for name, values in moved.items():
        stacked = kinds[name] is Kind.MASK and (crop is not None or isinstance(batch[name], torch.Tensor))
        if values:
            batch[name] = torch.stack(values) if stacked else values
        elif stacked and crop and isinstance(batch[name], torch.Tensor):
            batch[name] = batch[name].new_empty((0, *crop))
