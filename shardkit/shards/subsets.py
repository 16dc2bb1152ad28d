"""Opens `data` that may be a `Dataset`, or torch's `Subset` and `ConcatDataset` of those, without importing torch."""

import copy
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import OptionError
from shardkit.shards.catalog import Catalog, open_catalog, open_parts, with_cache
from shardkit.shards.dataset import Dataset
from shardkit.shards.locate import Location, find
from shardkit.storage.options import warn_of_unused


class Chosen(NamedTuple):
    """The samples that `data` stands for."""

    dataset: Any  # `data` as a torch dataset
    catalog: Catalog
    samples: NDArray[np.int64] | None  # the catalog's number for each of `data`'s; None if they are the same
    sizes: list[int]  # of each dataset, if `data` is a list or a ConcatDataset; else of the whole
    datasets: Sequence[Any] = ()  # the user's own, whose indices may change
    spans: Mapping[tuple[str, str], range] = {}  # the catalog's numbers for each part

    def length(self) -> int:
        """The samples that `data` has now."""
        return sum(map(_length, self.datasets)) if self.datasets else self.catalog.samples

    def current(self) -> "Chosen":
        """This one, unless a `Subset`'s indices have changed."""
        if not self.datasets:
            return self
        pieces = [piece for dataset in self.datasets for piece in _numbers(dataset, self.spans)]
        whole = all(isinstance(piece, range) for piece in pieces) and pieces == list(self.spans.values())
        samples = None if whole else _joined(pieces)
        if samples is not None and not len(samples):
            raise OptionError(
                f"data is a subset of {self.catalog.name} with no samples in it. Check its indices."
            )
        is_joined = self.datasets[0] is self.dataset and _is(self.dataset, "ConcatDataset")
        sizes = list(map(_length, self.dataset.datasets if is_joined else self.datasets))
        unchanged = sizes == self.sizes and np.array_equal(samples, self.samples)  # type: ignore[arg-type]
        return self if unchanged else self._replace(samples=samples, sizes=sizes)


def is_dataset(data: Any) -> bool:
    """Whether this is a `Dataset`, or is made of them alone, with no subclass that changes its samples."""
    if _is(data, "Subset"):
        return is_dataset(data.dataset)
    if _is(data, "ConcatDataset"):
        return all(map(is_dataset, data.datasets))
    return isinstance(data, Dataset) and type(data).__getitem__ is Dataset.__getitem__


def open_data(
    data: Any,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache: Location | None = None,
    cache_size: int | str | None = None,
    skip: bool = False,
    apart: bool = False,
) -> Chosen:
    """`apart` opens each location of a list by itself, where tars would otherwise join into one part."""
    entries = data if isinstance(data, list | tuple) else [data]
    if not entries or not (any(map(_is_torch_style, entries)) or (apart and len(entries) > 1)):
        catalog = open_catalog(
            data, storage_options=storage_options, cache=cache, cache_size=cache_size, skip=skip
        )
        return Chosen(Dataset._of(catalog, data, storage_options), catalog, None, [catalog.samples])
    if storage_options and all(map(_is_torch_style, entries)):
        raise OptionError("A Dataset has its own storage_options. Give them to sk.Dataset, and not here.")
    warn_of_unused(storage_options, [entries])

    def opened(place: Any) -> Dataset:
        return Dataset._of(
            Catalog(open_parts(find(place, storage_options), skip=skip)), place, storage_options
        )

    datasets: list[Any] = [entry if _is_torch_style(entry) else opened(entry) for entry in entries]
    leaves = [leaf for dataset in datasets for leaf in _leaves(dataset)]
    parts = {(part.name, part.fingerprint): part for leaf in leaves for part in leaf._catalog.parts}
    catalog = Catalog(with_cache(list(parts.values()), cache, cache_size), leaves[0].classes)
    ends = np.cumsum([part.counts.sum() for part in parts.values()]).tolist()
    spans = {key: range(start, end) for key, start, end in zip(parts, [0, *ends], ends)}
    if entries is data:
        from torch.utils.data import ConcatDataset

        data = ConcatDataset([_numbered_by(catalog.classes, dataset) for dataset in datasets])
        data.classes = list(catalog.classes)
    return Chosen(data, catalog, None, [], datasets, spans).current()


def _is(data: Any, name: str) -> bool:
    kind = getattr(sys.modules.get("torch.utils.data"), name, None)
    return kind is not None and isinstance(data, kind) and type(data).__getitem__ is kind.__getitem__


def _length(data: Any) -> int:
    return sum(map(_length, data.datasets)) if _is(data, "ConcatDataset") else len(data)


def _is_torch_style(data: Any) -> bool:
    return hasattr(data, "__getitem__") and not isinstance(data, Sequence | Mapping | os.PathLike)


def _leaves(data: Any) -> Iterator[Dataset]:
    if _is(data, "Subset"):
        yield from _leaves(data.dataset)
    elif _is(data, "ConcatDataset"):
        for dataset in data.datasets:
            yield from _leaves(dataset)
    elif is_dataset(data):
        yield data
    else:
        raise OptionError(
            "data must be a folder, a URL, a pattern of tars, an sk.Dataset, or a list, Subset or ConcatDataset "
            f"of those, not {type(data).__name__}. A loader never calls a __getitem__ of yours: move its work to "
            "transform or sample_transform. To load a torch dataset, first turn it into shards with shardkit.write."
        )


def _numbered_by(classes: list[str], data: Any) -> Any:
    """`data`, or a copy of it whose samples have these classes' numbers."""
    if all(leaf.classes == classes for leaf in _leaves(data)):
        return data
    other = copy.copy(data)
    if isinstance(data, Dataset):
        other._hold(Catalog(data._catalog.parts, classes), data._opened_from, data._storage_options)
    elif _is(data, "Subset"):
        other.dataset = _numbered_by(classes, data.dataset)
    else:
        other.datasets = [_numbered_by(classes, dataset) for dataset in data.datasets]
    return other


def _numbers(data: Any, spans: Mapping[tuple[str, str], range]) -> list[Any]:
    """The catalog's numbers for a dataset's samples, as ranges and arrays to be joined."""
    if isinstance(data, Dataset):
        return [spans[part.name, part.fingerprint] for part in data._catalog.parts]
    if _is(data, "ConcatDataset"):
        return [piece for dataset in data.datasets for piece in _numbers(dataset, spans)]
    inner = _joined(_numbers(data.dataset, spans))
    indices = np.asarray(data.indices.cpu() if hasattr(data.indices, "cpu") else data.indices)
    if indices.ndim != 1 or (len(indices) and indices.dtype.kind not in "iu"):
        raise OptionError(
            f"A Subset's indices must be a list of whole numbers, not {indices.dtype} of shape {indices.shape}. "
            "For a mask, pass np.flatnonzero(mask)."
        )
    if len(wrong := indices[(indices < -len(inner)) | (indices >= len(inner))]):
        raise OptionError(f"A Subset has the index {wrong[0]}, and its dataset has {len(inner):,} samples.")
    return [inner[indices.astype(np.int64)]]


def _joined(pieces: list[Any]) -> NDArray[np.int64]:
    return np.concatenate([np.arange(x.start, x.stop) if isinstance(x, range) else x for x in pieces])
