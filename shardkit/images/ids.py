"""Images whose values are ids, which must never be blended."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def resize_ids(ids: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    """Each pixel takes the one under its centre, so that a mask does not drift off its image.

    The loader has another rule, which does drift, since it must give what torchvision gives.
    """
    if ids.shape == size:
        return ids
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(ids.shape, size))
    return ids[rows][:, columns]
