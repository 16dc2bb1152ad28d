"""Batches for a diffusion model: one aspect ratio each, with captions, the original sizes and the crops' positions.

python examples/aspect_buckets.py shards/

Under torchrun, each rank takes its own batches of the same list.
"""

import argparse
import math
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import functional as F

import shardkit as sk

RATIOS = np.array([1 / 2, 2 / 3, 3 / 4, 1, 4 / 3, 3 / 2, 2])  # of width to height


def bucket_of(width: Any, height: Any) -> Any:
    return np.abs(np.log(np.divide(width, height))[..., None] - np.log(RATIOS)).argmin(-1)


class Buckets:
    """A batch_sampler. Its `rank` tells the loader that it gives one rank's share."""

    def __init__(self, data: sk.Dataset, batch_size: int, rank: int, ranks: int) -> None:
        self.buckets = bucket_of(data.column("width"), data.column("height"))
        self.batch_size, self.rank, self.ranks, self.epoch = batch_size, rank, ranks, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return int(np.ceil(np.bincount(self.buckets) / self.batch_size).sum()) // self.ranks

    def __iter__(self) -> Iterator[list[int]]:
        rng, batches = np.random.default_rng(self.epoch), []
        for bucket in np.unique(self.buckets):
            indices = rng.permutation(np.flatnonzero(self.buckets == bucket)).tolist()
            batches += [indices[at : at + self.batch_size] for at in range(0, len(indices), self.batch_size)]
        for number in rng.permutation(len(batches))[self.rank :: self.ranks][: len(self)]:
            yield batches[number]


class CropToBucket:
    def __init__(self, side: int) -> None:
        self.side = side

    def __call__(self, image: Image.Image) -> dict[str, torch.Tensor]:
        root = math.sqrt(RATIOS[bucket_of(*image.size)])
        height, width = round(self.side / root / 8) * 8, round(self.side * root / 8) * 8
        scale = max(height / image.height, width / image.width)
        size = [max(round(image.height * scale), height), max(round(image.width * scale), width)]
        top, left = random.randint(0, size[0] - height), random.randint(0, size[1] - width)
        crop = F.crop(F.resize(image, size), top, left, height, width)
        return {
            "pixel_values": F.normalize(F.to_tensor(crop), [0.5], [0.5]),
            "time_ids": torch.tensor(
                [image.height, image.width, top, left, height, width]
            ),  # as SDXL takes them
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", help="written by `shardkit write` from images with captions")
    parser.add_argument("--caption", default="text", help="the field that holds the captions")
    parser.add_argument("--side", type=int, default=512, help="of a square with each bucket's area")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=1)
    args = parser.parse_args()

    data = sk.Dataset(args.shards)
    buckets = Buckets(data, args.batch_size, int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1)))
    options = {"transform": CropToBucket(args.side), "fields": ("image", args.caption)}
    with sk.WebLoader(data, batch_sampler=buckets, **options) as loader:
        for epoch in range(args.epochs):
            loader.set_epoch(epoch)
            for inputs, captions in loader:
                print(tuple(inputs["pixel_values"].shape), inputs["time_ids"][0].tolist(), repr(captions[0]))


if __name__ == "__main__":
    main()
