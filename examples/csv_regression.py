"""Train ResNet-18 to predict a number that a CSV file gives for each image.

    python examples/csv_regression.py leaves/ shards/ --target extent

`leaves/` holds the images and a table such as:

    filename,extent
    leaf_0001.jpg,12.5
"""

import argparse
from pathlib import Path

import torch
from torchvision.models import resnet18
from torchvision.transforms import v2

import shardkit as sk


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", help="a folder of images with a CSV file")
    parser.add_argument("shards", type=Path, help="written on the first run")
    parser.add_argument("--target", default="extent", help="the column to predict")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    if not (args.shards / "train/shardkit.json").exists():
        print(sk.write(args.source, args.shards, split={"val": 0.2}, field_types={args.target: "float"}))
    resize = v2.Resize((args.size, args.size))
    stats = sk.compute_stats(args.shards / "train", transform=resize)
    normalize = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(stats.mean, stats.std)]
    options = {"fields": ("image", args.target), "device": device, "num_workers": args.workers}
    train = sk.WebLoader(
        args.shards / "train",
        args.batch_size,
        shuffle=True,
        transform=v2.Compose([resize, v2.RandomHorizontalFlip(), *normalize]),
        **options,
    )
    val = sk.WebLoader(
        args.shards / "val", args.batch_size, transform=v2.Compose([resize, *normalize]), **options
    )

    model = resnet18(num_classes=1).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for epoch in range(args.epochs):
        model.train()
        for images, targets in train:
            loss = torch.nn.functional.smooth_l1_loss(model(images)[:, 0], targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            errors = torch.cat([(model(images)[:, 0] - targets).abs() for images, targets in val])
        print(f"epoch {epoch}: mean absolute error {errors.mean():.3f} on {len(errors)} validation images")


if __name__ == "__main__":
    main()
