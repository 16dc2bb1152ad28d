"""Runs a step over a job's samples on threads or on the user's executor, in order."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from tqdm import tqdm

from shardkit.cores import usable_cores
from shardkit.errors import OptionError
from shardkit.executors import as_executor, ordered_map, parallelism
from shardkit.writer.job import Job, Split
from shardkit.writer.prepare import Item
from shardkit.writer.recipe import whole

Result = TypeVar("Result")


@dataclass(frozen=True)
class Crew:
    executor: Executor | None
    width: int
    remote: bool

    def run(
        self, step: Callable[[list[Item]], list[Result]], job: Job, split: Split, label: str, start: int = 0
    ) -> Generator[Result, None, None]:
        # A task on another process costs milliseconds to send, and one on a thread microseconds.
        count, size = (64, 4 << 20) if self.remote else (16, 1 << 20)
        count = max(1, min(count, (len(split) - start) // (4 * self.width)))
        tasks = job.tasks(split, start, count=count, size=size, ship=self.remote)
        title = f"{label} {split.name}".strip()
        with (
            tqdm(
                total=len(split), initial=start, desc=title, unit=" images", leave=False, disable=None
            ) as bar,
            contextlib.closing(ordered_map(self.executor, step, tasks, ahead=2 * self.width + 2)) as done,
        ):
            for results in done:
                yield from results
                bar.update(len(results))


@contextlib.contextmanager
def hire(workers: int | None, executor: Any) -> Iterator[Crew]:
    if executor is not None:
        if workers is not None:
            raise OptionError("Give workers or an executor, not both: an executor has workers of its own.")
        yield Crew(as_executor(executor), parallelism(executor), remote=True)
    elif (count := usable_cores() if workers is None else whole("workers", workers, least=0)) == 0:
        yield Crew(None, 1, remote=False)
    else:
        # Reading, indexing, decoding, resizing and encoding all release the GIL.
        with ThreadPoolExecutor(count, "shardkit-write") as threads:
            yield Crew(threads, count, remote=False)
