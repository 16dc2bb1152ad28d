"""Each recipe's transform, as its users write it. shardkit and torchvision's datasets get it unchanged."""

import random
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms as classic
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from tools.bench.recipes import MEAN, STD


def jitter() -> classic.Compose:
    return classic.Compose(
        [
            classic.RandomResizedCrop(224),
            classic.RandomHorizontalFlip(),
            classic.ColorJitter(0.4, 0.4, 0.4, 0.1),
            classic.ToTensor(),
            classic.Normalize(MEAN, STD),
        ]
    )


def randaug() -> v2.Compose:
    return v2.Compose(
        [
            v2.RandomResizedCrop(224),
            v2.RandomHorizontalFlip(),
            v2.RandAugment(interpolation=InterpolationMode.BILINEAR),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
            v2.RandomErasing(0.25),
        ]
    )


def timm() -> classic.Compose:
    from timm.data import create_transform  # It takes seconds, which the other recipes need not wait.

    return create_transform(
        224,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        re_prob=0.25,
        re_mode="pixel",
        interpolation="bicubic",
    )


class TwoViews:
    """SimCLR: two independent draws of one pipeline."""

    def __init__(self) -> None:
        self.view = v2.Compose(
            [
                v2.RandomResizedCrop(224),
                v2.RandomHorizontalFlip(),
                v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
                v2.RandomGrayscale(0.2),
                v2.RandomApply([v2.GaussianBlur(23)], p=0.5),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize(MEAN, STD),
            ]
        )

    def __call__(self, image: Any) -> list[torch.Tensor]:
        return [self.view(image), self.view(image)]


class PillowBlur:
    def __init__(self, p: float) -> None:
        self.p = p

    def __call__(self, image: Image.Image) -> Image.Image:
        if random.random() < self.p:
            return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))
        return image


class PillowSolarize:
    def __init__(self, p: float) -> None:
        self.p = p

    def __call__(self, image: Image.Image) -> Image.Image:
        return ImageOps.solarize(image) if random.random() < self.p else image


class MultiCrop:
    """DINO: two views of most of the image, and eight of small parts of it."""

    def __init__(self) -> None:
        def view(side: int, area: tuple[float, float], *effects: Any) -> classic.Compose:
            return classic.Compose(
                [
                    classic.RandomResizedCrop(side, scale=area, interpolation=InterpolationMode.BICUBIC),
                    classic.RandomHorizontalFlip(),
                    classic.RandomApply([classic.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
                    classic.RandomGrayscale(0.2),
                    *effects,
                    classic.ToTensor(),
                    classic.Normalize(MEAN, STD),
                ]
            )

        self.first = view(224, (0.4, 1.0), PillowBlur(1.0))
        self.second = view(224, (0.4, 1.0), PillowBlur(0.1), PillowSolarize(0.2))
        self.local = view(96, (0.05, 0.4), PillowBlur(0.5))

    def __call__(self, image: Image.Image) -> list[torch.Tensor]:
        return [self.first(image), self.second(image), *(self.local(image) for _ in range(8))]


def cifar() -> classic.Compose:
    return classic.Compose(
        [
            classic.RandomCrop(32, padding=4),
            classic.RandomHorizontalFlip(),
            classic.ToTensor(),
            classic.Normalize(MEAN, STD),
        ]
    )


def masks() -> v2.Compose:
    return v2.Compose(
        [v2.ToImage(), v2.Resize(800), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    )


def ssd() -> v2.Compose:
    """The steps of torchvision's reference preset, then the `Normalize` that it leaves to the model."""
    return v2.Compose(
        [
            v2.RandomPhotometricDistort(),
            v2.RandomZoomOut(fill={tv_tensors.Mask: 0, "others": (123, 117, 104)}),
            v2.RandomIoUCrop(),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
            v2.ConvertBoundingBoxFormat("XYXY"),
            v2.SanitizeBoundingBoxes(),
            v2.ToPureTensor(),
        ]
    )


TRANSFORMS: dict[str, Callable[[], Any]] = {
    "jitter": jitter,
    "randaug": randaug,
    "timm": timm,
    "simclr": TwoViews,
    "dino": MultiCrop,
    "cifar": cifar,
    "masks": masks,
    "ssd": ssd,
}
