"""Lightning's real Trainer, Fabric and Accelerate."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardkit as sk
from tests.loader.conftest import COUNT, same
from tests.loader.order.test_ranks import torchrun
from tests.loader.test_webloader import make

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


def test_lightning_resumes_a_sampler_that_has_no_set_epoch(shards, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.loader.lightning_script import Recorder, trainer

    def fit(callbacks, **options):
        sampler = torch.utils.data.RandomSampler(range(COUNT), num_samples=8)
        loader = make(shards, 4, shuffle=False, sampler=sampler, seed=0)
        trainer(max_epochs=2, callbacks=callbacks).fit(model := Recorder(), loader, **options)
        return model.trained

    unbroken = fit([ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
    resumed = fit([ModelCheckpoint(tmp_path / "more")], ckpt_path=tmp_path / "epoch=0.ckpt")
    assert len(resumed) == 2 and resumed == unbroken[2:]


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


def test_lightning_overfits_on_the_same_samples_and_leaves_the_loader_as_it_was(shards):
    from tests.loader.lightning_script import Recorder, trainer

    loader = make(shards)
    trainer(max_epochs=3, overfit_batches=2).fit(model := Recorder(), loader)
    assert [batch for _, batch, _ in model.trained] == [batch for _, batch, _ in model.trained[:2]] * 3
    trainer(max_epochs=2, limit_train_batches=2).fit(model := Recorder(), loader)
    assert len({tuple(batch) for _, batch, _ in model.trained}) == 4


def test_lightning_cycles_a_shorter_loader_without_replays_and_resumes_it(shards, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.loader.lightning_script import Recorder, trainer

    class Short(Recorder):
        def training_step(self, batch):
            return super().training_step(batch["short"])

    def loaders():
        return {"long": make(shards), "short": make(shards, 24)}

    each_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer(max_epochs=3, callbacks=[each_step]).fit(unbroken := Short(), loaders())
    assert len({total for *_, total in unbroken.trained}) == len(unbroken.trained) == 24
    for step in (8, 12):
        trainer(max_epochs=3).fit(resumed := Short(), loaders(), ckpt_path=tmp_path / f"step={step}.ckpt")
        assert resumed.trained == unbroken.trained[step:], step


def test_the_hugging_face_trainer_and_accelerate_on_two_ranks(shards, tmp_path):
    torchrun(2, Path(__file__).with_name("trainer_script.py"), shards, tmp_path)
    for rank in range(2):
        unbroken, resumed, metrics, gathered, predicted = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(unbroken) == 12 and resumed == unbroken[6:]
        assert (metrics["eval_all_rows"], metrics["eval_all_labels"]) == (
            COUNT,
            sum(n % 3 for n in range(COUNT)),
        )
        assert metrics["eval_some_rows"] == 20 and predicted == sk.Dataset(shards).column("label").tolist()
        assert sorted(gathered) == list(range(COUNT))


def test_accelerates_own_skipping_never_serves_untransformed_samples(shards):
    from accelerate import skip_first_batches

    with pytest.raises((TypeError, ValueError)):
        next(iter(skip_first_batches(make(shards), 2)))
    with pytest.raises(sk.ShardkitError, match="skip_first_batches"):
        skip_first_batches(make(shards, shuffle=False, sampler=range(COUNT), collate_fn=list), 2)
    with pytest.raises(sk.ShardkitError, match="no transform"):
        next(
            iter(
                skip_first_batches(
                    make(shards, 1, shuffle=False, batch_sampler=[[0], [1], [2]], num_workers=1), 2
                )
            )
        )


def test_accelerate_steps_an_epochs_last_accumulation_as_for_its_own_loader(shards):
    from accelerate import Accelerator

    def steps(loader):
        accelerator, stepped = Accelerator(cpu=True, gradient_accumulation_steps=3), []
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
        for _ in itertools.chain(loader, loader):
            next(iter(make(shards)))  # A pass that is left must not hide the outer one.
            with accelerator.accumulate(model):
                stepped.append(accelerator.sync_gradients)
        return stepped

    assert steps(make(shards)) == steps(torch.utils.data.DataLoader(range(COUNT), 8))


def test_lightnings_variables_alone_make_no_rank(shards, monkeypatch):
    """Its rank 0 has none before `fit`, and all ranks must have the same `len`."""
    whole = len(make(shards))
    monkeypatch.setenv("LOCAL_RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(make(shards)) == whole


@pytest.mark.parametrize("options", [{}, {"epoch_size": 50}])
def test_distributed_checkpoint_saves_and_loads_at_any_step(shards, tmp_path, options):
    import torch.distributed.checkpoint as dcp

    first, second = make(shards, 24, **options), make(shards, 24, **options)
    expected, batches = list(make(shards, 24, **options)), iter(first)
    for step in range(3):
        dcp.save({"loader": first.state_dict() if step % 2 else first}, checkpoint_id=tmp_path / str(step))
        next(batches)
    for step in (2, 0, 1):
        dcp.load({"loader": second}, checkpoint_id=tmp_path / str(step))
        assert same(list(second), expected[step:])
    if options:
        with pytest.raises(sk.ShardkitError, match="another selection"):
            dcp.load({"loader": make(shards, 24)}, checkpoint_id=tmp_path / "1")


def test_a_loader_is_the_first_stage_of_a_webdataset_pipeline(shards):
    import webdataset as wds

    pipeline, plain = wds.DataPipeline(make(shards), wds.map(lambda batch: batch["filename"])), make(shards)
    for _ in range(2):
        assert list(pipeline) == [batch["filename"] for batch in plain]
    with pytest.raises(sk.ShardkitError, match="first stage"):
        list(wds.DataPipeline(make(shards), plain))
