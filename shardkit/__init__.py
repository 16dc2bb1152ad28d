"""A fast image loader for PyTorch on plain WebDataset shards.

The names in `__all__` are the whole public interface; the subpackages are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardkit.errors import ShardkitError

if TYPE_CHECKING:
    from shardkit.device.augment import Augment
    from shardkit.device.box_mean import box_mean
    from shardkit.loader.webloader import WebLoader
    from shardkit.shards.dataset import Dataset
    from shardkit.stats.accumulator import Stats
    from shardkit.stats.fold import compute_stats
    from shardkit.transforms.keeps import keeps_geometry
    from shardkit.writer.write import write

__all__ = [
    "Augment",
    "Dataset",
    "ShardkitError",
    "Stats",
    "WebLoader",
    "box_mean",
    "compute_stats",
    "keeps_geometry",
    "write",
]
__version__ = "0.3.0"

# Imported on first use: torch takes seconds to load, and writing needs none of it.
_HOMES = {
    "Augment": "device.augment",
    "Dataset": "shards.dataset",
    "Stats": "stats.accumulator",
    "WebLoader": "loader.webloader",
    "box_mean": "device.box_mean",
    "compute_stats": "stats.fold",
    "keeps_geometry": "transforms.keeps",
    "write": "writer.write",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
