"""shardkit, through its public interface. torch is imported late because `write` does without it."""

from collections.abc import Iterator
from typing import Any

import shardkit as sk
from tools.bench.datasets import SmallCrops
from tools.bench.peers import Epoch
from tools.bench.recipes import RECIPES
from tools.bench.workloads import BATCH, RAW_SIDE, Job


def write(job: Job) -> None:
    if job.workload == "cifar":
        sk.write(SmallCrops(job.source), job.data, workers=job.workers, encoding="raw")
        return
    raw = {"resize": (RAW_SIDE, RAW_SIDE), "encoding": "raw"} if job.raw else {}
    sk.write(job.source, job.data, workers=job.workers, **raw, **job.options)


def load(job: Job) -> Epoch:
    from torchvision.transforms import v2

    loader = sk.WebLoader(
        job.data,
        BATCH,
        shuffle=job.work.shuffle,
        transform=v2.Compose(job.work.steps(v2)),
        num_workers=job.workers,
        **{"fields": ("image", "label"), **job.options},
    )
    return lambda: loader


def recipe(job: Job) -> Epoch:
    from tools.bench.transforms import TRANSFORMS

    work = RECIPES[job.workload]
    keys = work.target_keys if work.data == "coco" else ("label",)
    loader = sk.WebLoader(
        job.data,
        work.batch,
        shuffle=True,
        fields=("image", *keys),
        transform=TRANSFORMS[job.workload](),
        num_workers=job.workers,
    )

    def with_targets() -> Iterator[Any]:
        for images, *columns in loader:
            yield images, [dict(zip(keys, values)) for values in zip(*columns)]

    return with_targets if work.data == "coco" else lambda: loader


def stats(job: Job) -> None:
    from torchvision.transforms import v2

    result = sk.compute_stats(job.data, transform=v2.Resize((224, 224)))
    if result.count != job.samples:
        raise RuntimeError(f"the statistics cover {result.count} of {job.samples} images")


def fold(job: Job) -> None:
    """The accumulator alone, on as many batches as `stats` gives it."""
    import torch

    torch.set_num_threads(1)
    batch = torch.empty((BATCH, 224, 224, 3), dtype=torch.uint8).random_().permute(0, 3, 1, 2)
    result = sk.Stats()
    for _ in range(job.samples // BATCH):
        result.update(batch)
