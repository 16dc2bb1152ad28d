"""Lists what could make a loader faster, given its transform and its data. `shardkit bench` measures each."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardkit.images.render import draft_factor
from shardkit.images.view import View
from shardkit.loader.config import Setup
from shardkit.shards.format.manifest import ImageSummary
from shardkit.transforms.crops import FLIPS, RandomResizedCrop, Resize
from shardkit.transforms.known import name_of

REPACK = "shardkit write DATA DEST (gives the JPEGs seek indexes)"
_WORTH_SHRINKING = 1.2
_USUAL_SHARE = 0.05


class Remedy(NamedTuple):
    change: str
    storing: dict[str, Any]  # options of `write`
    loading: dict[str, Any]  # options of the loader


def remedies(setup: Setup) -> Iterator[Remedy]:
    """The remedies that could act on these images, and that leave the transform's meaning as it is."""
    if is_foreign(setup):
        return
    images, spec = _images(setup), setup.spec
    encoding, (height, width) = max(images.encodings, key=images.encodings.__getitem__), _usual_size(images)
    first = next((step for step in spec.steps if not isinstance(step, FLIPS)), None)
    resize: dict[str, Any] = {}
    # A plain crop is of pixels at their stored scale, which a smaller image would change.
    if isinstance(first, Resize | RandomResizedCrop) and first.size:
        crops = isinstance(first, RandomResizedCrop)
        size = first.output(height, width) if isinstance(first, Resize) else first.size
        may_draft = encoding == "jpg" and not spec.draft
        if may_draft and draft_factor(View.whole(height, width).resized(*size, False)) > 1:
            yield Remedy("draft=True (pixels change slightly)", {}, {"draft": True})
        side = max(first.size) * 8 // 7 if crops else max(first.size)
        if min(height, width) >= _WORTH_SHRINKING * side:
            resize = {"resize": side}
            if encoding != "npy":
                cost = "small crops get softer" if crops else "pixels change slightly"
                yield Remedy(f"shardkit write --resize {side} ({cost})", resize, {})
    if resize or encoding != "npy":
        flags = f"--resize {resize['resize']} " if resize else ""
        cost = "small crops get softer" if encoding == "npy" else "more disk"
        yield Remedy(f"shardkit write {flags}--encoding raw ({cost})", {**resize, "encoding": "raw"}, {})


def is_foreign(setup: Setup) -> bool:
    return not _images(setup).encodings


def advice(setup: Setup) -> dict[str, list[str]]:
    """What may help, by bottleneck."""
    found, crop = list(remedies(setup)), setup.plan.late_crop
    blocker = [f"Put {name_of(crop)} first: the steps before it may need whole images."] if crop else []
    workers = "Give the loader more cores, and as many workers."
    smaller = [f"Try {remedy.change}." for remedy in found if remedy.storing.keys() == {"resize"}]
    quicker = [f"Try {change}." for change in [REPACK] * is_foreign(setup) + [r.change for r in found]]
    return {
        "storage": ["Keep the shards on a faster disk, or pass cache= for an object store.", *smaller],
        "decode": [*blocker, workers, *quicker, "`shardkit bench` measures each remedy."],
        "transform": [*blocker, "Move colour and other per-pixel steps to augment=sk.Augment(...).", workers],
        "transfer": ["Keep batches uint8 until they are on a GPU: pass device=, and convert there."],
        "model": ["The loader keeps up."],
    }


def _images(setup: Setup) -> ImageSummary:
    return max(setup.catalog.parts, key=lambda part: part.counts.sum()).images


def _usual_size(images: ImageSummary) -> tuple[int, int]:
    """The commonest size if it is at all common, or else one between the extremes."""
    for height, width, count in images.common[:1]:
        if count > max(1, _USUAL_SHARE * sum(images.encodings.values())):
            return height, width
    height, width = (math.isqrt(low * high) for low, high in zip(images.smallest, images.largest))
    return height, width
