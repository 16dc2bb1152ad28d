"""What a loader costs the training process, and how soon its first batch comes. It needs no GPU.

python -m tools.bench.training_process PHOTOS
"""

import argparse
import itertools
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import shardkit as sk
from tools.bench.datasets import find_jpegs, repeat
from tools.bench.transforms import jitter
from tools.bench.workloads import RAW_SIDE

BATCH = 100
# Python takes this long to queue a step of ResNet-18, and an H100 that long to run it.
QUEUE_SECONDS, STEP_SECONDS = 0.014, 0.021
ROUNDS, STEPS = 5, 200


def queue_step(calls: int) -> None:
    """Small Python calls, as a model's layers make. Another thread that wants the GIL slows them."""
    for number in range(calls):
        _layer(number)


def _layer(number: int) -> int:
    return number + 1


def calls_in(seconds: float) -> int:
    timings = []
    for _ in range(15):
        start = time.perf_counter()
        queue_step(100_000)
        timings.append(time.perf_counter() - start)
    return int(100_000 * seconds / statistics.median(timings))


def steps_a_second(batches: Iterator[Any], calls: int, *, from_batch: bool) -> float:
    """A step lasts from the call for its batch, or with `from_batch` from that batch's arrival."""
    begun = time.perf_counter()
    for _ in range(STEPS):
        start = time.perf_counter()
        next(batches)
        start = time.perf_counter() if from_batch else start
        queue_step(calls)
        time.sleep(max(start + STEP_SECONDS - time.perf_counter(), 0))
    return STEPS / (time.perf_counter() - begun)


def endless(loader: Any) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def feeding(raw: Path, workers: int) -> None:
    calls, steps = calls_in(QUEUE_SECONDS), [v2.RandomCrop(224), v2.RandomHorizontalFlip()]
    options = {"shuffle": True, "fields": ("image", "label"), "transform": steps, "num_workers": workers}
    threads = threading.active_count()
    with sk.WebLoader(raw, BATCH, drop_last=True, **options) as loader:
        batches = endless(loader)
        steps_a_second(batches, calls, from_batch=False)
        for from_batch, title in (
            (False, "overlap the wait for a batch"),
            (True, "start when a batch has come"),
        ):
            shares = [
                steps_a_second(batches, calls, from_batch=from_batch)
                / steps_a_second(itertools.repeat(None), calls, from_batch=from_batch)
                for _ in range(ROUNDS)
            ]
            print(f"A loop whose 21 ms {title} keeps {statistics.median(shares):.1%} of its own rate.")
        start = time.process_time()
        for _ in range(STEPS):
            next(batches)
            time.sleep(STEP_SECONDS)
        spent = (time.process_time() - start) / STEPS
        print(f"A batch of {BATCH} costs the training process {1e3 * spent:.2f} ms of CPU.")
        print(f"The loader has {threading.active_count() - threads} threads there.")


def first_batch_seconds(make: Callable[[], Any]) -> float:
    start = time.perf_counter()
    batches = iter(make())
    next(batches)
    return time.perf_counter() - start


def starting(photos: Path, shards: Path) -> None:
    makers = {
        "shardkit": lambda: sk.WebLoader(shards, 32, shuffle=True, transform=jitter(), num_workers=2),
        "DataLoader": lambda: DataLoader(ImageFolder(photos, jitter()), 32, shuffle=True, num_workers=2),
    }
    rounds = [{name: first_batch_seconds(make) for name, make in makers.items()} for _ in range(ROUNDS)]
    for name in makers:
        print(f"{name}'s first batch of `jitter` takes {statistics.median(r[name] for r in rounds):.2f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.training_process", description=__doc__)
    parser.add_argument("photos", type=Path, metavar="PHOTOS", help="class folders of JPEGs")
    parser.add_argument("--workers", type=int, default=1, help="that feed the loop (default: %(default)s)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        photos = repeat(find_jpegs(arguments.photos), 2000, Path(scratch))
        shards, raw = Path(scratch, "shards"), Path(scratch, "raw")
        sk.write(photos, shards)
        sk.write(photos, raw, resize=(RAW_SIDE, RAW_SIDE), encoding="raw")
        feeding(raw, arguments.workers)
        starting(photos, shards)


if __name__ == "__main__":
    main()
