"""Train with timm's own transform: RandAugment, bicubic crops and random erasing. Needs timm.

python examples/timm_recipe.py shards/
"""

import argparse

import timm
import torch
from timm.data import create_transform

import shardkit as sk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", help="written by `shardkit write` from class folders")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=32)
    args = parser.parse_args()

    transform = create_transform(
        args.size,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"shuffle": True, "drop_last": True, "fields": ("image", "label"), "device": device}
    with sk.WebLoader(args.shards, args.batch_size, transform=transform, **options) as loader:
        print(loader)
        model = timm.create_model("resnet18", num_classes=len(loader.classes))
        model.to(device, memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        for epoch in range(args.epochs):
            for images, labels in loader:
                loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            print(f"epoch {epoch}: loss {loss.item():.3f}")
        print(loader.report())


if __name__ == "__main__":
    main()
