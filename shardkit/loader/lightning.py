"""The sampler that a loader shows to frameworks. Loops count samples there, and Lightning sets the epoch."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import SequentialSampler

_LIGHTNING = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
_ENDLESS_PASSES = 1 << 20


class Sampler(SequentialSampler):
    """With `overfit_batches`, Lightning tries to rebuild a loader whose sampler is not a `SequentialSampler`."""

    def __init__(self, loader: Any, samples: Callable[[], int], given: Iterable[Any] | None = None) -> None:
        self._loader, self._samples, self._given = loader, samples, given

    def __len__(self) -> int:
        return self._samples()

    def __iter__(self) -> Iterator[Any]:
        if self._given is None:
            raise TypeError('A WebLoader\'s sampler gives no indices. Ask the loader for the field "index".')
        return iter(self._given)

    def set_epoch(self, epoch: int) -> None:
        """Lightning tells a loader nothing of its settings, so they are read from the loop that is calling."""
        loop = next(_lightning_loops(), None)
        if loop is not None and loop.trainer.overfit_batches:
            epoch = 0
        elif loop is not None and loop is loop.trainer.fit_loop:
            # The shorter of two loaders makes several passes in one of Lightning's epochs. Each needs its own
            # number, and a checkpoint may have been saved in any of them.
            steps = loop.max_batches
            passes = _ENDLESS_PASSES if math.isinf(steps) else -(-int(steps) // max(len(self._loader), 1))
            first, here = epoch * max(passes, 1), self._loader.epoch
            epoch = here if first <= here < first + passes else first
        self._loader.set_epoch(epoch)


def _lightning_loops() -> Iterator[Any]:
    frame = inspect.currentframe()
    for _ in range(5):  # this function, set_epoch, Lightning's helper, its loop, and one to spare
        if frame is None:
            return
        in_loop = frame.f_globals.get("__name__", "").startswith(_LIGHTNING)
        if in_loop and hasattr(loop := frame.f_locals.get("self"), "trainer"):
            yield loop
        frame = frame.f_back
