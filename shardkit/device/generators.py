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


class Snapshot:
    """The state of Python's, NumPy's and these of torch's generators."""

    def __init__(self, generators: Sequence[torch.Generator] = (torch.default_generator,)) -> None:
        self._torch = [(generator, generator.get_state()) for generator in generators]
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def restore(self) -> None:
        for generator, state in self._torch:
            generator.set_state(state)
        random.setstate(self._python)
        np.random.set_state(self._numpy)


@contextlib.contextmanager
def restored(generators: Sequence[torch.Generator] = (torch.default_generator,)) -> Iterator[None]:
    """Leaves the generators as it found them."""
    snapshot = Snapshot(generators)
    try:
        yield
    finally:
        snapshot.restore()
