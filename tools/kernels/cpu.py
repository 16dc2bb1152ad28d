"""The GPU's kernels, built for the CPU, behind the same `Kernels.run`."""

import functools

import torch

from shardkit.device.jpeg.kernels import Kernels
from tools.kernels.build import launcher, serial_library


@functools.cache
def cpu_kernels() -> Kernels:
    return Kernels(torch.device("cpu"), launcher(serial_library()))
