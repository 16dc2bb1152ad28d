"""FFCV, with the pipelines of its ImageNet example."""

from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import CenterCropRGBImageDecoder, IntDecoder, RandomResizedCropRGBImageDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import RandomHorizontalFlip, Squeeze, ToTensor, ToTorchImage
from ffcv.writer import DatasetWriter
from torchvision.datasets import ImageFolder
from torchvision.transforms import Resize

from tools.bench.peers import Epoch
from tools.bench.workloads import BATCH, RAW_SIDE, Job


def write(job: Job) -> None:
    fields = {"image": RGBImageField(write_mode="raw" if job.work.raw else "jpg"), "label": IntField()}
    dataset = ImageFolder(job.source, Resize((RAW_SIDE, RAW_SIDE)) if job.work.raw else None)
    writer = DatasetWriter(f"{job.data}/data.beton", fields, num_workers=job.workers)
    writer.from_indexed_dataset(dataset, shuffle_indices=True)


def load(job: Job) -> Epoch:
    size = (job.work.side, job.work.side)
    if job.work.crop == "resized":
        steps = [RandomResizedCropRGBImageDecoder(size), RandomHorizontalFlip()]
    else:
        steps = [CenterCropRGBImageDecoder(size, ratio=job.work.side / 256)]
    loader = Loader(
        f"{job.data}/data.beton",
        batch_size=BATCH,
        num_workers=job.workers,
        order=OrderOption.RANDOM if job.work.shuffle else OrderOption.SEQUENTIAL,
        os_cache=True,
        pipelines={
            "image": [*steps, ToTensor(), ToTorchImage()],
            "label": [IntDecoder(), ToTensor(), Squeeze()],
        },
    )
    return lambda: loader
