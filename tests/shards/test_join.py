"""Datasets that differ in their fields or classes, loaded together."""

import json
import pickle

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

import shardkit as sk
from shardkit.cli import main
from tests.shards.tars import labelled, pack, picture, write

PETS, WILD = ["cat", "dog"], ["fox", "ant", "cat"]
JOINED = ["cat", "dog", "fox", "ant"]


def named(dest, classes, values, **options):
    """One sample for each class, whose name is in its text."""
    rows = [{"image": picture(n), "text": name, **values(n, name)} for n, name in enumerate(classes)]
    sk.write(rows, dest, classes=classes, workers=0, **options)
    return dest


def both(tmp_path, values, **options):
    return [named(tmp_path / names[0], names, values, **options) for names in (PETS, WILD)]


def joined(places, **options):
    concat = ConcatDataset(
        [sk.Dataset(places[0]), Subset(sk.Dataset(places[1]), range(len(sk.Dataset(places[1]))))]
    )
    shares = [len(sk.Dataset(place)) for place in places]
    for data, more in ((places, {}), (places, {"mix": shares, "shuffle": True}), (concat, {})):
        yield sk.WebLoader(data, 100, **{"num_workers": 0} | options, **more)


def test_datasets_need_agree_only_in_the_fields_that_are_asked_for(tmp_path):
    places = [write(tmp_path / "a", range(2), age=1), write(tmp_path / "b", range(2, 5), age="old", note="")]
    for loader in joined(places, fields=("filename", "label")):
        ((names, labels),) = loader
        assert sorted(zip(names, labels.tolist())) == [(f"{n}.jpg", n % 3) for n in range(5)]
    assert sk.compute_stats(places, num_workers=0).count == 5
    for fields in (None, ("image", "age")):
        with pytest.raises(sk.ShardkitError, match=r'"age" together: it is int in .*a and text in .*fields='):
            sk.WebLoader(places, fields=fields)
    with pytest.raises(sk.ShardkitError, match=r'"note" together: it is absent'):
        sk.Dataset(places).column("note")
    with pytest.raises(sk.ShardkitError, match='"age" together'):
        sk.write(places, tmp_path / "out")


@pytest.mark.parametrize(("encoding", "workers"), [("keep", 0), ("raw", 1)])
def test_labels_join_by_name(tmp_path, encoding, workers, capsys):
    places = both(tmp_path, lambda n, name: {"label": name}, encoding=encoding)
    for loader in joined(places, fields=("image", "text", "label"), num_workers=workers):
        ((_, texts, labels),) = loader
        assert loader.classes == JOINED and [JOINED[label] for label in labels] == texts
        if loader.dataset.__class__ is not ConcatDataset or hasattr(loader.dataset, "classes"):
            rows = pickle.loads(pickle.dumps(loader.dataset))
            assert all(JOINED[rows[n]["label"]] == rows[n]["text"] for n in range(5))
    data = sk.Dataset(places)
    assert [JOINED[label] for label in data.column("label")] == data.column("text")
    assert all(WILD[row["label"]] == row["text"] for row in sk.Dataset(places[1]))
    assert main(["info", *map(str, places), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["class_counts"] == [2, 1, 1, 1]
    assert sk.write(places, tmp_path / "out").classes == JOINED
    assert all(JOINED[row["label"]] == row["text"] for row in sk.Dataset(tmp_path / "out"))


def test_box_labels_join_by_name(tmp_path):
    places = both(tmp_path, lambda n, name: {"boxes": [[1, 1, 9, 9]], "labels": [name]}, box_format="xyxy")
    for loader in joined(places, fields=("text", "target")):
        ((texts, targets),) = loader
        assert [JOINED[target["labels"].item() - 1] for target in targets] == texts
    data = sk.Dataset(places)
    assert [JOINED[labels.item()] for labels in data.column("labels")] == data.column("text")


def test_multi_labels_join_by_name(tmp_path):
    places = both(tmp_path, lambda n, name: {"labels": list({name, "cat"})}, multi_label=True)
    for loader in joined(places, fields=("text", "multi_hot")):
        ((texts, vectors),) = loader
        assert vectors.tolist() == [[name in (text, "cat") for name in JOINED] for text in texts]


def mask_of(number):
    return np.tile(np.array([number, 255], np.uint8), (24, 16))


def test_mask_ids_join_by_name(tmp_path):
    places = both(tmp_path, lambda n, name: {"mask": mask_of(n)})
    sk.write(places, tmp_path / "out")
    for loader in [*joined(places), sk.WebLoader(tmp_path / "out", 5, num_workers=0)]:
        (batch,) = loader
        assert np.array_equal(batch["mask"], [mask_of(JOINED.index(text)) for text in batch["text"]])


def test_a_mask_id_never_gets_another_datasets_name(tmp_path):
    places = both(tmp_path, lambda n, name: {"mask": mask_of(n), "label": name})
    with pytest.raises(sk.ShardkitError, match=r'"mask" together.*nothing says which classes'):
        sk.WebLoader(places)
    assert sk.WebLoader(places, fields=("image", "label")).classes == JOINED
    places = both(tmp_path / "past", lambda n, name: {"mask": mask_of(n + 1)})
    with pytest.raises(sk.ShardkitError, match="holds the id 2, which only another dataset"):
        list(sk.Dataset(places))


def test_numbers_are_not_taken_for_names(tmp_path):
    tar = pack(tmp_path / "a.tar", labelled(range(3)))
    with pytest.raises(sk.ShardkitError, match=r"a\.tar are numbers.*--classes"):
        sk.WebLoader([write(tmp_path / "named", range(3)), tar], fields=("label",))
    places = [write(tmp_path / "digits", range(2), classes=("2", "0")), tar]
    data = sk.Dataset(places)
    assert [data.classes[label] for label in data.column("label")[2:]] == ["0", "1", "2"]
