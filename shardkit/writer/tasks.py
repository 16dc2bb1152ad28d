"""Runs a step over a job's samples on threads or on the user's executor, in order."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from tqdm import tqdm

from shardkit.cores import usable_cores
from shardkit.errors import OptionError
from shardkit.executors import as_executor, ordered_map, parallelism
from shardkit.options import whole_number
from shardkit.shards.format.record import packed_length
from shardkit.writer.job import Split, WriteJob
from shardkit.writer.prepare import Item, Prepared

Result = TypeVar("Result")


@dataclass
class _TaskSizer:
    """Groups samples into tasks of at most `count`, and of about `size` bytes both in and out.

    A small file can be a huge image, so tasks hold one sample until results show how much they grow.
    """

    count: int
    size: int
    prepared_size: float = math.inf  # the mean bytes of a sample in the latest results

    def cut(self, items: Iterator[Item]) -> Iterator[list[Item]]:
        task, held = [], 0.0
        for item in items:
            task.append(item)
            held += max(item.length or 0, self.prepared_size)
            if len(task) >= self.count or held >= self.size:
                yield task
                task, held = [], 0
        if task:
            yield task

    def learn(self, results: list[Any]) -> None:
        total = sum(packed_length(result.members) for result in results if isinstance(result, Prepared))
        self.prepared_size = total / len(results)


@dataclass(frozen=True)
class TaskRunner:
    executor: Executor | None  # None runs tasks in this thread
    parallelism: int  # tasks that run at once
    remote: bool  # whether tasks may run in other processes

    def run(
        self,
        step: Callable[[list[Item]], list[Result]],
        job: WriteJob,
        split: Split,
        label: str,
        start: int = 0,
    ) -> Generator[Result, None, None]:
        """`step`'s result for each of the split's samples from `start` on, under a progress bar."""
        # A task on another process costs milliseconds to send, and one on a thread microseconds.
        count, size = (64, 4 << 20) if self.remote else (16, 1 << 20)
        sizer = _TaskSizer(min(count, (len(split) - start) // (4 * self.parallelism)), size)
        tasks = sizer.cut(job.items(split, start, ship=self.remote))
        title = f"{label} {split.name}".strip()
        with (
            tqdm(
                total=len(split), initial=start, desc=title, unit=" images", leave=False, disable=None
            ) as bar,
            contextlib.closing(
                ordered_map(self.executor, step, tasks, ahead=2 * self.parallelism + 2)
            ) as done,
        ):
            for results in done:
                sizer.learn(results)
                yield from results
                bar.update(len(results))


@contextlib.contextmanager
def open_runner(workers: int | None, executor: Any) -> Iterator[TaskRunner]:
    if executor is not None:
        if workers is not None:
            raise OptionError("Give workers or an executor, not both: an executor has workers of its own.")
        yield TaskRunner(as_executor(executor), parallelism(executor), remote=True)
    elif (count := usable_cores() if workers is None else whole_number("workers", workers, 0)) == 0:
        yield TaskRunner(None, 1, remote=False)
    else:
        # Reading, indexing, decoding, resizing and encoding all release the GIL.
        with ThreadPoolExecutor(count, "shardkit-write") as threads:
            yield TaskRunner(threads, count, remote=False)
