"""Loads the compiled kernels and launches them, through the CUDA driver."""

import contextlib
import ctypes
from collections.abc import Iterable, Iterator, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from shardkit.device.jpeg.nvrtc import KERNELS
from shardkit.device.jpeg.pack import Plan
from shardkit.errors import ShardkitError

Call = tuple[int, int, int, tuple[int, ...]]  # a kernel's number, its blocks and threads, and its arguments
Target = tuple[int, int, int, bool]  # an output's address, its levels' or 0, an item's bytes, and `planar`
ARGUMENTS = 8

# cuda.h renames some functions, and the library's plain names are those of older versions.
_SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuModuleLoadData": [POINTER(c_void_p), c_void_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)],
}


def calls(plan: Plan, data: int, scratch: int, targets: Sequence[Target]) -> Iterator[Call]:
    """A plan's launches, given the addresses of its memory."""
    for kernel, blocks, threads, jobs, count, output in plan.launches:
        yield kernel, blocks, threads, (data, scratch, data + jobs, count, *targets[output])


class Module:
    """The kernels in a device's primary context, which is the one that torch uses. They stay loaded."""

    def __init__(self, cuda: Any, index: int, image: bytes) -> None:
        self._functions = {}
        for name, argtypes in _SIGNATURES.items():
            # These keep the GIL, since winning it back from another thread costs far more than a launch.
            address = ctypes.cast(getattr(cuda, name), c_void_p).value or 0
            self._functions[name] = ctypes.PYFUNCTYPE(c_int, *argtypes)(address)
        self._context, self._kernels = c_void_p(), [c_void_p() for _ in KERNELS]
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device := c_int()), index)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        with self._current():
            self._call("cuModuleLoadData", byref(module := c_void_p()), image)
            for kernel, name in zip(self._kernels, KERNELS):
                self._call("cuModuleGetFunction", byref(kernel), module, name.encode())

    def launch(self, wanted: Iterable[Call], stream: int) -> None:
        """The driver copies the arguments during each call, so one array serves them all."""
        values = (c_uint64 * ARGUMENTS)()
        start = ctypes.addressof(values)
        pointers = (c_void_p * ARGUMENTS)(*range(start, start + 8 * ARGUMENTS, 8))
        with self._current():
            for kernel, blocks, threads, arguments in wanted:
                values[:] = [*arguments]
                grid = (blocks, 1, 1, threads, 1, 1)
                self._call("cuLaunchKernel", self._kernels[kernel], *grid, 0, stream, pointers, None)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """This thread may have no context yet, or another device's."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._functions["cuCtxPopCurrent_v2"](byref(c_void_p()))

    def _call(self, function: str, *args: Any) -> None:
        if status := self._functions[function](*args):
            self._functions["cuGetErrorName"](status, byref(name := c_char_p()))
            raise ShardkitError(f"{function} failed with {name.value.decode() if name.value else status}")
