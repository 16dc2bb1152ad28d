"""A Lightning module that records what it is fed. As a script, it trains on two ranks."""

import json
import sys
from pathlib import Path

import lightning
import torch
from torchvision.transforms import v2

import shardkit as sk


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3)
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append([self.current_epoch, batch["filename"], int(batch["image"].sum())])
        return torch.nn.functional.cross_entropy(
            self.layer(batch["image"].float().mean((2, 3))), batch["label"]
        )

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated += batch["filename"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


def loaders(data):
    train = sk.WebLoader(data, 16, shuffle=True, transform=v2.RandomResizedCrop(16), num_workers=1, seed=0)
    return train, sk.WebLoader(data, 16, transform=v2.Resize((16, 16)), num_workers=0, seed=0)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu", enable_checkpointing="callbacks" in options, **quiet, **options
    )


if __name__ == "__main__":
    model, fitter = Recorder(), trainer(max_epochs=2, devices=2, strategy="ddp")
    fitter.fit(model, *loaders(sys.argv[1]))
    Path(sys.argv[2], f"{fitter.global_rank}.json").write_text(json.dumps([model.trained, model.validated]))
