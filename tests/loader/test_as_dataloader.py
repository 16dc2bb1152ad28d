"""What loops and frameworks do to a DataLoader, done to a WebLoader."""

import copy
import io
import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import webdataset as wds
from torch.utils.data import DataLoader, Subset

import shardkit as sk
from tests.loader.conftest import COUNT, names, same
from tests.loader.test_webloader import make

pytestmark = pytest.mark.filterwarnings("error::shardkit.errors.ShardkitWarning")


class Named(sk.WebLoader):
    def __init__(self, data, batch_size):
        self.batch_size, self.name = batch_size, "mine"
        super().__init__(data, batch_size, fields=("filename",), num_workers=0)
        self.batch_size = batch_size


def test_attributes_answer_as_a_dataloaders_and_cannot_be_changed(shards):
    ours, theirs = make(shards, drop_last=True), DataLoader(sk.Dataset(shards), 8, drop_last=True)
    answers = [
        (len(x), len(x.dataset), x.dataset.classes, len(x.sampler), x.batch_size, x.drop_last, x.num_workers)
        for x in (ours, theirs)
    ]
    assert answers[0] == answers[1]
    assert [len(make(shards, rank=r, world_size=2, epoch_size=21).sampler) for r in range(2)] == [10, 11]
    for target, name in (
        (ours, "batch_size"),
        (ours, "shuffle"),
        (ours, "dataset"),
        (ours.dataset, "transform"),
    ):
        with pytest.warns(match=name):
            setattr(target, name, 0)
    assert (ours.batch_size, len(list(ours))) == (8, 7)
    with pytest.raises(TypeError, match="index"):
        iter(ours.sampler)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_works_as_the_loader_does_and_apart_from_it(shards, duplicate):
    loader = make(Subset(sk.Dataset(shards), range(30)), weights="balanced")
    loader.set_epoch(2, skip=1)
    with duplicate(duplicate(loader)) as other:
        assert other.state_dict() == loader.state_dict()
        assert same([*other, *other], [*loader, *loader])
    other = duplicate(Named(shards, 5))
    assert (type(other), other.name, other.batch_size, len(list(other))) == (Named, "mine", 5, 13)


def test_a_checkpoint_opens_without_the_data_and_never_serves_other_data(shards, folder, tmp_path):
    place = shutil.copytree(shards, tmp_path / "data")
    subset = Subset(sk.Dataset(place), [1, 2])
    torch.save([make(place), make(subset), subset], file := io.BytesIO())
    shutil.rmtree(place)
    *loaders, subset = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert "not opened" in repr(loaders) and len(pickle.loads(pickle.dumps(copy.deepcopy(loaders)))) == 2
    sk.write(folder, place, seed=1)
    for use in (lambda: len(loaders[0]), lambda: len(loaders[1]), lambda: subset[0]):
        with pytest.raises(sk.ShardkitError, match=r"another dataset|has changed"):
            use()


def test_a_pickle_holds_no_secret_and_a_copy_keeps_its_credentials(shards, bucket, s3_server, monkeypatch):
    url = s3_server.upload(shards, f"{bucket}/data")
    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    options = {"access_key_id": os.environ["AWS_ACCESS_KEY_ID"], "secret_access_key": secret}
    signed = s3_server.client().generate_presigned_url(
        "get_object", {"Bucket": url.split("/")[2], "Key": url.split("/", 3)[3] + "/shard-000000.tar"}
    )
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    for loader in (make(url, storage_options=options), make(sk.Dataset(url, storage_options=options))):
        assert secret.encode() not in pickle.dumps([loader, loader.dataset])
        assert len(names(copy.deepcopy(loader))) == COUNT
    assert "Signature" in signed and b"Signature" not in pickle.dumps(
        [loader := make(signed), loader.dataset]
    )


def test_the_state_is_equal_after_json_and_after_torch_save(shards):
    loader = make(shards, epoch_size=40)
    loader.set_epoch(1, skip=2)
    state = loader.state_dict()
    torch.save(state, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert state == loaded == json.loads(json.dumps(state)) == copy.deepcopy(state)


def test_peeking_as_a_step_loop_on_several_ranks_warns(shards):
    loader = make(shards, rank=0, world_size=2)
    fixed = make(shards, shuffle=False, fields=("label",), transform=None, rank=0, world_size=2)
    for _ in range(4):
        next(iter(loader)), next(iter(fixed)), next(iter(fixed))
    with pytest.warns(match="same batch each time"):
        next(iter(loader))
    assert loader.epoch == 0


def test_two_passes_at_once_warn_and_each_is_whole(shards):
    loader = make(shards)
    with pytest.warns(match="Two passes"):
        pairs = list(zip(loader, loader))
    assert all(len(set(names(one))) == COUNT for one in zip(*pairs))


def test_threads_that_share_an_iterator_get_each_batch_once(shards):
    batches = iter(make(shards, 2))
    with ThreadPoolExecutor(3) as threads:
        served = [name for own in threads.map(names, [batches] * 3) for name in own]
    assert len(served) == len(set(served)) == COUNT


def test_a_lone_process_under_srun_is_told_and_print_says_where_the_rank_came_from(shards, monkeypatch):
    loader = make(shards)
    assert "rank 0 of 1, from the default" in str(loader)
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert "rank 0 of 4, from srun" in str(loader)
    with pytest.warns(match="rank 0 of 4.*world_size=1"):
        next(iter(loader))
    assert len(names(alone := make(shards, world_size=1))) == COUNT and "from the arguments" in str(alone)


def test_a_pipeline_in_several_dataloader_workers_warns_that_samples_repeat(shards):
    pipeline = wds.DataPipeline(make(shards, fields=("filename",), transform=None))
    options = {"batch_size": None, "multiprocessing_context": "fork"}  # A fork keeps the warning filter.
    assert sum(len(batch) for (batch,) in DataLoader(pipeline, num_workers=1, **options)) == COUNT
    with pytest.raises(UserWarning, match="every sample comes 2 times"):
        list(DataLoader(pipeline, num_workers=2, **options))


def test_a_subclass_reads_back_what_it_set_before_init(shards):
    class Early(sk.WebLoader):
        def __init__(self, drop_last):
            self.batch_size, self.num_workers, self.drop_last = 5, 0, drop_last
            super().__init__(shards, self.batch_size, num_workers=self.num_workers)

    assert (len(Early(False)), Early(False).num_workers) == (13, 0)
    with pytest.warns(match="drop_last changes nothing"):
        assert not Early(True).drop_last


def test_weights_may_be_bfloat16(shards):
    weights = torch.arange(float(COUNT))
    assert names(make(shards, weights=weights.bfloat16())) == names(make(shards, weights=weights))


class WithTable(sk.Dataset):
    def __init__(self, data):
        super().__init__(data)
        self._data = (1, 2)


def test_a_dataset_subclass_with_its_own_data_attribute_survives_a_pickle(shards):
    dataset = pickle.loads(pickle.dumps(WithTable(shards)))
    assert (len(dataset), dataset._data) == (COUNT, (1, 2))


def test_a_dataset_that_a_program_attaches_is_read_back(shards):
    loader, own = make(shards), range(3)
    with pytest.warns(match="dataset"):
        loader.dataset = own
    assert loader.dataset is own and len(names(loader)) == COUNT


def test_classes_have_imagefolders_numbers(folder, shards):
    from torchvision.datasets import ImageFolder

    assert sk.WebLoader(shards).dataset.class_to_idx == ImageFolder(folder).class_to_idx
