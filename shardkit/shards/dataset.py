"""`shardkit.Dataset`: one sample at a time, for looking at a dataset."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, SupportsIndex

import numpy as np

from shardkit.errors import DamageError
from shardkit.shards.catalog import Data, check_sample, open_catalog, read_block
from shardkit.shards.fields import Kind
from shardkit.shards.rle import from_runs


class Dataset:
    """The samples of a dataset by position. Each is a read of its own, so train with `WebLoader`.

    Args:
        data: A folder, a URL, a brace pattern or glob of tars, or a list of those.
        storage_options: For object stores.
    """

    def __init__(self, data: Data, *, storage_options: Mapping[str, Any] | None = None) -> None:
        self._catalog = open_catalog(data, storage_options=storage_options)

    @property
    def classes(self) -> list[str]:
        """The class names, which `label` and `labels` index."""
        return list(self._catalog.classes)

    @property
    def fields(self) -> dict[str, str]:
        """The kind of each field, by its name."""
        return {name: kind.value for name, kind in self._catalog.fields.items()}

    def __len__(self) -> int:
        return self._catalog.samples

    def __repr__(self) -> str:
        return f"Dataset({self._catalog.name!r}, {len(self):,} samples, fields: {', '.join(self.fields)})"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        """A dict like one row of a batch. The image is RGB, as a uint8 (3, H, W) tensor."""
        from shardkit.images.decode import decode

        sample = operator.index(index)
        if not -len(self) <= sample < len(self):
            raise IndexError(f"There is no sample {sample}: the dataset has {len(self):,}.")
        sample %= len(self)
        part, block, member = self._catalog.locate(sample)
        data = None
        try:
            ((data, expected),) = read_block(part, block, np.array([member]))
            check_sample(data, expected)
            record = part.layout.parse(data, part.fields)
            image = decode(record.image, "RGB", upright=part.layout.upright)
            values = record.values | {"image": image}
            size = image.shape[0], image.shape[1]
            return {name: _as_row(values[name], kind, size) for name, kind in part.fields.items()}
        except DamageError as error:
            raise self._catalog.damage(sample, error, data) from None


def _as_row(value: Any, kind: Kind, size: tuple[int, int]) -> Any:
    import torch

    match kind:
        case Kind.IMAGE:
            return torch.from_numpy(np.require(value, requirements=["C", "W"])).permute(2, 0, 1)
        case Kind.ARRAY | Kind.TENSOR if value is not None:
            return torch.from_numpy(value)
        case Kind.MASK | Kind.OBJECT_CLASS | Kind.OBJECT_INT:
            return torch.from_numpy(np.array(value, np.int64))
        case Kind.OBJECT_FLOAT:
            return torch.from_numpy(np.array(value, np.float32))
        case Kind.BOXES:
            return torch.from_numpy(np.array(value, np.float32).reshape(-1, 4))
        case Kind.OBJECT_MASKS:
            masks = np.array([from_runs(runs, *size) for runs in value], np.uint8)
            return torch.from_numpy(masks.reshape(len(value), *size))
    return value
