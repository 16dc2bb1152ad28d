"""`shardkit.Dataset`: one sample or one column at a time, for looking at a dataset and choosing from it."""

import copy
import functools
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np

from shardkit.errors import DamageError, ShardkitError, warn
from shardkit.fields.kinds import Kind
from shardkit.shards.catalog import Catalog, check_sample, open_catalog, open_parts, read_block
from shardkit.shards.columns import column
from shardkit.shards.format.record import to_arrays
from shardkit.shards.locate import Data, find, unjoined
from shardkit.storage.urls import is_starting_a_child, is_url, redact, without_secrets


class Dataset:
    """Random access to a dataset's samples. To train, give it or a `Subset` of it to `WebLoader`.

    `dataset[i]` reads one sample as a dict. `len(dataset)` and iteration work as they do for a list.

    Args:
        data: A folder, a URL, a brace pattern or glob of tars, or a list of those.
        storage_options: Settings for an object store, such as {"anonymous": True} or {"endpoint": URL}.
    """

    _classes: Sequence[str] = ()

    def __init__(self, data: Data, *, storage_options: Mapping[str, Any] | None = None) -> None:
        self._hold(open_catalog(data, storage_options=storage_options), data, storage_options)

    @classmethod
    def _of(cls, catalog: Catalog, data: Data, storage_options: Mapping[str, Any] | None) -> "Dataset":
        dataset = cls.__new__(cls)
        dataset._hold(catalog, data, storage_options)
        return dataset

    def _hold(self, catalog: Catalog, data: Data, storage_options: Mapping[str, Any] | None) -> None:
        self._catalog, self._fingerprint, self._classes = catalog, catalog.fingerprint, catalog.classes
        self._opened_from, self._storage_options = absolute(data), storage_options

    @functools.cached_property
    def _catalog(self) -> Catalog:
        """An unpickled dataset opens on first use, so that a checkpoint loads where the data is absent."""
        catalog = Catalog(
            open_parts(find(self._opened_from, self._storage_options), skip=True), self._classes
        )
        if catalog.fingerprint != self._fingerprint:
            raise ShardkitError(f"{catalog.name} has changed since this Dataset was pickled. Open it again.")
        return catalog

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_catalog"}
        return state | {
            "_opened_from": to_pickle(self._opened_from),
            "_storage_options": without_secrets(self._storage_options),
        }

    def __copy__(self) -> "Dataset":
        """Unlike a pickle, a copy keeps the open catalog and its credentials."""
        other = type(self).__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Dataset":
        other = memo[id(self)] = self.__copy__()
        vars(other).update(copy.deepcopy({n: v for n, v in vars(self).items() if n != "_catalog"}, memo))
        return other

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("transform", "target_transform") and type(self) is Dataset:
            warn(f"Setting a Dataset's {name} does nothing. Give WebLoader transform= or sample_transform=.")
        super().__setattr__(name, value)

    @property
    def classes(self) -> list[str]:
        """The class names, which `label` and `labels` index."""
        return list(self._catalog.classes)

    @property
    def class_to_idx(self) -> dict[str, int]:
        """Each class's number by its name, as `ImageFolder` has it."""
        return {name: number for number, name in enumerate(self.classes)}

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

    def column(self, name: str) -> Any:
        """The field `name` of every sample, in order: a NumPy array for numbers and labels, else a list.

        "width" and "height" are the sizes of the stored, upright images, unless the data has such fields.
        """
        values, kind = column(self._catalog, name), self._catalog.fields.get(name, Kind.INT)
        if not isinstance(values, list) or kind is Kind.TEXT:
            return values
        return [_as_row(to_arrays({name: kind}, {name: value}, 0, 0)[name], kind) for value in values]

    def __len__(self) -> int:
        """The number of samples."""
        return self._catalog.samples

    def __add__(self, other: Any) -> Any:
        """A `ConcatDataset` of the two, as torch's datasets give."""
        from torch.utils.data import ConcatDataset

        both: list[Any] = [self, other]
        return ConcatDataset(both)

    def __repr__(self) -> str:
        if "_catalog" not in vars(self):
            return f"Dataset({to_pickle(self._opened_from)!r}, not opened yet)"
        return f"Dataset({self._catalog.name!r}, {len(self):,} samples, fields: {', '.join(self.fields)})"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Every sample, in stored order."""
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        """The sample at `index`, as a dict of its fields. Its image is an RGB uint8 (3, H, W) tensor."""
        from shardkit.images.codecs import decode, decode_pair
        from shardkit.shards.depth import white_of

        sample = operator.index(index)
        if not -len(self) <= sample < len(self):
            raise IndexError(f"There is no sample {sample}: the dataset has {len(self):,}.")
        sample %= len(self)
        part, block, member = self._catalog.locate(sample)
        data = None
        try:
            ((data, expected),) = read_block(part, block, np.array([member]))
            check_sample(data, expected)
            record = self._catalog.layout_of(part).parse(data, part.fields)
            image = decode(record.image, "RGB", white=white_of(part), upright=part.layout.upright)
            values = to_arrays(part.fields, record.values, image.shape[0], image.shape[1]) | {"image": image}
            for name, kind in part.fields.items():
                if kind is Kind.PAIR:
                    values[name] = decode_pair(record.values[name].image, "RGB", upright=part.layout.upright)
        except DamageError as error:
            raise self._catalog.damage(sample, error, data) from None
        return {name: _as_row(values[name], kind) for name, kind in part.fields.items()}


def absolute(data: Any) -> Any:
    """`data`, for a process that may have another working directory."""
    if isinstance(data, str | os.PathLike):
        pieces = unjoined(os.fspath(data))
        return "::".join(x if is_url(x) else os.path.abspath(os.path.expanduser(x)) for x in pieces)
    return [absolute(place) for place in data] if isinstance(data, list | tuple) else data


def to_pickle(data: Any) -> Any:
    """`data` with no login or signature in its URLs, unless the pickle only goes to a child that is starting."""
    if isinstance(data, list | tuple):
        return [to_pickle(place) for place in data]
    if is_url(data) and not is_starting_a_child():
        return "::".join(redact(x) if is_url(x) else x for x in unjoined(data))
    return data


def _as_row(value: Any, kind: Kind) -> Any:
    import torch

    if not isinstance(value, np.ndarray):
        return value
    tensor = torch.from_numpy(np.require(value, np.int64 if kind is Kind.MASK else None, ["C", "W"]))
    return tensor.permute(2, 0, 1) if kind in (Kind.IMAGE, Kind.PAIR) and tensor.ndim == 3 else tensor
