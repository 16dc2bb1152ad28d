"""The quick draws against torchvision's own, from the same seeds."""

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from shardkit.transforms.steps import Annotations, IoUCrop
from shardkit.transforms.to_decoder import to_decoder
from shardkit.transforms.torch_draws import TorchDraws


def both(ours, theirs, count=500):
    """Each side's results, and the number that it leaves the generator to draw next."""
    for draw in ours, theirs:
        torch.manual_seed(0)
        yield [draw() for _ in range(count)], torch.rand(1).item()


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


@pytest.mark.parametrize(
    ("step", "size", "objects"),
    [
        (v2.RandomIoUCrop(), (427, 640), 9),
        (v2.RandomIoUCrop(), (1700, 700), 1),
        (v2.RandomIoUCrop(trials=2), (50, 50), 0),
        (v2.RandomIoUCrop(0.15, 0.85, 0.9, 1.2, [0.05, 0.25], 7), (31, 17), 30),
        (v2.RandomIoUCrop(0.5, 1.4, trials=5), (20, 24), 3),
        (v2.RandomIoUCrop(trials=3), (4, 5), 2),
    ],
)
def test_iou_crops(step, size, objects):
    corners = torch.rand(objects, 2, 2, generator=torch.Generator().manual_seed(1)) * torch.tensor(size[::-1])
    corners[::2].round_()  # These put centres and overlaps on the limits.
    boxes = tv_tensors.BoundingBoxes(corners.sort(1)[0].flatten(1), format="XYXY", canvas_size=size)

    def drawn(by):
        params = by.make_params([torch.empty(3, *size), boxes])
        return {name: torch.as_tensor(value).tolist() for name, value in params.items()}

    quick = IoUCrop(step, Annotations())._step
    ours, theirs = both(lambda: drawn(quick), lambda: drawn(step), 100)
    assert ours == theirs
    assert any(ours[0]) == bool(objects)
