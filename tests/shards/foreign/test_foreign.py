import gzip
import io
import json
import os
import pickle
import shutil
import tarfile

import msgpack
import numpy as np
import pytest
import webdataset
from PIL import Image, ImageOps
from torchvision.transforms import v2

import shardkit as sk
from shardkit.cli import main
from shardkit.errors import DamageError, ShardkitWarning
from shardkit.shards.foreign import index as foreign_index
from shardkit.shards.foreign import scan as foreign_scan
from shardkit.shards.format import index
from shardkit.storage.folder import ReplacedError
from tests.shards.tars import everything, flip, labelled, open_catalog, pack, picture


def pixels(sample):
    return sample["image"].permute(1, 2, 0).numpy()


def special(name, kind):
    info = tarfile.TarInfo(name)
    info.type = kind
    return info


def npy(array):
    np.save(file := io.BytesIO(), array, allow_pickle=True)
    return file.getvalue()


@pytest.fixture
def scans(monkeypatch):
    names = []
    monkeypatch.setattr(
        foreign_index, "scan", lambda *args: names.append(args[1]) or foreign_scan.scan(*args)
    )
    return names


@pytest.mark.parametrize("name", ["clip-retrieval/image1.tar", "nemo-curator/00000.tar"])
def test_real_tars_read_as_webdataset_reads_them(shared, name):
    path = shared / "foreign-shards" / name
    theirs = list(webdataset.WebDataset(str(path), shardshuffle=False).decode("rgb8"))
    ours = sk.Dataset(path)
    assert len(ours) == len(theirs)
    for sample, expected in zip(ours, theirs):
        assert np.array_equal(pixels(sample), expected["jpg"])
        assert sample["filename"] == expected["__key__"] + ".jpg"
        assert (sample.get("text"), sample.get("json")) == (expected.get("txt"), expected.get("json"))


@pytest.mark.parametrize(
    ("name", "message"), [("sample.tgz", "gzip.*shardkit write"), ("compressed.tar", "no images")]
)
def test_real_tars_that_cannot_be_streamed_say_why(shared, name, message):
    with pytest.raises(sk.ShardkitError, match=f"{name}.*{message}"):
        sk.Dataset(shared / "foreign-shards/webdataset" / name)


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_folders_and_litter_are_understood(tmp_path, form, monkeypatch):
    monkeypatch.setattr(foreign_scan, "_READ_BYTES", 700)
    keys = ["./short", "d.1/" + "é" * 45 + "/" + "n" * 60, "last"]
    members = [special("./", tarfile.DIRTYPE), ("__meta__/a.json", b"{}")]
    for n, key in enumerate(keys):
        members += [(f"{key}.JPG", picture(n)), (f"._{n}.jpg", b"litter"), (f"{key}.cls", b"%d\n" % n)]
    dataset = sk.Dataset(pack(tmp_path / "a.tar", members, form))
    assert [(x["filename"], x["label"]) for x in dataset] == [
        (f"{k.lstrip('./')}.JPG", n) for n, k in enumerate(keys)
    ]
    assert dataset.classes == ["0", "1", "2"]


def test_members_decode_by_extension_and_never_through_pickle(tmp_path):
    palette = Image.fromarray(np.full((24, 32), 7, np.uint8)).convert("P")
    palette.save(mask := io.BytesIO(), "PNG")
    extras = {
        "txt": "café".encode(),
        "json": b'{"a": [1]}',
        "mp": msgpack.packb([1, "b"]),
        "npy": npy(np.arange(6, dtype=">i4").reshape(2, 3).T),
        "notes.txt.gz": gzip.compress(b"zipped"),
        "pyd": pickle.dumps(1),
        "boxes": b"mine",
    }
    both = {"mask.png": mask.getvalue(), "id": b"12"}
    members = [("0.png", picture(0, "PNG")), *((f"0.{k}", v) for k, v in (extras | both).items())]
    members += [("1.webp", picture(1, "WEBP")), *((f"1.{k}", v) for k, v in both.items())]
    full, bare = sk.Dataset(pack(tmp_path / "a.tar", members))
    assert np.array_equal(pixels(full), Image.open(io.BytesIO(picture(0, "PNG"))))
    assert full["mask"].unique().tolist() == [7]
    assert full["npy"].tolist() == [[0, 3], [1, 4], [2, 5]]
    plain = {"text": "café", "json": {"a": [1]}, "mp": [1, "b"], "notes.txt.gz": "zipped", "id": 12}
    plain |= {"pyd": pickle.dumps(1), "boxes_": b"mine"}
    assert {name: full[name] for name in plain} == plain
    assert {name: bare[name] for name in plain} == dict.fromkeys(plain) | {"id": 12}
    objects = pack(tmp_path / "b.tar", [("0.jpg", picture(0)), ("0.npy", npy(np.array([{}])))])
    with pytest.raises(DamageError, match=r"b\.tar, sample 0, key 0.*\.npy.*not numbers"):
        sk.Dataset(objects)[0]


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    jpeg = picture(0, exif=exif)
    (sample,) = sk.Dataset(pack(tmp_path / "a.tar", [("0.jpg", jpeg)]))
    assert np.array_equal(pixels(sample), ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg))))


def test_half_a_sample_is_an_error_and_a_readme_is_not_a_sample(tmp_path):
    members = [("README.md", b"hello"), *labelled([0]), ("1.jpg", picture(1)), ("2.cls", b"1")]
    with pytest.warns(ShardkitWarning, match="README.md"):
        dataset = sk.Dataset(pack(tmp_path / "a.tar", members))
    assert (len(dataset), dataset[0]["label"]) == (3, 0)
    for position, message in ((1, r"no \.cls"), (2, "no image")):
        with pytest.raises(DamageError, match=message):
            dataset[position]


def test_a_mask_is_never_taken_for_a_lost_image(tmp_path):
    members = [("0.jpg", picture(0)), ("0.png", picture(0, "PNG")), ("1.png", picture(1, "PNG"))]
    with pytest.raises(DamageError, match="no image"):
        sk.Dataset(pack(tmp_path / "a.tar", members))[1]


@pytest.mark.parametrize("tars", [1, 2])
def test_a_copy_in_another_format_costs_no_sample_its_image(tmp_path, tars):
    members = [("a.jpg", picture(0)), ("a.png", picture(0, "PNG")), ("b.jpg", picture(1))]
    pngs = [(f"{n}.png", picture(n, "PNG")) for n in range(4)]
    for n, own in enumerate([members + pngs] if tars == 1 else [members, pngs]):
        pack(tmp_path / f"tars/{n}.tar", own)
    sk.write(tmp_path / "tars", tmp_path / "out")
    for data in ("tars", "out"):
        (batch,) = sk.WebLoader(tmp_path / data, 6, transform=v2.CenterCrop(8), num_workers=0)
        assert sorted(batch["filename"]) == [*(name for name, _ in pngs), "a.jpg", "b.jpg"]
        assert [name for name, png in zip(batch["filename"], batch["png"]) if png is not None] == ["a.jpg"]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (sorted(labelled([0, 1]), key=lambda member: member[0][2:]), "'0' are not adjacent.*--sort=name"),
        (labelled([0, 0]), "twice"),
        ([*labelled([0]), special("1.jpg", tarfile.LNKTYPE)], "link"),
        ([("img.v1.jpg", picture(0)), ("img.v2.jpg", picture(1))], "first dot"),
        ([], "no samples"),
    ],
)
def test_tars_that_would_be_misread_are_refused(tmp_path, members, message):
    with pytest.raises(sk.ShardkitError, match=message) as caught:
        sk.Dataset(pack(tmp_path / "a.tar", members))
    assert "a.tar" in str(caught.value)


def test_a_tar_cut_anywhere_is_refused(tmp_path):
    path = pack(tmp_path / "a.tar", labelled(range(2)))
    data = path.read_bytes()
    for cut in range(0, len(data.rstrip(b"\0")) + 1000, 256):
        path.write_bytes(data[:cut])
        with pytest.raises(DamageError, match=r"truncated|not a tar"):
            open_catalog(path)


def test_joined_tars_are_read_to_the_end(tmp_path):
    joined = b"".join(pack(tmp_path / f"{n}.tar", labelled([n])).read_bytes() for n in range(2))
    (tmp_path / "joined.tar").write_bytes(joined)
    assert len(sk.Dataset(tmp_path / "joined.tar")) == 2


def test_every_way_to_name_tars_gives_the_same_dataset(tmp_path, s3_server, bucket, monkeypatch):
    monkeypatch.setattr(index, "BLOCK_BYTES", 8000)
    folder = tmp_path / "tars"
    paths = [pack(folder / f"t-{n:02d}.tar", labelled(range(5 * n, 5 * n + 5))) for n in range(3)]
    (folder / "t-00.json").write_text("{}")
    url = s3_server.upload(folder, f"{bucket}/tars")
    expected = open_catalog(paths)
    assert (expected.samples, len(expected.counts)) == (15, 9)
    for root in (str(folder), url):
        for data in (
            root,
            f"{root}/t-{{00..02}}.tar",
            f"{root}/*.tar",
            f"{root[:-1]}?/t-0[0-2].tar",
            f"{root}/*",
        ):
            found = open_catalog(data)
            assert (found.fingerprint, everything(found)) == (expected.fingerprint, everything(expected))
        with pytest.raises(sk.ShardkitError, match=r"t-03\.tar does not exist"):
            open_catalog(f"{root}/t-{{00..03}}.tar")
        with pytest.raises(sk.ShardkitError, match="matches"):
            open_catalog(f"{root}/x*.tar")


def test_a_pipe_is_refused_with_the_native_url(tmp_path):
    with pytest.raises(sk.ShardkitError, match=r"Give s3://b/t-\{0\.\.3\}\.tar itself"):
        open_catalog("pipe:aws s3 cp s3://b/t-{0..3}.tar -")


def test_a_pipe_from_a_file_suggests_the_file():
    with pytest.raises(sk.ShardkitError, match=r"Give t5/val-0\.tar itself"):
        open_catalog("pipe:cat t5/val-0.tar")


def test_the_index_is_built_once_and_again_when_it_or_the_tar_changes(tmp_path, scans, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = pack(tmp_path / "tars/a.tar", labelled([0]))
    assert [len(sk.Dataset(path)), len(sk.Dataset(path)), len(scans)] == [1, 1, 1]
    assert os.listdir(path.parent) == ["a.tar"]
    flip(next(x for x in (tmp_path / "cache").rglob("*") if x.is_file() and x.stat().st_size), -1)
    assert [sk.Dataset(path)[0]["label"], len(scans)] == [0, 2]
    before = path.stat()
    pack(path, labelled([0, 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert len(sk.Dataset(path)) == 2


def test_tars_are_read_with_no_place_for_the_index(tmp_path, monkeypatch):
    path = pack(tmp_path / "a.tar", labelled([0, 1]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    with pytest.warns(ShardkitWarning, match="shardkit index"):
        assert sk.Dataset(path)[1]["label"] == 1


def test_a_saved_index_travels_with_its_tar(tmp_path, s3_server, bucket, scans, capsys):
    pack(tmp_path / "here/a.tar", labelled(range(2)))
    assert main(["index", str(tmp_path / "here"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == 2
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copyfile)
    for place in (tmp_path / "there", s3_server.upload(tmp_path / "here", bucket)):
        assert [x["label"] for x in sk.Dataset(place)] == [0, 1]
    assert len(scans) == 1
    pack(
        tmp_path / "there/a.tar", labelled([2]), mode="a"
    )  # It fits in the padding, so the size is the same.
    with pytest.warns(ShardkitWarning, match="changed since it was indexed"):
        assert len(sk.Dataset(tmp_path / "there")) == 3


def test_index_saves_what_it_can_and_lists_the_rest(tmp_path, s3_server, bucket, capsys):
    pack(tmp_path / "a.tar", labelled(range(2)))
    (tmp_path / "b.tar").write_text("version https://git-lfs.github.com/spec/v1")
    assert main(["index", s3_server.upload(tmp_path, bucket)]) == 1
    assert "b.tar: it is a Git LFS pointer" in capsys.readouterr().err
    keys = [x["Key"] for x in s3_server.client().list_objects_v2(Bucket=bucket[5:])["Contents"]]
    assert keys == ["a.tar", "a.tar.shardkit", "b.tar"]


def test_a_tar_replaced_after_opening_is_an_error_that_cannot_be_skipped(tmp_path):
    path = pack(tmp_path / "a.tar", labelled(range(4)))
    dataset = sk.Dataset(path)
    pack(path, labelled(range(10, 20)))
    with pytest.raises(ReplacedError):
        dataset[1]


def test_a_file_with_data_and_a_folders_name_is_not_passed_over(tmp_path):
    member = tarfile.TarInfo("a.png/")
    member.size = 3
    with tarfile.open(tmp_path / "odd.tar", "w") as tar:
        tar.addfile(member, io.BytesIO(b"abc"))
    with pytest.raises(DamageError, match="header at byte 0 is damaged"):
        open_catalog(tmp_path / "odd.tar")
