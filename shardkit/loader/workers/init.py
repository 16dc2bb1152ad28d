"""Calls a user's `worker_init_fn` as `DataLoader` does."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils import worker as torch_worker

from shardkit.device.generators import seed_all


class WorkerInit(NamedTuple):
    function: Callable[[int], object]
    dataset: Any

    def run(self, number: int, workers: int, seed: int) -> None:
        """`get_worker_info` answers only meanwhile. Later it would have `default_collate` fill /dev/shm."""
        seed_all(seed + number)
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=number, num_workers=workers, seed=torch.initial_seed(), dataset=self.dataset
        )
        try:
            self.function(number)
        finally:
            torch_worker._worker_info = None
