"""Runs a loader flat out, then tries each remedy on a sample of its data."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from tqdm import tqdm

from shardkit.cores import usable_cores
from shardkit.errors import ShardkitError
from shardkit.images.decode import NPY_MAGIC, decode
from shardkit.loader.geometry import Flip, RandomResizedCrop, Resize
from shardkit.loader.plan import flatten
from shardkit.loader.report import Report
from shardkit.loader.steps import name_of
from shardkit.loader.webloader import WebLoader
from shardkit.shards.catalog import Catalog, read_block
from shardkit.shards.places import Data
from shardkit.writer.write import write

_SAMPLE_IMAGES = 256
_SAMPLE_BYTES = 64 << 20
_WORTH_IT = 1.1  # A smaller gain is within the noise of so short a run.


def diagnose(data: Data, seconds: float, **options: Any) -> dict[str, Any]:
    loader = _loader(data, options)
    workers = loader._runner.workers
    rate, report = _measure(loader, seconds)
    advice = []
    with tempfile.TemporaryDirectory(prefix="shardkit-bench-") as scratch:
        images, stored_bytes = _sample(loader._catalog)
        sizes = {}

        def rate_of(storing: dict[str, Any], loading: dict[str, Any]) -> tuple[float, float]:
            """The sample's rate from local disk, and its size beside the stored samples'."""
            dest = Path(scratch, "-".join(map(str, ["sample", *storing.values()])))
            if dest not in sizes:
                write(({"image": image} for image in images), dest, **storing)
                sizes[dest] = sum(tar.stat().st_size for tar in dest.glob("*.tar")) / stored_bytes
            return _measure(_loader(dest, {**options, **loading}), seconds)[0], sizes[dest]

        local, _ = rate_of({}, {})
        if report.bottleneck == "storage":
            advice.append(("cache=DIR, or a faster disk, for every epoch after the first", local / rate))
        for change, storing, loading in tqdm(list(_remedies(loader, options)), disable=None, leave=False):
            try:
                changed, size = rate_of(storing, loading)
            except ShardkitError:  # The transform does not work with this remedy.
                continue
            # The sample lies on a local disk, so the real storage may still set the pace.
            speed = changed if report.bottleneck == "storage" else rate * changed / local
            advice.append((change, min(speed, report.rates["storage"] / (size if storing else 1)) / rate))
    advice.sort(key=lambda pair: -pair[1])
    return {
        "images_per_second": rate,
        "workers": workers,
        "bottleneck": report.bottleneck,
        "rates": report.rates,
        "microseconds": report.microseconds,
        "advice": [{"change": change, "gain": gain} for change, gain in advice if gain >= _WORTH_IT],
    }


def _remedies(
    loader: WebLoader, options: dict[str, Any]
) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Each as its description, `write`'s options and the loader's."""
    plan = loader._setup.plan
    if loader._runner.workers < usable_cores():
        yield f"num_workers={usable_cores()}", {}, {"num_workers": usable_cores()}
    if plan.blocker:
        first, crop = plan.blocker
        steps = [*flatten(options["transform"])]
        moved = next(i for i, step in enumerate(steps) if type(step) is type(crop))
        steps.insert(0, steps.pop(moved))
        yield f"move {name_of(crop)} before {name_of(first)}", {}, {"transform": steps}
    sized = [step for step in plan.decoder if not isinstance(step, Flip)]
    if sized and isinstance(sized[0], Resize | RandomResizedCrop) and sized[0].size:
        # A plain crop is of pixels at their stored scale, which a smaller image would change.
        side = max(sized[0].size) * 8 // 7 if isinstance(sized[0], RandomResizedCrop) else max(sized[0].size)
        yield "draft=True (pixels change slightly)", {}, {"draft": True}
        yield f"shardkit write --resize {side} (small crops get softer)", {"resize": side}, {}
        yield (
            f"shardkit write --resize {side} --encoding raw (more disk)",
            {"resize": side, "encoding": "raw"},
            {},
        )
    else:
        yield "shardkit write --encoding raw (more disk)", {"encoding": "raw"}, {}


def _loader(data: Data, options: dict[str, Any]) -> WebLoader:
    return WebLoader(data, shuffle=True, fields=("image",), world_size=1, **options)


def _measure(loader: WebLoader, seconds: float) -> tuple[float, Report]:
    """Images a second, once every worker is up and what they made meanwhile is used."""
    with loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        round_size = 2 * loader._runner.workers + 4
        for _ in itertools.islice(batches, round_size):
            pass
        start, before = perf_counter(), loader.report().images
        for count, _ in enumerate(batches, 1):
            if count >= round_size and perf_counter() - start >= seconds:
                break
        elapsed, report = perf_counter() - start, loader.report()
    return (report.images - before) / elapsed, report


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
