"""`shardkit.keeps_geometry`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from shardkit.errors import OptionError
from shardkit.transforms.known import name_of
from shardkit.transforms.recording import Change, active, size_of, trail_of, with_trail
from shardkit.transforms.work import as_array, channels_first, dtype_of


class keeps_geometry:
    """Calls a step, and says that it moves nothing, so that boxes, masks, keypoints and pairs stay where they are.

    Args:
        step: A step of `transform`, or a function for `augment`, whose geometry the loader cannot see.
    """

    def __init__(self, step: Callable[..., Any]) -> None:
        if not callable(step) or isinstance(step, type):
            raise OptionError(f"keeps_geometry takes a step to call, not {step!r}.")
        self.step, self.__name__ = step, name_of(step)

    def __repr__(self) -> str:
        return f"keeps_geometry({self.step!r})"

    def __call__(self, image: Any, *args: Any, **kwargs: Any) -> Any:
        run = active.run
        if run is None or run.start is None or (trail := trail_of(image)) is None:
            return self.step(image, *args, **kwargs)
        size, dtype, hand_over, run.hand_over = size_of(image), dtype_of(image), run.hand_over, None
        try:
            result = self.step(image, *args, **kwargs)
        finally:
            run.hand_over = hand_over
        if size_of(result) != size:
            raise OptionError(
                f"it is wrapped in keeps_geometry, and made {size_of(result)} of an image of {size}"
            )
        if (seen := trail_of(result)) is not None and seen[0] is trail[0]:
            return with_trail(result, (*trail, *(c for c in seen[len(trail) :] if not c.moves)))
        return with_trail(result, (*trail, Change((), lambda pair: _in_form_of(result, pair, dtype))))


def _in_form_of(image: Any, pair: Any, dtype: str) -> Any:
    """A pair in the form that the step gave its image, which had this type before."""
    if dtype_of(image) != dtype:
        raise OptionError(
            f"it turns {dtype} into {dtype_of(image)} in a way that cannot be repeated on a pair. "
            "Convert in a step of its own, such as ToTensor"
        )
    if isinstance(image, torch.Tensor):
        return channels_first(pair)
    if isinstance(image, Image.Image) and not isinstance(pair, Image.Image):
        return Image.fromarray(np.squeeze(as_array(pair)))
    return as_array(pair) if isinstance(image, np.ndarray) else pair
