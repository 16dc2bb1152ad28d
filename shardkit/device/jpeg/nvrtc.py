"""Compiles the kernels with the NVRTC that torch's wheels bring, and keeps the result on disk."""

import contextlib
import ctypes
import functools
import hashlib
import os
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from shardkit.errors import ShardkitError
from shardkit.storage.folder import write_file
from shardkit.storage.local import LocalFolder

KERNELS = ("decode", "colour", "prepare", "apply", "store")  # by their numbers in layout.h
MAIN = Path(__file__).with_name("cuda") / "kernels.cu"
HEADERS = (*sorted(MAIN.parent.glob("*.cuh")), Path(__file__).parents[2] / "native" / "pack" / "layout.h")

# A fused multiply-add rounds otherwise than the CPU path. Division is exact and tiny floats are kept by default.
_OPTIONS = ("--fmad=false", "--std=c++17", "--device-as-default-execution-space")
_SIGNATURES: dict[str, list[Any]] = {
    "nvrtcVersion": [POINTER(c_int), POINTER(c_int)],
    "nvrtcGetErrorString": [c_int],
    "nvrtcGetNumSupportedArchs": [POINTER(c_int)],
    "nvrtcGetSupportedArchs": [POINTER(c_int)],
    "nvrtcCreateProgram": [POINTER(c_void_p), c_char_p, c_char_p, c_int, *[POINTER(c_char_p)] * 2],
    "nvrtcCompileProgram": [c_void_p, c_int, POINTER(c_char_p)],
    "nvrtcDestroyProgram": [POINTER(c_void_p)],
    **{f"nvrtcGet{what}Size": [c_void_p, POINTER(c_size_t)] for what in ("CUBIN", "PTX", "ProgramLog")},
    **{f"nvrtcGet{what}": [c_void_p, c_char_p] for what in ("CUBIN", "PTX", "ProgramLog")},
}


@functools.cache
def library() -> Any:
    import torch

    if not torch.version.cuda:
        raise ShardkitError("this build of torch has no CUDA, and so no NVRTC")
    major = torch.version.cuda.partition(".")[0]
    if sys.platform == "win32":
        name, builtins = f"nvrtc64_{'112' if major == '11' else major + '0'}_0.dll", "nvrtc-builtins64_*.dll"
    else:
        name, builtins = (
            f"libnvrtc.so.{'11.2' if major == '11' else major}",
            f"libnvrtc-builtins.so.{major}.*",
        )
    home = Path(torch.__file__).parent
    wheels = [
        Path(root, "nvidia", x, "lib")
        for root in (str(home.parent), *sys.path)
        for x in (f"cu{major}", "cuda_nvrtc")
    ]
    folder = next((folder for folder in (home / "lib", *wheels) if (folder / name).is_file()), None)
    try:
        # NVRTC opens its builtins by name, which finds them outside the search path only if they are loaded.
        for path in folder.glob(builtins) if folder else ():
            ctypes.CDLL(str(path))
        nvrtc = ctypes.CDLL(str(folder / name) if folder else name)
        for function, argtypes in _SIGNATURES.items():
            getattr(nvrtc, function).argtypes = argtypes
    except (OSError, AttributeError) as error:
        raise ShardkitError(f"NVRTC cannot be loaded: {error}") from None
    nvrtc.nvrtcGetErrorString.restype = c_char_p
    return nvrtc


def architectures() -> list[int]:
    """The compute capabilities that NVRTC knows, such as 90."""
    _call("nvrtcGetNumSupportedArchs", byref(count := c_int()))
    _call("nvrtcGetSupportedArchs", known := (c_int * count.value)())
    return list(known)


def target_for(capability: int) -> str:
    """The card's own code, or else the newest PTX that its driver can finish compiling."""
    if not (older := [known for known in architectures() if known <= capability]):
        raise ShardkitError(f"NVRTC does not compile for compute capability {capability / 10}")
    return f"sm_{capability}" if capability in older else f"compute_{max(older)}"


def source_digest() -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in (MAIN, *HEADERS))).hexdigest()


def compiled(target: str) -> bytes:
    """A cubin for "sm_90", or PTX with its final zero for "compute_90"."""
    texts, names = [path.read_bytes() for path in HEADERS], [path.name.encode() for path in HEADERS]
    options = [option.encode() for option in (f"--gpu-architecture={target}", *_OPTIONS)]
    program, source = c_void_p(), (MAIN.read_bytes(), MAIN.name.encode())
    _call("nvrtcCreateProgram", byref(program), *source, len(names), _strings(texts), _strings(names))
    try:
        _call("nvrtcCompileProgram", program, len(options), _strings(options))
        return _fetched(program, "CUBIN" if target.startswith("sm_") else "PTX")
    except ShardkitError as error:
        log = _fetched(program, "ProgramLog").decode(errors="replace").strip("\0\n")
        raise ShardkitError(f"{error}: {log[:1000]}") from None
    finally:
        library().nvrtcDestroyProgram(byref(program))


def cached(target: str) -> bytes:
    """A file starts with its own hash, since the driver may crash on a damaged cubin. Ranks may write it at once."""
    _call("nvrtcVersion", byref(major := c_int()), byref(minor := c_int()))
    key = hashlib.sha256(repr((source_digest(), _OPTIONS, major.value, minor.value)).encode()).hexdigest()
    path = cache_folder() / f"{target}-{key[:32]}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    image = compiled(target)
    with contextlib.suppress(ShardkitError):  # With nowhere to write, each process compiles for itself.
        write_file(LocalFolder(path.parent), path.name, hashlib.sha256(image).digest() + image)
    return image


def cache_folder() -> Path:
    root = (
        os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    )
    return Path(root, "shardkit", "kernels")


def _call(function: str, *args: Any) -> None:
    if status := getattr(library(), function)(*args):
        raise ShardkitError(f"{function} failed with {library().nvrtcGetErrorString(status).decode()}")


def _strings(items: list[bytes]) -> Any:
    return (c_char_p * len(items))(*items)


def _fetched(program: c_void_p, what: str) -> bytes:
    _call(f"nvrtcGet{what}Size", program, byref(size := c_size_t()))
    _call(f"nvrtcGet{what}", program, out := ctypes.create_string_buffer(size.value))
    return out.raw
