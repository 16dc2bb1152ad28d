"""Keeps boxes, masks, keypoints and 16-bit pairs in place when `Augment` crops or mirrors the image."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkit.device.ops import FLIP, LEFT, TOP
from shardkit.errors import OptionError, printable
from shardkit.fields.kinds import Kind
from shardkit.fields.legend import Flip
from shardkit.fields.move import by_kind
from shardkit.fields.objects import settle_objects
from shardkit.fields.pairs import multiple_of, scaled
from shardkit.images.view import Moves, View


def pair_multiple(name: str, pairs: Iterable[Sequence[int]], images: Iterable[tuple[int, int]]) -> int:
    """How many times as large as their images a batch's pairs are, given the sizes of both."""
    times, *others = {multiple_of(tuple(pair), image) for pair, image in zip(pairs, images)} or {1}
    if others or not times:
        raise OptionError(
            f'Augment cannot move "{printable(name)}" with its image: its sides must be one whole multiple of '
            "the image's throughout a batch. Crop and flip in transform."
        )
    return times


def move_annotations(
    batch: dict[str, Any],
    fields: Mapping[str, Kind],
    draws: NDArray[np.float32],
    sizes: list[tuple[int, int]],
    crop: tuple[int, int] | None,
    partners: Flip = None,
) -> None:
    """Give these fields of a batch, on the host, the crops and flips drawn for images of these sizes."""
    kinds = {name: kind for name, kind in fields.items() if name in batch}
    if not any(kind.geometric for kind in kinds.values()):
        return
    move = by_kind(partners)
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
            times = pair_multiple(name, [value.shape[-2:]], [sizes[i]]) if kinds[name] is Kind.PAIR else 1
            if kinds[name] in (Kind.MASK, Kind.OBJECT_MASKS) and tuple(value.shape[-2:]) != sizes[i]:
                raise OptionError(
                    f'Augment cannot move "{printable(name)}" with its image: it is '
                    f"{tuple(value.shape[-2:])} and the image is {sizes[i]}. Resize the two together."
                )
            sample[name] = np.ascontiguousarray(move[kinds[name]](np.asarray(value), scaled(moves, times)))
        settle_objects(sample, per_object, height, width)
        for name, value in sample.items():
            moved[name].append(torch.from_numpy(value) if isinstance(value, np.ndarray) else value)
    for name, values in moved.items():
        stacked = kinds[name] in (Kind.MASK, Kind.PAIR) and (
            crop is not None or isinstance(batch[name], torch.Tensor)
        )
        if values:
            batch[name] = torch.stack(values) if stacked else values
        elif stacked and crop and isinstance(batch[name], torch.Tensor):
            batch[name] = batch[name].new_empty((0, *crop))
