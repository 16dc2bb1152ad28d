"""On the CPU."""

import time
from collections.abc import Iterator

import torch
from torch.nn.functional import avg_pool2d

import shardkit as sk
from tools.bench.device.workload import EVERYTHING, batch, by_torchvision, seconds


def augment() -> Iterator[str]:
    images, fused = batch(64, 256), sk.Augment(**EVERYTHING)
    planar = images.contiguous()
    ours = seconds(lambda: fused(images))
    theirs = min(seconds(lambda: by_torchvision(images)), seconds(lambda: by_torchvision(planar)))
    yield f"64 images, 256 to 224, every step: {ours * 1e3:.1f} ms"
    yield f"torchvision v2, in its faster layout: {theirs * 1e3:.1f} ms; Augment is {theirs / ours:.1f}x"


def stats() -> Iterator[str]:
    images, total = batch(64, 224), sk.Stats()
    taken = seconds(lambda: total.update(images))
    yield f"64 images at 224: {taken * 1e3:.2f} ms, {images.nbytes / taken / 1e9:.1f} GB/s"


def box_mean() -> Iterator[str]:
    x = torch.rand(1, 1, 2000, 2000)
    ours = seconds(lambda: sk.box_mean(x, 200, 1, 100))
    small = seconds(lambda: sk.box_mean(x, 3, 1, 1))
    yield f"2000x2000, kernel 200: {ours * 1e3:.1f} ms; kernel 3: {small * 1e3:.1f} ms"
    start = time.perf_counter()
    avg_pool2d(x, 200, 1, 100)
    theirs = time.perf_counter() - start
    yield f"avg_pool2d, once: {theirs:.1f} s; box_mean is {theirs / ours:,.0f}x"
    error = (sk.box_mean(x, 3, 1, 1) - avg_pool2d(x.double(), 3, 1, 1)).abs().max()
    yield f"largest error at kernel 3, against float64: {error:.1e}"
    try:
        import cv2
    except ImportError:
        yield "OpenCV is not installed"
        return
    opencv = seconds(lambda: cv2.boxFilter(x[0, 0].numpy(), -1, (200, 200), borderType=cv2.BORDER_CONSTANT))
    yield f"OpenCV's boxFilter: {opencv * 1e3:.1f} ms; box_mean is {opencv / ours:.2f}x"
