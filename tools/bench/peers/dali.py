"""NVIDIA DALI on the CPU, with the decoders that crop as they decode."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.auto_aug.rand_augment import rand_augment
from nvidia.dali.pipeline import do_not_convert

from tools.bench.datasets import SmallCrops
from tools.bench.peers import Epoch
from tools.bench.peers.batches import normalise
from tools.bench.recipes import RECIPES, Recipe, View
from tools.bench.workloads import BATCH, Job

_SOLARIZED = [min(value, 255 - value) for value in range(256)]


def _random_crop(jpegs: Any) -> Any:
    return fn.decoders.image_random_crop(jpegs, random_area=(0.08, 1.0), random_aspect_ratio=(3 / 4, 4 / 3))


def load(job: Job) -> Epoch:
    size = (job.work.side, job.work.side)

    @pipeline_def(batch_size=BATCH, num_threads=job.workers, device_id=None)
    def graph() -> Any:
        jpegs, labels = fn.readers.file(file_root=job.source, shuffle_after_epoch=job.work.shuffle)
        if job.work.crop == "resized":
            images = fn.flip(fn.resize(_random_crop(jpegs), size=size), horizontal=fn.random.coin_flip())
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


def recipe(job: Job) -> Epoch:
    torch.set_num_threads(1)  # DALI's threads fill the cores.
    work = RECIPES[job.workload]
    graph = {"photos": _photos, "cifar": _cifar, "coco": _ssd}[work.data]
    settings = {"batch_size": work.batch, "num_threads": job.workers, "device_id": None}
    pipeline = pipeline_def(graph, enable_conditionals=True, **settings)(job)
    pipeline.build()

    def epoch() -> Iterator[Any]:
        for _ in range(job.samples // work.batch):
            if work.views:
                *views, labels = (torch.from_dlpack(output.as_tensor()) for output in pipeline.run())
                images = [normalise(view) for view in views]
                yield images if len(images) > 1 else images[0], labels
            else:
                pixels, boxes, labels = ([torch.from_dlpack(t) for t in output] for output in pipeline.run())
                targets = [{"boxes": b, "labels": each} for b, each in zip(boxes, labels)]
                yield [normalise(image) for image in pixels], targets

    return epoch


def _chance(probability: float) -> Any:
    return fn.random.coin_flip(probability=probability, dtype=types.BOOL)


def _twist(images: Any, brightness: float, contrast: float, saturation: float, hue: float) -> Any:
    return fn.color_twist(
        images,
        brightness=fn.random.uniform(range=(1 - brightness, 1 + brightness)),
        contrast=fn.random.uniform(range=(1 - contrast, 1 + contrast)),
        saturation=fn.random.uniform(range=(1 - saturation, 1 + saturation)),
        hue=fn.random.uniform(range=(-360 * hue, 360 * hue)),
    )


def _photos(job: Job) -> tuple[Any, ...]:
    work = RECIPES[job.workload]
    filter = types.INTERP_CUBIC if work.bicubic else types.INTERP_LINEAR
    jpegs, labels = fn.readers.file(file_root=job.source, shuffle_after_epoch=True)
    if len(work.views) > 1:
        whole = fn.decoders.image(jpegs)
        return *[_view(whole, view, work, filter) for view in work.views], labels

    size = (work.views[0].side,) * 2
    images = fn.resize(_random_crop(jpegs), size=size, interp_type=filter)
    images = fn.flip(images, horizontal=fn.random.coin_flip())
    if job.workload == "jitter":
        return _twist(images, *work.jitter), labels
    # timm draws two operations and applies each half the time: one, on average.
    count, magnitude = (1, 27) if job.workload == "timm" else (2, 9)
    images = rand_augment(images, count, magnitude, shape=size, interp_type=types.INTERP_LINEAR)
    if _chance(0.25):
        anchor, shape = (fn.random.uniform(range=ends, shape=2) for ends in ((0, 0.45), (0.15, 0.55)))
        images = fn.erase(images, anchor=anchor, shape=shape, normalized=True)
    return images, labels


def _view(whole: Any, view: View, work: Recipe, filter: Any) -> Any:
    images = fn.random_resized_crop(whole, size=(view.side,) * 2, random_area=view.area, interp_type=filter)
    images = fn.flip(images, horizontal=fn.random.coin_flip())
    if _chance(0.8):
        images = _twist(images, *work.jitter)
    if _chance(0.2):
        images = fn.saturation(images, saturation=0)
    if _chance(view.blur):
        images = fn.gaussian_blur(images, sigma=fn.random.uniform(range=(0.1, 2.0)))
    if _chance(view.solarize):
        images = fn.lookup_table(images, keys=[*range(256)], values=_SOLARIZED, dtype=types.UINT8)
    return images


@do_not_convert
def _padded_batches(job: Job) -> Callable[[], Iterator[Any]]:
    crops = SmallCrops(job.source)
    padded = np.pad(crops.images, ((0, 0), (4, 4), (4, 4), (0, 0)))  # once, where a crop would pad each time

    def batches() -> Iterator[Any]:
        for chosen in np.random.default_rng().permutation(len(crops)).reshape(-1, RECIPES["cifar"].batch):
            yield padded[chosen], crops.labels[chosen]

    return batches


def _cifar(job: Job) -> tuple[Any, ...]:
    images, labels = fn.external_source(
        _padded_batches(job), num_outputs=2, cycle="quiet", layout=["HWC", ""]
    )
    images = fn.crop_mirror_normalize(
        images,
        crop=(32, 32),
        crop_pos_x=fn.random.uniform(range=(0, 1)),
        crop_pos_y=fn.random.uniform(range=(0, 1)),
        mirror=fn.random.coin_flip(),
        dtype=types.UINT8,
        output_layout="HWC",
    )
    return images, labels


def _ssd(job: Job) -> tuple[Any, ...]:
    jpegs, boxes, labels = fn.readers.coco(
        file_root=f"{job.source}/images",
        annotations_file=f"{job.source}/instances.json",
        ltrb=True,
        ratio=True,
        shuffle_after_epoch=True,
    )
    images = _twist(fn.decoders.image(jpegs), 0.125, 0.5, 0.5, 0.05)
    if _chance(0.5):
        ratio, x, y = (fn.random.uniform(range=ends) for ends in ((1, 4), (0, 1), (0, 1)))
        images = fn.paste(images, ratio=ratio, paste_x=x, paste_y=y, fill_value=(123, 117, 104))
        boxes = fn.bbox_paste(boxes, ratio=ratio, paste_x=x, paste_y=y, ltrb=True)
    anchor, shape, boxes, labels = fn.random_bbox_crop(
        boxes,
        labels,
        bbox_layout="xyXY",
        thresholds=(0, 0.1, 0.3, 0.5, 0.7, 0.9),
        threshold_type="iou",
        all_boxes_above_threshold=False,
        scaling=(0.3, 1),
        aspect_ratio=(0.5, 2),
        num_attempts=40,
    )
    flip = fn.random.coin_flip()
    images = fn.flip(fn.slice(images, anchor, shape, out_of_bounds_policy="trim_to_shape"), horizontal=flip)
    return images, fn.bb_flip(boxes, horizontal=flip, ltrb=True), labels
