"""Runs reads on threads and gives their results in order, with an optional progress bar."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shardkit.executors import ordered_map
from shardkit.storage import cancel

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(work: Callable[[T], R], items: Sequence[T], threads: int, title: str = "") -> Iterator[R]:
    """Like `map`. An error or Ctrl-C cancels the reads under way."""
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # tqdm's monitor thread would outlive the work.

    stop = threading.Event()

    def run(item: T) -> R:
        with cancel.scope(stop):
            return work(item)

    pool = ThreadPoolExecutor(threads, "shardkit-read")
    try:
        with Bar(desc=title, total=len(items), delay=1, leave=False, disable=None if title else True) as bar:
            for result in ordered_map(pool, run, items, ahead=2 * threads + 1):
                bar.update()
                yield result
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
