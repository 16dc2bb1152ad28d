"""Many reads at once, in order, with a progress bar where a person is waiting."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shardkit.storage import cancel

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(work: Callable[[T], R], items: Sequence[T], threads: int, title: str = "") -> Iterator[R]:
    """Like `map`. An error or Ctrl-C cancels the reads under way."""
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # tqdm's monitor thread would outlive the work.

    stop, waiting = threading.Event(), iter(items)

    def run(item: T) -> R:
        with cancel.scope(stop):
            return work(item)

    pool = ThreadPoolExecutor(threads, "shardkit-read")
    try:
        with Bar(desc=title, total=len(items), delay=1, leave=False, disable=None if title else True) as bar:
            futures = deque(pool.submit(run, item) for item in itertools.islice(waiting, 2 * threads))
            while futures:
                result = futures.popleft().result()
                futures.extend(pool.submit(run, item) for item in itertools.islice(waiting, 1))
                bar.update()
                yield result
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
