"""Lightning's real Trainer, Fabric and Accelerate."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.loader.conftest import COUNT
from tests.loader.order.test_ranks import torchrun

pytestmark = pytest.mark.filterwarnings("ignore")


def test_lightning_fits_validates_and_resumes_from_any_checkpoint(shards, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.loader.lightning_script import Recorder, loaders, trainer

    each_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    each_epoch = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    unbroken = Recorder()
    trainer(max_epochs=3, callbacks=[each_step, each_epoch]).fit(unbroken, *loaders(shards))
    for epoch in range(3):
        served = [name for number, batch, _ in unbroken.trained if number == epoch for name in batch]
        assert len(served) == len(set(served)) == COUNT
    assert len(unbroken.validated) == 3 * COUNT and len({total for *_, total in unbroken.trained}) == 12
    for name, step in {
        "step=1": 1,
        "step=3": 3,
        "step=4": 4,
        "step=6": 6,
        "epoch=0": 4,
        "epoch=1": 8,
    }.items():
        resumed = Recorder()
        trainer(max_epochs=3).fit(resumed, *loaders(shards), ckpt_path=tmp_path / f"{name}.ckpt")
        assert resumed.trained == unbroken.trained[step:], name
    trainer().validate(checked := Recorder(), loaders(shards)[1], verbose=False)
    assert len(set(checked.validated)) == len(checked.validated) == COUNT


def test_lightning_ddp_splits_each_epoch(shards, tmp_path):
    script = Path(__file__).with_name("lightning_script.py")
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(
        [sys.executable, script, shards, tmp_path], env=os.environ | loopback, check=True, cwd=tmp_path
    )
    (first, first_seen), (second, second_seen) = (
        json.loads((tmp_path / f"{r}.json").read_text()) for r in "01"
    )
    assert len(first) == len(second) == 4 and len(first_seen + second_seen) == 2 * COUNT
    for epoch in range(2):
        served = [name for number, batch, _ in first + second if number == epoch for name in batch]
        assert len(served) == len(set(served)) == COUNT


def test_accelerate_and_fabric_resume_with_the_documented_lines(shards, tmp_path):
    torchrun(2, Path(__file__).with_name("fabric_script.py"), shards, tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for framework in ("accelerate", "fabric"):
        served = [name for rank in ranks for name in rank[framework]]
        assert len(served) == len(set(served)) == COUNT
