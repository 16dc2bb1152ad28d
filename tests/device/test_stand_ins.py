"""The host's half of the CUDA paths, on CPU tensors, with stand-ins that log what a stream is asked to do."""

import contextlib

import numpy as np
import pytest
import torch

import shardkit as sk
from shardkit.device import stage, transfer
from shardkit.fields.kinds import RESERVED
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
