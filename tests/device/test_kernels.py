"""What can be known of the Triton kernels with no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import shardkit as sk
from shardkit import errors
from shardkit.device import kernels, levels
from shardkit.images.unconverted import Unconverted
from tests.device.backends import noise

ROOT = Path(__file__).parents[2]


def test_the_kernels_pass_the_same_tests_when_interpreted():
    triton = pytest.importorskip("triton", "3.6")
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter cannot run a loop with NumPy 2.4 or later")
    files = ["tests/device", "tests/stats/test_accumulator.py"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "interpreter", *files]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile(capability, monkeypatch):
    triton = pytest.importorskip("triton", "3.6")
    from triton.backends.compiler import GPUTarget

    class Driver:
        def get_current_device(self):
            return capability  # Triton keeps its compiled kernels by device number.

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

    launch, compiled = triton.JITFunction.run, {}

    def compile_only(kernel, *args, warmup, **options):
        compiled[kernel.__name__] = launch(kernel, *args, warmup=True, **options).asm

    monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(kernels, "serves", lambda device: True)
    monkeypatch.setattr(kernels, "_failed", set())
    augment = sk.Augment(
        flip=0.5, brightness=1, contrast=1, saturation=1, grayscale=0.5, dtype=torch.bfloat16
    )
    # Triton makes a constant of any argument that is 1, which changes its type.
    for images, kernel in (noise(2, 3, 64, 64), 40), (noise(1, 3, 1, 4), 1), (noise(1, 1, 1, 1), 1):
        augment(images)
        sk.Stats().update(images)
        sk.box_mean(images, kernel, count_include_pad=False)
    sk.Augment()(noise(2, 3, 64, 64))
    for memory_format in torch.channels_last, torch.contiguous_format:
        for images in noise(2, 3, 64, 64), noise(1, 1, 1, 1):
            table = torch.zeros(images.shape[1], 256, dtype=torch.bfloat16)
            levels.finish(Unconverted(images, levels.as_levels(table)), memory_format)
    assert not kernels._failed
    assert compiled.keys() == {
        "convert",
        "sum_luma",
        "convert_quads",
        "sum_quads",
        "tally",
        "means",
        "look_up",
    }
    assert all(asm["cubin"] and f".target sm_{capability}" in asm["ptx"] for asm in compiled.values())


def test_without_triton_torch_takes_over_and_says_so_once(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(f"{kernels.__name__}.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(kernels, "serves", lambda device: True)
    monkeypatch.setattr(kernels, "_failed", set())
    errors.warn_once.cache_clear()
    images = noise(2, 3, 8, 8)
    with pytest.warns(errors.ShardkitWarning, match="Triton cannot run") as said:
        for _ in range(2):
            torch.testing.assert_close(sk.Augment()(images), images / 255)
            assert sk.Stats().update(images).count == 2
    assert len(said) == 1
