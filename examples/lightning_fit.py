"""Lightning takes a WebLoader as it is, for DDP and for checkpoints too.

python examples/lightning_fit.py shards/train shards/val [--resume last.ckpt]
"""

import argparse

import lightning
import torch
from torchvision.models import resnet18
from torchvision.transforms import v2

import shardkit as sk


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.net = resnet18(num_classes=classes)
        # Lightning moves each batch, still as uint8, and this converts it on the device.
        self.normalize = sk.Augment(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.net(self.normalize(images)), labels)

    def validation_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> None:
        images, labels = batch
        right = self.net(self.normalize(images)).argmax(1) == labels
        self.log("accuracy", right.float().mean(), batch_size=len(labels), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--resume", metavar="CHECKPOINT")
    args = parser.parse_args()

    crop = v2.Compose([v2.RandomResizedCrop(args.size), v2.RandomHorizontalFlip()])
    centre = v2.Compose([v2.Resize(args.size * 8 // 7), v2.CenterCrop(args.size)])
    train = sk.WebLoader(args.train, 64, shuffle=True, fields=("image", "label"), transform=crop)
    val = sk.WebLoader(args.val, 64, fields=("image", "label"), transform=centre)
    trainer = lightning.Trainer(max_epochs=args.epochs, logger=False)
    trainer.fit(Classifier(len(train.classes)), train, val, ckpt_path=args.resume)
    print(f"accuracy {trainer.callback_metrics['accuracy']:.3f} after {trainer.global_step} steps")


if __name__ == "__main__":
    main()
