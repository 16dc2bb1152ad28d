"""Ways from packed photos to pixels."""

import numpy as np
import torch

from shardkit import native
from shardkit.device.jpeg.cases import on_cpu
from shardkit.device.jpeg.pack import join, pack_jpeg
from shardkit.images.jpeg import decode_jpeg


def joined(outputs):
    buffer = torch.empty(0, dtype=torch.uint8)
    return join(outputs, lambda size: buffer.resize_(size).numpy()), buffer


def results(kernels, outputs, levels=None, planar=False):
    plan, buffer = joined(outputs)
    return kernels.run(plan, buffer.to(kernels.device), levels or [None] * len(outputs), planar)


def assert_views(kernels, photo, pixels, programs):
    for ops, ours in zip(
        programs, results(kernels, [[(photo, i)] for i in range(len(programs))]), strict=True
    ):
        assert np.array_equal(ours[0].permute(1, 2, 0).cpu().numpy(), on_cpu(pixels, ops)), ops


def assert_jpeg(kernels, jpeg, programs, tile=0):
    assert_views(
        kernels, pack_jpeg(jpeg, native.build_index(jpeg, tile), programs), decode_jpeg(jpeg), programs
    )
