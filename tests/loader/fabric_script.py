"""Part of an epoch, a checkpoint, and the rest from a new loader: with Accelerate, then with Fabric."""

import itertools
import json
import sys
from pathlib import Path

from accelerate import Accelerator
from lightning import Fabric
from torchvision.transforms import v2

import shardkit as sk

data, out = sys.argv[1], Path(sys.argv[2])


def new_loader(device):
    return sk.WebLoader(data, 8, shuffle=True, transform=v2.CenterCrop(16), device=device, num_workers=0)


def serve(loader, batches=None):
    return [name for batch in itertools.islice(loader, batches) for name in batch["filename"]]


accelerator = Accelerator(cpu=True)
accelerator.register_for_checkpointing(loader := new_loader(accelerator.device))
served = {"accelerate": serve(loader, 2)}
accelerator.save_state(out / "accelerate")
accelerator.wait_for_everyone()
accelerator = Accelerator(cpu=True)
accelerator.register_for_checkpointing(loader := new_loader(accelerator.device))
accelerator.load_state(out / "accelerate")
served["accelerate"] += serve(loader)

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
served["fabric"] = serve(loader := new_loader(fabric.device), 2)
fabric.save(out / "fabric.ckpt", {"loader": loader})
fabric.load(out / "fabric.ckpt", {"loader": (loader := new_loader(fabric.device))})
served["fabric"] += serve(loader)
(out / f"{fabric.global_rank}.json").write_text(json.dumps(served))
