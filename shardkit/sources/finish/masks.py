"""Looks for masks that hold only 0 and 255, where 255 is the object and not the id of "no mask"."""

import os
from contextlib import suppress

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.sources.sample import Problem, Source

_MASKS_TO_SCAN = 256
_MOST_PIXELS_TO_SCAN = 1 << 25


def check_white_masks(source: Source) -> Source:
    splits = {name: own for name, own in source.splits.items() if "mask" in source.fields_of(name)}
    examples: dict[tuple[int, ...], str] = {}  # by the ids other than 0
    for sample in (s for own in splits.values() for s in own[:: len(own) // _MASKS_TO_SCAN + 1]):
        size = getattr(mask := sample.values["mask"], "size", sample.stated_size)
        if mask and size and size[0] * size[1] <= _MOST_PIXELS_TO_SCAN:
            with suppress(ShardkitError):  # The writer reports files that cannot be read.
                ids = tuple(np.flatnonzero(np.bincount(mask(*size).ravel())).tolist())
                examples.setdefault(
                    tuple(filter(None, ids)), os.path.basename(getattr(mask, "path", sample.filename))
                )
        if examples.keys() - {(), (1,), (255,)}:
            return source
    if (255,) not in examples:
        return source
    source.notes.append(
        f"Some masks hold 0 and 1 ({examples[1,]}) and others 0 and 255 ({examples[255,]}). Ids are kept, and "
        '255 also means "no mask": if both are the object, save all masks one way'
        if (1,) in examples
        else "The masks seem to hold only 0 and 255. Ids are kept: `mask == 255` is the object"
    )
    cause = "it has no mask, and one of all 255 would be all object, as the others hold 0 and 255. Add one."
    for name, own in splits.items():
        if bare := [Problem(sample.filename, cause) for sample in own if not sample.values["mask"]]:
            source.problems += bare
            source.splits[name] = [sample for sample in own if sample.values["mask"]]
    return source
