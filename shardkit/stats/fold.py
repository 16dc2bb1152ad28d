"""compute_stats: the accumulator folded over a dataset, on one machine or many."""

import contextlib
import functools
import itertools
import math
import os
import pickle
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cloudpickle
import torch
from torchvision.transforms import v2

from shardkit.errors import OptionError, ShardkitError
from shardkit.executors import as_executor, ordered_map, parallelism
from shardkit.loader.config import LoaderConfig, Setup
from shardkit.loader.order.batching import deal
from shardkit.loader.order.places import Due, InRuns
from shardkit.loader.order.ranks import group_rank
from shardkit.loader.order.runs import Ints
from shardkit.loader.order.selection import Selection
from shardkit.loader.prefetch import Prefetcher
from shardkit.options import whole_number
from shardkit.shards.catalog import Catalog
from shardkit.shards.dataset import absolute, to_pickle
from shardkit.shards.locate import Data, NoShardsError
from shardkit.shards.subsets import open_data
from shardkit.stats.accumulator import Stats
from shardkit.stats.image_folder import ImageFolderPart, ImageFolders
from shardkit.storage.urls import without_secrets
from shardkit.transforms.known import flatten, scales

_BATCH = 64
_FEW_PIXELS = 1 << 19  # an image; batches of larger ones are shorter, to bound memory


def compute_stats(
    data: Data | Any,
    *,
    transform: Any = None,
    device: str | torch.device | None = None,
    limit: int | None = None,
    executor: Any = None,
    num_workers: int | None = None,
    mode: str = "RGB",
    draft: bool = False,
    on_error: str = "raise",
    distributed: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Stats:
    """Per-channel statistics of shards or of a folder of images, at stored size or after `transform`.

    Args:
        data: What `WebLoader` takes, or a plain folder of images.
        transform: Steps to apply first, such as a resize.
        device: Where the pixels are summed. By default the CPU.
        limit: Read only this many samples, chosen at random.
        executor: A Dask client or a `concurrent.futures` executor to spread the work over.
        num_workers, mode, draft, on_error, storage_options: As for `WebLoader`.
        distributed: In a process group, every rank must call this: each folds a part, and all get the whole
            result. Pass False to have one rank do it alone.
    """
    options = {"transform": transform, "device": device, "mode": mode, "draft": draft, "on_error": on_error}
    job = StatsJob(data, limit, storage_options, options)
    return job.run(executor=executor, num_workers=num_workers, distributed=distributed)


class StatsJob:
    """One fold. Its samples form the same groups whoever folds them, so float results agree to the bit too."""

    def __init__(
        self,
        data: Data,
        limit: int | None,
        storage_options: Mapping[str, Any] | None,
        options: dict[str, Any],
    ) -> None:
        self._arguments = (absolute(data), limit, storage_options, options)
        self.catalog, samples = _open(data, storage_options, skip=options["on_error"] == "skip")
        self.samples = self.catalog.samples if samples is None else len(samples)
        if limit is not None:
            self.samples = min(whole_number("limit", limit, 1), self.samples)
        # A limit draws single samples, since neighbours may be alike. Shuffled blocks keep several disks busy.
        selection = Selection(self.catalog.counts, samples, size=self.samples, shuffle=True)
        self._runs = selection.rounds(0, 0).runs(0)  # An epoch that is no longer than its data is one round.
        options = {**options, "transform": _unscaled(options["transform"])}
        self._setup = setup = Setup(self.catalog, LoaderConfig(fields=("image",), for_stats=True, **options))
        fitting = max(_BATCH * _FEW_PIXELS // math.prod(setup.spec.empty_size), 1)
        self._batch = _BATCH if setup.gives_sums else min(fitting, _BATCH)
        self._batches = -(-self.samples // self._batch)
        self._groups = min(self._batches, max(32, self._batches // 64))

    def run(
        self,
        *,
        executor: Any,
        num_workers: int | None,
        distributed: bool,
        advance: Callable[[int], object] = lambda images: None,
    ) -> Stats:
        rank, ranks = (group_rank() if distributed else None) or (0, 1)
        groups, total = deal(self._groups, rank, ranks), Stats()
        if executor is None:
            workers = None if num_workers is None else whole_number("num_workers", num_workers, 0)
            total = sum(self.fold(groups, workers, advance), total)
        else:
            fold_group: Callable[[int], Stats] = self.fold_group
            if not isinstance(executor, ThreadPoolExecutor):  # Other processes find their own credentials.
                data, limit, storage_options, options = self._arguments
                arguments = (to_pickle(data), limit, without_secrets(storage_options), options)
                job = cloudpickle.dumps((uuid.uuid4(), self.catalog.fingerprint, arguments))
                fold_group = functools.partial(_fold_group, job)
            for part in ordered_map(
                as_executor(executor), fold_group, groups, ahead=2 * parallelism(executor)
            ):
                total += part
                advance(part.count)
        return total.all_reduce() if ranks > 1 else total

    def fold_group(self, group: int) -> Stats:
        (stats,) = self.fold(range(group, group + 1), 0, lambda images: None)
        return stats

    def fold(self, groups: range, workers: int | None, advance: Callable[[int], object]) -> Iterator[Stats]:
        marks = [self._batches * group // self._groups for group in range(groups.start, groups.stop + 1)]
        span = range(marks[0] * self._batch, min(marks[-1] * self._batch, self.samples))
        runs = next(self._runs.pieces([span]))
        places = (InRuns(0, runs, self._batch, done) for done in range(marks[-1] - marks[0] + 1))
        full_scale = 65535 if self._setup.spec.mode == "I;16" else 255
        with contextlib.closing(Prefetcher(self._setup, workers)) as prefetcher:
            batches = (prefetcher.take(Due(*pair)) for pair in itertools.pairwise(places))
            for first, stop in itertools.pairwise(marks):
                stats = Stats()
                for batch, images in itertools.islice(batches, stop - first):
                    if self._setup.gives_sums:
                        stats._add_sums(batch["image"].numpy(), full_scale)
                    elif images:
                        stats.update(batch["image"])
                    advance(images)
                yield stats


def _fold_group(job: bytes, group: int) -> Stats:
    return _opened(job).fold_group(group)


@functools.lru_cache(maxsize=1)
def _opened(pickled: bytes) -> StatsJob:
    _, fingerprint, arguments = pickle.loads(pickled)
    job = StatsJob(*arguments)
    if job.catalog.fingerprint != fingerprint:
        raise ShardkitError(
            f"A worker finds other data at {job.catalog.name}. Give a place that all can read."
        )
    return job


def _open(
    data: Data, storage_options: Mapping[str, Any] | None, *, skip: bool
) -> tuple[Catalog, Ints | None]:
    """The catalog, and the samples of it that a subset takes."""
    try:
        chosen = open_data(data, storage_options=storage_options, skip=skip)
        return chosen.catalog, chosen.samples
    except NoShardsError:
        places = [data] if isinstance(data, str | os.PathLike) else data
        if not all(isinstance(x, str | os.PathLike) and os.path.isdir(os.path.expanduser(x)) for x in places):
            raise
    parts = [ImageFolderPart(place) for place in places]
    if empty := [part.name for part in parts if not len(part.counts)]:
        raise OptionError(f"{empty[0]} is empty of images and of shards. Give a folder of either.")
    return ImageFolders(parts), None


def _unscaled(transform: Any) -> list[Any]:
    """Without a closing ToTensor: Stats scales integers to 0..1 itself, and sums them exactly."""
    steps = flatten(transform)
    last: Any = steps[-1] if steps else None
    to_floats = type(last) is v2.ToDtype and last.scale and last.dtype in (torch.float32, torch.float64)
    return steps[:-1] if to_floats or scales(last) else steps
