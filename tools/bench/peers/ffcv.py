"""FFCV, with the pipelines of its ImageNet and CIFAR examples."""

from typing import Any

import numpy as np
from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import (
    CenterCropRGBImageDecoder,
    IntDecoder,
    RandomResizedCropRGBImageDecoder,
    SimpleRGBImageDecoder,
)
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import (
    NormalizeImage,
    RandomHorizontalFlip,
    RandomTranslate,
    Squeeze,
    ToTensor,
    ToTorchImage,
)
from ffcv.transforms.color_jitter import RandomBrightness, RandomContrast, RandomSaturation
from ffcv.writer import DatasetWriter
from torchvision.datasets import ImageFolder
from torchvision.transforms import Resize

from tools.bench.datasets import SmallCrops
from tools.bench.peers import Epoch
from tools.bench.recipes import MEAN, RECIPES, STD
from tools.bench.workloads import BATCH, RAW_SIDE, Job


def write(job: Job) -> None:
    fields = {"image": RGBImageField(write_mode="raw" if job.raw else "jpg"), "label": IntField()}
    if job.workload == "cifar":
        dataset = SmallCrops(job.source)
    else:
        dataset = ImageFolder(job.source, Resize((RAW_SIDE, RAW_SIDE)) if job.raw else None)
    writer = DatasetWriter(f"{job.data}/data.beton", fields, num_workers=job.workers)
    writer.from_indexed_dataset(dataset, shuffle_indices=True)


def load(job: Job) -> Epoch:
    size = (job.work.side, job.work.side)
    if job.work.crop == "resized":
        steps = [RandomResizedCropRGBImageDecoder(size), RandomHorizontalFlip()]
    else:
        steps = [CenterCropRGBImageDecoder(size, ratio=job.work.side / 256)]
    return _epoch(job, steps, BATCH, job.work.shuffle)


def recipe(job: Job) -> Epoch:
    work = RECIPES[job.workload]
    if job.workload == "cifar":
        steps = [SimpleRGBImageDecoder(), RandomHorizontalFlip(), RandomTranslate(4)]
    else:
        steps = [RandomResizedCropRGBImageDecoder((work.views[0].side,) * 2), RandomHorizontalFlip()]
        colour = (RandomBrightness, RandomContrast, RandomSaturation)
        steps += [step(amount, p=1) for step, amount in zip(colour, work.jitter)]
    steps += [NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32)]
    return _epoch(job, steps, work.batch, shuffle=True)


def _epoch(job: Job, steps: list[Any], batch: int, shuffle: bool) -> Epoch:
    loader = Loader(
        f"{job.data}/data.beton",
        batch_size=batch,
        num_workers=job.workers,
        order=OrderOption.RANDOM if shuffle else OrderOption.SEQUENTIAL,
        os_cache=True,
        pipelines={
            "image": [*steps, ToTensor(), ToTorchImage()],
            "label": [IntDecoder(), ToTensor(), Squeeze()],
        },
    )
    return lambda: loader
