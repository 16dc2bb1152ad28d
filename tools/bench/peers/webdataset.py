"""webdataset, with simplejpeg for a decoder and torchvision v2 on tensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import torch
import webdataset
from torch.utils.data import default_collate
from torchvision.transforms import v2

from tools.bench.peers import Epoch
from tools.bench.peers.batches import OwnTransform
from tools.bench.recipes import RECIPES
from tools.bench.workloads import BATCH, Job


def write(job: Job) -> None:
    files = job.labelled_files()
    shards = min(6 * job.workers, len(files))  # Each worker count that is tried gets equal shares.
    for shard in range(shards):
        with webdataset.TarWriter(f"{job.data}/{shard:04d}.tar") as tar:
            for file, label in files[shard::shards]:
                tar.write({"__key__": file.stem, "jpg": file.read_bytes(), "cls": label})


def load(job: Job) -> Epoch:
    transform = v2.Compose(job.work.steps(v2))
    return _epoch(
        job, lambda pixels: transform(torch.from_numpy(pixels).permute(2, 0, 1)), job.work.shuffle, BATCH
    )


def recipe(job: Job) -> Epoch:
    return _epoch(job, OwnTransform(job), True, RECIPES[job.workload].batch, collation_fn=default_collate)


def _epoch(
    job: Job, transform: Callable[[np.ndarray], Any], shuffle: bool, batch: int, **batching: Any
) -> Epoch:
    def decode(sample: dict[str, Any]) -> tuple[Any, int]:
        return transform(simplejpeg.decode_jpeg(sample["jpg"])), int(sample["cls"])

    urls = job.data if isinstance(job.data, list) else sorted(map(str, Path(job.data).iterdir()))
    dataset = webdataset.WebDataset(urls, shardshuffle=shuffle and len(urls), empty_check=False)
    if shuffle:
        dataset = dataset.shuffle(1000)
    loader = webdataset.WebLoader(
        dataset.map(decode).batched(batch, **batching),
        batch_size=None,
        num_workers=job.workers,
        persistent_workers=True,
    )
    return lambda: loader
