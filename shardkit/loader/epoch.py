"""One `for` loop over a loader: it takes an epoch's batches from the prefetcher, and moves the cursor."""

import itertools
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from shardkit.errors import ShardkitError, warn
from shardkit.loader.order import schedule as order
from shardkit.loader.order.schedule import Batching, Ints, Schedule
from shardkit.loader.order.state import Cursor, Identity, Position
from shardkit.loader.prefetch import CLOSED, Prefetcher


class EpochPass:
    """Nothing happens until its first `next`, and nothing waits for its end, since Lightning skips both."""

    def __init__(
        self,
        prefetcher: Prefetcher,
        cursor: Cursor,
        identity: Identity,
        rank_and_batching: Callable[[], tuple[int, Batching]],
    ) -> None:
        self._prefetcher, self._cursor, self._identity = prefetcher, cursor, identity
        self._rank_and_batching = rank_and_batching  # A method of the loader, so it keeps the loader alive.
        self._setup, self._samples = prefetcher.setup, prefetcher.setup.catalog.samples
        self.position = Position()
        self._epoch: int | None = None
        self._handed = self._closings = 0
        self._returned_at: float | None = None

    def __iter__(self) -> "EpochPass":
        return self

    def __next__(self) -> Any:
        called_at = perf_counter()
        if self._epoch is None:
            self._begin()
        if self._closings != self._prefetcher.closings and self.position.epoch == self._epoch:
            raise ShardkitError(CLOSED)
        flowing = self._prefetcher.stands_at((self.position, self._rank, self._batching))
        while self.position.epoch == self._epoch:
            try:
                batch, images = self._step()
            except StopIteration as error:  # The loop would take it for the end of the epoch.
                raise RuntimeError("augment, or a step of transform, raised StopIteration.") from error
            if images or self._keeps_empty:
                self._account(called_at, images, flowing)
                return self._setup.shape(batch)
        if self._handed <= 1:  # A pass that reaches its end was no peek.
            self._cursor.move(self.position, self)
            self._handed = 2
        raise StopIteration

    def _begin(self) -> None:
        self._rank, self._batching = self._rank_and_batching()
        samples, batching = self._samples, self._batching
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
        counts, identity = self._setup.catalog.counts, self._identity
        following = here.after_batch(self._samples, self._batching)
        taken = self._prefetcher.take(
            (here, *share), (following, *share), lambda: _schedules(counts, identity, here, *share)
        )
        self.position, self._handed = following, self._handed + 1
        # The only batch of an epoch finishes it. With several ranks it stays a peek, to keep them in step.
        whole_epoch = self._batching.ranks == 1 and not here.progress and not following.progress
        if self._handed == 1 and not whole_epoch:
            self._cursor.peek(self)
        else:
            self._cursor.move(following, self)
        return taken

    def _account(self, called_at: float, images: int, flowing: bool) -> None:
        """`flowing` says that the stream was already running, so the wait was no start-up."""
        meter, now = self._prefetcher.meter, perf_counter()
        meter.add({"served": 0}, images)
        if flowing:
            meter.add({"waited": now - called_at}, images)
        if self._returned_at is not None:
            meter.add({"model": called_at - self._returned_at}, images)
        self._returned_at = now


def _schedules(
    counts: Ints, identity: Identity, start: Position, rank: int, batching: Batching
) -> Iterator[Schedule]:
    """The rest of this epoch, and then every later one."""
    earlier, done = start.under(batching)
    for epoch in itertools.count(start.epoch):
        runs = order.undealt(counts, identity.seed, epoch, identity.shuffle, earlier)
        yield order.schedule(runs, identity.seed, epoch, batching, rank, done)
        earlier, done = (), 0
