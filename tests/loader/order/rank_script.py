"""What each rank of test_ranks.py runs."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torchvision.transforms import v2

import shardkit as sk

loader = sk.WebLoader(sys.argv[1], 4, shuffle=True, transform=v2.RandomResizedCrop(16))
length = len(loader)
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    next(iter(loader))
epochs, states = [[], []], []
for batches in epochs:
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        batches.append(batch["filename"])
        states.append(loader.state_dict())
stats = sk.compute_stats(sys.argv[1])
result = {"length": length, "epochs": epochs, "states": states, "stats": [stats.count, stats.mean, stats.std]}
Path(sys.argv[2], f"{dist.get_rank()}.json").write_text(json.dumps(result))
time.sleep(1)  # torch 2.6 deadlocks if gloo's thread is still freeing the last collective's tensors.
dist.destroy_process_group()
