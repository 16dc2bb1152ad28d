"""The C routines refuse arguments that would take them outside a buffer."""

import numpy as np
import pytest
import torch

from shardkit import native
from shardkit.device import host, ops

pytestmark = pytest.mark.skipif(not native.BUILT, reason="the C extension is not built")


def augment(top=0, pixels=(8, 8, 3), out=(4, 4, 3), jitters=0):
    draw, result = np.zeros(ops.COLUMNS, np.float32), np.zeros(out, np.float32)
    draw[ops.TOP] = top
    frames = (8, 8, False), (4, 4, False)
    native.augment(np.ones(pixels, np.uint8), draw, result, *frames, jitters, 1, (1, 1, 1), (0, 0, 0))
    return result


def box_mean(rows=(8, 3, 1, 0, True), out=(6, 6), first=0):
    result = np.zeros(out, np.float32)
    native.box_mean(np.ones((8, 8), np.float32), result, True, 1, rows, (8, 3, 1, 0, True), first, 99)
    return result


@pytest.mark.parametrize(
    "fault",
    [{"top": 5}, {"top": -1}, {"top": np.nan}, {"pixels": (8, 7, 3)}, {"out": (4, 4, 1)}, {"jitters": 4}],
)
def test_augment(fault):
    assert (augment(top=4) == 1).all()
    with pytest.raises(ValueError):
        augment(**fault)


@pytest.mark.parametrize(
    "fault",
    [
        {"out": (5, 6)},
        {"first": -1},
        *({"rows": (*w, True)} for w in [(9, 4, 1, 0), (8, 3, 0, 0), (8, 7, 1, 4)]),
    ],
)
def test_box_mean(fault):
    assert (box_mean() == 1).all()
    with pytest.raises(ValueError):
        box_mean(**fault)


def test_memory_is_reused_only_once_no_view_of_it_is_left():
    def batch():
        return host.empty((256, 3, 32, 32), torch.float32, torch.device("cpu"), torch.channels_last)

    row = batch().fill_(1)[5].numpy()
    others = [batch().fill_(2) for _ in range(6)]
    assert (row == 1).all() and len({other.data_ptr() for other in others}) == 6
    address = others.pop().data_ptr()
    assert batch().data_ptr() == address
