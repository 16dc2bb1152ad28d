"""The optional indexes, as release 0.2.0 wrote them. Never regenerate these fixtures."""

from pathlib import Path

import pytest

import shardkit as sk
from shardkit.cli import main

V1 = Path(__file__).with_name("v1")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A scan leaves what it finds here."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def test_stored_columns_are_used_and_the_sizes_come_from_a_scan(cache):
    assert main(["verify", str(V1 / "columns")]) == 0
    data = sk.Dataset(V1 / "columns")
    numbers = [int(name[0]) for name in data.column("filename")]
    assert sorted(numbers) == [0, 1, 2]
    assert data.column("score").tolist() == [number / 2 for number in numbers]
    assert data.column("label").tolist() == [number % 2 for number in numbers]
    assert not any(cache.iterdir())
    assert data.column("width").tolist() == [4 + number for number in numbers]


def test_a_saved_index_is_used_and_its_tar_is_scanned_only_for_the_sizes(cache):
    data = sk.Dataset(V1 / "foreign-json")
    assert [(sample["filename"], sample["json"]) for sample in data] == [
        (f"{n}.png", {"n": n}) for n in range(3)
    ]
    assert not any(cache.iterdir())
    assert (data.column("width").tolist(), data.column("height").tolist()) == ([4, 5, 6], [3] * 3)
