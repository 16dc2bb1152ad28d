"""Fine-tune a pretrained ResNet-18 on class folders of photos. Needs timm.

python examples/finetune.py photos/ shards/
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import timm
import torch
from torchvision.transforms import v2

import shardkit as sk

MODEL = "resnet18.a1_in1k"
Batches = Iterable[tuple[torch.Tensor, torch.Tensor]]


def transforms(size: int) -> tuple[v2.Compose, v2.Compose]:
    """For training and for validation. They would serve ImageFolder as they are."""
    normalize = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    tail = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalize]
    train = v2.Compose([v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), *tail])
    return train, v2.Compose([v2.Resize(size * 8 // 7), v2.CenterCrop(size), *tail])


def finetune(model: torch.nn.Module, train: Batches, val: Batches, epochs: int) -> float:
    """Returns the validation accuracy."""
    head = set(model.get_classifier().parameters())
    body = [parameter for parameter in model.parameters() if parameter not in head]
    optimizer = torch.optim.AdamW([{"params": body, "lr": 2e-4}, {"params": list(head), "lr": 5e-3}])
    model.train()
    for _ in range(epochs):
        for images, labels in train:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    model.eval()
    with torch.no_grad():
        return torch.cat([model(images).argmax(1) == labels for images, labels in val]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="class folders, with or without train/ and val/ above them")
    parser.add_argument("shards", type=Path, help="written on the first run")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--from-scratch", action="store_true", help="download no weights")
    args = parser.parse_args()

    if not args.shards.exists():
        sk.write(args.photos, args.shards, split=None if Path(args.photos, "val").is_dir() else {"val": 0.25})
    device = "cuda" if torch.cuda.is_available() else "cpu"
    crop, centre = transforms(args.size)
    options = {"fields": ("image", "label"), "device": device}
    train = sk.WebLoader(args.shards / "train", 16, shuffle=True, transform=crop, **options)
    val = sk.WebLoader(args.shards / "val", 64, transform=centre, **options)
    model = timm.create_model(MODEL, pretrained=not args.from_scratch, num_classes=len(train.classes))
    accuracy = finetune(model.to(device, memory_format=torch.channels_last), train, val, args.epochs)
    print(f"accuracy {accuracy:.3f}\n{train.report()}")


if __name__ == "__main__":
    main()
