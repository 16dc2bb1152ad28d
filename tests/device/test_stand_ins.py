"""The host's half of the CUDA paths, on CPU tensors, with stand-ins that log what a stream is asked to do."""

import contextlib
import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import shardkit as sk
from shardkit.device import pinning, stage, transfer
from shardkit.fields.kinds import RESERVED
from shardkit.processes import shared_memory
from shardkit.stats import sums
from tests.device.backends import noise

CPU = torch.device("cpu")


class Stream(contextlib.nullcontext):
    """Also its own event."""

    def __init__(self, name, log):
        super().__init__()
        self.name, self.log, self.finished = name, log, False

    def record_event(self):
        self.log.append(f"record on {self.name}")
        return self

    def wait_event(self, event):
        self.log.append(f"{self.name} waits for {event.name}")

    def query(self):
        return self.finished

    def synchronize(self):
        if not self.finished:
            self.log.append("host waits")


def test_small_tensors_share_one_copy_and_stay_independent():
    boxes, blocks = [torch.rand(k, 4) for k in (2, 0, 3)], []
    got = transfer.upload_all({"boxes": boxes, "label": torch.arange(3), "text": ["a", None]}, CPU, blocks)
    torch.testing.assert_close(got["boxes"], boxes)
    assert (len(blocks), got["text"]) == (2, ["a", None])
    weight = torch.ones(4, requires_grad=True)
    loss = (got["boxes"][0] * weight).sum()
    got["boxes"][2] += 1
    loss.backward()
    torch.testing.assert_close(weight.grad, boxes[0].sum(0))


def test_the_models_stream_waits_for_the_copy_and_claims_its_memory(monkeypatch):
    log = []
    side, model = Stream("side", log), Stream("model", log)
    monkeypatch.setattr(stage, "checked_device", torch.device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: side)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: model)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(
        transfer, "upload", lambda x, device: log.append(f"{x.dtype} to {device}") or x.clone()
    )
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda x, by: log.append(f"{by.name} claims {x.dtype}")
    )
    cuda = stage.DeviceStage(device="cuda", tail=[], augment=sk.Augment(), fields=RESERVED)
    batch = {"image": noise(2, 3, 4, 4), "mask": noise(2, 4, 4).int()}
    pending = cuda.send(batch, np.arange(2, dtype=np.uint64))
    assert log == ["torch.uint8 to cuda:3", "torch.int32 to cuda:3", "record on side"]
    got = cuda.receive(pending)
    assert log[3:] == ["model waits for side", "model claims torch.uint8", "model claims torch.int32"]
    torch.testing.assert_close(got, {"image": batch["image"] / 255, "mask": batch["mask"].long()})


class Gpu:
    """CUDA and its driver. A copy from registered memory reads it only when `finish` says so."""

    def __init__(self, monkeypatch):
        self.registered, self.registrations, self.most = {}, [], sys.maxsize
        self.log, self.faults, self.copies, self.events = [], [], [], []
        stream, to, discard = Stream("side", []), torch.Tensor.to, shared_memory._discard
        stream.record_event, empty_like = self.record_event, torch.empty_like
        stream.wait_event = lambda event: None

        def copy(tensor, *args, non_blocking=False, **options):
            if getattr(args and args[0], "type", None) != "cuda":
                return to(tensor, *args, non_blocking=non_blocking, **options)
            self.log += ["host waits"] * (not non_blocking)
            if not self.is_pinned(tensor):
                return tensor.clone()
            start = tensor.data_ptr()
            if not any(a <= start and start + tensor.nbytes <= b for a, b in self.registered.items()):
                self.faults.append("a copy from memory that is partly registered")
            # The GPU has an address, which keeps nothing alive.
            self.copies.append((start, tensor.nbytes, ctypes.string_at(start, tensor.nbytes)))
            return tensor.clone()

        def staged(tensor, pin_memory=False, **options):
            self.log += ["host copies pixels"] * (pin_memory and tensor.ndim == 4)
            return empty_like(tensor, **options)

        def discarding(memory, start, stop, owner):
            base = np.frombuffer(memory, np.uint8).ctypes.data
            if start < stop and self.overlaps(base + start, base + stop):
                self.faults.append("registered pages were freed")
            discard(memory, start, stop, owner)

        driver = SimpleNamespace(cuMemHostRegister_v2=self.register, cuMemHostUnregister=self.registered.pop)
        monkeypatch.setattr(pinning, "driver", lambda: driver)
        monkeypatch.setattr(shared_memory, "_discard", discarding)
        monkeypatch.setattr(stage, "checked_device", lambda device: torch.device(device or "cpu"))
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: stream)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: stream)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        monkeypatch.setattr(torch, "empty_like", staged)
        monkeypatch.setattr(torch.Tensor, "to", copy)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: self.is_pinned(tensor))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)

    def overlaps(self, start, stop):
        return any(a < stop and start < b for a, b in self.registered.items())

    def is_pinned(self, tensor):
        return self.overlaps(tensor.data_ptr(), tensor.data_ptr() + 1)

    def register(self, address, size, flags):
        if self.overlaps(address, address + size):
            self.faults.append("pages were registered twice")
        if len(self.registrations) >= self.most:
            return 2
        self.registered[address] = address + size
        self.registrations.append(address)
        return 0

    def record_event(self):
        event = SimpleNamespace(copies=self.copies, query=lambda: not any(e is event for e in self.events))
        event.synchronize = lambda: self.log.append("host waits") or self.finish(0)
        self.copies = []
        self.events.append(event)
        return event

    def finish(self, but):
        while len(self.events) > but:
            for address, size, queued in self.events.pop(0).copies:
                if ctypes.string_at(address, size) != queued:
                    self.faults.append("a slot was reused before its copy")


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    dest = tmp_path_factory.mktemp("squares") / "data"
    images = np.random.default_rng(0).integers(0, 256, (64, 48, 48, 3), np.uint8)
    sk.write(({"image": image, "label": n} for n, image in enumerate(images)), dest, encoding="raw")
    return dest


def images_of(loader, gpu=None, epochs=1):
    images = []
    for _ in range(epochs):
        for batch in loader:
            images.append(batch["image"])
            if gpu:
                gpu.finish(but=4)
    return images


@pytest.mark.skipif(sys.platform != "linux", reason="frees pages of a memfd")
@pytest.mark.parametrize("workers", [0, 2])
def test_the_gpu_reads_a_batch_where_it_was_made(squares, monkeypatch, workers):
    expected, gpu = (
        images_of(sk.WebLoader(squares, 4, shuffle=True, num_workers=0, seed=0), epochs=6),
        Gpu(monkeypatch),
    )
    with sk.WebLoader(squares, 4, shuffle=True, num_workers=workers, device="cuda:0", seed=0) as loader:
        torch.testing.assert_close(images_of(loader, gpu, 6), expected)
        assert 0 < len(gpu.registrations) == len(set(gpu.registrations)) < 20 and gpu.log == []
    assert (gpu.registered, gpu.events, gpu.faults) == ({}, [], [])


@pytest.mark.skipif(sys.platform != "linux", reason="frees pages of a memfd")
@pytest.mark.parametrize("most", [0, 3, sys.maxsize])
def test_slots_of_changing_sizes_and_a_failed_registration(squares, monkeypatch, most):
    def growing(sample):
        return {"image": sample["image"].repeat(1, 1 + sample["index"] // 4 % 5, 1)}

    options = {"sample_transform": growing, "num_workers": 0}
    expected, gpu = images_of(sk.WebLoader(squares, 4, **options), epochs=3), Gpu(monkeypatch)
    gpu.most = most
    monkeypatch.setattr(shared_memory, "SPARE", 0)  # So pages are freed as it runs.
    with sk.WebLoader(squares, 4, device="cuda:0", **options) as loader:
        torch.testing.assert_close(images_of(loader, gpu, 3), expected)
        assert "host waits" not in gpu.log
        assert most or gpu.log == ["host copies pixels"] * len(expected)
    assert (gpu.registered, gpu.faults) == ({}, [])


def test_a_failed_registration_leaves_no_slot_partly_registered(monkeypatch):
    gpu, pins, memory = Gpu(monkeypatch), pinning.Pins(torch.device("cuda:0")), np.zeros(1 << 20, np.uint8)
    gpu.most = 1
    pins.register(0, memory[: 1 << 16], 1 << 16)
    pins.register(1 << 19, memory[1 << 19 :], 1)
    pins.register(0, memory[: 1 << 18], 1 << 18)
    assert gpu.registrations and not gpu.registered


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_stats_drain_from_a_device_without_waiting(dtype, monkeypatch):
    batches, log = [noise(3, 3, 4 + i % 3, 5, dtype=dtype, seed=i) for i in range(30)], []
    expected, stats, stream = sk.Stats().update(batches), sk.Stats(), Stream("model", log)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    monkeypatch.setattr(sums, "_FETCH_AT", 200)
    for i, batch in enumerate(batches):
        stream.finished = i == 20
        stats.update(batch)
    assert log == ["record on model"] * 4
    assert len(stats._summer._fetching) == 1
    assert stats.count == 90
    assert "host waits" in log
    assert stats.std == pytest.approx(expected.std, rel=1e-14)
