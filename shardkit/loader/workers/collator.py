"""Runs a user's `collate_fn` in a worker, and brings what it returns to the training process.

The result may be any object. Its tensors travel apart from its pickle, as a batch's do, and so reach the device.
"""

import functools
import io
import pickle
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import torch

from shardkit.device.levels import finished
from shardkit.errors import OptionError
from shardkit.fields.kinds import Kind
from shardkit.fields.move import MovedRuns
from shardkit.images.unconverted import Unconverted
from shardkit.loader.workers.collate import place_tensor
from shardkit.loader.workers.messages import Slot
from shardkit.loader.workers.shape import Shape
from shardkit.nested import map_leaves
from shardkit.transforms.generators import Generators
from shardkit.transforms.work import to_tensor

_PLAIN_TYPES = (torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32, torch.int64)
_PLAIN_TYPES += (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64)  # type: ignore[assignment]


class Collator:
    def __init__(self, function: Callable[[list[Any]], Any], shape: Shape, kinds: Mapping[str, Kind]) -> None:
        self._function, self._shape, self._kinds = function, shape, kinds

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_generators"}

    def prepared(self, sample: dict[str, Any], index: int, seed: int) -> dict[str, Any]:
        """A sample as `collate_fn` gets it, with its seed."""
        sample = {name: self._field(self._kinds.get(name), value) for name, value in sample.items()}
        return {"sample": self._shape.of_sample(sample, index), "seed": seed}

    def batch(self, prepared: Sequence[dict[str, Any]], slot: Slot) -> dict[str, Any]:
        with self._generators.restored():
            self._generators.seed(hash(tuple(item["seed"] for item in prepared)) % 2**64)
            try:
                result = self._function([item["sample"] for item in prepared])
            except Exception as error:
                if prepared:
                    raise OptionError(
                        f"collate_fn failed with {type(error).__name__}: {error}\n\n{traceback.format_exc().rstrip()}"
                    ) from error
                result = []  # Every sample was skipped, which few such functions expect.
        try:  # cloudpickle alone would give the script a copy of a class of its own.
            pickled, tensors = _taken_apart(result, pickle.Pickler)
        except (pickle.PicklingError, AttributeError, TypeError):
            pickled, tensors = _taken_apart(result, cloudpickle.Pickler)
        return {"pickled": pickled, "tensors": [place_tensor(tensor, slot) for tensor in tensors]}

    @functools.cached_property
    def _generators(self) -> Generators:
        return Generators(self._function)

    def _field(self, kind: Kind | None, value: Any) -> Any:
        if kind in (Kind.IMAGE, Kind.PAIR):
            value = map_leaves(lambda x: finished(x, True) if type(x) is Unconverted else x, value)
        if kind is None:  # sample_transform made it.
            return value
        value = to_tensor(value.render() if type(value) is MovedRuns else value)
        is_ids = kind is Kind.MASK and isinstance(value, torch.Tensor) and not value.is_floating_point()
        return value.long() if is_ids else value


def _taken_apart(result: Any, base: Any) -> tuple[bytes, list[torch.Tensor]]:
    tensors: dict[int, tuple[int, torch.Tensor]] = {}

    class Pickler(base):
        def persistent_id(self, value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or value.requires_grad or value.dtype not in _PLAIN_TYPES:
                return None
            if value.layout != torch.strided or value.is_nested or not value.is_cpu:
                return None
            number, _ = tensors.setdefault(id(value), (len(tensors), value))
            return number, type(value), vars(value)

    Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(result)
    return file.getvalue(), [tensor for _, tensor in tensors.values()]


def put_together(batch: Mapping[str, Any]) -> Any:
    """What `collate_fn` returned. These are our own worker's bytes."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved: Any) -> Any:
            number, kind, attributes = saved
            tensor = batch["tensors"][number]
            tensor = tensor if kind is torch.Tensor else tensor.as_subclass(kind)
            vars(tensor).update(attributes)
            return tensor

    return Unpickler(io.BytesIO(batch["pickled"])).load()
