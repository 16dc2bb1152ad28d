"""litdata's optimised chunks, holding the JPEGs as they are, with torchvision v2 on tensors."""

from pathlib import Path
from typing import Any

import litdata
from litdata.streaming import downloader
from torchvision.transforms import v2

from tools.bench.peers import Epoch
from tools.bench.peers.batches import OwnTransform
from tools.bench.recipes import RECIPES
from tools.bench.workloads import BATCH, Job


def _sample(item: tuple[str, int]) -> dict[str, Any]:
    return {"image": litdata.Jpeg(bytes=Path(item[0]).read_bytes()), "label": item[1]}


def write(job: Job) -> None:
    items = [(str(file), label) for file, label in job.labelled_files()]
    litdata.optimize(_sample, items, job.data, chunk_bytes="64MB", num_workers=job.workers)


def load(job: Job) -> Epoch:
    remote = job.data.startswith("s3://")
    if remote:  # The loopback server speaks plain http, for which litdata has no option.
        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    transform = v2.Compose(job.work.steps(v2))
    dataset = litdata.StreamingDataset(
        job.data,
        shuffle=job.work.shuffle,
        drop_last=False,
        transform=lambda sample: (transform(sample["image"]), sample["label"]),
        **job.options,
    )
    loader = litdata.StreamingDataLoader(
        dataset, batch_size=BATCH, num_workers=job.workers, persistent_workers=not remote
    )

    def epoch() -> Any:
        if remote:  # Or every epoch but the first would be local.
            for chunk in Path(job.options["cache_dir"]).rglob("*.bin"):
                chunk.unlink()
        return loader

    return epoch


def recipe(job: Job) -> Epoch:
    own = OwnTransform(job)
    dataset = litdata.StreamingDataset(
        job.data,
        shuffle=True,
        drop_last=False,
        transform=lambda sample: (own(sample["image"].permute(1, 2, 0).numpy()), sample["label"]),
    )
    loader = litdata.StreamingDataLoader(
        dataset, batch_size=RECIPES[job.workload].batch, num_workers=job.workers, persistent_workers=True
    )
    return lambda: loader
