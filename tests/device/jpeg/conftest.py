import shutil

import pytest
import torch

from shardkit import native
from shardkit.device.jpeg.kernels import kernels_for
from tools.kernels.build import COMPILER
from tools.kernels.cpu import cpu_kernels


@pytest.fixture(autouse=True)
def _needs_the_extension():
    if not native.BUILT:
        pytest.skip("the C extension is not built")


@pytest.fixture
def compiler():
    if not shutil.which(COMPILER):
        pytest.skip("no C++ compiler")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernels(request):
    if request.param == "cuda":
        return kernels_for(torch.device("cuda"))
    request.getfixturevalue("compiler")
    return cpu_kernels()
