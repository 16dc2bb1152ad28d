"""Views whose random numbers are drawn, and whose pixels wait until all the crops of their image are known."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from shardkit.images.source import Source
from shardkit.images.unconverted import Unconverted
from shardkit.images.view import Moves
from shardkit.nested import leaves, map_leaves
from shardkit.transforms.forms import from_pixels

Change = Callable[[torch.Tensor], torch.Tensor]  # a step with its draws made, which keeps the image's shape


class Postponed:
    """Stands for a uint8 (C, H, W) tensor."""

    def __init__(self, source: Source, moves: Moves) -> None:
        self.source, self.moves = source, moves
        self.shape = (source.channels, moves[-1].out_height, moves[-1].out_width)
        self.changes: list[Change] = []

    def make(self) -> torch.Tensor:
        image = from_pixels(self.source.render(self.moves))
        for change in self.changes:
            image = change(image)
        return image


@functools.lru_cache(maxsize=16)
def blank(*shape: int) -> torch.Tensor:
    """A uint8 image with no memory of its own, for a step that draws by the shape alone."""
    return torch.empty(1, 1, 1, dtype=torch.uint8).expand(shape)


def made(result: Any) -> Any:
    """A transform's result with real pixels for its postponed views, which share one decode."""
    if not (views := [leaf.images for leaf in leaves(result) if _waits(leaf)]):
        return result
    if len(views) > 1:
        views[0].source.decode_for([view.moves for view in views])
    return map_leaves(lambda x: dataclasses.replace(x, images=x.images.make()) if _waits(x) else x, result)


def _waits(leaf: Any) -> bool:
    return type(leaf) is Unconverted and type(leaf.images) is Postponed
