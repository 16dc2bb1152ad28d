"""Passes a portion's finished samples, through shared memory, to the worker that joins their batch."""

import io
import pickle
from typing import Any

import cloudpickle
import numpy as np

from shardkit.loader.workers.messages import Placed, Slot


class _CompactPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch would pickle a crop with the whole image that it is a view of."""
        dense = hasattr(type(value), "untyped_storage") and str(value.layout) == "torch.strided"
        if dense and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def hand_over(samples: list[dict[str, Any]], slot: Slot, *, users_values: bool) -> Placed:
    file = io.BytesIO()
    (_CompactPickler if users_values else pickle.Pickler)(file, pickle.HIGHEST_PROTOCOL).dump(samples)
    where, memory = slot.take(file.tell())
    memory[:] = np.frombuffer(file.getbuffer(), np.uint8)
    return Placed(where, memory.shape, "uint8", False)


def take_over(pickled: memoryview) -> list[dict[str, Any]]:
    samples: list[dict[str, Any]] = pickle.loads(pickled)
    return samples
