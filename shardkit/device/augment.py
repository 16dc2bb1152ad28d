"""Crop, flip, colour jitter and normalisation in one pass, with parameters drawn for each image."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkit.device import ops
from shardkit.device.fused import Images, apply_fused, describe_images
from shardkit.errors import OptionError

Jitter = float | Sequence[float] | None
_LARGEST_FACTOR = 1e30  # Draws are float32, and so are their products with pixels.


class Augment:
    """Augments a batch on its own device, each image differently, and returns floats in channels_last.

    The steps run in this order, and each is off by default. Integer pixels are first scaled to 0..1.

    Args:
        crop: the size of a random crop, as a side or (height, width).
        flip: the probability of a horizontal flip.
        brightness, contrast, saturation: as in `ColorJitter`, and like there in a random order.
        grayscale: the probability of turning an image grey; it keeps its channels.
        mean, std: as in `Normalize`.
        dtype: float32, float16 or bfloat16. By default float32, or the type of a batch that is float already.

    Called by itself it draws from torch's CPU generator. As a loader's `augment=` it draws from the seed,
    the epoch and the sample, and moves boxes, masks, keypoints and pairs too.
    """

    def __init__(
        self,
        *,
        crop: int | Sequence[int] | None = None,
        flip: float = 0.0,
        brightness: Jitter = None,
        contrast: Jitter = None,
        saturation: Jitter = None,
        grayscale: float = 0.0,
        mean: float | Sequence[float] | torch.Tensor | None = None,
        std: float | Sequence[float] | torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._crop = _size(crop)
        self._flip = _probability("flip", flip)
        self._grayscale = _probability("grayscale", grayscale)
        given = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
        spans = [_span(name, value) for name, value in given.items()]
        self._jitters = tuple(kind for kind, span in enumerate(spans) if span != (1, 1))
        self._spans = np.array([(k, spans[k][0], spans[k][1] - spans[k][0]) for k in self._jitters]).T.copy()
        self._last_pixel = np.array(self._crop or (1, 1))[:, None] - 1
        self._chances = np.array([[self._flip], [self._grayscale]])
        self._normalises = mean is not None or std is not None
        self._mean, self._std = ops.normalisation(
            "Augment", 0 if mean is None else mean, 1 if std is None else std
        )
        if dtype is not None and dtype not in ops.FLOATS:
            raise OptionError(f"Augment's dtype must be torch.float32, float16 or bfloat16, not {dtype!r}.")
        self._dtype = dtype
        shown = {"crop": self._crop, "flip": self._flip, **given, "grayscale": self._grayscale}
        if self._normalises:
            shown |= {"mean": self._mean, "std": self._std}
        self._shown = ", ".join(
            f"{name}={value}" for name, value in {**shown, "dtype": dtype}.items() if value
        )

    def __repr__(self) -> str:
        return f"Augment({self._shown})"

    def __call__(self, images: Any) -> Any:
        """`images` is (N, C, H, W), one (C, H, W) image, or a list of those, which a crop makes a batch."""
        if isinstance(images, torch.Tensor) and images.ndim == 3:
            return self(images[None])[0]
        if isinstance(images, list | tuple) and not images:
            return []
        dtype, channels, sizes = describe_images("Augment", images)
        uniforms = torch.rand(len(images), ops.COLUMNS, dtype=torch.float64, device="cpu").numpy()
        self._check(channels, None)
        batch: Images = images if isinstance(images, torch.Tensor) else list(images)
        fused_ops = self._fused(dtype, None)
        draws = self._draw(uniforms, sizes) if self._random else None
        return apply_fused(batch, fused_ops, draws, torch.channels_last)

    @property
    def _colours(self) -> bool:
        return bool(self._jitters or self._grayscale)

    @property
    def _random(self) -> bool:
        return self._moves or self._colours

    @property
    def _moves(self) -> bool:
        return bool(self._crop or self._flip)

    def _check(self, channels: int | None, size: Sequence[int] | None) -> None:
        if channels is not None:
            ops.check_channels("Augment", self._mean, self._std, channels)
            if self._colours and channels not in (1, 3):
                raise OptionError(
                    f"Augment's colour steps need 1 or 3 channels, and the images have {channels}. "
                    "A batch is (N, C, H, W)."
                )
        if size is not None and self._crop and (self._crop[0] > size[0] or self._crop[1] > size[1]):
            raise OptionError(
                f"Augment's crop of {self._crop[0]}x{self._crop[1]} does not fit in an image of "
                f"{size[0]}x{size[1]}. Crop less, or resize the images first."
            )

    def _fused(self, dtype: torch.dtype, before: ops.FusedOps | None) -> ops.FusedOps:
        """These steps for images of this type, joined to a conversion that comes before them."""
        if before is None:
            if not dtype.is_floating_point and dtype not in ops.FULL_SCALE:
                raise OptionError(f"Augment takes uint8, uint16 or float images, not {dtype}.")
            before = ops.FusedOps(
                dtype if dtype.is_floating_point else torch.float32, 1 / ops.FULL_SCALE.get(dtype, 1)
            )
        elif self._colours and dtype in ops.FULL_SCALE and before.scale == 1:
            raise OptionError("Augment's colour steps need values from 0 to 1. Give ToDtype scale=True.")
        mean, std = (self._mean, self._std) if self._normalises else (before.mean, before.std)
        flips, grays = self._flip > 0, self._grayscale > 0
        return ops.FusedOps(
            self._dtype or before.dtype, before.scale, self._crop, flips, self._jitters, grays, mean, std
        )

    def _draw(self, uniforms: NDArray[np.float64], sizes: NDArray[np.int64]) -> NDArray[np.float32]:
        """A row of parameters for each row of uniforms. Resumed runs depend on the columns' order."""
        # NumPy is slow along rows of two or three values, so this works on the transpose.
        columns, draws = uniforms.T.copy(), np.zeros(uniforms.shape[::-1], np.float32)
        if self._crop and len(uniforms):
            places = sizes.T - self._last_pixel  # how many places the crop can take along each axis
            if places.min() < 1:
                self._check(None, sizes[places.min(0).argmin()].tolist())
            draws[: ops.FLIP] = np.floor(columns[: ops.FLIP] * places)
        draws[ops.FLIP : ops.ORDER] = columns[ops.FLIP : ops.ORDER] < self._chances
        if count := len(self._jitters):
            kinds, lowest, spread = self._spans.take(columns[ops.ORDER : ops.ORDER + count].argsort(0), 1)
            draws[ops.ORDER : ops.ORDER + count] = kinds
            draws[ops.FACTOR : ops.FACTOR + count] = (
                lowest + spread * columns[ops.FACTOR : ops.FACTOR + count]
            )
        return draws.T.copy()


def _size(crop: Any) -> tuple[int, int] | None:
    if crop is None:
        return None
    sides = tuple(crop) if isinstance(crop, Sequence) else (crop, crop)
    if len(sides) != 2 or not all(
        isinstance(s, Integral) and s is not True and 0 < int(s) < 1 << 31 for s in sides
    ):
        raise OptionError(f"Augment's crop must be a positive whole number or (height, width), not {crop!r}.")
    return int(sides[0]), int(sides[1])


def _within(value: Any, most: float) -> bool:
    return isinstance(value, Real) and not value < 0 and value <= most


def _probability(name: str, value: Any) -> float:
    # A user who writes flip=True means "at random", and would get "always".
    if value is True or not isinstance(value, Real) or not _within(value, 1):
        raise OptionError(f"Augment's {name} is a probability from 0 to 1, such as 0.5, not {value!r}.")
    return float(value)


def _span(name: str, value: Any) -> tuple[float, float]:
    if value is None:
        return 1, 1
    if isinstance(value, Real) and _within(value, _LARGEST_FACTOR):
        return max(0, 1 - float(value)), 1 + float(value)
    if (
        isinstance(value, Sequence)
        and len(value) == 2
        and all(_within(end, _LARGEST_FACTOR) for end in value)
    ):
        low, high = map(float, value)
        if low <= high:
            return low, high
    raise OptionError(
        f"Augment's {name} must be a strength of 0 or more, or (lowest, highest) factors, not {value!r}."
    )
