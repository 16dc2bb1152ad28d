"""Launches a kernel at a fraction of the cost of Triton's own call."""

import functools
from typing import Any

import torch


class Launcher:
    """A kernel with its grid and its numbers fixed, so that only its tensors change from call to call.

    Triton inspects every argument of every call to choose a compiled form, which takes longer than these
    kernels run. With the numbers fixed, the choice depends only on each tensor's type and alignment.
    """

    def __init__(self, kernel: Any, programs: int, *numbers: float, warps: int = 4) -> None:
        self._grid, self._numbers = (programs, 1, 1), numbers
        self._through_triton = functools.partial(kernel[self._grid], num_warps=warps)
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        """The kernel takes these first, and then the numbers."""
        key = tuple(t if t is None else (t.dtype, t.get_device(), t.data_ptr() % 16) for t in tensors)
        if (launch := self._compiled.get(key)) is not None:
            launch(*tensors, *self._numbers)
        elif (compiled := self._through_triton(*tensors, *self._numbers)) is not None:  # None if interpreted
            self._compiled[key] = compiled[self._grid]
