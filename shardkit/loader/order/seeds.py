"""Decides a loader's seed. All ranks must agree on it, and they never communicate."""

import os
from typing import NamedTuple

import torch

from shardkit.errors import OptionError
from shardkit.loader.order.ranks import job_rank
from shardkit.options import whole_number


class Seed(NamedTuple):
    value: int
    given: bool  # whether the user chose it
    drawn: bool  # whether only this process knows it

    @classmethod
    def of(cls, seed: "int | Seed | None", generator: torch.Generator | None) -> "Seed":
        if not isinstance(generator, torch.Generator | None):
            raise OptionError(f"generator must be a torch.Generator, not {generator!r}.")
        if isinstance(seed, Seed):
            return seed
        if seed is not None:
            return cls(whole_number("seed", seed), True, False)
        device = "cpu" if generator is None else generator.device
        # It fits a double, so that any reader of JSON keeps it.
        return cls(int(torch.randint(1 << 53, (), generator=generator, device=device)), False, True)

    def is_private(self, world_size: int | None) -> bool:
        """Whether the drawn value is in use, which is only where no other process must match it."""
        job = job_rank()
        return self.drawn and (job is None or job.ranks == 1) and world_size in (None, 1)

    def in_use(self, world_size: int | None) -> int:
        if not self.drawn or self.is_private(world_size):
            return self.value
        lightning = os.environ.get("PL_GLOBAL_SEED", "")
        return int(lightning) if lightning.isdecimal() else 0

    def adopting(self, saved: int | None) -> "Seed":
        return self if self.given or saved is None else Seed(saved, False, False)
