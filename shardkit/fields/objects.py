"""Keeps the fields that have one entry a box in step with the boxes."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import OptionError, printable
from shardkit.fields.move import clip_boxes


def settle_objects(sample: dict[str, Any], per_object: Collection[str], height: int, width: int) -> None:
    """Clip one sample's boxes, and drop those with no area along with their entries in `per_object`."""
    if sample.get("boxes") is not None:
        sample["boxes"] = boxes = clip_boxes(
            np.asarray(sample["boxes"], np.float32).reshape(-1, 4), height, width
        )
        keep_objects(sample, per_object, (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1]))


def keep_objects(sample: dict[str, Any], per_object: Collection[str], keep: NDArray[np.bool_]) -> None:
    everything = keep.all()
    for name in {"boxes", *per_object}:
        if (entries := sample.get(name)) is None:
            continue
        if len(entries) != len(keep):
            raise OptionError(
                f'a sample has {len(keep)} boxes and {len(entries)} entries in "{printable(name)}". '
                "A step that adds or removes boxes must do the same to every field with one entry a box."
            )
        if not everything:
            listed = isinstance(entries, list | tuple)
            sample[name] = [entry for entry, kept in zip(entries, keep) if kept] if listed else entries[keep]
