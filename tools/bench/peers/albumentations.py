"""Albumentations on images that simplejpeg decodes. uint8 leaves the workers, and whole batches are normalised."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import albumentations as A
import cv2
import numpy as np
import simplejpeg
import torch

from tools.bench.datasets import SmallCrops
from tools.bench.peers import Epoch
from tools.bench.peers.batches import data_loader, normalise
from tools.bench.recipes import RECIPES, Recipe, View
from tools.bench.workloads import Job


def _operations(strength: float, filter: int, p: float) -> list[Any]:
    """The thirteen that torchvision's RandAugment and timm's share. `strength` runs from 0 to 1."""

    def warp(**amount: Any) -> Any:
        return A.Affine(**amount, interpolation=filter, p=p)

    def either_way(limit: float) -> tuple[float, float]:
        return -limit * strength, limit * strength

    still = (0, 0)
    return [
        warp(shear={"x": either_way(17), "y": still}),
        warp(shear={"x": still, "y": either_way(17)}),
        warp(translate_percent={"x": either_way(0.45), "y": still}),
        warp(translate_percent={"x": still, "y": either_way(0.45)}),
        warp(rotate=either_way(30)),
        A.ColorJitter(0.9 * strength, 0, 0, 0, p=p),
        A.ColorJitter(0, 0.9 * strength, 0, 0, p=p),
        A.ColorJitter(0, 0, 0.9 * strength, 0, p=p),
        A.Sharpen(p=p),
        A.Posterize(8 - round(4 * strength), p=p),
        A.Solarize((1 - strength, 1 - strength), p=p),
        A.AutoContrast(p=p),
        A.Equalize(p=p),
    ]


def _pipeline(name: str, view: View) -> A.Compose:
    if name == "cifar":
        return A.Compose([A.Pad(4), A.RandomCrop(view.side, view.side), A.HorizontalFlip()])
    work = RECIPES[name]
    filter = cv2.INTER_CUBIC if work.bicubic else cv2.INTER_LINEAR
    steps = [A.RandomResizedCrop((view.side, view.side), view.area, interpolation=filter), A.HorizontalFlip()]
    if name == "jitter":
        steps += [A.ColorJitter(*work.jitter, p=1)]
    elif name == "randaug":
        choices = [*_operations(0.3, filter, p=1), A.NoOp()]
        steps += [A.SomeOf(choices, 2, replace=True), A.Erasing(p=0.25)]
    elif name == "timm":
        choices = [*_operations(0.9, filter, p=0.5), A.InvertImg(p=0.5), A.Solarize(p=0.5)]
        steps += [A.SomeOf(choices, 2, replace=True), A.Erasing(fill="random", p=0.25)]
    else:
        steps += [
            A.ColorJitter(*work.jitter, p=0.8),
            A.ToGray(p=0.2),
            A.GaussianBlur(blur_limit=0, sigma_limit=(0.1, 2.0), p=view.blur),  # a kernel that fits sigma
            A.Solarize(p=view.solarize),
        ]
    return A.Compose(steps)


def _decode(path: Path) -> np.ndarray:
    return simplejpeg.decode_jpeg(path.read_bytes())


class _Views:
    """Decodes each image once, for all its views."""

    def __init__(self, job: Job, work: Recipe) -> None:
        self.pipelines = [_pipeline(job.workload, view) for view in work.views]
        self.read: Callable[[Any], np.ndarray] = np.asarray if work.raw else _decode
        if work.raw:
            crops = SmallCrops(job.source)
            self.samples = list(zip(crops.images, crops.labels.tolist()))
        else:
            self.samples = job.labelled_files()

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[list[np.ndarray], int]:
        stored, label = self.samples[index]
        image = self.read(stored)
        return [np.ascontiguousarray(pipeline(image=image)["image"]) for pipeline in self.pipelines], label


class _Instances:
    """COCO's images, boxes and masks, resized together."""

    def __init__(self, job: Job, work: Recipe) -> None:
        from pycocotools.coco import COCO

        self.coco = COCO(f"{job.source}/instances.json")
        self.folder = Path(job.source, "images")
        boxes = A.BboxParams("pascal_voc", label_fields=["labels"], clip=True)
        self.pipeline = A.Compose([A.SmallestMaxSize(work.shorter_side)], bbox_params=boxes)

    def __len__(self) -> int:
        return len(self.coco.imgs)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        objects = self.coco.imgToAnns[index]
        boxes = np.array([each["bbox"] for each in objects], np.float32)
        boxes[:, 2:] += boxes[:, :2]
        moved = self.pipeline(
            image=_decode(self.folder / self.coco.imgs[index]["file_name"]),
            bboxes=boxes,
            labels=[each["category_id"] for each in objects],
        )
        # pycocotools' masks run down the columns. Resizing them transposed spares a slow copy of each.
        size = moved["image"].shape[:2]
        masks = np.empty((len(objects), *size[::-1]), np.uint8)
        for each, mask in zip(objects, masks):
            cv2.resize(self.coco.annToMask(each).T, size, mask, interpolation=cv2.INTER_NEAREST)
        return torch.from_numpy(moved["image"]), {
            "boxes": torch.as_tensor(moved["bboxes"], dtype=torch.float32),
            "labels": torch.as_tensor(moved["labels"]).long(),
            "masks": torch.from_numpy(masks).mT,
        }


def recipe(job: Job) -> Epoch:
    # The workers fill the cores, so thread pools would only contend with them.
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    work = RECIPES[job.workload]
    loader = data_loader((_Views if work.views else _Instances)(job, work), job)

    def epoch() -> Iterator[Any]:
        for pixels, targets in loader:
            images = [normalise(part) for part in pixels]
            yield images[0] if len(work.views) == 1 else images, targets

    return epoch
