"""`shardkit.WebLoader`, which serves a dataset as a stream of batches, epoch after epoch."""

import dataclasses
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import cloudpickle
import torch

from shardkit.errors import OptionError, warn
from shardkit.loader.advice import advice
from shardkit.loader.config import LoaderConfig, Setup
from shardkit.loader.epoch import EpochPass
from shardkit.loader.order import schedule as order
from shardkit.loader.order.ranks import find_rank
from shardkit.loader.order.schedule import Batching
from shardkit.loader.order.state import Cursor, Identity, from_state, to_state
from shardkit.loader.prefetch import Prefetcher
from shardkit.loader.report import Report
from shardkit.options import whole_number
from shardkit.shards.catalog import open_catalog
from shardkit.shards.locate import Data
from shardkit.storage.urls import without_secrets

_CONFIGURED = {field.name for field in dataclasses.fields(LoaderConfig)}


class WebLoader:
    """Batches from shards on disk or in an object store. Each `for` over it is one epoch.

    Args:
        data: A folder, a URL, a brace pattern or glob of tars, or a list of those.
        batch_size: The samples in a batch, on each rank.
        shuffle: Whether each epoch has a new random order.
        seed: Decides the order, and every random draw of the transform.
        drop_last: Whether to leave out a last batch that is not full.
        transform: What you would give `ImageFolder`.
        sample_transform: A function from a sample's dict to a dict. It runs in a worker, after `transform`.
        augment: An `Augment`, or any function of a batch of images. It runs on the device.
        fields: The names to yield, as a tuple. By default a batch is a dict of all fields.
        device: Where batches arrive. By default the CPU.
        memory_format: `torch.channels_last` or `torch.contiguous_format`, for the images.
        mode: "RGB", "L" for grey, or "I;16" for uint16 grey.
        decode: "cpu", or "device" to decode JPEGs on the GPU, which changes pixels slightly.
        draft: Whether to decode large JPEGs at a smaller scale, which changes pixels slightly.
        num_workers: The processes that decode; by default one a usable core. 0 works in the calling thread.
        window: The blocks of 4 MiB that a shuffle mixes at a time.
        rank, world_size: This process's share. By default from the process group or the launcher.
        on_error: "raise", or "skip" to leave damaged samples out.
        timeout: The seconds without a batch, start-up included, that make an error.
        storage_options: Credentials and endpoints for object stores.
        cache, cache_size: A local folder that keeps the blocks that were read, and its limit, such as "200GB".
    """

    batch_sampler = None  # Lightning reads this from anything that has a sampler.

    def __init__(
        self,
        data: Data,
        batch_size: int = 1,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        transform: Any = None,
        sample_transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        augment: Callable[[Any], Any] | None = None,
        fields: Sequence[str] | None = None,
        device: str | torch.device | None = None,
        memory_format: torch.memory_format = torch.channels_last,
        mode: str = "RGB",
        decode: str = "cpu",
        draft: bool = False,
        num_workers: int | None = None,
        window: int = 128,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
        timeout: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        self._arguments = {
            name: value for name, value in locals().items() if name not in ("self", "__class__")
        }
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._window = whole_number("window", window, 1) * bool(shuffle)
        self._drop_last = bool(drop_last)
        self._rank = None if rank is None else whole_number("rank", rank, 0)
        self._world_size = None if world_size is None else whole_number("world_size", world_size, 1)
        workers = None if num_workers is None else whole_number("num_workers", num_workers, 0)
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise OptionError(f"timeout must be a number of seconds, not {timeout!r}.")
        catalog = open_catalog(
            data, storage_options=storage_options, cache=cache, cache_size=cache_size, skip=on_error == "skip"
        )
        self._identity = Identity(catalog.fingerprint, whole_number("seed", seed), bool(shuffle))
        given: dict[str, Any] = {name: self._arguments[name] for name in _CONFIGURED & self._arguments.keys()}
        given["seed"] = self._identity.seed
        self._catalog = catalog
        self._setup = Setup(catalog, LoaderConfig(**given))
        self._prefetcher = Prefetcher(self._setup, workers, timeout or None)
        self._prefetcher.close_with(self)
        self._cursor = Cursor()
        if rank is not None and world_size is not None:
            self._rank_and_batching()

    @property
    def classes(self) -> list[str]:
        """The class names, which `label` and `labels` index."""
        return list(self._catalog.classes)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        cursor = self._cursor
        return (cursor.next_start if cursor.pass_was_abandoned else cursor.current).epoch

    @property
    def sampler(self) -> SimpleNamespace:
        """For Lightning and for loops that call `loader.sampler.set_epoch`, which is all that it has."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def __len__(self) -> int:
        """The batches that this rank makes in a whole epoch."""
        rank, batching = self._rank_and_batching()
        batches = order.batch_count(self._catalog.samples, batching)
        return min(batches, len(order.deal(self._catalog.samples, rank, batching.ranks)))

    def __iter__(self) -> Iterator[Any]:
        """The batches of one epoch: dicts, or tuples in the order of `fields`."""
        return EpochPass(self._prefetcher, self._cursor, self._identity, self._rank_and_batching)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this `epoch`. A position in it that was just loaded is kept."""
        epoch, here = whole_number("epoch", epoch, 0), self._cursor.current
        if len(here.progress) > 1 and epoch > here.epoch and self._cursor.was_advanced:
            warn(
                f"Epoch {here.epoch} was resumed with another batch size or number of ranks, and left with "
                f"{order.samples_left(self._catalog.samples, here.progress):,} samples unserved. Lightning does "
                "that, since it counts on from its saved batch number: change them at the end of an epoch."
            )
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out: plain JSON, the same on all ranks."""
        return to_state(self._cursor.current, self._identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved `state`, with any number of ranks and any batch size."""
        self._cursor.move(from_state(state, self._identity, self._catalog.samples))

    def report(self) -> Report:
        """How long the loop has waited for batches, and for which stage."""
        return self._prefetcher.meter.report(advice(self._setup))

    def close(self) -> None:
        """End the workers and free the memory. Batches stay valid, and another pass starts them again."""
        self._prefetcher.closings += 1
        self._prefetcher.close()

    def __enter__(self) -> "WebLoader":
        """The loader itself. The end of the `with` block closes it."""
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        head = (
            f"WebLoader({self._catalog.name}: {self._catalog.samples:,} samples, batch_size={self._batch_size}, "
            f"shuffle={self._identity.shuffle}, num_workers={self._prefetcher.workers})"
        )
        return "\n  ".join([head, *self._setup.describe()])

    def __reduce__(self) -> tuple[Any, ...]:
        """For launchers that send the loader to each rank. The copy finds its own credentials."""
        arguments = {
            **self._arguments,
            "storage_options": without_secrets(self._arguments["storage_options"]),
        }
        return _restore, (cloudpickle.dumps(arguments), to_state(self._cursor.next_start, self._identity))

    def _rank_and_batching(self) -> tuple[int, Batching]:
        rank, ranks = find_rank(self._rank, self._world_size)
        batching = Batching(ranks, self._batch_size, self._window, self._drop_last)
        samples = self._catalog.samples
        if self._identity.shuffle and not order.fills_every_batch(samples, batching):
            raise OptionError(
                f"{samples:,} samples cannot give each of {ranks} ranks the same number of batches of "
                f"{self._batch_size}, so training would hang. Pass drop_last=True, a larger batch or fewer ranks."
            )
        return rank, batching


def _restore(arguments: bytes, state: Mapping[str, Any]) -> WebLoader:
    loader = WebLoader(**pickle.loads(arguments))
    loader.load_state_dict(state)
    return loader
