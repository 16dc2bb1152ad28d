"""A reader written from docs/format.md alone reads what is written today, and what each release wrote."""

import io
import json
import struct
import tarfile
from pathlib import Path

import msgpack
import numpy as np
import pytest
import xxhash
from PIL import Image

import shardkit as sk

HERE = Path(__file__).parent
checksum = xxhash.xxh3_64_intdigest


def stored_samples(folder, manifest):
    """Each sample's members by extension, once every checksum from the manifest down has matched."""
    blocks = (folder / "blocks.index").read_bytes()
    covered = json.dumps([manifest["classes"], sorted(manifest["fields"].items())]).encode() + blocks
    if points := manifest.get("keypoints"):
        covered += json.dumps([points["names"], points["flip"]]).encode()
    assert xxhash.xxh3_128_hexdigest(covered) == manifest["fingerprint"]
    samples, taken = [], [0] * len(manifest["shardlist"])
    for shard, count, start, span, of_rows in struct.iter_unpack("<IIQQQ", blocks):
        path = folder / manifest["shardlist"][shard]["url"]
        rows = path.with_suffix(".index").read_bytes()[24 * taken[shard] :][: 24 * count]
        taken[shard] += count
        assert checksum(rows) == of_rows
        block = path.read_bytes()[start : start + span]
        for offset, length, expected in struct.iter_unpack("<QQQ", rows):
            data = block[offset - start :][:length]
            assert checksum(data) == expected
            with tarfile.open(fileobj=io.BytesIO(data)) as tar:
                assert {name.partition(".")[0] for name in tar.getnames()} == {f"{len(samples):09d}"}
                samples.append({x.name.partition(".")[2]: tar.extractfile(x).read() for x in tar})
    assert taken == [shard["nsamples"] for shard in manifest["shardlist"]]
    return samples


def stored_columns(path, manifest):
    data = path.read_bytes()
    magic, length, expected = struct.unpack_from("<16sQQ", data)
    assert (magic, checksum(data[32 : 32 + length])) == (b"shardkit cols 1\n", expected)
    head = msgpack.unpackb(data[32 : 32 + length])
    assert head["fingerprint"] == manifest["fingerprint"]
    for name, (offset, size, expected) in head["columns"].items():
        cells = data[32 + length + offset :][:size]
        assert checksum(cells) == expected
        yield name, list(msgpack.Unpacker(io.BytesIO(cells)))


def pixels(extension, body):
    return np.load(io.BytesIO(body)) if extension == "npy" else np.asarray(Image.open(io.BytesIO(body)))


def value_of(name, kind, members, size):
    if kind == "class":
        return int(members["cls"])
    if kind == "mask":
        return pixels("png", members["mask.png"])
    value = msgpack.unpackb(members["mp"])[name]
    if kind in ("tensor", "array", "keypoints"):
        return np.frombuffer(value["data"], value["dtype"]).reshape(value["shape"])
    if kind == "object_masks":
        return [np.repeat(np.arange(len(runs)) % 2, runs).reshape(size, order="F") for runs in value]
    return np.reshape(value, (-1, 4)) if kind == "boxes" else value


@pytest.mark.parametrize("rewritten", [False, True])
@pytest.mark.parametrize(("name", "version"), [("v1/shards", 1), ("v1/columns", 1), ("v2/shards", 2)])
def test_the_manual_is_enough_to_read_a_dataset(dest, name, version, rewritten):
    folder = dest if rewritten else HERE / name
    if rewritten:
        sk.write(HERE / name, dest, shard_size=20_000, encoding="png" if version == 2 else "keep")
    manifest = json.loads((folder / "shardkit.json").read_bytes())
    fields, data = manifest["fields"], sk.Dataset(folder)
    assert (manifest["format_version"], manifest["samples"]) == (version, len(data))
    pairs = sorted(name for name, kind in fields.items() if kind == "pair")
    for members, sample in zip(stored_samples(folder, manifest), data, strict=True):
        images = {"image": next(iter(members))}
        for number, name in enumerate(pairs):
            (images[name],) = (x for x in members if x.startswith(f"pair{number}.") and "seek" not in x)
        for name, extension in images.items():
            served = sample[name].permute(1, 2, 0) if sample[name].ndim == 3 else sample[name]
            assert np.array_equal(served, pixels(extension, members[extension]))
        for name in fields.keys() - images.keys():
            assert np.array_equal(
                sample[name], value_of(name, fields[name], members, sample["image"].shape[1:])
            )
    if rewritten:
        columns = dict(stored_columns(folder / "columns.index", manifest))
        assert columns["image"] == [list(sample["image"].shape[1:]) for sample in data]
        assert columns["filename"] == [sample["filename"] for sample in data]
