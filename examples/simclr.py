"""Learn without labels from two views of each image, as SimCLR does. Each image is decoded once.

python examples/simclr.py shards/
"""

import argparse
from typing import Any

import torch
import torchvision
from torch.nn import functional as F
from torchvision.transforms import v2

import shardkit as sk


class TwoViews:
    """It would serve ImageFolder as it is."""

    def __init__(self, size: int) -> None:
        self.view = v2.Compose(
            [
                v2.RandomResizedCrop(size),
                v2.RandomHorizontalFlip(),
                v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
                v2.RandomGrayscale(0.2),
                v2.RandomApply([v2.GaussianBlur(size // 20 * 2 + 1)], p=0.5),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )

    def __call__(self, image: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self.view(image), self.view(image)


def contrastive_loss(features: torch.Tensor, temperature: float = 0.2) -> torch.Tensor:
    """Each view must pick out its twin, which lies half the batch away."""
    features, count = F.normalize(features), len(features)
    similarity = (features @ features.T / temperature).fill_diagonal_(-torch.inf)
    return F.cross_entropy(similarity, torch.arange(count, device=features.device).roll(count // 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", help="written by `shardkit write` from any folder of images")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=32)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torchvision.models.resnet18(num_classes=128).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    options = {"shuffle": True, "drop_last": True, "fields": ("image",), "device": device}
    with sk.WebLoader(args.shards, args.batch_size, transform=TwoViews(args.size), **options) as loader:
        print(loader)
        for epoch in range(args.epochs):
            for (views,) in loader:
                loss = contrastive_loss(model(torch.cat(views)))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
