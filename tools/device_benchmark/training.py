"""The whole loader on CUDA: decoding there, and feeding a model."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision.transforms import v2

import shardkit as sk
from shardkit.cores import usable_cores
from tools.device_benchmark.workload import NORM

BATCH, SAMPLES = 256, 10_240
CROP = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]


def _picture(rng: np.random.Generator) -> Image.Image:
    """Noise at every scale, which costs about as many bits as an ImageNet photo of the same size."""
    pixels = np.full((375, 500, 3), 128.0)
    for cell, colour in (64, 30), (16, 12), (4, 4), (1, 0):
        shape = (375 // cell + 1, 500 // cell + 1)
        layer = 128 + rng.normal(0, 14, (*shape, 1)) + rng.normal(0, colour, (*shape, 3))
        image = Image.fromarray(layer.clip(0, 255).astype(np.uint8)).resize(
            (500, 375), Image.Resampling.BICUBIC
        )
        pixels += np.asarray(image) - 128.0
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@contextlib.contextmanager
def _shards(images: Path | None) -> Iterator[tuple[Path, str]]:
    with tempfile.TemporaryDirectory() as name:
        root, rng = Path(name), np.random.default_rng(0)
        if images is None:
            for i in range(64):
                _picture(rng).save(root / f"{i}.jpg", quality=94)
        files = sorted((images or root).rglob("*.[jJ][pP]*[gG]"))[:SAMPLES]
        if not files:
            raise SystemExit(f"no JPEGs under {images}")
        for i, file in zip(range(SAMPLES), itertools.cycle(files)):
            (root / f"images/{i % 10}").mkdir(parents=True, exist_ok=True)
            (root / f"images/{i % 10}/{i}.jpg").symlink_to(file.resolve())
        sk.write(root / "images", root / "shards")
        size = np.mean([file.stat().st_size for file in files]) / 1e3
        yield root / "shards", f"{len(files)} JPEGs of {size:.0f} kB on average, repeated to {SAMPLES:,}"


def _loader(shards: Path, steps: list[Any], **options: Any) -> Any:
    options |= {"shuffle": True, "fields": ("image", "label"), "device": "cuda"}
    return contextlib.closing(sk.WebLoader(shards, BATCH, transform=v2.Compose(steps), **options))


def _rate(batches: Iterable[Any], step: Callable[[Any, Any], object], epochs: int) -> float:
    """Images a second over whole epochs, after one to warm up."""
    for epoch in range(epochs + 1):
        if epoch == 1:
            torch.cuda.synchronize()
            start = time.perf_counter()
        for images, labels in batches:
            step(images, labels)
    torch.cuda.synchronize()
    return epochs * SAMPLES / (time.perf_counter() - start)


def decode(images: Path | None) -> Iterator[str]:
    with _shards(images) as (shards, description):
        yield f"{description}; RandomResizedCrop(224) and flip, with no model"
        firsts = {}
        for where, workers in ("cpu", 2), ("device", 2), ("cpu", usable_cores()):
            with _loader(shards, CROP, decode=where, num_workers=workers) as loader:
                firsts[where] = next(iter(loader))[0].int()
                rate = _rate(loader, lambda *_: None, max(1, workers // 2))
            yield f'decode="{where}", {workers} workers: {rate:,.0f} images a second'
        error = (firsts["device"] - firsts["cpu"]).abs()
        yield (
            f"levels between the two: mean {error.float().mean():.2f}, largest {error.max()}, "
            f"{(error <= 2).float().mean():.1%} of values within 2"
        )


def resnet(images: Path | None) -> Iterator[str]:
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet18().to("cuda", memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    steps = [*CROP, v2.ToDtype(torch.float32, scale=True), v2.Normalize(**NORM)]
    with _shards(images) as (shards, description):
        with _loader(shards, steps) as loader:
            first = next(iter(loader))
            fed = _rate(loader, step, 6)
        resident = _rate([first] * (SAMPLES // BATCH), step, 4)
    yield f"{description}; batch {BATCH}, bfloat16 autocast, SGD"
    yield f"on a resident batch: {resident:,.0f} images a second"
    yield f"fed by the loader: {fed:,.0f} images a second, {fed / resident:.1%}"
