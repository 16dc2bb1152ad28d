"""The kernels on CUDA.

Each has two times. "On the GPU" is what a model loses: the calls are queued behind a sleep, so the host is
ahead, as it is in training. "A call" is the wall time of back-to-back calls, which Python's share can bound.
Bandwidth counts each needed input byte and each output byte once, and is set beside a copy of as many bytes.
"""

import dataclasses
import statistics
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch.nn.functional import avg_pool2d

import shardkit as sk
from shardkit.device.stage import DeviceStage
from shardkit.fields.kinds import Kind
from tools.bench.device.workload import EVERYTHING, JITTER, NORM, batch, by_torchvision, seconds

Work = Callable[[torch.Tensor], object]
SETS = 8  # inputs taken in turn, so that none is still in cache
VALUES = 256 * 3 * 224 * 224


def on_gpu(work: Work, inputs: Sequence[torch.Tensor]) -> float:
    times = []
    for _ in range(6):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(100_000_000)
        start.record()
        for x in [*inputs] * 4:
            work(x)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 4e3 / len(inputs))
    return statistics.median(times[1:])


def a_call(work: Work, inputs: Sequence[torch.Tensor], repeats: int = 9) -> float:
    def run() -> None:
        for x in inputs:
            work(x)
        torch.cuda.synchronize()

    return seconds(run, repeats) / len(inputs)


def copy_rate(size: int) -> float:
    """Bytes read and written a second, by copies of this many bytes between buffers that are not in cache."""
    sources = [torch.rand(size // 4, device="cuda") for _ in range(SETS)]
    targets = {source.data_ptr(): torch.empty_like(source) for source in sources}
    return 2 * size / on_gpu(lambda source: targets[source.data_ptr()].copy_(source), sources)


def _row(title: str, work: Work, inputs: Sequence[torch.Tensor], moved: int, copy: float) -> str:
    device, call = on_gpu(work, inputs), a_call(work, [*inputs] * 8)
    return (
        f"{title}: {device * 1e6:.1f} µs on the GPU, {moved / device / 1e9:,.0f} GB/s, "
        f"{moved / device / copy:.0%} of a copy's {copy / 1e9:,.0f}; {call * 1e6:.0f} µs a call"
    )


def _as_in_a_loader(augment: sk.Augment, inputs: Sequence[torch.Tensor]) -> Work:
    """What the training thread does for a batch. The loader's own thread has drawn and sent the parameters."""
    stage = DeviceStage(device="cuda", tail=[], augment=augment, fields={"image": Kind.IMAGE})
    sent = {x.data_ptr(): stage.send({"image": x}, np.arange(len(x), dtype=np.uint64)) for x in inputs}
    return lambda x: stage.receive(dataclasses.replace(sent[x.data_ptr()], batch={"image": x}))


def augment() -> Iterator[str]:
    large, exact = ([batch(256, side, "cuda") for _ in range(SETS)] for side in (256, 224))
    for dtype in torch.float32, torch.bfloat16:
        moved = VALUES * (1 + dtype.itemsize)
        copy = copy_rate(moved // 2)
        for title, options, inputs in [
            ("normalise only", NORM, exact),
            ("all but contrast", {**EVERYTHING, "contrast": 0}, large),
            ("every step", EVERYTHING, large),
        ]:
            yield _row(f"{title}, {dtype}", sk.Augment(**options, dtype=dtype), inputs, moved, copy)
            if options is not NORM:
                work = _as_in_a_loader(sk.Augment(**options, dtype=dtype), inputs)
                yield _row("  the same in a loader", work, inputs, moved, copy)
    fused = sk.Augment(**EVERYTHING)
    ours, theirs = a_call(fused, large * 8), a_call(by_torchvision, large[:1], 3)
    yield f"torchvision v2, image by image: {theirs * 1e3:.0f} ms a call; Augment is {theirs / ours:,.0f}x"
    try:
        from triton_augment import TritonFusedAugment
    except ImportError:
        yield "triton-augment is not installed"
        return
    peer = TritonFusedAugment(crop_size=224, horizontal_flip_p=0.5, grayscale_p=0.1, **JITTER, **NORM)
    floats = [images.contiguous() / 255 for images in large]
    device, call = on_gpu(peer, floats), a_call(peer, floats * 8)
    yield (
        f"triton-augment, given floats: {device * 1e6:.0f} µs on the GPU, {call * 1e6:.0f} µs a call; "
        f"Augment is {device / on_gpu(fused, large):.1f}x and {call / ours:.1f}x"
    )


def stats() -> Iterator[str]:
    inputs = [batch(256, 224, "cuda") for _ in range(SETS)]
    yield _row("256 images at 224", sk.Stats().update, inputs, VALUES, copy_rate(VALUES))


def box_mean() -> Iterator[str]:
    inputs = [torch.rand(1, 1, 2000, 2000, device="cuda") for _ in range(SETS)]
    for kernel in 3, 200:
        ours = on_gpu(lambda x, k=kernel: sk.box_mean(x, k, 1, k // 2), inputs)
        theirs = on_gpu(lambda x, k=kernel: avg_pool2d(x, k, 1, k // 2), inputs[:1])
        yield f"2000x2000, kernel {kernel}: {ours * 1e6:,.0f} µs; avg_pool2d {theirs * 1e6:,.0f} µs"
