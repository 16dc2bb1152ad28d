"""What a worker hands over in place of pixels when the device decodes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.images.view import View


class Encoded(NamedTuple):
    data: NDArray[np.uint8]  # a JPEG's bytes, or (H, W, C) pixels where only the worker can decode the file
    view: View  # relative to `data`
