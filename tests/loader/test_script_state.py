"""Workers see what the script has set, follow what it changes, and draw afresh from a step's own generator."""

import collections
import random
import sys
import types

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import shardkit as sk
from shardkit.transforms.walk import fingerprint
from tests.loader import internals
from tests.loader.conftest import COUNT
from tests.loader.test_webloader import make
from tests.loader.workers.test_workers import eventually

pytestmark = pytest.mark.usefixtures("forking")
SMALL = v2.Resize((4, 4))
LEVEL = 0
settings = types.ModuleType("settings_of_a_script")
settings.level = 0


class Stamp:
    """Fills an image with the sum of all that it can reach."""

    def __init__(self):
        self.level, self.array, self.tensor, self.long = 0, np.zeros(9999), torch.zeros(3), [0] * 9999
        enclosed = 0

        def enclose(value):
            nonlocal enclosed
            enclosed = value

        self.enclose, self.enclosed = enclose, lambda: enclosed

    def __call__(self, image):
        total = self.level + self.array[77] + self.tensor[1] + self.long[77]
        return torch.full((1, *image.size), int(total + self.enclosed() + LEVEL + settings.level))


def test_workers_see_the_scripts_state(shards, monkeypatch):
    Pair = collections.namedtuple("Pair", "level dtype", module="__main__")
    monkeypatch.setattr(sys.modules["__main__"], "Pair", Pair, raising=False)
    monkeypatch.setattr(internals, "level", 5, raising=False)

    def looking(sample):
        return {**sample, "seen": Pair(internals.level, str(torch.get_default_dtype()))}

    torch.set_default_dtype(torch.float64)
    try:
        with make(shards, sample_transform=looking, num_workers=1) as loader:
            seen = next(iter(loader))["seen"]
        expected = next(iter(make(shards, sample_transform=looking)))["seen"]
    finally:
        torch.set_default_dtype(torch.float32)
    assert type(seen) is type(expected) and type(seen[0]) is type(expected[0])
    assert str(seen) == str(expected) and "float64" in str(seen)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_change_between_epochs_takes_effect_in_the_next(shards, monkeypatch, workers):
    def scaling(sample):
        return {**sample, "image": sample["image"] * scaling.factor}

    def outcome():
        return {(image.shape[-1], image.unique().item()) for batch in loader for image in batch["image"]}

    stamp, resize, scaling.factor = Stamp(), v2.Resize((4, 4)), 1
    changes = [
        lambda: setattr(stamp, "level", 1),
        lambda: stamp.enclose(1),
        lambda: monkeypatch.setitem(globals(), "LEVEL", 1),
        lambda: monkeypatch.setattr(settings, "level", 1),
        lambda: stamp.array.__setitem__(77, 1),
        lambda: stamp.tensor.add_(1),
        lambda: stamp.long.__setitem__(77, 1),
    ]
    steps = v2.Compose([resize, stamp])
    with make(shards, 16, transform=steps, sample_transform=scaling, num_workers=workers) as loader:
        assert outcome() == {(4, 0)}
        for level, change in enumerate(changes, 1):
            change()
            assert outcome() == {(4, level)}
        resize.size = [6, 6]
        assert outcome() == {(6, 7)}
        scaling.factor = 2
        assert outcome() == {(6, 14)}


def test_an_unchanged_transform_keeps_its_workers_and_the_batches_made_ahead(shards, monkeypatch, tmp_path):
    made, rng = internals.Batches(monkeypatch, tmp_path), np.random.default_rng(0)
    with make(shards, 16, transform=[SMALL, Stamp(), lambda x: x + rng.random()], num_workers=2) as loader:
        list(loader)
        workers = internals.worker_pids(loader)
        eventually(lambda: 1 in made.epochs())
        rng.random()
        monkeypatch.setitem(globals(), "size", 3)  # Stamp names only an attribute of this name.
        list(loader)
        assert internals.worker_pids(loader) == workers and made.streams() == 1


def test_a_change_is_seen_whatever_address_the_new_value_has():
    step = types.SimpleNamespace(level=np.float32(1))
    for level in range(2, 20):
        before = fingerprint(step)
        step.level = None
        step.level = np.float32(level)
        assert fingerprint(step) != before


def test_a_change_is_seen_in_a_module_that_a_step_imports_itself(monkeypatch):
    def step(image):
        import settings_of_a_script

        return image + settings_of_a_script.level

    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    before = fingerprint(step)
    monkeypatch.setattr(settings, "level", 1)
    assert fingerprint(step) != before


def test_a_change_is_seen_in_a_module_that_a_step_holds(monkeypatch):
    step = types.SimpleNamespace(config=settings)
    before = fingerprint(step)
    monkeypatch.setattr(settings, "level", 1)
    assert fingerprint(step) != before


class Drawing:
    def __init__(self):
        self.new, self.old = np.random.default_rng(0), np.random.RandomState(0)
        self.mixed, self.torch = np.random.RandomState(np.random.PCG64(0)), torch.Generator()
        self.python, self.bound = random.Random(0), random.Random(0).random
        self.bound_numpy = np.random.default_rng(0).random

    def draw(self):
        own = [generator.random() for generator in (self.new, self.old, self.mixed, self.python)]
        own += [self.bound(), self.bound_numpy(), torch.rand((), generator=self.torch, dtype=float).item()]
        return torch.tensor(own, dtype=float)

    def __call__(self, image):
        return self.draw().reshape(1, 1, -1)


def test_a_steps_own_generators_draw_afresh_for_each_sample_with_any_workers(shards):
    def draws(workers):
        step, other = Drawing(), Drawing()
        options = {"transform": [SMALL, step], "sample_transform": lambda s: {**s, "own": other.draw()}}
        with make(shards, 16, num_workers=workers, **options) as loader:
            rows = [torch.cat([b["image"].flatten(1), b["own"]], 1) for _ in range(2) for b in loader]
        assert step.draw().equal(Drawing().draw())  # The script's own draws are left as they were.
        return torch.cat(rows)

    expected = draws(0)
    assert expected.shape == (2 * COUNT, 14) and len(expected.unique()) == expected.numel()
    assert draws(1).equal(expected) and draws(3).equal(expected)


def test_statistics_take_a_step_that_cannot_be_pickled(shards):
    endless = (0 for _ in iter(int, 1))
    steps = [SMALL, lambda image: next(endless) or image]
    means = [sk.compute_stats(shards, transform=steps, num_workers=workers).mean for workers in (0, 1)]
    assert means[0] == means[1]
