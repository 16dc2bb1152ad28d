"""Does a model see the same through shardkit as through ImageFolder? Needs timm, and downloads ResNet-18.

python -m tools.bench.accuracy PHOTOS [--finetune CLASS CLASS...]
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import timm
import torch
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

import shardkit as sk
from examples.finetune import MODEL, finetune, transforms


@torch.no_grad()
def agreement(photos: Path, scratch: Path) -> None:
    model, (_, transform) = timm.create_model(MODEL, pretrained=True).eval(), transforms(224)
    folder = ImageFolder(photos, transform)
    answers = torch.cat([model(images).argmax(1) for images, _ in DataLoader(folder, 32)]).tolist()
    expected = {
        Path(path).relative_to(photos).as_posix(): top for (path, _), top in zip(folder.samples, answers)
    }
    sk.write(photos, scratch / "kept")
    sk.write(photos, scratch / "small", resize=256)
    variants = {"as stored": ("kept", False), "draft=True": ("kept", True), "--resize 256": ("small", False)}
    for title, (name, draft) in variants.items():
        differing = 0
        for batch in sk.WebLoader(scratch / name, 32, transform=transform, draft=draft):
            tops = model(batch["image"]).argmax(1).tolist()
            differing += sum(top != expected[file] for top, file in zip(tops, batch["filename"]))
        print(f"{title:<13} top-1 differs from ImageFolder's on {differing} of {len(expected)}")


def finetuning(photos: Path, classes: list[str], seeds: int, scratch: Path) -> None:
    (source := scratch / "chosen").mkdir()
    for name in classes:
        (source / name).symlink_to((photos / name).resolve())
    sk.write(source, scratch / "split", split={"val": 0.4})

    def through_imagefolder(split: str, transform: Any, seed: int) -> Any:
        dataset, folder = sk.Dataset(scratch / "split" / split), ImageFolder(source, transform)
        files = {str(source / dataset[i]["filename"]) for i in range(len(dataset))}
        chosen = [i for i, (path, _) in enumerate(folder.samples) if path in files]
        return DataLoader(Subset(folder, chosen), 16, shuffle=split == "train")

    def through_shardkit(split: str, transform: Any, seed: int) -> Any:
        options = {"shuffle": split == "train", "seed": seed, "fields": ("image", "label")}
        return sk.WebLoader(scratch / "split" / split, 16, transform=transform, **options)

    for title, load in (("ImageFolder", through_imagefolder), ("shardkit", through_shardkit)):
        scores = []
        for seed in range(seeds):
            torch.manual_seed(seed)
            model = timm.create_model(MODEL, pretrained=True, num_classes=len(classes))
            train, val = (load(split, steps, seed) for split, steps in zip(("train", "val"), transforms(224)))
            scores.append(100 * finetune(model.to(memory_format=torch.channels_last), train, val, 3))
        each = ", ".join(f"{score:.1f}" for score in scores)
        print(
            f"{title:<13} {statistics.mean(scores):.1f}% +- {statistics.stdev(scores):.1f} ({each})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders of JPEGs")
    parser.add_argument("--finetune", nargs="+", metavar="CLASS", help="also fine-tune on these classes")
    parser.add_argument("--seeds", type=int, default=4)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        agreement(args.photos, Path(scratch))
        if args.finetune:
            finetuning(args.photos, args.finetune, args.seeds, Path(scratch))


if __name__ == "__main__":
    main()
