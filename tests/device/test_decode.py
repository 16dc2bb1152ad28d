import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

import shardkit as sk
from shardkit.device import decode
from shardkit.device.decode import decode_batch
from shardkit.images.view import Encoded, View
from tests.device.backends import INTERPRETING, noise
from tests.extension import needs_uint8_resize

VIEWS = [
    View(3, 5, 50, 61, False, 20, 24, 0, 0, 20, 24, True, False),
    View(0, 0, 64, 80, True, 30, 37, 5, 6, 20, 24, False, False),
    View(10, 10, 7, 9, False, 20, 24, 0, 0, 20, 24, False, False),
    View(0, 0, 64, 80, True, 25, 90, 5, 66, 20, 24, True, True),
    View(44, 56, 20, 24, False, 20, 24, 0, 0, 20, 24, True, True),
]
VIEWS = [view._replace(as_torch=True) for view in VIEWS]
WHOLE = View(0, 0, 64, 80, False, 64, 80, 0, 0, 64, 80, False, False)


def picture(seed=0):
    return Image.fromarray(noise(64, 80, 3, seed=seed).numpy()).filter(ImageFilter.GaussianBlur(3))


def jpeg(image, **options):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=92, **options)
    return np.frombuffer(file.getvalue(), np.uint8)


def by_pillow(data):
    return np.array(Image.open(io.BytesIO(data.tobytes())).convert("RGB"))


def by_torchvision(pixels, v):
    image = F.to_image(pixels) if v.as_torch else Image.fromarray(pixels)
    image = F.crop(image, v.top, v.left, v.height, v.width)
    image = F.horizontal_flip(image) if v.mirror_before else image
    mode = InterpolationMode.BICUBIC if v.bicubic else InterpolationMode.BILINEAR
    image = F.resize(image, [v.resized_height, v.resized_width], mode)
    image = F.crop(image, v.out_top, v.out_left, v.out_height, v.out_width)
    return F.to_image(F.horizontal_flip(image) if v.mirror_after else image)


def difference(got, expected):
    assert got.shape == expected.shape
    return (got.cpu().int() - expected.int()).abs().max().item()


@needs_uint8_resize
def test_views_match_torchvision(device):
    pixels = [noise(64, 80, 3, seed=i).numpy() for i in range(len(VIEWS))]
    got = decode_batch([Encoded(*item) for item in zip(pixels, VIEWS)], device)
    assert got.dtype == torch.uint8
    assert got.is_contiguous(memory_format=torch.channels_last)
    errors = [difference(image, by_torchvision(*item)) for image, *item in zip(got, pixels, VIEWS)]
    exact = device.type == "cpu" and not INTERPRETING
    assert all(error <= limit for error, limit in zip(errors, [0] * 5 if exact else [1, 1, 1, 2, 0])), errors


def test_views_match_where_torchvision_resizes_in_floats(monkeypatch):
    """As it does on every device but the CPU."""

    def in_floats(image, *args, **options):
        return F.resize(image.float(), *args, **options).clamp(0, 255).round().byte()

    monkeypatch.setattr(decode, "resize", in_floats)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    pixels = [noise(64, 80, 3, seed=i).numpy() for i in range(len(VIEWS))]
    got = decode_batch([Encoded(*item) for item in zip(pixels, VIEWS)], torch.device("cpu"))
    errors = [difference(image, by_torchvision(*item)) for image, *item in zip(got, pixels, VIEWS)]
    assert all(error <= limit for error, limit in zip(errors, [1, 1, 1, 2, 0])), errors


def test_every_kind_of_jpeg_in_one_batch(device):
    files = [jpeg(picture(s), subsampling=s) for s in range(3)]
    files += [
        jpeg(picture(3), progressive=True),
        jpeg(picture(4).convert("L")),
        jpeg(picture(5).convert("CMYK")),
    ]
    files += [jpeg(picture(6), restart_marker_rows=1), jpeg(picture(7), keep_rgb=True, subsampling=0)]
    grey = noise(64, 80, 1).numpy()
    got = decode_batch([Encoded(data, WHOLE) for data in [*files, grey]], device)
    errors = [difference(image, by_torchvision(by_pillow(data), WHOLE)) for image, data in zip(got, files)]
    # nvJPEG has its own inverse DCT and chroma upsampling.
    limits = [0] * 8 if device.type == "cpu" else [8, 8, 8, 8, 8, 0, 8, 0]
    assert all(error <= limit for error, limit in zip(errors, limits)), errors
    assert torch.equal(got[-1].cpu(), torch.from_numpy(grey).permute(2, 0, 1).expand(3, -1, -1))


def test_mixed_sizes_give_a_list(device):
    data = noise(64, 80, 3).numpy()
    got = decode_batch([Encoded(data, WHOLE), Encoded(data, VIEWS[4])], device)
    assert [difference(image, by_torchvision(data, v)) for image, v in zip(got, (WHOLE, VIEWS[4]))] == [0, 0]


def test_only_the_file_that_the_decoder_refuses_goes_to_the_host(monkeypatch):
    files = [jpeg(picture(i)) for i in range(7)]
    real, taken = decode._decoder(torch.device("cpu")), []

    def choosy(jpegs):
        if any(np.array_equal(data.numpy(), files[4]) for data in jpegs):
            raise RuntimeError("not supported")
        taken.extend(jpegs)
        return real(jpegs)

    monkeypatch.setattr(decode, "_decoder", lambda device: choosy)
    got = decode_batch([Encoded(data, WHOLE) for data in files], torch.device("cpu"))
    assert len(taken) == 6
    assert [difference(i, by_torchvision(by_pillow(data), WHOLE)) for i, data in zip(got, files)] == [0] * 7


def test_real_photos(shared):
    files = [
        np.fromfile(path, np.uint8) for path in sorted((shared / "photos").rglob("*.[jJ][pP]*[gG]"))[::40]
    ]
    pixels = [by_pillow(data) for data in files]
    views = [View(0, 0, *p.shape[:2], False, 64, 64, 0, 0, 64, 64, True, False) for p in pixels]
    got = decode_batch([Encoded(*item) for item in zip(files, views)], torch.device("cpu"))
    assert len(got) > 3
    assert torch.equal(got, torch.stack([by_torchvision(*item) for item in zip(pixels, views)]))


def test_damage_is_an_error(device):
    with pytest.raises(sk.ShardkitError, match="cannot be decoded"):
        decode_batch([Encoded(jpeg(picture()), WHOLE), Encoded(jpeg(picture())[:100], WHOLE)], device)
    with pytest.raises(sk.ShardkitError, match="smaller than"):
        decode_batch([Encoded(jpeg(picture().resize((8, 8))), WHOLE)], device)


@pytest.mark.gpu
def test_nvjpeg_is_found():
    assert decode._decoder(torch.device("cuda", 0)) is not None
