"""Train Faster R-CNN on frames that each have a JSON file of boxes.

    python examples/detector.py frames/ shards/ --box-format xyxy

`frames/` holds `0001.jpg` and, beside it or in a folder of its own, `0001.json`:

    {"bboxes": [[410, 220, 690, 480]], "labels": ["boat"]}

`labels` may be left out. COCO, Pascal VOC, YOLO and LabelMe folders work as they are.
"""

import argparse
from pathlib import Path

import torch
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn
from torchvision.transforms import v2

import shardkit as sk


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", help="a folder of images and annotations, with no splits")
    parser.add_argument("shards", type=Path, help="written on the first run")
    parser.add_argument("--box-format", choices=("xyxy", "xywh", "cxcywh"))
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    if not (args.shards / "shardkit.json").exists():
        print(sk.write(args.source, args.shards, box_format=args.box_format))
    # The boxes follow the crop and the flip, and a box that is cropped away takes its label with it.
    crop = v2.RandomResizedCrop(args.size, scale=(0.3, 1))
    loader = sk.WebLoader(
        args.shards,
        args.batch_size,
        shuffle=True,
        fields=("image", "target"),
        transform=v2.Compose([crop, v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]),
        device=device,
        num_workers=args.workers,
    )

    model = fasterrcnn_mobilenet_v3_large_fpn(
        weights_backbone=None,
        num_classes=len(loader.classes) + 1,  # 0 is the background, and "target" counts from 1
        min_size=args.size,
        max_size=args.size,
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for epoch in range(args.epochs):
        total, boxes = 0.0, 0
        for images, targets in loader:
            loss = sum(model(images, targets).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
            boxes += sum(len(target["boxes"]) for target in targets)
        print(f"epoch {epoch}: loss {total / len(loader):.3f} on {boxes} boxes")


if __name__ == "__main__":
    main()
