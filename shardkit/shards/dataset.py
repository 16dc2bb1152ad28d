"""`shardkit.Dataset`: one sample at a time, for looking at a dataset."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, SupportsIndex

import numpy as np

from shardkit.errors import DamageError
from shardkit.fields.kinds import Kind
from shardkit.shards.catalog import check_sample, open_catalog, read_block
from shardkit.shards.format.record import to_arrays
from shardkit.shards.locate import Data


class Dataset:
    """Random access to a dataset's samples, for looking at them. Train with `WebLoader`, which is much faster.

    `dataset[i]` reads one sample as a dict. `len(dataset)` and iteration work as they do for a list.

    Args:
        data: A folder, a URL, a brace pattern or glob of tars, or a list of those.
        storage_options: Settings for an object store, such as {"anonymous": True} or {"endpoint": URL}.
    """

    def __init__(self, data: Data, *, storage_options: Mapping[str, Any] | None = None) -> None:
        self._catalog = open_catalog(data, storage_options=storage_options)

    @property
    def classes(self) -> list[str]:
        """The class names, which `label` and `labels` index."""
        return list(self._catalog.classes)

    @property
    def fields(self) -> dict[str, str]:
        """The kind of each field by its name, such as {"image": "image", "label": "class"}."""
        return {name: kind.value for name, kind in self._catalog.fields.items()}

    @property
    def category_ids(self) -> list[int | str | None] | None:
        """COCO's own id of each class, or None for a dataset that was not written from COCO."""
        return list(self._catalog.legend.category_ids) or None

    @property
    def keypoint_names(self) -> list[str]:
        """The names of an object's keypoints, in their order."""
        return list(self._catalog.legend.keypoint_names)

    def __len__(self) -> int:
        """The number of samples."""
        return self._catalog.samples

    def __repr__(self) -> str:
        return f"Dataset({self._catalog.name!r}, {len(self):,} samples, fields: {', '.join(self.fields)})"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Every sample, in stored order."""
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        """The sample at `index`, as a dict of its fields. Its image is an RGB uint8 (3, H, W) tensor."""
        from shardkit.images.codecs import decode, decode_pair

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
            values = to_arrays(part.fields, record.values, image.shape[0], image.shape[1]) | {"image": image}
            for name, kind in part.fields.items():
                if kind is Kind.PAIR:
                    values[name] = decode_pair(record.values[name].image, "RGB", upright=part.layout.upright)
        except DamageError as error:
            raise self._catalog.damage(sample, error, data) from None
        return {name: _as_row(values[name], kind) for name, kind in part.fields.items()}


def _as_row(value: Any, kind: Kind) -> Any:
    import torch

    if not isinstance(value, np.ndarray):
        return value
    tensor = torch.from_numpy(np.require(value, np.int64 if kind is Kind.MASK else None, ["C", "W"]))
    return tensor.permute(2, 0, 1) if kind in (Kind.IMAGE, Kind.PAIR) and tensor.ndim == 3 else tensor
