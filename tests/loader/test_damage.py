"""Damage is an error that says where, or a counted skip. It is never wrong pixels or a short epoch."""

import json
import random
import shutil
import tarfile
import warnings

import msgpack
import pytest
import torch
from torchvision.transforms import v2

import shardkit as sk
from tests.loader.conftest import COUNT, names


@pytest.fixture
def data(shards, tmp_path):
    return shutil.copytree(shards, tmp_path / "data")


def load(data, **options):
    return sk.WebLoader(data, 4, transform=v2.CenterCrop(20), **{"num_workers": 0, **options})


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x10
    path.write_bytes(content)


def contents(shard):
    """Each sample's image member and source file, as tarfile reads them."""
    with tarfile.open(shard) as tar:
        images = [member for member in tar if member.name.endswith(".jpg")]
        notes = [msgpack.unpackb(tar.extractfile(member.name[:-3] + "mp").read()) for member in images]
    return [(member, note["filename"]) for member, note in zip(images, notes)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_flipped_byte_names_the_shard_the_key_and_the_source_file(data, workers):
    member, filename = contents(data / "shard-000001.tar")[2]
    flip(data / "shard-000001.tar", member.offset_data + member.size // 2)
    with pytest.raises(
        sk.ShardkitError, match=f"shard-000001.tar, key {member.name[:-4]}.*{filename}.*checksum"
    ):
        list(load(data, num_workers=workers))
    loader = load(data, num_workers=workers, on_error="skip")
    with pytest.warns(match=filename):
        served = names(loader)
    assert len(served) == COUNT - 1 and filename not in served and loader.report().skipped == 1


def test_no_flip_anywhere_gives_wrong_pixels_or_a_short_epoch(data):
    rng, expected = random.Random(0), torch.cat([batch["image"] for batch in load(data)])
    caught = 0
    for _ in range(60):
        path = data / rng.choice(["shard-000000.tar", "shard-000000.index", "blocks.index", "shardkit.json"])
        offset = rng.randrange(path.stat().st_size)
        flip(path, offset)
        try:
            assert torch.equal(torch.cat([batch["image"] for batch in load(data)]), expected)
        except sk.ShardkitError:
            caught += 1
        flip(path, offset)
    assert caught > 40


def test_a_truncated_shard_loses_only_what_was_cut(data):
    shard = data / "shard-000001.tar"
    samples = contents(shard)
    shard.write_bytes(shard.read_bytes()[: samples[3][0].offset_data + 10])
    with pytest.raises(sk.ShardkitError, match=f"shard-000001.tar, key {samples[3][0].name[:-4]}.*truncated"):
        list(load(data))
    with pytest.warns(match="truncated"):
        served = names(load(data, on_error="skip"))
    assert len(served) == COUNT - len(samples[3:]) and not {name for _, name in samples[3:]} & set(served)


@pytest.mark.parametrize("endings", [["tar"], ["tar", "index"]])
def test_swapped_shards_are_noticed(data, endings):
    for ending in endings:
        one, other = data / f"shard-000000.{ending}", data / f"shard-000001.{ending}"
        first, second = one.read_bytes(), other.read_bytes()
        one.write_bytes(second)
        other.write_bytes(first)
    with pytest.raises(sk.ShardkitError, match=r"shard-000000\.tar, key 0+"):
        list(load(data))


def test_skipping_a_missing_shard_keeps_ranks_in_step(data):
    lost = len(contents(data / "shard-000000.tar"))
    (data / "shard-000000.tar").unlink()
    with pytest.raises(sk.ShardkitError, match=r"shard-000000\.tar does not exist"):
        list(load(data))
    with warnings.catch_warnings(action="ignore"):
        ranks = [list(load(data, on_error="skip", rank=rank, world_size=2)) for rank in range(2)]
        alone = list(load(data, on_error="skip"))
    assert len(ranks[0]) == len(ranks[1]) == 8 and ranks[0][0]["image"].shape == (0, 3, 20, 20)
    assert len(names(ranks[0] + ranks[1])) == len(names(alone)) == COUNT - lost
    assert all(batch["filename"] for batch in alone)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=3), "Upgrade shardkit"),
        (lambda m: m["shardlist"][0].update(url="../other/shard-000000.tar"), "same folder"),
        (lambda m: m["shardlist"][0].update(url="/etc/shard.tar"), "same folder"),
        (lambda m: m["shardlist"][0].update(filesize=10), "does not match"),
        (lambda m: m["shardlist"][0].update(nsamples=-1), "not a count"),
        (lambda m: m["classes"].reverse(), "does not match"),
    ],
)
def test_a_bad_manifest_is_refused_on_opening(data, change, message):
    manifest = json.loads((data / "shardkit.json").read_text())
    change(manifest)
    (data / "shardkit.json").write_text(json.dumps(manifest))
    with pytest.raises(sk.ShardkitError, match=message):
        load(data)


@pytest.mark.filterwarnings("ignore")
def test_an_empty_batch_has_the_form_that_the_users_steps_give(data):
    sorted(data.glob("*.tar"))[1].unlink()
    steps = [v2.Grayscale(), v2.Resize((8, 8)), lambda image: (image, image)]
    batches = list(
        sk.WebLoader(data, 2, transform=steps, on_error="skip", rank=0, world_size=2, num_workers=0)
    )
    assert not all(batch["filename"] for batch in batches)
    assert all([view.shape for view in b["image"]] == [(len(b["label"]), 1, 8, 8)] * 2 for b in batches)
