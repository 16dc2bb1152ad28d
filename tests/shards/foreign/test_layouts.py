"""Tars as other people lay them out, loaded directly and repacked."""

import gzip
import io
import json
import os
import struct

import msgpack
import numpy as np
import pytest
import torch
import webdataset
from PIL import Image
from torchvision.transforms import v2

import shardkit as sk
from shardkit.errors import ShardkitWarning
from shardkit.shards.format.index import checksum
from tests.shards.foreign.test_foreign import npy, pixels
from tests.shards.tars import labelled, open_catalog, pack, picture
from tests.sources.formats.test_tars import assert_same, by_name


def loaded(tar):
    """The samples by name, once it is seen that repacking gives the same ones."""
    sk.write(tar, tar.parent / "repacked", workers=0)
    assert_same(by_name(tar.parent / "repacked"), direct := by_name(tar))
    return direct


def written(path, samples):
    with webdataset.TarWriter(str(path)) as out:
        for sample in samples:
            out.write(sample)
    return path


@pytest.mark.parametrize(
    "keys",
    [
        ["a", "b", "St. Louis", "c"],
        ["St", "St. Louis", "St. Paul"],
        ["a", "a.1", "b", "c"],
        ["img.v1", "img.v2"],
        ["a.v1", "b.v1", "c.v1"],
        ["cat.0", "dog.0", "cat.1", "dog.1", "dog.2"],
        ["x_jpg.rf.0af3", "x_jpg.rf.b7e1", "y_jpg.rf.C0DE", "z_jpg.rf.77aa"],
        [f"{second}.{tenth}" for second in (1700, 1701) for tenth in range(3)],
        ["www.example.org", "plain", "other"],
    ],
    ids=lambda keys: keys[-2],
)
def test_a_key_keeps_its_dots(tmp_path, keys):
    samples = [{"__key__": key, "jpg": picture(n), "txt": key, "cls": n} for n, key in enumerate(keys)]
    found = loaded(written(tmp_path / "a.tar", samples))
    assert {name: (x["text"], x["label"], len(x)) for name, x in found.items()} == {
        f"{key}.jpg": (key, n, 4) for n, key in enumerate(keys)
    }


@pytest.mark.parametrize(
    "names", [["cat.0", "cat.1", "cat.2", "dog.0", "dog.1", "dog.2"], ["f.1", "f.2", "f.3"]]
)
def test_numbered_images_alone_are_samples(tmp_path, names):
    tar = pack(tmp_path / "a.tar", [(f"{name}.jpg", picture(0)) for name in names])
    assert list(loaded(tar)) == [f"{name}.jpg" for name in names]


def test_roles_that_the_keys_share_stay_fields_as_in_webdataset(tmp_path):
    samples = [{"__key__": f"{n}", "cam.jpg": picture(n), "cam.json": [n], "cls": n} for n in range(3)]
    tar = written(tmp_path / "a.tar", samples)
    theirs = webdataset.WebDataset(str(tar), shardshuffle=False).decode()
    assert [x["cam.json"] for x in loaded(tar).values()] == [x["cam.json"] for x in theirs]


def test_a_dot_that_could_be_either_is_refused(tmp_path):
    pack(
        tmp_path / "a.tar",
        [(f"{n}.{x}", body) for n in range(3) for x, body in (("jpg", picture(n)), ("txt", b""))],
    )
    pack(tmp_path / "b.tar", [("photo.final.jpg", picture(0)), ("photo.final.txt", b"hi")])
    with pytest.raises(sk.ShardkitError, match=r"KEY\.final\.jpg or KEY\.jpg.*captions"):
        sk.Dataset(tmp_path)
    sk.write(tmp_path, dest := tmp_path.with_name(f"{tmp_path.name}-out"), format="captions")
    assert by_name(dest)["photo.final.jpg"]["caption"] == "hi"


@pytest.mark.parametrize("views", [("0", "1"), ("front", "back"), ("0", "1", "2")])
def test_the_views_of_one_key_need_their_image_named(tmp_path, dest, views):
    members = {**{f"{view}.jpg": picture(n) for n, view in enumerate(views)}, "cls": b"1"}
    tar = pack(tmp_path / "a.tar", [(f"{key}.{x}", body) for key in "ab" for x, body in members.items()])
    with pytest.raises(sk.ShardkitError, match="--image-column"):
        sk.Dataset(tar)
    fields = sk.write(tar, dest, image_column=views[1]).fields
    assert sorted(by_name(dest)) == [f"{key}.{views[1]}.jpg" for key in "ab"]
    assert {name for name, kind in fields.items() if kind == "pair"} == set(views) - {views[1]}


def test_jpegs_pngs_and_arrays_may_be_mixed(tmp_path):
    rgb = np.array(Image.open(io.BytesIO(picture(0, "PNG"))))
    forms = [("png", picture(0, "PNG")), ("npy", npy(rgb)), ("npy", npy(np.asfortranarray(rgb)))]
    forms += [("npy", npy(rgb.transpose(2, 0, 1).copy())), ("jpg", picture(0))]
    members = [
        x for n, (end, body) in enumerate(forms) for x in ((f"{n}.{end}", body), (f"{n}.cls", b"%d" % n))
    ]
    found = list(loaded(pack(tmp_path / "a.tar", members)).values())
    assert [x["label"] for x in found] == [0, 1, 2, 3, 4]
    assert all(np.array_equal(pixels(x), rgb) for x in found[:4])
    with sk.WebLoader(tmp_path / "a.tar", 4, num_workers=1) as loader:
        assert np.array_equal(next(iter(loader))["image"].permute(0, 2, 3, 1), [rgb] * 4)


def test_an_array_of_floats_is_not_taken_for_an_image(tmp_path):
    with pytest.raises(sk.ShardkitError, match=r"no images.*must be uint8"):
        sk.Dataset(pack(tmp_path / "a.tar", [("0.npy", npy(np.zeros((8, 8), np.float32)))]))


def test_an_older_index_is_set_aside_only_where_it_would_lose_something(tmp_path, monkeypatch):
    for name, document, scanned in (("plain", {"url": "x"}, False), ("labelled", {"label": 1}, True)):
        tar = written(tmp_path / f"{name}.tar", [{"__key__": "0", "jpg": picture(0), "json": document}])
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
        (index,) = open_catalog(tar).parts[0].indexes
        data = index.home[0].read(index.home[1])
        head = msgpack.unpackb(data[32 : index.rows_at])
        old = msgpack.packb(
            {key: head[key] for key in ("size", "version", "probe", "blocks", "traits", "strays")}
        )
        start = data[:16] + struct.pack("<QQ", len(old), checksum(old))
        (tmp_path / f"{name}.tar.shardkit").write_bytes(start + old + data[index.rows_at :])
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        assert ("label" in sk.Dataset(tar).fields, (tmp_path / name).exists()) == (scanned, scanned)


def test_joined_names_and_odd_characters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("run[1]", "a{b", "x{1,2}", "what?", "a::b", "c.tar::d", "~", "pipe:e"):
        for n in range(2):
            pack(tmp_path / folder / f"{n}.tar", labelled([n]))
        here = os.path.abspath(folder) if folder in ("~", "pipe:e") else folder
        for data in (folder, f"{here}/*.tar", f"{here}/{{0..1}}.tar", f"{here}/0.tar::{here}/1.tar"):
            assert [x["filename"] for x in sk.Dataset(data)] == ["0.jpg", "1.jpg"], data
    joined = "what?/1.tar::what?/0.tar"
    theirs = webdataset.shardlists.expand_urls(joined)
    assert open_catalog(joined).fingerprint == open_catalog(theirs).fingerprint
    assert sk.write("run[1]/0.tar::a{b/1.tar", "out").samples == 2


def test_the_loader_can_skip_an_unfinished_tar(tmp_path):
    for n in range(3):
        pack(tmp_path / f"{n}.tar", labelled([2 * n, 2 * n + 1]))
    os.truncate(tmp_path / "1.tar", 3000)
    with pytest.raises(sk.ShardkitError, match=r"1\.tar: it is truncated"):
        sk.WebLoader(tmp_path)
    with pytest.warns(ShardkitWarning, match=r"Skipped 1 of 3 tars:\n.*1\.tar: it is truncated"):
        loader = sk.WebLoader(tmp_path, 4, on_error="skip", num_workers=0)
    assert [batch["filename"] for batch in loader] == [["0.jpg", "1.jpg", "4.jpg", "5.jpg"]]
    for data, cause in ((tmp_path / "1.tar", "truncated"), (f"{tmp_path}/{{0,9}}.tar", "does not exist")):
        with pytest.raises(sk.ShardkitError, match=cause):
            sk.WebLoader(data, on_error="skip")


@pytest.mark.parametrize("extension", ["json", "mp"])
def test_write_and_the_loader_have_one_limit_on_nesting(tmp_path, extension):
    def body(depth):
        return b"[" * depth + b"]" * depth if extension == "json" else b"\x91" * (depth - 1) + b"\x90"

    depths = (64, 65, 600, 100_000)
    tar = pack(
        tmp_path / "a.tar",
        [x for n in depths for x in ((f"{n}.jpg", picture(0)), (f"{n}.{extension}", body(n)))],
    )
    with pytest.warns(ShardkitWarning), sk.WebLoader(tar, 4, num_workers=1, on_error="skip") as loader:
        assert [batch[extension] for batch in loader] == [[json.loads("[" * 64 + "]" * 64)]]
    with pytest.warns(ShardkitWarning):
        summary = sk.write(tar, tmp_path / "out", on_error="skip")
    assert ["more than 64 levels" in problem.cause for problem in summary.skipped] == [True] * 3


def test_a_gzip_of_many_pieces_is_read_whole(tmp_path):
    tar = pack(tmp_path / "a.tar", [("0.jpg", picture(0)), ("0.txt.gz", gzip.compress(b"ab") * 5000)])
    assert sk.Dataset(tar)[0]["text"] == "ab" * 5000


def with_roles(tmp_path, roles=("input", "target")):
    """Each key's two images hold the same pixels, and the second is a PNG, a BMP or a WebP."""
    members = []
    for n, (key, form) in enumerate((("a", "PNG"), ("St. louis", "BMP"), ("c", "WEBP"))):
        members += [(f"{key}.{roles[1]}.{form.lower()}", picture(n, form, lossless=True))]
        members += [(f"{key}.{roles[0]}.png", picture(n, "PNG")), (f"{key}.cls", b"%d" % n)]
    return pack(tmp_path / "a.tar", members)


def test_a_keys_further_image_gets_the_crop_of_its_first(tmp_path):
    tar = with_roles(tmp_path)
    found = loaded(tar)
    assert list(found) == ["a.input.png", "St. louis.input.png", "c.input.png"]
    assert np.array_equal(
        found["c.input.png"]["target_"].permute(1, 2, 0), Image.open(io.BytesIO(picture(2, "PNG")))
    )
    crop = v2.Compose([v2.RandomResizedCrop(16), v2.RandomHorizontalFlip()])
    for data in (tar, tmp_path / "repacked"):
        (batch,) = sk.WebLoader(data, 3, transform=crop, num_workers=0)
        assert batch["image"].shape == (3, 3, 16, 16) and torch.equal(batch["image"], batch["target_"])


def test_the_image_and_the_pairs_can_be_named(tmp_path):
    tar = with_roles(tmp_path, ("small", "large"))
    for read in (sk.Dataset, lambda tar: sk.write(tar, tmp_path / "none")):
        with pytest.raises(sk.ShardkitError, match=r"KEY\.large\.\w+ or KEY\.small\.png.*--image-column"):
            read(tar)
    sk.write(tar, tmp_path / "out", pairs={"sharp": "large"})
    sample = by_name(tmp_path / "out")["a.small.png"]
    assert torch.equal(sample["sharp"], sample["image"])
    with pytest.raises(sk.ShardkitError, match="--pair x=other"):
        sk.write(tar, tmp_path / "none", pairs={"x": "other"})


def test_a_pipeline_has_the_pairs_of_its_tar(tmp_path):
    tar = with_roles(tmp_path)
    sk.write(webdataset.WebDataset(str(tar), shardshuffle=False), tmp_path / "out")
    assert_same(by_name(tmp_path / "out"), by_name(tar))
