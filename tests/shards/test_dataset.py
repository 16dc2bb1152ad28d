import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import shardkit as sk
from tests.shards.tars import flip, picture, write


def test_samples_are_the_source_images(tmp_path):
    dataset = sk.Dataset(write(tmp_path))
    assert (len(dataset), dataset.classes) == (40, ["a", "b", "c"])
    assert dataset.fields == {"image": "image", "filename": "text", "label": "class"}
    numbers = [int(sample["filename"][:-4]) for sample in dataset]
    assert sorted(numbers) == list(range(40))
    for number, sample in zip(numbers, pickle.loads(pickle.dumps(dataset))):
        assert sample["image"].dtype == torch.uint8
        assert np.array_equal(sample["image"].permute(1, 2, 0), Image.open(io.BytesIO(picture(number))))
        assert (type(sample["label"]), sample["label"]) == (int, number % 3)
    assert dataset[-1]["filename"] == dataset[np.int64(39)]["filename"]
    for outside in (40, -41):
        with pytest.raises(IndexError):
            dataset[outside]


@pytest.mark.parametrize("objects", [0, 2])
def test_annotations_have_the_types_of_a_batch(tmp_path, objects):
    masks = np.random.default_rng(0).integers(0, 2, (2, 24, 32), np.uint8)
    boxes = np.array([[1, 2, 10, 12], [3.5, 4, 20, 22]], np.float32)
    samples = [
        {
            "image": picture(k),
            "boxes": boxes[:k],
            "labels": [1, 0][:k],
            "masks": masks[:k],
            "mask": masks[0],
            "k": k,
        }
        for k in (0, 2)
    ]
    sk.write(samples, tmp_path, classes=["a", "b"], box_format="xyxy", encoding="raw")
    sample = next(sample for sample in sk.Dataset(tmp_path) if sample["k"] == objects)
    sample["image"] += 1  # It is the caller's own.
    expected = {"boxes": boxes[:objects], "labels": np.array([1, 0])[:objects], "masks": masks[:objects]}
    for name, array in (expected | {"mask": masks[0].astype(np.int64)}).items():
        torch.testing.assert_close(sample[name], torch.from_numpy(array))


def test_a_flipped_byte_names_the_shard_the_key_and_the_file(tmp_path):
    dataset = sk.Dataset(write(tmp_path))
    name = dataset[0]["filename"]
    flip(tmp_path / "shard-000000.tar", 1200)
    with pytest.raises(
        sk.ShardkitError, match=rf"shard-000000\.tar, key 000000000 \(from '{name}'\).*checksum"
    ):
        dataset[0]
    assert dataset[1]["image"].shape == (3, 24, 32)
