"""Runs the programs that workers have packed for a batch, in the GPU's kernels."""

from typing import Any

import torch

from shardkit.device import levels
from shardkit.device.jpeg.kernels import Kernels, kernels_for
from shardkit.device.transfer import upload
from shardkit.images.unconverted import Levels, Planned, Unconverted
from shardkit.nested import leaves, map_leaves


def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def kernels_of(device: torch.device) -> Kernels:
    """They are compiled and checked at the first call, which raises a `ShardkitError` if that fails."""
    return kernels_for(device)


def decoded(
    images: Any,
    device: torch.device,
    planar: bool,
    tail: Levels | None,
    *,
    scales: bool,
    blocks: list[torch.Tensor],
) -> Any:
    """A batch's images, with each view that was planned made on the current stream and added to `blocks`.

    `tail` converts those that have no conversion of their own. Without `scales`, one that only scales is left out.
    """
    views = [leaf for leaf in leaves(images) if type(leaf) is Unconverted and type(leaf.images) is Planned]
    if not views:
        return images
    packed, tables = views[0].images.packed, dict[int, Levels | None]()
    for view in views:
        skipped = view.levels and not scales and not view.patches and levels.only_scales(view.levels)
        tables[view.images.number] = None if skipped else view.levels or tail
    data = upload(packed.data, device)
    made = kernels_of(device).run(packed.plan, data, [tables[number] for number in range(len(views))], planar)
    blocks += made

    def finished(leaf: Any) -> Any:
        if type(leaf) is not Unconverted or type(leaf.images) is not Planned:
            return leaf
        batch = made[leaf.images.number]
        if leaf.patches:
            levels.erase(batch, leaf.patches, upload(leaf.values, device))
        return batch if leaf.images.stacked else batch[0]

    return map_leaves(finished, images)
