"""One `for` loop over a loader: it takes an epoch's batches from the prefetcher, and moves the cursor."""

import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch.utils.data import get_worker_info

from shardkit.device.generators import generators_for, restored, seed_all
from shardkit.draws import hashes
from shardkit.errors import OptionError, ShardkitError, warn
from shardkit.loader.makers import CLOSED
from shardkit.loader.order import schedule as order
from shardkit.loader.order.ranks import Rank, may_be_alone
from shardkit.loader.order.schedule import Batching
from shardkit.loader.order.state import Cursor, Identity, Position
from shardkit.loader.prefetch import Prefetcher
from shardkit.processes.waiting import holding

_MANY_PEEKS = 5


class EpochPass:
    """Nothing happens until its first `next`, and nothing waits for its end, since Lightning skips both."""

    def __init__(
        self,
        prefetcher: Prefetcher,
        cursor: Cursor,
        identity: Identity,
        samples: int,
        rank_and_batching: Callable[[], tuple[Rank, Batching]],
    ) -> None:
        self._prefetcher, self._cursor, self._identity = prefetcher, cursor, identity
        self._rank_and_batching = rank_and_batching  # A method of the loader, so it keeps the loader alive.
        self._setup, self._samples = prefetcher.setup, samples
        self.position = Position()
        self._epoch: int | None = None
        self._handed = self._closings = self._advances = 0
        self._lock = threading.RLock()  # Threads that share a pass must not take the same batch.
        self._returned_at: float | None = None

    def __iter__(self) -> "EpochPass":
        return self

    def __next__(self) -> Any:
        with holding(self._lock, self._prefetcher.timeout, "another thread, which shares this pass"):
            return self._next()

    def _next(self) -> Any:
        called_at = perf_counter()
        if self._epoch is None:
            self._begin()
        if self._closings != self._prefetcher.closings and self.position.epoch == self._epoch:
            raise ShardkitError(CLOSED)
        flowing = self._prefetcher.stands_at((self.position, self._rank, self._batching))
        while self.position.epoch == self._epoch:
            here = self.position
            try:
                batch, images = self._step()
            except StopIteration as error:  # The loop would take it for the end of the epoch.
                raise RuntimeError("augment, or a step of transform, raised StopIteration.") from error
            if images or self._keeps_empty:
                self._account(called_at, images, flowing)
                return self._transformed(self._setup.shape(batch), here)
        if self._handed <= 1:  # A pass that reaches its end was no peek.
            self._cursor.move(self.position, self)
            self._handed = 2
        raise StopIteration

    def _begin(self) -> None:
        found, self._batching = self._rank_and_batching()
        self._rank = found.rank
        if may_be_alone(found):
            warn(
                f"srun's variables make this rank 0 of {found.ranks}, with no process group, so it serves only its "
                "share of the data. If it runs alone, pass world_size=1; if not, pass rank and world_size."
            )
        if (worker := get_worker_info()) and worker.num_workers > 1:
            warn(
                f"This WebLoader runs in each of a DataLoader's {worker.num_workers} workers, so every sample comes "
                f"{worker.num_workers} times unless each copy has a rank of its own. It has its own workers: loop "
                "over it, or over its pipeline, with no DataLoader or webdataset.WebLoader around it."
            )
        self._prefetcher.follow_changes()
        self._setup, samples, batching = self._prefetcher.setup, self._samples, self._batching
        self._setup.check_sizes(batching.batch_size)
        if not order.batch_count(samples, batching):
            raise ShardkitError(
                f"{samples:,} samples do not fill one batch of {batching.batch_size} on each of {batching.ranks} "
                "rank(s), so drop_last=True leaves nothing. Lower batch_size, or pass drop_last=False."
            )
        self.position = position = self._cursor.next_start
        self._epoch, self._closings = position.epoch, self._prefetcher.closings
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
        here, share = self.position, (self._rank, self._batching)
        following = here.after_batch(self._samples, self._batching)
        taken = self._prefetcher.take((here, *share), (following, *share))
        self.position, self._handed = following, self._handed + 1
        # The only batch of an epoch finishes it. With several ranks it stays a peek, to keep them in step.
        whole_epoch = self._batching.ranks == 1 and not here.progress and not following.progress
        if self._handed == 1 and not whole_epoch:
            self._peek()
        else:
            if self._handed > 1 and self._advances != self._cursor.advances:
                warn(
                    "Two passes over one loader are running at once. They may give the same batches, and each "
                    "undoes the other's reading ahead. Make a second loader, with another seed."
                )
            self._cursor.move(following, self)
        self._advances = self._cursor.advances
        return taken

    def _peek(self) -> None:
        self._cursor.peek(self)
        spec = self._setup.spec
        varies = self._identity.shuffle or spec.user_steps or any(step.draws for step in spec.steps)
        if self._cursor.peeks == _MANY_PEEKS and varies:
            warn(
                "next(iter(loader)) uses up nothing, so it gives the same batch each time. For new ones, keep "
                "batches = iter(loader), and call next(batches)."
            )

    def _transformed(self, batch: Any, position: Position) -> Any:
        """`batch_transform`, seeded by the batch's place, so that it resumes exactly too."""
        if (batch_transform := self._setup.config.batch_transform) is None:
            return batch
        purpose = f"batch {self._rank}/{self._batching.ranks}"
        steps = [done for _, done in position.progress]
        (seed,) = hashes(self._identity.seed, position.epoch, f"{purpose} {steps}", [0]).tolist()
        generators = generators_for(self._setup.stage.device)
        with restored(generators):
            seed_all(seed, generators)
            try:
                batch = batch_transform(batch)
            except StopIteration as error:  # The loop would take it for the end of the epoch.
                raise RuntimeError("batch_transform raised StopIteration.") from error
        if batch is None:
            raise OptionError("batch_transform returned None. It must return the batch.")
        return batch

    def _account(self, called_at: float, images: int, flowing: bool) -> None:
        """`flowing` says that the stream was already running, so the wait was no start-up."""
        meter, now = self._prefetcher.meter, perf_counter()
        meter.add({"served": 0}, images)
        if flowing:
            meter.add({"waited": now - called_at}, images)
        if self._returned_at is not None:
            meter.add({"model": called_at - self._returned_at}, images)
        self._returned_at = now
