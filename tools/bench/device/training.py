"""The whole loader on CUDA: decoding there, and feeding a model."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torchvision
from PIL import Image
from torchvision.transforms import v2

import shardkit as sk
from shardkit.cores import usable_cores
from tools.bench.device.workload import NORM, batch

BATCH, SAMPLES = 256, 5_120
SECONDS = 4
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
def make_shards(images: Path | None) -> Iterator[tuple[Path, str]]:
    """The shards' folder, and words for what is in them."""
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


def _core_seconds() -> float:
    """Of this process and its workers. The machine's own total would count other tenants."""
    process = psutil.Process()
    return sum(sum(member.cpu_times()[:2]) for member in (process, *process.children(recursive=True)))


def _rate(batches: Iterable[Any], step: Callable[[Any, Any], object]) -> tuple[float, float]:
    """Images a second and the cores' busy share, over whole epochs for about SECONDS, after a warm-up."""
    for images, labels in batches:
        step(images, labels)
    torch.cuda.synchronize()
    busy, start, count = _core_seconds(), time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        for images, labels in batches:
            step(images, labels)
            count += len(images)
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    return count / elapsed, (_core_seconds() - busy) / elapsed / usable_cores()


def decode(shards: Path, description: str) -> Iterator[str]:
    yield f"{description}; RandomResizedCrop(224) and flip, with no model"
    firsts = {}
    for where, workers in (
        ("cpu", 2),
        ("device", 2),
        ("cpu", max(usable_cores() // 2, 1)),
        ("cpu", usable_cores()),
    ):
        with _loader(shards, CROP, decode=where, num_workers=workers) as loader:
            firsts[where] = next(iter(loader))[0].int()
            rate, busy = _rate(loader, lambda *_: None)
            yield (
                f'decode="{where}", {workers} workers: {rate:,.0f} images a second; cores {busy:.0%} busy; '
                f"{loader.report().microseconds['decode']:.0f} µs to decode an image"
            )
    error = (firsts["device"] - firsts["cpu"]).abs()
    yield (
        f"levels between the two: mean {error.float().mean():.2f}, largest {error.max()}, "
        f"{(error <= 2).float().mean():.1%} of values within 2"
    )


def resnet(shards: Path, description: str) -> Iterator[str]:
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet18().to("cuda", memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    yield f"{description}; batch {BATCH}, bfloat16 autocast, SGD"
    # First, so that cuDNN's tuning stays out of the loaders' reports.
    first = batch(BATCH, 224, "cuda") / 255, torch.randint(10, (BATCH,), device="cuda")
    resident, _ = _rate([first] * (SAMPLES // BATCH), step)
    start = time.perf_counter()
    step(*first)
    yield (
        f"on a resident batch: {resident:,.0f} images a second, or {BATCH / resident * 1e3:.1f} ms a step, "
        f"which Python takes {(time.perf_counter() - start) * 1e3:.1f} ms to queue"
    )
    steps = [*CROP, v2.ToDtype(torch.float32, scale=True), v2.Normalize(**NORM)]
    cores, resized, raw = usable_cores(), shards.with_name("resized"), shards.with_name("raw")
    sk.write(shards, resized, resize=256)
    sk.write(shards, raw, resize=256, encoding="raw")
    for title, data, options in [
        ("as stored", shards, {"num_workers": cores}),
        ('decode="device"', shards, {"num_workers": min(4, cores), "decode": "device"}),
        ("--resize 256", resized, {"num_workers": cores}),
        ("--resize 256 --encoding raw", raw, {"num_workers": cores}),
    ]:
        with _loader(data, steps, **options) as loader:
            fed, busy = _rate(loader, step)
            report = loader.report()
        yield (
            f"{title}, {options['num_workers']} workers: {fed:,.0f} images a second, {fed / resident:.1%}; "
            f"cores {busy:.0%} busy; the loop waited {report.waited:.0%}; bottleneck: {report.bottleneck}"
        )
        yield "  µs an image: " + ", ".join(f"{name} {us:.0f}" for name, us in report.microseconds.items())
