"""The loader by itself: its CPU budget, start-up, epoch boundaries, shuffle quality and scale.

python -m tools.bench.loader PHOTOS
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from torchvision.transforms import v2

import shardkit as sk
from shardkit.draws import permutation
from shardkit.loader.order.batching import Batching, Progress
from shardkit.loader.order.places import InEpochs
from shardkit.loader.order.selection import Selection
from shardkit.loader.order.state import Position
from tools.bench.datasets import find_jpegs, repeat
from tools.bench.workloads import BATCH, WORKLOADS

IMAGES_A_BLOCK = 37  # ImageNet's 110 kB in 4 MiB


def train_loader(shards: Path, batch_size: int = BATCH, **options: Any) -> sk.WebLoader:
    steps = v2.Compose(WORKLOADS["train"].steps(v2))
    options = {"shuffle": "sampler" not in options, "fields": ("image", "label"), **options}
    return sk.WebLoader(shards, batch_size, transform=steps, **options)


def cpu_by_process(loader: Any) -> dict[str, float]:
    """CPU seconds so far of the coordinator, this process, and the workers."""
    crew = loader._prefetcher._maker._crew
    spent = [sum(psutil.Process(pid).cpu_times()[:2]) for pid in (crew.leader.pid, *crew.workers)]
    return {"coordinator": spent[0], "parent": time.process_time(), "workers": sum(spent[1:])}


def timed_epochs(loader: sk.WebLoader, epochs: int) -> tuple[float, dict[str, float]]:
    """Images a second, and CPU microseconds an image, after a warm-up epoch."""
    sum(1 for _ in loader)
    loader._prefetcher.meter.reset()  # so that its report covers the same epochs
    before, start = cpu_by_process(loader), time.perf_counter()
    images = sum(len(labels) for _ in range(epochs) for *_, labels in loader)
    rate = images / (time.perf_counter() - start)
    return rate, {
        name: 1e6 * (spent - before[name]) / images for name, spent in cpu_by_process(loader).items()
    }


def budget(shards: Path) -> None:
    # One worker has a core to itself, so its phases' wall time is their CPU time.
    with train_loader(shards, num_workers=1) as loader:
        _, cpu = timed_epochs(loader, 3)
        phases = loader.report().microseconds
    rows = {
        "order, read": cpu["coordinator"],
        **{name: phases[name] for name in ("checksum", "splice", "decode", "resize")},
    }
    rows |= {"transport": cpu["parent"], "Python": phases["other"]}
    for name, spent in rows.items():
        print(f"  {name:<12}{spent:7.1f} us {spent / sum(rows.values()):7.1%}")
    print(f"  {'all':<12}{sum(rows.values()):7.1f} us; by the processes' own clocks, {sum(cpu.values()):.1f}")


def without_decoding(shards: Path) -> None:
    """Labels alone: every byte is still read, passed to a worker and checked, and nothing is decoded."""
    with sk.WebLoader(shards, 256, shuffle=True, fields=("label",), num_workers=1) as loader:
        rate, cpu = timed_epochs(loader, 10)
    print(
        f"  {rate:,.0f} images a second; an image costs the coordinator {cpu['coordinator']:.1f} us of CPU,"
    )
    print(f"  and the training process {cpu['parent']:.1f} us")


def start_up(shards: Path) -> None:
    def first_batch() -> None:
        with train_loader(shards) as loader:
            start = time.perf_counter()
            next(iter(loader))
            times.append(time.perf_counter() - start)

    times: list[float] = []
    for _ in range(5):
        first_batch()
    print(f"  first batch, with the workers' start: {statistics.median(times):.2f} s")
    for arguments in (["--help"], ["info", str(shards)]):
        command = [sys.executable, "-m", "shardkit", *arguments]
        runs = [
            seconds(lambda c=command: subprocess.run(c, capture_output=True, check=True)) for _ in range(7)
        ]
        print(f"  shardkit {arguments[0]}: {statistics.median(runs):.2f} s")


def boundary(shards: Path) -> None:
    with train_loader(shards) as loader:
        rate, _ = timed_epochs(loader, 1)
        waits: tuple[list[float], list[float]] = ([], [])
        for _ in range(5):
            start = time.perf_counter()
            for step, _ in enumerate(loader):
                waits[step > 0].append(time.perf_counter() - start)
                time.sleep(1.5 * BATCH / rate)
                start = time.perf_counter()
    print(f"  a batch takes {1e3 * BATCH / rate:.1f} ms, and the consumer half as long again")
    print(
        f"  longest wait at a boundary {1e3 * max(waits[0][1:]):.2f} ms, elsewhere {1e3 * max(waits[1][BATCH:]):.2f} ms"
    )


def shuffle_quality(_: Path) -> None:
    samples, classes, size = 1_281_167 // IMAGES_A_BLOCK * IMAGES_A_BLOCK, 1000, 256
    sorted_labels = np.arange(samples) * classes // samples
    stored = sorted_labels[permutation(0, 0, "write", samples)]
    rounds = Selection(np.full(samples // IMAGES_A_BLOCK, IMAGES_A_BLOCK), shuffle=True).rounds(0, 0)
    batches = [batch for batch, _ in rounds.schedule(0, 0, Batching(1, size, 128, True), 0, 0).batches]
    ideal = np.random.default_rng(0).permutation(samples)[: len(batches) * size].reshape(-1, size)
    for title, labels, which in (
        ("a full permutation", sorted_labels, ideal),
        ("shardkit", stored, batches),
        ("shardkit on foreign tars that are sorted by class", sorted_labels, batches),
    ):
        print(f"  {np.mean([len(set(labels[batch])) for batch in which]):5.1f} classes in {size}: {title}")


def planning(_: Path) -> None:
    counts, geometry = (
        np.full(100_000_000 // IMAGES_A_BLOCK, IMAGES_A_BLOCK),
        Batching(1024, 256, 128, False),
    )

    def plan(progress: Progress) -> None:
        place = InEpochs(0, 0, Selection(counts, shuffle=True), Position(0, tuple(progress)), 511, geometry)
        sum(1 for _ in next(place.schedules()).batches)

    for title, progress in (
        ("an epoch", []),
        ("a resume from 768 ranks", [(geometry._replace(ranks=768), 200)]),
    ):
        spent = seconds(lambda p=progress: plan(p))
        tracemalloc.start()
        plan(progress)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"  100 million samples on 1,024 ranks, {title}: {spent:.2f} s and {peak / 1e6:.0f} MB")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    sections = {
        f.__name__: f for f in (budget, without_decoding, start_up, boundary, shuffle_quality, planning)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders of JPEGs")
    parser.add_argument("--only", nargs="+", choices=sections)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sk.write(repeat(find_jpegs(args.photos), 4096, Path(scratch)), shards := Path(scratch, "shards"))
        for name in args.only or sections:
            print(name.replace("_", " "), flush=True)
            sections[name](shards)


if __name__ == "__main__":
    main()
