"""Hugging Face's Trainer, as the manual subclasses it, and an evaluation under Accelerate. Run it on two ranks."""

import json
import re
import sys
from pathlib import Path

import torch
import transformers
from torchvision.transforms import v2

import shardkit as sk

page = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()
(recipe,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "class Trainer" in code]
exec(recipe, manual := {})
shards, out = sys.argv[1], Path(sys.argv[2])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.trained = torch.nn.Linear(3, 3), []

    def forward(self, pixel_values, labels):
        if self.training:
            self.trained.append([labels.tolist(), int(pixel_values.sum())])
        logits = self.layer(pixel_values.float().mean((2, 3)) / 255)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def loader(**options):
    return sk.WebLoader(shards, 8, transform=v2.RandomResizedCrop(8), num_workers=0, **{"seed": 0} | options)


def fit(checkpoint=None):
    torch.manual_seed(0)
    options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
    trainer = manual["Trainer"](
        Model(),
        transformers.TrainingArguments(
            out, num_train_epochs=3, save_steps=6, eval_strategy="epoch", **options
        ),
        train_dataset=loader(shuffle=True, weights="balanced", batch_transform=manual["to_inputs"]),
        eval_dataset={
            "all": loader(batch_transform=manual["to_inputs"]),
            "some": loader(batch_transform=manual["to_inputs"], epoch_size=20),
        },
        compute_metrics=lambda seen: {"rows": len(seen.predictions), "labels": int(seen.label_ids.sum())},
    )
    trainer.train(checkpoint)
    trainer.accelerator.wait_for_everyone()
    return trainer


unbroken, resumed = fit(), fit(str(out / "checkpoint-6"))
accelerator, gathered = resumed.accelerator, []
for (index,) in loader(fields=("index",)):
    gathered += accelerator.gather_for_metrics(index.tolist(), use_gather_object=True)
predicted = resumed.predict(loader(batch_transform=manual["to_inputs"])).label_ids.tolist()
results = [unbroken.model.trained, resumed.model.trained, resumed.evaluate(), gathered, predicted]
(out / f"{accelerator.process_index}.json").write_text(json.dumps(results))
accelerator.wait_for_everyone()
torch.distributed.destroy_process_group()
