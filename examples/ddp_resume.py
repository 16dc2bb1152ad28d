"""DDP training that can be killed at any step, and continued on any number of ranks.

torchrun --nproc-per-node 8 examples/ddp_resume.py shards/ checkpoint.pt
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchvision.models import resnet18
from torchvision.transforms import v2

import shardkit as sk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shards")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--epochs", type=int, default=90)
parser.add_argument("--batch-size", type=int, default=128)
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--save-every", type=int, default=500, metavar="STEPS")
parser.add_argument("--stop-after", type=int, metavar="STEPS", help="save and exit, as before a time limit")
args = parser.parse_args()
if "LOCAL_WORLD_SIZE" not in os.environ:
    parser.error("start this script with torchrun")

cuda = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if cuda else torch.device("cpu")
if cuda:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if cuda else "gloo")

transform = v2.Compose(
    [v2.RandomResizedCrop(args.size), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
)
loader = sk.WebLoader(
    args.shards, args.batch_size, shuffle=True, fields=("image", "label"), transform=transform, device=device
)
model = DistributedDataParallel(resnet18(num_classes=len(loader.classes)).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
parts = {"model": model, "optimizer": optimizer, "loader": loader}
if args.checkpoint.exists():
    for name, state in torch.load(args.checkpoint, map_location=device).items():
        parts[name].load_state_dict(state)


def save() -> None:
    if dist.get_rank() == 0:  # The loader's state is the same on all ranks.
        partial = args.checkpoint.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(args.checkpoint)


def train() -> int:
    steps, images_seen = 0, torch.zeros((), dtype=torch.int64, device=device)
    for images, labels in (batch for _ in range(loader.epoch, args.epochs) for batch in loader):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        steps, images_seen = steps + 1, images_seen + len(labels)
        if steps % args.save_every == 0 or steps == args.stop_after:
            save()
        if steps == args.stop_after:
            break
    else:
        save()
    dist.all_reduce(images_seen)
    return int(images_seen)


seen = train()
if dist.get_rank() == 0:
    print(f"trained on {seen} images")
dist.destroy_process_group()
