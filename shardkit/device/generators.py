"""Seeds and restores the global random generators, which users' steps draw from."""

import contextlib
import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch


def generators_for(device: torch.device) -> list[torch.Generator]:
    on_device = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_device]


def seed_all(seed: int, generators: Sequence[torch.Generator] = (torch.default_generator,)) -> None:
    for generator in generators:
        generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed >> 32)


@contextlib.contextmanager
def restored(generators: Sequence[torch.Generator] = (torch.default_generator,)) -> Iterator[None]:
    """Leaves Python's, NumPy's and these of torch's generators as it found them."""
    saved = [generator.get_state() for generator in generators]
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        for generator, state in zip(generators, saved):
            generator.set_state(state)
        random.setstate(python)
        np.random.set_state(numpy)
