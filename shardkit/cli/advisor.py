"""Runs a loader flat out, then tries each remedy on a sample of its data."""

import itertools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from tqdm import tqdm

from shardkit.cores import usable_cores
from shardkit.errors import ShardkitError
from shardkit.images.codecs import NPY_MAGIC, decode
from shardkit.loader.advice import REPACK, Remedy, is_foreign, remedies
from shardkit.loader.report import Report
from shardkit.loader.webloader import WebLoader
from shardkit.shards.catalog import Catalog, read_block
from shardkit.shards.locate import Data
from shardkit.storage.parallel import in_parallel
from shardkit.transforms.classic import name_of
from shardkit.transforms.split import flatten
from shardkit.writer.write import write

_SAMPLE_IMAGES = 256
_SAMPLE_BYTES = 64 << 20
_WORTH_IT = 1.1  # A smaller gain is within the noise of so short a run.


def diagnose(data: Data, seconds: float, **options: Any) -> tuple[dict[str, Any], list[str]]:
    """The findings, and where each step runs."""
    loader = _loader(data, options)
    rate, report = _measure(loader, seconds, warm_up=seconds)  # The window's memory is slow when first used.
    if report.bottleneck != "storage":
        report.rates["storage"] = max(report.rates.get("storage", 0), _storage_rate(loader._catalog, seconds))
    with tempfile.TemporaryDirectory(prefix="shardkit-bench-") as scratch:
        gains = sorted(
            _gains(loader, options, seconds, rate, report, Path(scratch)), key=lambda pair: -pair[1]
        )
    findings = {
        "images_per_second": rate,
        "workers": loader._runner.workers,
        "bottleneck": report.bottleneck,
        "rates": report.rates,
        "microseconds": report.microseconds,
        "advice": [{"change": change, "gain": gain} for change, gain in gains if gain >= _WORTH_IT],
    }
    return findings, loader._setup.describe()


def _gains(
    loader: WebLoader, options: dict[str, Any], seconds: float, rate: float, report: Report, scratch: Path
) -> Iterator[tuple[str, float]]:
    images, stored_bytes = _sample(loader._catalog)
    # Left to itself, `write` would store arrays as PNG.
    as_stored = {"encoding": "raw"} if any(isinstance(image, np.ndarray) for image in images) else {}

    def sample(storing: dict[str, Any]) -> Path:
        storing = {**as_stored, **storing}
        if not (dest := scratch / "-".join(map(str, ["sample", *storing.values()]))).exists():
            write(({"image": image} for image in images), dest, **storing)
        return dest

    plain = _loader(sample({}), options)
    local = _measure(plain, seconds)[0]
    foreign, slow_storage = is_foreign(loader._setup), report.bottleneck == "storage"
    if slow_storage:
        workers = 1 / sum(1 / report.rates.get(stage, math.inf) for stage in ("decode", "transform"))
        # So short a run is still filling the shuffle window, and serves fewer images than it reads.
        rate = max(rate, min(report.rates["storage"], workers))
        # The sample has seek indexes, which a cache of other people's tars would not.
        cached = min(local, workers) if foreign else local
        yield "cache=DIR, or a faster disk, for every epoch after the first", cached / rate
    elif foreign and plain._catalog.parts[0].images.indexed:
        yield REPACK, local / rate
    for change, storing, loading in tqdm(list(_remedies(plain, options)), disable=None, leave=False):
        try:
            changed = _measure(_loader(dest := sample(storing), {**options, **loading}), seconds)[0]
        except ShardkitError:  # The transform does not work with this remedy.
            continue
        # The sample lies on a local disk, so the real storage may still set the pace.
        size = sum(tar.stat().st_size for tar in dest.glob("*.tar")) / stored_bytes if storing else 1
        speed = changed if slow_storage or (foreign and storing) else rate * changed / local
        yield change, min(speed, report.rates["storage"] / size) / rate


def _remedies(loader: WebLoader, options: dict[str, Any]) -> Iterator[Remedy]:
    plan = loader._setup.plan
    if loader._runner.workers < usable_cores():
        yield Remedy(f"num_workers={usable_cores()}", {}, {"num_workers": usable_cores()})
    if plan.blocker and plan.may_unblock:
        first, crop = plan.blocker
        steps = flatten(options["transform"])
        moved = next(i for i, step in enumerate(steps) if type(step) is type(crop))
        steps.insert(0, steps.pop(moved))
        yield Remedy(f"move {name_of(crop)} before {name_of(first)}", {}, {"transform": steps})
    yield from remedies(loader._setup)


def _loader(data: Data, options: dict[str, Any]) -> WebLoader:
    return WebLoader(data, shuffle=True, fields=("image",), world_size=1, **options)


def _measure(loader: WebLoader, seconds: float, warm_up: float = 0) -> tuple[float, Report]:
    """Images a second, once every worker is up and what they made meanwhile is used."""
    with loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for duration in (warm_up, seconds):
            loader._runner.meter.reset()
            start = perf_counter()
            for count, _ in enumerate(batches, 1):
                if count >= 2 * loader._runner.workers + 4 and perf_counter() - start >= duration:
                    break
        elapsed, report = perf_counter() - start, loader.report()
    return report.images / elapsed, report


def _storage_rate(catalog: Catalog, seconds: float) -> float:
    """With nothing else to do, since reads that share the cores with workers look slower than they are."""

    def read(block: int) -> int:
        part, inner = catalog.part_of(block)
        return len(read_block(catalog.parts[part], inner))

    blocks = np.random.default_rng(1).permutation(len(catalog.counts)).tolist()
    images, start = 0, perf_counter()
    for count in in_parallel(read, blocks, sum(part.concurrency for part in catalog.parts)):
        images += count
        if perf_counter() - start >= seconds:
            break
    return images / (perf_counter() - start)


def _sample(catalog: Catalog) -> tuple[list[Any], int]:
    """Some of the stored images, and the bytes that their samples take."""
    images: list[Any] = []
    size = 0
    for block in np.random.default_rng(0).permutation(len(catalog.counts)).tolist():
        number, inner = catalog.part_of(block)
        part = catalog.parts[number]
        for data, _ in read_block(part, inner):
            image = part.layout.parse(data, ()).image
            images.append(decode(image, None) if image[:6] == NPY_MAGIC else bytes(image))
            size += len(data)
            if len(images) == _SAMPLE_IMAGES or size > _SAMPLE_BYTES:
                return images, size
    return images, size
