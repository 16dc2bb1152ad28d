"""webdataset, with simplejpeg for a decoder and torchvision v2 on tensors."""

from pathlib import Path
from typing import Any

import simplejpeg
import torch
import webdataset
from torchvision.transforms import v2

from tools.bench.peers import Epoch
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

    def decode(sample: dict[str, Any]) -> tuple[torch.Tensor, int]:
        image = torch.from_numpy(simplejpeg.decode_jpeg(sample["jpg"])).permute(2, 0, 1)
        return transform(image), int(sample["cls"])

    urls = job.data if isinstance(job.data, list) else sorted(map(str, Path(job.data).iterdir()))
    dataset = webdataset.WebDataset(urls, shardshuffle=job.work.shuffle and len(urls), empty_check=False)
    if job.work.shuffle:
        dataset = dataset.shuffle(1000)
    loader = webdataset.WebLoader(
        dataset.map(decode).batched(BATCH), batch_size=None, num_workers=job.workers, persistent_workers=True
    )
    return lambda: loader
