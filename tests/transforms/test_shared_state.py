"""Steps that share a value with the script through `multiprocessing`, as those of persistent workers must."""

import array
import multiprocessing
import operator
import time
import types

import pytest

import shardkit as sk
from shardkit.transforms.walk import fingerprint

pytestmark = pytest.mark.usefixtures("forking")

CHANGES = {
    "Value": (lambda: multiprocessing.Value("d", 1), lambda held: setattr(held, "value", 2)),
    "RawValue": (lambda: multiprocessing.RawValue("i", 1), lambda held: setattr(held, "value", 2)),
    "Array": (lambda: multiprocessing.Array("i", 3), lambda held: operator.setitem(held, 2, 1)),
    "Event": (lambda: multiprocessing.Event(), lambda held: held.set()),
    "array": (lambda: array.array("i", [0, 0]), lambda held: operator.setitem(held, 1, 1)),
    "bytearray": (lambda: bytearray(2), lambda held: operator.setitem(held, 1, 1)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_place_is_seen_and_one_to_a_neighbour_is_not(name):
    make, change = CHANGES[name]
    step, neighbour = types.SimpleNamespace(held=make()), make()
    before = fingerprint(step)
    change(neighbour)
    assert fingerprint(step) == before
    change(step.held)
    assert fingerprint(step) != before


def test_a_change_behind_a_read_only_mapping_is_seen():
    step = types.MappingProxyType(settings := {"size": 1})
    before = fingerprint(step)
    settings["size"] = 2
    assert fingerprint(step) != before


def test_no_batch_of_an_epoch_is_made_with_the_last_ones_value(shards):
    side = multiprocessing.Value("i", 8)
    options = {"transform": lambda image: image.resize((side.value, side.value)), "fields": ("image",)}
    with sk.WebLoader(shards, 16, num_workers=1, **options) as loader:
        for side.value in 8, 12:
            assert {images.shape[-1] for (images,) in loader} == {side.value}


def test_a_worker_is_not_ended_while_it_holds_the_scripts_lock(shards):
    lock, calls = multiprocessing.Lock(), multiprocessing.RawValue("i", 0)

    def step(image):
        with lock:
            calls.value += 1
            time.sleep(0.2 if calls.value == 2 else 0)
        return image

    with sk.WebLoader(shards, 1, transform=step, num_workers=1) as loader:
        batches = iter(loader)
        next(batches)
        while calls.value < 2:
            time.sleep(0.001)
    assert lock.acquire(block=False)
