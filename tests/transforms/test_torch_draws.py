"""The quick draws against torchvision's own, from the same seeds."""

import pytest
import torch
from torchvision.transforms import v2

from shardkit.transforms.to_decoder import to_decoder
from shardkit.transforms.torch_draws import TorchDraws


def both(ours, theirs):
    """Each side's results, and the number that it leaves the generator to draw next."""
    for draw in ours, theirs:
        torch.manual_seed(0)
        yield [draw() for _ in range(500)], torch.rand(1).item()


@pytest.mark.parametrize("size", [(375, 500), (30, 900), (1, 1)])
def test_crops(size):
    step, draws = v2.RandomResizedCrop(8, (0.05, 0.9), (0.6, 1.7)), TorchDraws()
    crop, image = to_decoder(step), torch.empty(3, *size)
    ours, theirs = both(lambda: vars(draws.resized_crop(crop, *size)), lambda: step.make_params([image]))
    assert ours == theirs


@pytest.mark.parametrize("step", [v2.ColorJitter(0.4, 0.3, 0.2, 0.1), v2.ColorJitter(None, (0, 0), 0, 0.5)])
def test_jitter_and_chances(step):
    def by_torchvision():
        order, *factors = step.make_params([]).values()
        return [(i, factors[i]) for i in order.tolist() if factors[i] is not None], torch.rand(1).item()

    draws = TorchDraws()
    ours, theirs = both(lambda: (draws.jitter(step), draws.chance()), by_torchvision)
    assert ours == theirs
