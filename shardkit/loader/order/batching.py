"""How an epoch's samples are shared between ranks and counted into batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Batching(NamedTuple):
    """Everything besides the seed and the epoch that decides which samples a batch holds."""

    ranks: int
    batch_size: int
    window: int  # in blocks; 0 keeps the stored order
    drop_last: bool


Progress = Sequence[tuple[Batching, int]]  # the batches that each rank handed out, batching by batching


def deal(samples: int, rank: int, ranks: int) -> range:
    return range(samples * rank // ranks, samples * (rank + 1) // ranks)


def batch_count(samples: int, batching: Batching) -> int:
    step = batching.ranks * batching.batch_size
    return samples // step if batching.drop_last else -(-samples // step)


def fills_every_batch(samples: int, batching: Batching) -> bool:
    """Whether even the rank with the fewest samples has one for each batch."""
    return samples // batching.ranks >= batch_count(samples, batching)


def served(own: int, batches: int, batch_size: int, done: int) -> int:
    """How many of a rank's `own` samples its first `done` of `batches` hold."""
    if done == batches - 1 > 0 and own == done * batch_size:
        return own - batch_size // 2  # The last batch would be empty, so it takes half of the one before.
    return min(own, done * batch_size)


def unserved_span(samples: int, batching: Batching, rank: int, done: int) -> range:
    """The positions that a rank has yet to serve after `done` batches."""
    share = deal(samples, rank, batching.ranks)
    return share[served(len(share), batch_count(samples, batching), batching.batch_size, done) :]


def batch_sizes(samples: int, batching: Batching, rank: int, done: int) -> Iterator[int]:
    """Of a rank's batches from `done` on."""
    own, batches = len(deal(samples, rank, batching.ranks)), batch_count(samples, batching)
    for batch in range(done, batches):
        before, after = (served(own, batches, batching.batch_size, at) for at in (batch, batch + 1))
        yield after - before


def samples_left(samples: int, progress: Progress) -> int:
    for batching, done in progress:
        batches = batch_count(samples, batching)
        fewer, with_more = divmod(samples, batching.ranks)
        samples -= with_more * served(fewer + 1, batches, batching.batch_size, done)
        samples -= (batching.ranks - with_more) * served(fewer, batches, batching.batch_size, done)
    return samples
