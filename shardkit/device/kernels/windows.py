"""Window means along one axis, by the method that device/box_mean.py describes."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from shardkit.device.box_mean import BoxAxis

TILE = 1024  # values that a program holds


def launch(planes: torch.Tensor, rows: BoxAxis, columns: BoxAxis) -> torch.Tensor | None:
    """From contiguous (images, H, W, channels), to float32 in the same layout."""
    count, height, width, channels = planes.shape
    if count * (height + 3 * rows.kernel) * (width + 3 * columns.kernel) * channels >= 2**31 - TILE:
        if count == 1:
            return None  # Offsets are 32-bit.
        halves = [launch(half, rows, columns) for half in planes.chunk(2)]
        return None if any(half is None for half in halves) else torch.cat(halves)  # type: ignore[arg-type]
    down = _along(planes, count, rows, width * channels)
    return _along(down, count * rows.outputs, columns, channels).view(count, rows.outputs, -1, channels)


def _along(x: torch.Tensor, outer: int, axis: BoxAxis, inner: int) -> torch.Tensor:
    out = torch.empty((outer, axis.outputs, inner), dtype=torch.float32, device=x.device)
    run = min(triton.next_power_of_2(axis.kernel), 32)
    lanes, group = outer * axis.blocks * inner, TILE // run
    means[(-(-lanes // group),)](x, out, lanes, axis.blocks, inner, axis.outputs, *axis, run, group)
    return out


@triton.jit
def means(
    x, out, lanes, blocks, inner, outputs, length, kernel, stride, padding,
    COUNT_PADDING: tl.constexpr, RUN: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """A lane is one block of one line. Each is walked backwards, then forwards, RUN positions at a time."""
    lane = tl.program_id(0) * GROUP + tl.arange(0, GROUP)[None, :]
    line, start = lane // inner // blocks, lane // inner % blocks * kernel
    x += line * length * inner + lane % inner
    out += line * outputs * inner + lane % inner
    runs = (kernel + RUN - 1) // RUN
    carried = tl.zeros([1, GROUP], tl.float32)
    for i in range(runs):
        # Reading the block backwards makes the sums to its end an ordinary cumsum.
        offset = kernel - 1 - i * RUN - tl.arange(0, RUN)[:, None]
        live = (lane < lanes) & (offset >= 0)
        values = _read(x, start + offset - padding, live, length, inner)
        at, wanted = _target(out, start + offset, live, outputs, stride, inner)
        tl.store(at, carried + tl.cumsum(values, 0), wanted)
        carried += tl.sum(values, 0, keep_dims=True)
    tl.debug_barrier()  # Other threads of this program read those sums back.
    carried = tl.zeros([1, GROUP], tl.float32)
    for i in range(runs):
        offset = i * RUN + tl.arange(0, RUN)[:, None]
        live = (lane < lanes) & (offset < kernel)
        first = start + offset - padding
        values = _read(x, first + kernel - 1, live & (offset > 0), length, inner)
        at, wanted = _target(out, start + offset, live, outputs, stride, inner)
        size = (
            kernel
            if COUNT_PADDING
            else tl.maximum(tl.minimum(first + kernel, length) - tl.maximum(first, 0), 1)
        )
        total = tl.load(at, wanted, 0.0) + (carried + tl.cumsum(values, 0))
        tl.store(at, total / size, wanted)
        carried += tl.sum(values, 0, keep_dims=True)


@triton.jit
def _read(x, position, live, length, inner):
    return tl.load(x + position * inner, live & (position >= 0) & (position < length), 0).to(tl.float32)


@triton.jit
def _target(out, start, live, outputs, stride, inner):
    return out + start // stride * inner, live & (start % stride == 0) & (start // stride < outputs)
