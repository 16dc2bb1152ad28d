"""The `device` fixture: one test, run through each implementation."""

import contextlib
import os
import warnings

import pytest
import torch

from shardkit.device import kernels
from shardkit.errors import ShardkitWarning
from tests import extension

# Triton reads this when it is imported, so test_kernels.py runs the interpreter in a process of its own.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-torch")]


@pytest.fixture(params=["interpreter"] if INTERPRETING else ["c", "torch", *ON_GPU])
def device(request, monkeypatch):
    if request.param == "interpreter":
        monkeypatch.setattr(kernels, "serves", lambda device: True)
    if request.param == "cuda-torch":
        monkeypatch.setattr(kernels, "serves", lambda device: False)
    if request.param == "torch":
        extension.switch_off(monkeypatch)
    monkeypatch.setattr(kernels, "_failed", set())
    with warnings.catch_warnings():
        warnings.simplefilter("error", ShardkitWarning)
        yield torch.device("cuda" if request.param.startswith("cuda") else "cpu")
    assert not kernels._failed, "a kernel failed, and torch stood in for it"


def noise(*shape, dtype=torch.uint8, channels_last=True, seed=0):
    values = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    if not dtype.is_floating_point:
        values = (values * (torch.iinfo(dtype).max + 1)).floor().int()
    values = values.to(dtype)
    return (
        values.contiguous(memory_format=torch.channels_last) if channels_last and len(shape) == 4 else values
    )


@contextlib.contextmanager
def no_waiting():
    """Fails if the code inside waits for the GPU: a long sleep queued before it must outlast it."""
    torch.cuda.synchronize()
    torch.cuda._sleep(3_000_000_000)
    slept = torch.cuda.current_stream().record_event()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
        assert not slept.query()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
