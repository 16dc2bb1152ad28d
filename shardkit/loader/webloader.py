"""WebLoader: a dataset as a stream of batches, epoch after epoch."""

import itertools
import os
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import cloudpickle
import torch

from shardkit.errors import OptionError, ShardkitError, warn
from shardkit.loader.advice import advice
from shardkit.loader.config import Setup
from shardkit.loader.order import schedule as order
from shardkit.loader.order.ranks import find_rank
from shardkit.loader.order.schedule import Batching, Ints, Schedule
from shardkit.loader.order.state import Identity, Position, from_state, to_state
from shardkit.loader.prefetch import CLOSED
from shardkit.loader.report import Report
from shardkit.loader.runner import Runner
from shardkit.options import whole_number
from shardkit.shards.catalog import open_catalog
from shardkit.shards.locate import Data
from shardkit.storage.urls import without_secrets


class WebLoader:
    """Batches from shards on disk or in an object store. Each `for` over it is one epoch.

    A batch is a dict, or a tuple in the order of `fields`. docs/api.md describes every option.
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
        self._catalog = open_catalog(
            data, storage_options=storage_options, cache=cache, cache_size=cache_size
        )
        self._identity = Identity(self._catalog.fingerprint, whole_number("seed", seed), bool(shuffle))
        self._setup = Setup(
            self._catalog,
            seed=self._identity.seed,
            transform=transform,
            sample_transform=sample_transform,
            augment=augment,
            fields=fields,
            device=device,
            memory_format=memory_format,
            mode=mode,
            decode=decode,
            draft=draft,
            on_error=on_error,
        )
        self._runner = Runner(self._setup, workers, timeout or None)
        weakref.finalize(self, self._runner.close)
        self._closings = 0
        self._position = Position()
        self._mover: weakref.ref[_Pass] | None = None  # the pass that brought the position there, if one did
        self._peeker: weakref.ref[_Pass] | None = None  # a pass that has handed out just one batch
        if rank is not None and world_size is not None:
            self._rank_and_batching()

    @property
    def classes(self) -> list[str]:
        return list(self._catalog.classes)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        left = self._mover is not None and self._mover() is None and self._peeking() is None
        return (self._next_start() if left else self._current()).epoch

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
        return _Pass(self)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A position in it that was just loaded is kept."""
        epoch = whole_number("epoch", epoch, 0)
        here = self._current()
        if len(here.progress) > 1 and epoch > here.epoch and (self._mover or self._peeking()):
            warn(
                f"Epoch {here.epoch} was resumed with another batch size or number of ranks, and left with "
                f"{order.samples_left(self._catalog.samples, here.progress):,} samples unserved. Lightning does "
                "that, since it counts on from its saved batch number: change them at the end of an epoch."
            )
        loaded = self._mover is None and self._position.epoch == epoch
        self._move(self._position if loaded else Position(epoch), None)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out: plain JSON, the same on all ranks."""
        return to_state(self._current(), self._identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, with any number of ranks and any batch size."""
        self._move(from_state(state, self._identity, self._catalog.samples), None)

    def report(self) -> Report:
        """How long the loop has waited for batches, and for which stage."""
        return self._runner.meter.report(advice(self._setup))

    def close(self) -> None:
        """End the workers and free the memory. Batches stay valid, and another pass starts them again."""
        self._closings += 1
        self._runner.close()

    def __enter__(self) -> "WebLoader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        head = (
            f"WebLoader({self._catalog.name}: {self._catalog.samples:,} samples, batch_size={self._batch_size}, "
            f"shuffle={self._identity.shuffle}, num_workers={self._runner.workers})"
        )
        return "\n  ".join([head, *self._setup.describe()])

    def __reduce__(self) -> tuple[Any, ...]:
        """For launchers that send the loader to each rank. The copy finds its own credentials."""
        arguments = {
            **self._arguments,
            "storage_options": without_secrets(self._arguments["storage_options"]),
        }
        return _restore, (cloudpickle.dumps(arguments), to_state(self._next_start(), self._identity))

    def _rank_and_batching(self) -> tuple[int, Batching]:
        rank, ranks = find_rank(self._rank, self._world_size)
        batching, samples = (
            Batching(ranks, self._batch_size, self._window, self._drop_last),
            self._catalog.samples,
        )
        if self._identity.shuffle and not order.fills_every_batch(samples, batching):
            raise OptionError(
                f"{samples:,} samples cannot give each of {ranks} ranks the same number of batches of "
                f"{self._batch_size}, so training would hang. Pass drop_last=True, a larger batch or fewer ranks."
            )
        return rank, batching

    def _peeking(self) -> "_Pass | None":
        return self._peeker() if self._peeker else None

    def _current(self) -> Position:
        peeker = self._peeking()
        return self._position if peeker is None else peeker.position

    def _next_start(self) -> Position:
        """A pass that was left part-way has used up its epoch."""
        left_open = self._mover is not None and self._position.progress
        return Position(self._position.epoch + 1) if left_open else self._position

    def _move(self, position: Position, mover: "_Pass | None") -> None:
        self._position, self._peeker = position, None
        self._mover = None if mover is None else weakref.ref(mover)


class _Pass:
    """One `for` loop. Nothing happens until its first `next`, and nothing waits for its end."""

    def __init__(self, loader: WebLoader) -> None:
        self._loader = loader
        self.position = Position()
        self._epoch: int | None = None
        self._handed = self._closings = 0
        self._returned_at: float | None = None

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        loader, called_at = self._loader, perf_counter()
        if self._epoch is None:
            self._begin()
        if self._closings != loader._closings and self.position.epoch == self._epoch:
            raise ShardkitError(CLOSED)
        flowing = loader._runner.stands_at((self.position, self._rank, self._batching))
        while self.position.epoch == self._epoch:
            batch, images = self._step()
            if images or self._keeps_empty:
                self._account(called_at, images, flowing)
                return loader._setup.shape(batch)
        if self._handed <= 1:
            loader._move(self.position, self)
            self._handed = 2
        raise StopIteration

    def _begin(self) -> None:
        loader, samples = self._loader, self._loader._catalog.samples
        self._rank, self._batching = _, batching = loader._rank_and_batching()
        loader._setup.check_sizes(batching.batch_size)
        if not order.batch_count(samples, batching):
            raise ShardkitError(
                f"{samples:,} samples do not fill one batch of {batching.batch_size} on each of {batching.ranks} "
                "rank(s), so drop_last=True leaves nothing. Lower batch_size, or pass drop_last=False."
            )
        self.position = position = loader._next_start()
        self._epoch, self._closings = position.epoch, loader._closings
        # Ranks that train must take the same number of steps, so there a batch with no samples still counts.
        self._keeps_empty = batching.ranks > 1 and order.fills_every_batch(samples, batching)
        if batching.ranks > 1 and not self._keeps_empty:
            warn(
                f"{samples:,} samples give {batching.ranks} ranks unequal batch counts: sync only after the loop."
            )
        elif not order.fills_every_batch(order.samples_left(samples, position.under(batching)[0]), batching):
            warn(
                f"The rest of this epoch does not divide over {batching.ranks} ranks: some end on an empty batch."
            )
        if not position.batches_left(samples, batching):
            self.position = Position(position.epoch + 1)

    def _step(self) -> tuple[dict[str, Any], int]:
        loader, here, seat = self._loader, self.position, (self._rank, self._batching)
        counts, identity = loader._catalog.counts, loader._identity
        following = here.after_batch(loader._catalog.samples, self._batching)
        taken = loader._runner.take(
            (here, *seat), (following, *seat), lambda: _schedules(counts, identity, here, *seat)
        )
        self.position, self._handed = following, self._handed + 1
        # An epoch of one batch is peeked and finished at once. Alone, it is finished; ranks must stay in step.
        whole_epoch = seat[1].ranks == 1 and not here.progress and not following.progress
        if self._handed == 1 and not whole_epoch:
            loader._peeker = weakref.ref(self)
        else:
            loader._move(following, self)
        return taken

    def _account(self, called_at: float, images: int, flowing: bool) -> None:
        meter, now = self._loader._runner.meter, perf_counter()
        meter.add({"served": 0}, images)
        if flowing:
            meter.add({"waited": now - called_at}, images)
        if self._returned_at is not None:
            meter.add({"model": called_at - self._returned_at}, images)
        self._returned_at = now


def _schedules(
    counts: Ints, identity: Identity, start: Position, rank: int, batching: Batching
) -> Iterator[Schedule]:
    earlier, done = start.under(batching)
    for epoch in itertools.count(start.epoch):
        runs = order.undealt(counts, identity.seed, epoch, identity.shuffle, earlier)
        yield order.schedule(runs, identity.seed, epoch, batching, rank, done)
        earlier, done = (), 0


def _restore(arguments: bytes, state: Mapping[str, Any]) -> WebLoader:
    loader = WebLoader(**pickle.loads(arguments))
    loader.load_state_dict(state)
    return loader
