"""Sums each image on its own device, and brings the sums to the host without making anything wait."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardkit.device import kernels
from shardkit.device.ops import FULL_SCALE
from shardkit.errors import OptionError
from shardkit.images.sums import image_sums

_FETCH_AT = 1 << 18  # values that may gather on a device before they start for the host
_CACHED_VALUES = 1 << 17  # The wide copies that torch needs are made this many values at a time on the CPU,
_DEVICE_VALUES = 1 << 25  # and this many elsewhere.


def as_batches(value: Any) -> list[torch.Tensor]:
    """What `Stats.update` was given, as (N, C, H, W) tensors that are not empty."""
    if isinstance(value, list | tuple):
        return [batch for item in value for batch in as_batches(item)]
    if not isinstance(value, torch.Tensor) or value.ndim not in (3, 4):
        found = f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
        raise OptionError(
            f"Stats.update takes (N, C, H, W) or (C, H, W) tensors, or a list of them, and got {found}. "
            "Give it the images alone, as tensors."
        )
    if value.dtype not in FULL_SCALE and not value.is_floating_point():
        raise OptionError(f"Stats.update takes uint8, uint16 or float images, not {value.dtype}.")
    batch = value if value.ndim == 4 else value[None]
    if len(batch) and not batch.numel():
        raise OptionError(f"Stats.update got images with no pixels, of shape {tuple(value.shape)}.")
    return [batch] if len(batch) else []


class _Part(NamedTuple):
    # (N, C, pieces, 4): sum, sum of squares, min, max; for floats mean, variance, min, max
    values: torch.Tensor
    pixels: int
    full_scale: int  # 0 for floats


class Summer:
    """Takes batches, and gives (N, C, 5) arrays: an image's pixels, then its four values."""

    def __init__(self) -> None:
        self._done: list[tuple[NDArray[Any], int]] = []
        self._parts: list[_Part] = []  # on the device, all made on `_stream`
        self._stream: torch.Stream | None = None
        self._held = 0
        self._fetching: deque[tuple[torch.Event, list[_Part]]] = deque()

    def add(self, images: torch.Tensor) -> None:
        full_scale = FULL_SCALE.get(images.dtype, 0)
        values = kernels.attempt("sums", images.device, images) if images.dtype == torch.uint8 else None
        if values is None and images.is_cpu and full_scale:
            pixels = images.permute(0, 2, 3, 1).numpy()
            self._done.append((np.stack([image_sums(image) for image in pixels]), full_scale))
            return
        values = _in_torch(images.detach()) if values is None else values
        part = _Part(values, images.shape[2] * images.shape[3], full_scale)
        if images.is_cpu:
            self._done.append(_rows(part))
            return
        stream = torch.accelerator.current_stream(images.device)
        # In torch 2.11 a stream is neither equal nor unequal to None.
        if self._stream is None or stream != self._stream or self._held >= _FETCH_AT:
            self._fetch()
            self._stream = stream
        self._parts.append(part)
        self._held += values.numel()

    def take(self, *, wait: bool) -> list[tuple[NDArray[Any], int]]:
        """The results that have reached the host, each with its full scale; with `wait`, all of them."""
        if wait:
            self._fetch()
        while self._fetching and (wait or self._fetching[0][0].query()):
            arrived, parts = self._fetching.popleft()
            arrived.synchronize()
            self._done += map(_rows, parts)
        done, self._done = self._done, []
        return done

    def _fetch(self) -> None:
        if self._stream is None or not self._parts:
            return
        alike: dict[tuple[Any, ...], list[torch.Tensor]] = {}
        for values, pixels, full_scale in self._parts:
            alike.setdefault((pixels, full_scale, values.shape[1:]), []).append(values)
        with self._stream:
            parts = [
                _Part(_joined(torch.cat(group)).to("cpu", non_blocking=True), pixels, full_scale)
                for (pixels, full_scale, _), group in alike.items()
            ]
            self._fetching.append((self._stream.record_event(), parts))
        self._parts, self._held = [], 0


def _joined(values: torch.Tensor) -> torch.Tensor:
    """Each image's pieces as one. Only integer sums come in several."""
    if values.shape[2] == 1:
        return values
    low, high = values[..., 2:3].amin(2, keepdim=True), values[..., 3:].amax(2, keepdim=True)
    return torch.cat([values[..., :2].sum(2, keepdim=True), low, high], -1)


def _rows(part: _Part) -> tuple[NDArray[Any], int]:
    values = _joined(part.values)[:, :, 0].numpy()
    rows = np.empty((*values.shape[:2], 5), np.int64 if part.full_scale else np.float64)
    rows[..., 0], rows[..., 1:] = part.pixels, values
    return rows, part.full_scale


def _in_torch(images: torch.Tensor) -> torch.Tensor:
    floats = images.is_floating_point()
    wide = torch.int64 if not floats else torch.float32 if images.is_mps else torch.float64
    step = max(1, (_CACHED_VALUES if images.is_cpu else _DEVICE_VALUES) // images[0].numel())
    results = []
    for chunk in images.split(step):
        # Rows first: torch vectorises that in either layout, and not a sum over channels_last pixels.
        x = chunk.to(wide, copy=True)
        low, high, first = x.amin(2).amin(2), x.amax(2).amax(2), x.sum(2).sum(2)
        if floats:
            pixels = x.shape[2] * x.shape[3]
            first /= pixels
            row = torch.empty_like(x[:, :, :1]).copy_(first[:, :, None, None])
            second = x.sub_(row).square_().sum(2).sum(2) / pixels
        else:
            second = x.square_().sum(2).sum(2)
        results.append(torch.stack([first, second, low, high], -1))
    return torch.cat(results)[:, :, None]
