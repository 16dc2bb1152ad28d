"""Runs a loader flat out, then tries each remedy on a sample of its data."""

import math
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from tqdm import tqdm

from shardkit.errors import ShardkitError
from shardkit.images.codecs import NPY_MAGIC, decode
from shardkit.loader.advice import REPACK
from shardkit.loader.report import Report
from shardkit.loader.trial import Trial
from shardkit.shards.catalog import Catalog, read_block
from shardkit.shards.locate import Data
from shardkit.storage.parallel import in_parallel
from shardkit.storage.scratch import scratch_folder
from shardkit.writer.write import write

_SAMPLE_IMAGES = 256
_SAMPLE_BYTES = 64 << 20
_WORTH_IT = 1.1  # A smaller gain is within the noise of so short a run.


def diagnose(data: Data, seconds: float, **options: Any) -> tuple[dict[str, Any], list[str]]:
    """The findings, and where each step runs."""
    loader = Trial(data, **options)
    rate, report = loader.measure(seconds, warm_up=seconds)  # Shared memory is slow when first used.
    if report.bottleneck != "storage":
        report.rates["storage"] = max(report.rates.get("storage", 0), _storage_rate(loader.catalog, seconds))
    with scratch_folder("shardkit-bench-") as scratch:
        gains = sorted(_gains(loader, options, seconds, rate, report, scratch), key=lambda pair: -pair[1])
    findings = {
        "images_per_second": rate,
        "workers": loader.workers,
        "bottleneck": report.bottleneck,
        "rates": report.rates,
        "microseconds": report.microseconds,
        "slowest_step": report.slowest_step,
        "looks": report.looks,
        "on_gpu": report.on_gpu,
        "off_gpu": report.off_gpu,
        "advice": [{"change": change, "gain": gain} for change, gain in gains if gain >= _WORTH_IT],
    }
    return findings, loader.steps


def _gains(
    loader: Trial, options: dict[str, Any], seconds: float, rate: float, report: Report, scratch: Path
) -> Iterator[tuple[str, float]]:
    images, stored_bytes = _sample(loader.catalog)
    # Left to itself, `write` would store arrays as PNG.
    as_stored = {"encoding": "raw"} if any(isinstance(image, np.ndarray) for image in images) else {}

    def sample(storing: dict[str, Any]) -> Path:
        storing = {**as_stored, **storing}
        if not (dest := scratch / "-".join(map(str, ["sample", *storing.values()]))).exists():
            write(({"image": image} for image in images), dest, **storing)
        return dest

    plain = Trial(sample({}), **options)
    local = plain.measure(seconds)[0]
    foreign, slow_storage = loader.is_foreign, report.bottleneck == "storage"
    if slow_storage:
        workers = 1 / sum(1 / report.rates.get(stage, math.inf) for stage in ("decode", "transform"))
        # So short a run is still filling the shuffle window, and serves fewer images than it reads.
        rate = max(rate, min(report.rates["storage"], workers))
        # The sample has seek indexes, which a cache of other people's tars would not.
        cached = min(local, workers) if foreign else local
        yield "cache=DIR, or a faster disk, for every epoch after the first", cached / rate
    elif foreign and plain.catalog.parts[0].images.indexed:
        yield REPACK, local / rate
    for change, storing, loading in tqdm(list(plain.remedies()), disable=None, leave=False):
        try:
            changed = Trial(dest := sample(storing), **options | loading).measure(seconds)[0]
        except ShardkitError:  # The transform does not work with this remedy.
            continue
        # The sample lies on a local disk, so the real storage may still set the pace.
        size = sum(tar.stat().st_size for tar in dest.glob("*.tar")) / stored_bytes if storing else 1
        speed = changed if slow_storage or (foreign and storing) else rate * changed / local
        yield change, min(speed, report.rates["storage"] / size) / rate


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
