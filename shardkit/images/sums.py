"""Takes an image's exact per-channel sums, from which statistics are computed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit import native


def image_sums(pixels: NDArray[Any]) -> NDArray[np.int64]:
    """For each channel of (H, W, C) uint8 or uint16 pixels: count, sum, sum of squares, min and max."""
    height, width, channels = pixels.shape
    rows: list[tuple[Any, ...]]
    if native.BUILT and pixels.dtype == np.uint8 and channels <= 4:
        rows = native.channel_sums(np.ascontiguousarray(pixels), channels)
    else:
        planes = (pixels[:, :, channel].astype(np.int64).ravel() for channel in range(channels))
        rows = [(plane.sum(), plane @ plane, plane.min(), plane.max()) for plane in planes]
    return np.array([(height * width, *row) for row in rows], dtype=np.int64)
