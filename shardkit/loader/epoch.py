"""One `for` loop over a loader: it takes an epoch's batches from the prefetcher, and moves the cursor."""

import threading
from time import perf_counter
from typing import Any

from shardkit.device.generators import generators_for, restored, seed_all
from shardkit.draws import hashes
from shardkit.errors import OptionError, ShardkitError, warn
from shardkit.loader.accelerate import EpochEnd
from shardkit.loader.makers import CLOSED, CoordinatorLostError
from shardkit.loader.order.places import Due
from shardkit.loader.order.state import Position
from shardkit.loader.ordering import Ordering
from shardkit.loader.prefetch import Prefetcher
from shardkit.processes.waiting import StallError, holding

_MANY_PEEKS = 5


class EpochPass:
    """Nothing happens until its first `next`, and nothing waits for its end, since Lightning skips both."""

    def __init__(self, loader: object, ordering: Ordering, prefetcher: Prefetcher) -> None:
        self._loader = loader  # Its end would close the prefetcher.
        self._ordering, self._cursor, self._prefetcher = ordering, ordering.cursor, prefetcher
        self.position = Position()
        self._epoch: int | None = None
        self._failed: Due | None = None
        self._handed = self._closings = self._advances = 0
        self._lock = threading.RLock()  # Threads that share a pass must not take the same batch.
        self._returned_at: float | None = None

    def __iter__(self) -> "EpochPass":
        return self

    def __len__(self) -> int:
        return self._ordering.batches()

    def __next__(self) -> Any:
        with holding(self._lock, self._prefetcher.timeout, "another thread, which shares this pass"):
            return self._next()

    def _next(self) -> Any:
        called_at = perf_counter()
        if self._epoch is None:
            self._begin()
        if self._closings != self._prefetcher.closings and self.position.epoch == self._epoch:
            raise ShardkitError(CLOSED)
        if self._failed is not None:
            self._advance(self._failed)
        while self.position.epoch == self._epoch:
            due = None
            try:
                if (due := self._course.due(self.position)) is None:
                    self.position, self._handed = Position(self.position.epoch + 1), 0
                    break
                batch, images = self._taken(due, called_at)
            except BaseException as error:
                if self._handed:  # A saved state must count the batches before this one.
                    self._cursor.move(self.position, self)
                    self._advances = self._cursor.advances
                if isinstance(error, Exception) and not isinstance(error, StallError | CoordinatorLostError):
                    self._failed = due
                raise
            self._advance(due)
            if images or self._course.keeps_empty:
                return batch
        self._end.withdraw()
        if self._handed <= 1:  # A pass that reaches its end was no peek.
            self._cursor.move(self.position, self)
            self._handed = 2
        raise StopIteration

    def _begin(self) -> None:
        prefetcher = self._prefetcher
        self.position, self._course = self._ordering.begin(prefetcher.depth)
        prefetcher.follow_changes()
        self._setup, sampler = prefetcher.setup, self._ordering.sampler
        self._setup.check_sizes(1 if sampler else self._course.batching.batch_size)
        self._epoch, self._closings, self._end = self.position.epoch, prefetcher.closings, EpochEnd(self)

    def _taken(self, due: Due, called_at: float) -> tuple[Any, int]:
        flowing = self._prefetcher.stands_at(due.place)
        try:
            batch, images = self._prefetcher.take(due)
        except StopIteration as error:  # The loop would take it for the end of the epoch.
            raise RuntimeError("augment, or a step of transform, raised StopIteration.") from error
        if not (images or self._course.keeps_empty):
            return None, 0
        batch = self._setup.shape(batch)
        self._account(called_at, images, flowing)
        return self._transformed(batch), images

    def _advance(self, due: Due) -> None:
        is_whole_epoch = not self.position.progress and not due.following.progress
        self.position, self._handed, self._failed = due.following, self._handed + 1, None
        if self._handed == 1 and not is_whole_epoch:
            self._peek()
        else:
            if self._handed > 1 and self._advances != self._cursor.advances:
                warn(
                    "Two passes over one loader are running at once. They may give the same batches, and each "
                    "undoes the other's reading ahead. Make a second loader, with another seed."
                )
            self._cursor.move(self.position, self)
        self._advances = self._cursor.advances
        if self.position.epoch != self._epoch:
            self._end.end_of_dataloader = True
            self._prefetcher.end_epoch()

    def _peek(self) -> None:
        alone, spec = self._course.batching.ranks == 1, self._setup.spec
        self._cursor.peek(self, alone=alone)
        varies = self._ordering.selection.shuffles or spec.user_steps or any(x.draws for x in spec.steps)
        if self._cursor.peeks == _MANY_PEEKS and varies and not alone:
            warn(
                "On several ranks next(iter(loader)) uses up nothing, so it gives the same batch each time. For new "
                "ones, call set_epoch first, or keep batches = iter(loader) and call next(batches)."
            )

    def _transformed(self, batch: Any) -> Any:
        """`batch_transform`, seeded by the batch's place, so that it resumes exactly too."""
        if (batch_transform := self._setup.config.batch_transform) is None:
            return batch
        course, steps = self._course, [done for _, done in self.position.progress]
        purpose = f"batch {course.rank}/{course.batching.ranks} {steps}"
        (seed,) = hashes(course.seed, self.position.epoch, purpose, [0]).tolist()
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
