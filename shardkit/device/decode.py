"""Decodes a batch of JPEGs on the device, with nvJPEG on CUDA, and crops and resizes them there."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import resize

from shardkit.device import kernels
from shardkit.device.transfer import upload
from shardkit.errors import DamageError, printable, warn_once
from shardkit.images.codecs import decode
from shardkit.images.jpeg import encode_jpeg, read_header
from shardkit.images.run import run
from shardkit.images.view import Encoded, View

Decoder = Callable[[list[torch.Tensor]], list[torch.Tensor]]


def decode_batch(items: list[Encoded], device: torch.device) -> torch.Tensor | list[torch.Tensor]:
    """RGB uint8 images: a channels_last batch where their sizes agree, and otherwise a list."""
    usual = [_is_usual(item.data) for item in items]
    decoded = iter(_decode([item.data for item, taken in zip(items, usual) if taken], device))
    images = [next(decoded) if taken else _by_host(item.data, device) for item, taken in zip(items, usual)]
    views = [item.view for item in items]
    for i, (image, view) in enumerate(zip(images, views)):
        if view.top + view.height > image.shape[1] or view.left + view.width > image.shape[2]:
            raise DamageError(
                f"image {i} of a batch decodes to {image.shape[1]}x{image.shape[2]}, smaller than its "
                "shard says. Run `shardkit verify` on the dataset."
            )
    if len({(view.out_height, view.out_width) for view in views}) == 1:
        return _apply_views(images, views)
    return [_apply_views([image], [view])[0] for image, view in zip(images, views)]


def _is_usual(data: NDArray[np.uint8]) -> bool:
    """Only YCbCr and grey JPEGs go to nvJPEG: a colour space that it misread would raise no error."""
    header = read_header(data) if data.ndim == 1 else None
    return header is not None and header.colour_space in ("YCbCr", "Gray")


def _decode(jpegs: list[NDArray[np.uint8]], device: torch.device) -> list[torch.Tensor]:
    if not jpegs:
        return []
    decoder = _decoder(device) if device.type in ("cpu", "cuda") else None
    if decoder is not None:
        if device.type == "cuda":
            # nvJPEG writes from its own stream, into memory that this one has freed but may still read.
            torch.cuda.current_stream(device).record_event().synchronize()
        try:
            return decoder([torch.from_numpy(np.require(jpeg, None, ["C", "W"])) for jpeg in jpegs])
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            # One file fails the whole call. Halving finds it, and leaves the others in large batches.
            if half := len(jpegs) // 2:
                return _decode(jpegs[:half], device) + _decode(jpegs[half:], device)
    return [_by_host(jpeg, device) for jpeg in jpegs]


def _decode_on_host(jpeg: NDArray[np.uint8]) -> NDArray[np.uint8]:
    try:
        return decode(jpeg.tobytes())
    except DamageError as error:
        raise DamageError(
            f'a JPEG cannot be decoded: {printable(error)}. Load without decode="device" to learn which.'
        ) from None


def _by_host(data: NDArray[np.uint8], device: torch.device) -> torch.Tensor:
    pixels = _decode_on_host(data) if data.ndim == 1 else data
    image = upload(torch.from_numpy(np.require(pixels, None, ["C", "W"])), device)
    return image.view(*image.shape[:2], -1).permute(2, 0, 1).expand(3, -1, -1)


def _libraries(device: torch.device) -> list[Decoder]:
    def by_torchcodec(jpegs: list[torch.Tensor]) -> list[torch.Tensor]:
        from torchcodec.decoders import decode_jpeg

        return list(decode_jpeg(jpegs, mode="RGB", device=device))

    def by_torchvision(jpegs: list[torch.Tensor]) -> list[torch.Tensor]:
        from torchvision.io import ImageReadMode, decode_jpeg

        return decode_jpeg(jpegs, mode=ImageReadMode.RGB, device=device)

    return [by_torchcodec, by_torchvision]


@functools.cache
def _decoder(device: torch.device) -> Decoder | None:
    """The first library that decodes a trial JPEG on this device: either may be missing, or lack nvJPEG."""
    trial = encode_jpeg(np.zeros((16, 16, 3), np.uint8), 95)
    for decoder in _libraries(device):
        try:
            decoder([torch.frombuffer(bytearray(trial), dtype=torch.uint8)])
        except (ImportError, OSError, RuntimeError):
            continue
        return decoder
    if device.type == "cuda":
        warn_once(
            'decode="device" finds no nvJPEG, so one thread decodes every image, which is slow. '
            "Install a CUDA build of torchcodec, or leave decode out."
        )
    return None


def _apply_views(images: list[torch.Tensor], views: list[View]) -> torch.Tensor:
    device = images[0].device
    shape = (len(images), 3, views[0].out_height, views[0].out_width)
    out = torch.empty(shape, dtype=torch.uint8, device=device, memory_format=torch.channels_last)
    if kernels.attempt("views", device, images, views, out) is not None:
        return out
    for i, (image, view) in enumerate(zip(images, views)):
        if image.is_cpu:
            run(image.permute(1, 2, 0).numpy(), [view], out[i].permute(1, 2, 0).numpy())
            continue
        image = image[:, view.top : view.top + view.height, view.left : view.left + view.width]
        if view.mirror_before:
            image = image.flip(-1)
        mode = InterpolationMode.BICUBIC if view.bicubic else InterpolationMode.BILINEAR
        # Pillow and torch's CPU clamp and round after the horizontal pass; one call on a GPU would not.
        for height in view.height, view.resized_height:
            image = resize(image, [height, view.resized_width], mode, antialias=True)
        image = image.narrow(1, view.out_top, view.out_height).narrow(2, view.out_left, view.out_width)
        out[i] = image.flip(-1) if view.mirror_after else image
    return out
