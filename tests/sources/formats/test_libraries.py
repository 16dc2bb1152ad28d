"""The objects of webdataset, Hugging Face and torchvision as sources."""

import io
import pickle
import zipfile
from pathlib import Path

import datasets as hf
import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

import shardkit as sk
from tests.shards.foreign.test_layouts import written
from tests.shards.tars import picture
from tests.sources.formats.test_tars import assert_same, by_name
from tests.writer import samples as stored


def pipeline(tar, **options):
    return wds.WebDataset(str(tar), shardshuffle=False, **options)


@pytest.fixture
def tar(tmp_path):
    def sample(n, key):
        members = {"png": picture(n, "PNG"), "cls": n, "txt": f"é{n}", "npy": np.arange(3) + n, "id": 7 * n}
        Image.fromarray(np.full((24, 32), n, np.uint8)).save(mask := io.BytesIO(), "PNG")
        return {"__key__": key, "json": {"bbox": [1, 2, 3, n]}, "mask.png": mask.getvalue(), **members}

    return written(tmp_path / "a.tar", [sample(n, key) for n, key in enumerate(["a", "St. louis", "d/c"])])


@pytest.mark.parametrize("decoding", [None, "pil", "rgb8", "torchrgb8"])
def test_a_pipeline_gives_what_its_tar_gives(tar, dest, decoding):
    summary = sk.write(pipeline(tar).decode(decoding) if decoding else pipeline(tar), dest)
    assert (summary.fields, summary.classes) == (sk.Dataset(tar).fields, sk.Dataset(tar).classes)
    assert_same(by_name(dest), by_name(tar))


def test_a_pipelines_maps_and_pictures_move_and_its_members_stay(tmp_path, dest):
    Image.fromarray(np.full((24, 32), 3, np.uint8)).save(mask := io.BytesIO(), "PNG")
    members = {"jpg": picture(0), "seg.png": mask.getvalue(), "sharp.png": picture(1, "PNG"), "cls": b"oak"}
    tar = written(tmp_path / "a.tar", [{"__key__": "a", "json": {"by": "me"}, **members}])
    summary = sk.write(pipeline(tar), dest, resize=12)
    assert (summary.fields, summary.classes) == (sk.Dataset(tar).fields, ["oak"])
    assert sk.Dataset(dest)[0]["mask"].tolist() == [[3] * 16] * 12
    assert next(iter(pipeline(dest / "shard-000000.tar").decode()))["json"] == {"by": "me"}


def test_a_pipeline_may_filter_and_add_and_its_pickles_stay_bytes(tmp_path, dest):
    tar = written(tmp_path / "a.tar", [{"__key__": f"{n}", "jpg": picture(n), "pyd": [n]} for n in range(3)])
    chosen = pipeline(tar).select(lambda x: x["__key__"] != "1").map(lambda x: x | {"weight": 0.5})
    assert sk.write(chosen, dest).fields == {
        "image": "image",
        "filename": "text",
        "pyd": "value",
        "weight": "float",
    }
    assert {name: x["jpg"] for name, x in stored.by_name(dest).items()} == {
        "0.jpg": picture(0),
        "2.jpg": picture(2),
    }
    assert by_name(dest)["2.jpg"]["pyd"] == pickle.dumps([2])


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda tar: pipeline(tar, resampled=True), "never ends"),
        (lambda tar: pipeline(tar).repeat(), "never ends"),
        (lambda tar: pipeline(tar).to_tuple("png", "cls"), "to_tuple"),
        (lambda tar: pipeline(tar).batched(1), "batched"),
    ],
)
def test_a_pipeline_that_cannot_be_written_is_told_why(tar, dest, make, fix):
    with pytest.raises(sk.ShardkitError, match=fix):
        sk.write(make(tar), dest)


def hub_style(labels):
    features = hf.Features(image=hf.Image(), label=hf.ClassLabel(names=["dog", "cat", "ant"]))
    images = [{"bytes": picture(n), "path": f"{n}.jpg"} for n in range(len(labels))]
    return hf.Dataset.from_dict({"image": images, "label": labels}, features)


@pytest.mark.parametrize(
    "form", [lambda d: d, lambda d: d.with_format("torch"), lambda d: d.to_iterable_dataset()]
)
def test_a_hugging_face_dataset_keeps_its_files_and_names(dest, form):
    assert sk.write(form(hub_style([1, 0])), dest).classes == ["dog", "cat", "ant"]
    found = {name: (x["jpg"], x["cls"]) for name, x in stored.by_name(dest).items()}
    assert found == {"0.jpg": (picture(0), b"1"), "1.jpg": (picture(1), b"0")}


def test_a_hugging_face_transform_is_applied(dest):
    flipped = hub_style([0]).with_transform(
        lambda rows: rows | {"image": [x.rotate(180) for x in rows["image"]]}
    )
    sk.write(flipped, dest)
    assert np.array_equal(sk.Dataset(dest)[0]["image"].permute(1, 2, 0), flipped[0]["image"])


def test_hugging_face_paths_on_disk_and_in_a_zip_keep_their_bytes(tmp_path, dest):
    (tmp_path / "a.jpg").write_bytes(picture(0))
    with zipfile.ZipFile(tmp_path / "z.zip", "w") as archive:
        archive.writestr("in/b.jpg", picture(1))
    paths = [str(tmp_path / "a.jpg"), f"zip://in/b.jpg::{tmp_path}/z.zip"]
    sk.write(hf.Dataset.from_dict({"photo": paths}).cast_column("photo", hf.Image()), dest)
    assert {name: x["jpg"] for name, x in stored.by_name(dest).items()} == {
        "a.jpg": picture(0),
        "in/b.jpg": picture(1),
    }


def test_hugging_face_objects_keep_their_class_names(dest):
    objects = {
        "bbox": hf.List(hf.List(hf.Value("float32"))),
        "category": hf.List(hf.ClassLabel(names=["a", "b"])),
    }
    rows = {"image": [picture(0)], "objects": [{"bbox": [[1, 2, 3, 4]], "category": [1]}]}
    data = hf.Dataset.from_dict(rows, hf.Features(image=hf.Image(), objects=objects))
    assert sk.write(data, dest, box_format="xywh").classes == ["a", "b"]
    assert sk.Dataset(dest)[0]["labels"].tolist() == [1]


def test_a_dataset_dict_keeps_its_splits_and_an_unlabelled_one_has_no_label(tmp_path, dest):
    splits = hf.DatasetDict(train=hub_style([0, 1, 2]), validation=hub_style([2]), test=hub_style([-1, -1]))
    assert sk.write(splits, dest).splits == {"train": 3, "validation": 1, "test": 2}
    assert [x["label"] for x in sk.Dataset(dest / "validation")] == [2]
    sk.write(splits["test"], tmp_path / "alone")
    for test in map(sk.Dataset, (dest / "test", tmp_path / "alone")):
        assert (list(test.fields), test.classes) == (["image", "filename"], ["dog", "cat", "ant"])
    with pytest.raises(sk.ShardkitError, match="train item 1: it has no label"):
        sk.write(hf.DatasetDict(train=hub_style([0, -1])), tmp_path / "mixed")


def test_subsets_and_joins_of_image_folders_keep_their_files_and_classes(tmp_path, dest):
    for n, name in enumerate(
        ["one/cat/0.jpg", "one/dog/0.jpg", "one/dog/1.jpg", "two/ant/0.jpg", "two/dog/0.jpg"]
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(picture(n))
    one, two = ImageFolder(tmp_path / "one"), ImageFolder(tmp_path / "two")
    source = Subset(ConcatDataset([Subset(one, torch.tensor([2, 0])), two]), [0, 1, 3])
    classes = sk.write(source, dest).classes
    found = stored.by_name(dest)
    assert (sorted(found), classes) == (
        ["one/cat/0.jpg", "one/dog/1.jpg", "two/dog/0.jpg"],
        ["ant", "cat", "dog"],
    )
    for name, sample in found.items():
        assert sample["jpg"] == (tmp_path / name).read_bytes()
        assert classes[int(sample["cls"])] == Path(name).parent.name
