"""A contender's own process. For each line of input, a number of seconds, it runs whole epochs for
at least that long and answers with a line of JSON.
"""

import importlib
import json
import os
import shutil
import sys
import time
from typing import Any

from tools.bench.workloads import Job


class Runner:
    def __init__(self, job: Job) -> None:
        self.job = job
        os.environ["NUMBA_NUM_THREADS"] = str(max(job.workers, 1))  # Or FFCV refuses more workers than cores.
        self.task = getattr(importlib.import_module(f"tools.bench.peers.{job.peer}"), job.task)
        if job.task != "write":  # A training script has paid for this import before any clock starts.
            importlib.import_module("torchvision.transforms.v2")
        self.batches: Any = None
        self.first_batch: float | None = None

    def epoch(self) -> None:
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
        if count != self.job.samples:
            raise RuntimeError(f"an epoch gave {count} of {self.job.samples} images")


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Some peers print.
    runner = Runner(Job(**json.loads(sys.argv[1])))
    print("{}", file=answers)
    for line in sys.stdin:
        deadline, epochs = time.perf_counter() + float(line), 0
        while not epochs or time.perf_counter() < deadline:
            runner.epoch()
            epochs += 1
        print(json.dumps({"epochs": epochs, "first_batch": runner.first_batch}), file=answers)


if __name__ == "__main__":
    main()
