"""Checks the options that choose what an epoch holds, and turns them into a `Selection`."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkit.errors import OptionError
from shardkit.loader.order.selection import Selection
from shardkit.options import whole_number
from shardkit.shards.columns import column
from shardkit.shards.subsets import Chosen


def select(chosen: Chosen, weights: Any, mix: Any, epoch_size: int | None, shuffle: bool) -> Selection:
    size = None if epoch_size is None else whole_number("epoch_size", epoch_size, 1, 1 << 32)
    groups = None
    if weights is not None and mix is not None:
        raise OptionError("weights and mix cannot be given together. Fold each dataset's share into weights.")
    if mix is not None:
        weights, groups = _mixed(chosen.sizes, mix)
    elif isinstance(weights, str):
        weights, groups = _balanced(chosen, weights)
    elif weights is not None:
        weights = _checked("weights", weights, sum(chosen.sizes), "sample")
    return Selection(chosen.catalog.counts, chosen.samples, weights, groups, size, shuffle)


def _mixed(sizes: list[int], mix: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    shares = _checked("mix", mix, len(sizes), "dataset").astype(np.float64)
    for number, (share, size) in enumerate(zip(shares, sizes)):
        if share and not size:
            raise OptionError(f"mix gives a share to data[{number}], which has no samples.")
    groups = np.repeat(np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes))), sizes)
    return shares / np.maximum(sizes, 1), groups


def _balanced(chosen: Chosen, word: str) -> tuple[NDArray[Any], NDArray[Any]]:
    if word != "balanced":
        raise OptionError(f'weights must be "balanced" or a number for each sample, not {word!r}.')
    chosen.catalog.require(["label"])
    if "label" not in chosen.catalog.fields:
        raise OptionError(
            f'weights="balanced" needs one label an image, and {chosen.catalog.name} has no field "label". Give '
            "a number for each sample instead: Dataset.column reads any field."
        )
    labels = column(chosen.catalog, "label")
    labels = labels if chosen.samples is None else labels[chosen.samples]
    classes, counts = np.unique(labels, return_counts=True)
    return 1 / counts, classes.searchsorted(labels).astype(np.min_scalar_type(len(classes)))


def _checked(option: str, given: Any, length: int, noun: str) -> NDArray[Any]:
    """A copy, so that a later change to the user's array cannot put the ranks out of step."""
    if isinstance(given, torch.Tensor):  # NumPy has no bfloat16, which losses under autocast may be.
        given = given.detach().to("cpu", torch.float32 if given.dtype == torch.bfloat16 else given.dtype)
    try:
        values = np.array(np.asarray(given))
    except (ValueError, TypeError):
        values = np.array(None)
    if values.dtype.kind not in "biuf" or values.ndim != 1:
        raise OptionError(f"{option} must be a flat list of numbers, one for each {noun} of data.")
    if len(values) != length:
        raise OptionError(
            f"{option} has {len(values):,} numbers, and data has {length:,} {noun}(s). Give one for each {noun}."
        )
    if not (values.min() >= 0 and np.isfinite(values.max())):
        first = np.flatnonzero(~(np.isfinite(values) & (values >= 0)))[0]
        raise OptionError(f"{option}[{first}] is {values[first]}. Each must be finite, and 0 or more.")
    if not values.max():
        raise OptionError(f"{option} is all zeros, so nothing could be chosen.")
    return values
