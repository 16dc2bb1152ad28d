"""NVIDIA DALI on the CPU, with the decoders that crop as they decode."""

from collections.abc import Iterator
from typing import Any

import torch
from nvidia.dali import fn, pipeline_def

from tools.bench.peers import Epoch
from tools.bench.workloads import BATCH, Job


def load(job: Job) -> Epoch:
    size = (job.work.side, job.work.side)

    @pipeline_def(batch_size=BATCH, num_threads=job.workers, device_id=None)
    def graph() -> Any:
        jpegs, labels = fn.readers.file(file_root=job.source, shuffle_after_epoch=job.work.shuffle)
        if job.work.crop == "resized":
            images = fn.decoders.image_random_crop(
                jpegs, random_area=(0.08, 1.0), random_aspect_ratio=(3 / 4, 4 / 3)
            )
            images = fn.flip(fn.resize(images, size=size), horizontal=fn.random.coin_flip())
        elif job.work.crop == "centre":
            images = fn.crop(fn.resize(fn.decoders.image(jpegs), resize_shorter=256), crop=size)
        else:
            x, y = fn.random.uniform(range=(0, 1)), fn.random.uniform(range=(0, 1))
            images = fn.decoders.image_crop(jpegs, crop=size, crop_pos_x=x, crop_pos_y=y)
        return images, labels

    pipeline = graph()
    pipeline.build()

    def epoch() -> Iterator[Any]:
        for _ in range(job.samples // BATCH):
            images, labels = (torch.from_dlpack(output.as_tensor()) for output in pipeline.run())
            yield images.permute(0, 3, 1, 2), labels

    return epoch
