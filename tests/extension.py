"""The one place where tests switch the C extension off, or to its portable code."""

import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
import torchvision

from shardkit import native

_RESIZES_IN_FLOATS = torch.backends.cpu.get_cpu_capability() == "AVX512" and (
    tuple(map(int, torchvision.__version__.split(".")[:2])) < (0, 24)
)
needs_uint8_resize = pytest.mark.skipif(
    _RESIZES_IN_FLOATS, reason="this torchvision resizes in floats on AVX-512; set ATEN_CPU_CAPABILITY=avx2"
)


def switch_off(monkeypatch):
    """Make this process act as an install with no compiler does. Worker processes keep the extension."""
    if native.BUILT:
        monkeypatch.setattr(native, "BUILT", False)
        for name in dir(native._native):
            if not name.startswith("_"):
                monkeypatch.delattr(native, name)


@pytest.fixture(scope="session")
def portable_build(tmp_path_factory):
    """The extension as Arm and MSVC get it, with none of the AVX2 code."""
    if not native.has_avx2():
        pytest.skip("the installed build already runs the portable code")
    built = tmp_path_factory.mktemp("portable") / "native.so"
    flags = f"-shared -fPIC -O1 -ffp-contract=off -DHAVE_AVX2=0 -I{sysconfig.get_path('include')}"
    sources = sorted(Path(native.__file__).parent.rglob("*.c"))
    if not sources or sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("it needs Linux, the C sources and a compiler")
    subprocess.run(["cc", *flags.split(), *sources, "-o", built], check=True)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_native", built))
    module.__spec__.loader.exec_module(module)
    assert not module.has_avx2()
    return module


@pytest.fixture(params=["installed", "portable"])
def either_build(request, monkeypatch):
    if request.param == "portable":
        module = request.getfixturevalue("portable_build")
        for name in dir(module):
            if not name.startswith("_"):
                monkeypatch.setattr(native, name, getattr(module, name))
