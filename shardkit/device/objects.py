"""Keeps boxes and masks on their objects when `Augment` crops or mirrors the image."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkit.device.ops import FLIP, LEFT, TOP
from shardkit.errors import OptionError, printable
from shardkit.fields.kinds import Kind
from shardkit.fields.move import BY_KIND
from shardkit.fields.objects import settle_objects
from shardkit.images.view import Moves, View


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
        view = View.whole(*sizes[i]).cropped(top, left, height, width)
        moves: Moves = [view.mirrored() if flip else view]
        sample = {name: batch[name][i] for name in moved}
        for name, value in sample.items():
            if value is None or not kinds[name].geometric:
                continue
            if kinds[name] is not Kind.BOXES and tuple(value.shape[-2:]) != sizes[i]:
                raise OptionError(
                    f'Augment cannot move "{printable(name)}" with its image: it is '
                    f"{tuple(value.shape[-2:])} and the image is {sizes[i]}. Resize the two together."
                )
            sample[name] = np.ascontiguousarray(BY_KIND[kinds[name]](np.asarray(value), moves))
        settle_objects(sample, per_object, height, width)
        for name, value in sample.items():
            moved[name].append(torch.from_numpy(value) if isinstance(value, np.ndarray) else value)
    for name, values in moved.items():
        stacked = kinds[name] is Kind.MASK and (crop is not None or isinstance(batch[name], torch.Tensor))
        if values:
            batch[name] = torch.stack(values) if stacked else values
        elif stacked and crop and isinstance(batch[name], torch.Tensor):
            batch[name] = batch[name].new_empty((0, *crop))
