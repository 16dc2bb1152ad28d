"""A table of levels gives the floats that torch computes, bit for bit."""

import pytest
import torch
from torchvision.transforms.v2 import functional as F

from shardkit.device import levels
from shardkit.images.unconverted import Patch, Unconverted
from tests.device.backends import noise
from tests.transforms.oracle import bits

FORMATS = [torch.channels_last, torch.contiguous_format]


def converted(images, dtype):
    channels = images.shape[-3]
    floats = F.to_dtype(images, dtype, scale=True)
    return F.normalize(floats, [0.49, 0.46, 0.41][:channels], [0.27, 0.26, 0.28][:channels])


def table(channels, dtype):
    return levels.as_levels(converted(torch.arange(256).byte().repeat(channels, 1, 1), dtype)[:, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
def test_a_batch_gets_torchs_floats_and_its_erased_patches(device, dtype, memory_format):
    for channels, channels_last in (3, True), (3, False), (1, True):
        images = noise(3, channels, 27, 31, channels_last=channels_last)
        wanted, values = converted(images, dtype), []
        patches = (
            Patch(0, 2, 3, 5, 7, (channels, 5, 7)),
            Patch(2, 20, 0, 7, 31, (channels, 1, 1)),
            Patch(2, 18, 4, 4, 4, (1, 1, 1)),
        )
        for seed, (row, top, left, height, width, shape) in enumerate(patches):
            values.append(noise(*shape, dtype=dtype, seed=seed))
            wanted[row, :, top : top + height, left : left + width] = values[-1]
        flat = torch.cat([each.ravel() for each in values]).to(device)
        got = levels.finish(
            Unconverted(images.to(device), table(channels, dtype), patches, flat), memory_format
        )
        assert (got.device.type, got.dtype, got.shape) == (device.type, dtype, images.shape)
        assert got.is_contiguous(memory_format=memory_format)
        assert torch.equal(bits(got.cpu()), bits(wanted))


@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 4), (1, 3, 1, 1), (0, 3, 5, 4)], ids=str)
def test_one_image_one_pixel_and_no_image_keep_their_shapes(device, shape, memory_format):
    images = noise(*shape)
    got = levels.finish(Unconverted(images.to(device), table(3, torch.float32)), memory_format)
    assert torch.equal(got.cpu(), converted(images, torch.float32))
