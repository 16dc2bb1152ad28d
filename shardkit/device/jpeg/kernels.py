"""The training process's half of the GPU back end: runs the kernels over a joined buffer."""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from shardkit.device.jpeg import cases, nvrtc
from shardkit.device.jpeg.launch import Call, Module, calls
from shardkit.device.jpeg.pack import Plan, join
from shardkit.device.levels import as_tensor
from shardkit.device.pinning import driver
from shardkit.errors import ShardkitError
from shardkit.images.unconverted import Levels


class Kernels:
    def __init__(self, device: torch.device, launch: Callable[[Iterable[Call]], None]) -> None:
        self.device, self._launch = device, launch

    def run(
        self, plan: Plan, data: torch.Tensor, levels: Sequence[Levels | None], planar: bool
    ) -> list[torch.Tensor]:
        """Each output as (N, C, H, W). This queues the work on the current stream, and does not wait for it.

        `data` is the buffer that `join` filled. If another stream allocated it, the caller must record this one.
        """
        if data.device != self.device or data.dtype != torch.uint8 or not data.is_contiguous():
            raise ValueError(f"the buffer must be contiguous uint8 on {self.device}")
        if data.numel() < plan.size or data.data_ptr() % 8:
            raise ValueError("the buffer is too short for its plan, or is not aligned")
        layout = torch.contiguous_format if planar else torch.channels_last
        results, targets, tables = [], [], []
        for (rows, height, width, channels), wanted in zip(plan.shapes, levels, strict=True):
            dtype, address = torch.uint8, 0
            if wanted is not None:
                tables.append(table := as_tensor(wanted, channels, self.device))
                dtype, address = table.dtype, table.data_ptr()
            if dtype.itemsize > 8:
                raise ValueError(f"the kernels cannot store {dtype}")
            out = torch.empty(
                (rows, channels, height, width), dtype=dtype, device=self.device, memory_format=layout
            )
            results.append(out)
            targets.append((out.data_ptr(), address, dtype.itemsize, planar))
        # The allocator hands this out again only to work that is queued later on the same stream.
        scratch = data.new_empty(plan.scratch)
        self._launch(calls(plan, data.data_ptr(), scratch.data_ptr(), targets))
        return results

    def check(self) -> None:
        """Raise unless a case of every operation, sampling and kind of result has the CPU path's bytes."""
        names, rows, wanted = zip(*cases.built_in())
        buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        plan = join([[row] for row in rows], lambda size: buffer.resize_(size).numpy())
        data = buffer.to(self.device)
        for dtype, planar in ("uint8", False), ("float16", True), ("float32", False), ("float64", True):
            table = np.arange(3 * 256).reshape(3, 256).astype(dtype)  # As uint8, each level stays itself.
            levels = [
                None if dtype == "uint8" else Levels(table[: x.shape[2]].tobytes(), dtype) for x in wanted
            ]
            for name, ours, pixels in zip(names, self.run(plan, data, levels, planar), wanted):
                theirs = table[np.arange(pixels.shape[2]), pixels]
                if not np.array_equal(ours.cpu().numpy()[0].transpose(1, 2, 0), theirs):
                    raise ShardkitError(f"the kernels do not give the CPU's bytes for {name}")


def kernels_for(device: torch.device) -> Kernels:
    """The kernels on a CUDA device, compiled and checked. Raises `ShardkitError` with the reason if they fail."""
    if device.type != "cuda" or not torch.version.cuda or not torch.cuda.is_available():
        raise ShardkitError(f"the kernels need an NVIDIA GPU, which {device} is not")
    found = _started(torch.cuda.current_device() if device.index is None else device.index)
    if isinstance(found, str):
        raise ShardkitError(found)
    return found


@functools.cache
def _started(index: int) -> Kernels | str:
    """A failure is kept too, so that no later loader pays for it again."""
    device = torch.device("cuda", index)
    try:
        major, minor = torch.cuda.get_device_capability(device)
        module = Module(driver(), index, nvrtc.cached(nvrtc.target_for(10 * major + minor)))
        kernels = Kernels(
            device, lambda wanted: module.launch(wanted, torch.cuda.current_stream(device).cuda_stream)
        )
        kernels.check()
    except Exception as error:  # The driver, torch and the packing each have errors of their own.
        return str(error) if isinstance(error, ShardkitError) else f"{type(error).__name__}: {error}"
    return kernels
