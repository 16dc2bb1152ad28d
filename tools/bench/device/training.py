"""The whole loader on CUDA: decoding there, and feeding a model."""

import contextlib
import importlib.util
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
import torchvision
from PIL import Image
from torchvision.transforms import v2

import shardkit as sk
from shardkit.cores import usable_cores
from shardkit.device.jpeg.kernels import Kernels
from tools.bench.device.workload import NORM, batch
from tools.bench.transforms import TRANSFORMS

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


@contextlib.contextmanager
def _on_cores(count: int) -> Iterator[int]:
    """Keep this thread, and the processes that it starts, to the first cores. Gives how many there are."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, chosen := sorted(before)[:count])
    try:
        yield len(chosen)
    finally:
        os.sched_setaffinity(0, before)


def _gpu_costs(shards: Path) -> str:
    """The kernels' own time for a batch, by events around them, and the memory that they take beyond their results."""
    timings, extra, run = [], [], Kernels.run

    def timed(*arguments: Any) -> list[torch.Tensor]:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.reset_peak_memory_stats()
        start.record()
        made = run(*arguments)
        stop.record()
        timings.append((start, stop))
        extra.append(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() + arguments[2].nbytes)
        return made

    with mock.patch.object(Kernels, "run", timed), _loader(shards, CROP, decode="device") as loader:
        sum(1 for _ in loader)
    torch.cuda.synchronize()
    milliseconds = statistics.median(start.elapsed_time(stop) for start, stop in timings)
    return f"a batch takes the GPU {milliseconds:.2f} ms, and {max(extra) / 2**20:.0f} MiB beyond its tensors"


def _dali(images: Path, threads: int) -> Iterable[Any]:
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=threads, device_id=torch.cuda.current_device())
    def crops() -> Any:
        jpegs, labels = fn.readers.file(file_root=str(images), random_shuffle=True)
        decoded = fn.decoders.image_random_crop(jpegs, device="mixed", random_area=(0.08, 1))
        return fn.flip(fn.resize(decoded, size=(224, 224)), horizontal=fn.random.coin_flip()), labels

    pipeline = crops()
    pipeline.build()

    class Epochs:
        def __iter__(self) -> Iterator[Any]:
            return (pipeline.run() for _ in range(SAMPLES // BATCH))

    return Epochs()


def decode(shards: Path, description: str) -> Iterator[str]:
    yield f"{description}; RandomResizedCrop(224) and flip, with no model"
    firsts, rates = {}, {}
    with _on_cores(16) as cores:
        for where in "cpu", "device":
            with _loader(shards, CROP, decode=where, num_workers=cores) as loader:
                firsts[where] = next(iter(loader))[0]
                rates[where], busy = _rate(loader, lambda *_: None)
                on_gpu = loader.report().on_gpu
            yield (
                f'decode="{where}", {cores} cores, {busy:.0%} busy: {rates[where]:,.0f} images a second, '
                f"{on_gpu:.0%} on the GPU"
            )
        if not torch.equal(firsts["cpu"], firsts["device"]):
            raise SystemExit("The GPU's batch is not the CPU's.")
        if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
            theirs, _ = _rate(_dali(shards.with_name("images"), cores), lambda *_: None)
            yield f"DALI, {cores} threads: {theirs:,.0f} images a second; the ratio is {rates['device'] / theirs:.2f}x"
    yield _gpu_costs(shards)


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
    recipes = {"crop and flip": [*CROP, v2.ToDtype(torch.float32, scale=True), v2.Normalize(**NORM)]}
    if importlib.util.find_spec("timm"):
        recipes["timm"] = TRANSFORMS["timm"]().transforms
    for (title, steps), count in itertools.product(recipes.items(), (8, 4)):
        # The training process and the coordinator need a core between them.
        with _on_cores(count) as cores, _loader(shards, steps, num_workers=max(cores - 1, 1)) as loader:
            fed, busy = _rate(loader, step)
            report = loader.report()
        yield (
            f"{title}, {cores} cores: {fed:,.0f} images a second, {fed / resident:.1%}; cores {busy:.0%} busy; "
            f"the loop waited {report.waited:.0%}; {report.on_gpu:.0%} ran on the GPU"
        )
        yield "  µs an image: " + ", ".join(f"{name} {us:.0f}" for name, us in report.microseconds.items())
