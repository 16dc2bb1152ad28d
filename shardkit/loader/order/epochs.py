"""The schedules that a coordinator works through, from the place where a stream starts."""

import itertools
from collections.abc import Iterator

from shardkit.loader.order import schedule as order
from shardkit.loader.order.schedule import Batching, Runs, Schedule
from shardkit.loader.order.selection import Selection
from shardkit.loader.order.state import Identity, Position


def endless(
    selection: Selection, identity: Identity, place: tuple[Position, int, Batching]
) -> Iterator[Schedule]:
    """The rest of one rank's epoch, and then every later one."""
    start, rank, batching = place
    earlier, done = start.under(batching)
    for epoch in itertools.count(start.epoch):
        runs = selection.runs(identity.seed, epoch, identity.shuffle)
        reach, runs = selection.reach(runs), order.unserved(runs, identity.seed, epoch, earlier)
        schedule = order.schedule(runs, identity.seed, epoch, batching, rank, done)
        del runs  # The other ranks' shares can be large.
        yield schedule._replace(reach=reach)
        earlier, done = (), 0


def once(runs: Runs, batch_size: int, done: int) -> Iterator[Schedule]:
    """These runs in their own order, less the first batches."""
    yield order.schedule(runs, 0, 0, Batching(1, batch_size, 0, False), 0, done)
