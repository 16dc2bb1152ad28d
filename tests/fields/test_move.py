"""Masks go through any chain of moves as torchvision would take them, from run lengths or from ids."""

import random

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from shardkit.fields.move import MovedRuns, move_masks
from shardkit.fields.rle import checked_runs, to_runs
from shardkit.images.view import Border, View
from shardkit.transforms import crops
from tests.extension import switch_off


class Crop:
    """A decoder step that crops at a given place."""

    draws = 0

    def __init__(self, box):
        self.box = box

    def apply(self, moves, view, uniform):
        return view.cropped(*self.box)


def random_step(rng, masks):
    """A decoder step, and torchvision's result for it."""
    height, width = masks.shape[-2:]
    size, sides = (rng.randint(1, 70), rng.randint(1, 70)), [rng.randrange(5) for _ in range(4)]
    top, left, fill = rng.randrange(height), rng.randrange(width), rng.choice((0, 255, 255, 255))
    crop = top, left, rng.randint(1, height - top), rng.randint(1, width - left)
    pad = crops.Pad(sides[0], sides[2], sides[1], sides[3], Border(mask_id=fill))
    return rng.choice(
        [
            (crops.Resize(size, None, False), F.resize(masks, list(size))),
            (Crop(crop), F.crop(masks, *crop)),
            (pad, F.pad(masks, sides, fill)),
            (crops.HorizontalFlip(1), F.horizontal_flip(masks)),
            (crops.VerticalFlip(1), F.vertical_flip(masks)),
        ]
    )


@pytest.mark.parametrize("built", [True, False])
def test_masks_move_as_torchvision_moves_them(monkeypatch, built):
    if not built:
        switch_off(monkeypatch)
    for seed in range(300):
        rng = random.Random(seed)
        size = rng.randint(1, 40), rng.randint(1, 40)
        noise = np.random.default_rng(seed).random((3, *size))
        masks = (noise < rng.choice((0, 0.05, 0.5, 0.95, 1))).astype(np.uint8)
        steps, expected = [], tv_tensors.Mask(masks)
        for _ in range(rng.randrange(6)):
            step, expected = random_step(rng, expected)
            steps.append(step)
        moves = crops.fold(steps, *size, [0.5] * len(steps))
        runs = MovedRuns([checked_runs(to_runs(mask), *size) for mask in masks], size, [View.whole(*size)])
        keep = np.array([True, False, True])
        assert torch.equal(torch.from_numpy(move_masks(runs, moves)[keep].render()), expected[keep]), seed
        for dtype in (np.uint8, np.int32):
            moved = move_masks(masks[0].astype(dtype), moves)
            assert moved.dtype == dtype and np.array_equal(moved, expected[0]), seed
