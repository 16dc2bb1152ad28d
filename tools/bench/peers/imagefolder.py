"""torchvision's own datasets under a DataLoader, and the usual loop for a dataset's mean and std."""

import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import CocoDetection, ImageFolder, wrap_dataset_for_transforms_v2

from tools.bench.datasets import SmallCrops
from tools.bench.peers import Epoch
from tools.bench.peers.batches import data_loader
from tools.bench.recipes import RECIPES
from tools.bench.transforms import TRANSFORMS
from tools.bench.workloads import BATCH, Job


def load(job: Job) -> Epoch:
    transform = transforms.Compose([*job.work.steps(transforms), transforms.PILToTensor()])
    dataset = ImageFolder(job.source, transform)
    loader = DataLoader(dataset, BATCH, job.work.shuffle, num_workers=job.workers, persistent_workers=True)
    return lambda: loader


def recipe(job: Job) -> Epoch:
    work, transform = RECIPES[job.workload], TRANSFORMS[job.workload]()
    if work.data == "coco":
        coco = CocoDetection(f"{job.source}/images", f"{job.source}/instances.json", transforms=transform)
        dataset = wrap_dataset_for_transforms_v2(coco, work.target_keys)
    else:
        dataset = (SmallCrops if work.data == "cifar" else ImageFolder)(job.source, transform)
    loader = data_loader(dataset, job)
    return lambda: loader


def stats(job: Job) -> None:
    transform = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor()])
    sums, squares = torch.zeros(3), torch.zeros(3)
    for images, _ in DataLoader(ImageFolder(job.source, transform), batch_size=1):
        sums += images.sum(dim=(0, 2, 3))
        squares += (images**2).sum(dim=(0, 2, 3))
