"""Train a small network with crop, flip, colour jitter and normalisation fused into one pass on the device."""

import argparse
import sys

import torch
from torch import nn
from torchvision.transforms import v2

import shardkit as sk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", help="a dataset that `shardkit write` made from class folders")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    augment = sk.Augment(
        crop=args.size,
        flip=0.5,
        brightness=0.4,
        contrast=0.4,
        saturation=0.4,
        grayscale=0.1,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    )
    side = args.size * 8 // 7
    loader = sk.WebLoader(
        args.shards,
        64,
        shuffle=True,
        fields=("image", "label"),
        transform=v2.Resize((side, side)),  # in the decoder, so the batch reaches the device as uint8
        augment=augment,
        device=args.device,
        num_workers=args.workers,
    )
    print(loader)

    classes = len(sk.Dataset(args.shards).classes)
    layers = [nn.Conv2d(3, 32, 8, stride=8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(128, classes)).to(args.device, memory_format=torch.channels_last)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(args.epochs):
        total = torch.zeros((), device=args.device)  # Read once an epoch: .item() waits for the GPU.
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.detach()
        print(f"epoch {epoch}: loss {total.item() / len(loader):.3f}")
    loader.close()


if __name__ == "__main__":
    try:
        main()
    except sk.ShardkitError as error:
        sys.exit(f"error: {error}")
