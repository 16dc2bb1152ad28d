"""Builds the kernels with the C++ compiler, and keeps each build under a hash of all that went into it."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from shardkit.device.jpeg import nvrtc
from shardkit.device.jpeg.launch import ARGUMENTS, Call

HERE = Path(__file__).parent
COMPILER = os.environ.get("CXX", "c++")
BUILDS = HERE.parents[1] / "build" / "kernels"
# The kernels read one scratch memory as several types, though never within a launch.
_FLAGS = ("-std=c++20", "-ffp-contract=off", "-fno-strict-aliasing")
_FOLDERS = (nvrtc.MAIN.parent, nvrtc.HEADERS[-1].parent)


def built(main: str, *flags: str) -> Path:
    parts = (
        nvrtc.source_digest(),
        (HERE / main).read_text(),
        (HERE / "cuda.h").read_text(),
        COMPILER,
        _FLAGS,
        flags,
    )
    path = BUILDS / f"{Path(main).stem}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"
    if not path.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            dir=BUILDS
        ) as folder:  # Other processes may build it at the same time.
            out = Path(folder, path.name)
            includes = [f"-I{folder}" for folder in _FOLDERS]
            subprocess.run([COMPILER, *_FLAGS, *flags, *includes, HERE / main, "-o", out], check=True)
            out.replace(path)
    return path


def serial_library(*flags: str) -> Path:
    return built("serial.cpp", "-shared", "-fPIC", *(flags or ["-O2"]))


def launcher(library: Path) -> Callable[[Iterable[Call]], None]:
    function = ctypes.CDLL(str(library)).launch
    function.argtypes, function.restype = [ctypes.c_int, ctypes.c_uint, ctypes.POINTER(ctypes.c_uint64)], None

    def launch(calls: Iterable[Call]) -> None:
        for kernel, blocks, _, arguments in calls:
            function(kernel, blocks, (ctypes.c_uint64 * ARGUMENTS)(*arguments))

    return launch
