"""A contender's own process. For each line of input, a number of seconds, it runs for at least
that long and answers with a line of JSON.
"""

import importlib
import itertools
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from typing import Any

from tools.bench.recipes import RECIPES
from tools.bench.workloads import Job

_LEAST_TURNS = 4  # batches from each worker in a lap, so that those under way at its ends count for little


class Runner:
    def __init__(self, job: Job) -> None:
        self.job = job
        os.environ["NUMBA_NUM_THREADS"] = str(max(job.workers, 1))  # Or FFCV refuses more workers than cores.
        self.task = getattr(importlib.import_module(f"tools.bench.peers.{job.peer}"), job.task)
        if job.task != "write":  # A training script has paid for this import before any clock starts.
            importlib.import_module("torchvision.transforms.v2")
        self.batches: Any = None
        self.first_batch: float | None = None
        self._stream = self._recipe_batches()

    def lap(self, seconds: float) -> float:
        """Runs for at least that long, and returns the number of epochs: whole ones, but for a recipe."""
        deadline, done = time.perf_counter() + seconds, 0
        if self.job.task != "recipe":
            while not done or time.perf_counter() < deadline:
                self._epoch()
                done += 1
            return done
        for turn in itertools.count(1):
            done += sum(next(self._stream) for _ in range(max(self.job.workers, 1)))
            if turn >= _LEAST_TURNS and time.perf_counter() >= deadline:
                break
        return done / self.job.samples

    def _recipe_batches(self) -> Iterator[int]:
        """The size of each batch, epoch after epoch."""
        start, recipe = time.perf_counter(), RECIPES[self.job.workload]
        epoch = self.task(self.job)
        while True:
            count = 0
            for images, targets in epoch():
                size = recipe.check(images, targets)
                if not self.first_batch:
                    self.first_batch = time.perf_counter() - start
                    recipe.check_scale(images)
                count += size
                yield size
            self._check_count(count)

    def _epoch(self) -> None:
        if self.job.task == "load":
            return self._load()
        if self.job.task == "write":
            shutil.rmtree(self.job.data, ignore_errors=True)
            os.makedirs(self.job.data)
        self.task(self.job)

    def _load(self) -> None:
        start, count, side = time.perf_counter(), 0, self.job.work.side
        self.batches = self.batches or self.task(self.job)
        for images, targets in self.batches():
            self.first_batch = self.first_batch or time.perf_counter() - start
            if tuple(images.shape) != (len(targets), 3, side, side):
                raise RuntimeError(f"a batch has shape {tuple(images.shape)} and {len(targets)} targets")
            count += len(images)
        self._check_count(count)

    def _check_count(self, count: int) -> None:
        if count != self.job.samples:
            raise RuntimeError(f"an epoch gave {count} of {self.job.samples} images")


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Some peers print.
    runner = Runner(Job(**json.loads(sys.argv[1])))
    print("{}", file=answers)
    for line in sys.stdin:
        epochs = runner.lap(float(line))
        print(json.dumps({"epochs": epochs, "first_batch": runner.first_batch}), file=answers)


if __name__ == "__main__":
    main()
