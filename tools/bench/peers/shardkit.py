"""shardkit, through its public interface. torch is imported late because `write` does without it."""

import shardkit as sk
from tools.bench.peers import Epoch
from tools.bench.workloads import BATCH, RAW_SIDE, Job


def write(job: Job) -> None:
    raw = {"resize": (RAW_SIDE, RAW_SIDE), "encoding": "raw"} if job.work.raw else {}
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
