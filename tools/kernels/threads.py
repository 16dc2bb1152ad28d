"""Runs a plan on real threads, under a sanitizer."""

import subprocess
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardkit.device.jpeg.launch import calls
from shardkit.device.jpeg.pack import Plan
from tools.kernels.build import built

SANITIZERS = ("thread", "address,undefined,float-cast-overflow")
_REGION = 1 << 40  # as threads.cpp has it


class SanitizerError(Exception):
    """Its text is the sanitizer's report."""


def threaded_program(sanitizer: str, *flags: str) -> Path:
    return built(
        "threads.cpp",
        "-O1",
        "-g1",
        "-pthread",
        f"-fsanitize={sanitizer}",
        "-fno-sanitize-recover=all",
        *flags,
    )


def run_on_threads(
    program: Path, plan: Plan, data: NDArray[np.uint8], planar: bool
) -> list[NDArray[np.uint8]]:
    """Each output's bytes, in the order of its memory."""
    sizes = [int(np.prod(shape)) for shape in plan.shapes]
    regions = [data.tobytes(), b"\xab" * plan.scratch, *map(bytes, sizes)]
    targets = [((3 + i) * _REGION, 0, 1, planar) for i in range(len(sizes))]
    message = [_numbers(len(regions)), *[_numbers(len(x)) + x for x in regions], _numbers(len(plan.launches))]
    for kernel, blocks, _, arguments in calls(plan, _REGION, 2 * _REGION, targets):
        message.append(_numbers(kernel, blocks, *arguments))
    done = subprocess.run([program], input=b"".join(message), capture_output=True, timeout=200)
    if done.returncode or done.stderr:
        raise SanitizerError(done.stderr.decode(errors="replace")[:4000] or f"status {done.returncode}")
    return np.split(np.frombuffer(done.stdout, np.uint8)[-sum(sizes) :], np.cumsum(sizes)[:-1])


def _numbers(*values: int) -> bytes:
    return np.array(values, np.uint64).tobytes()
