"""turboloader's fused path, into its ring of reused buffers. Its thread pool takes every core."""

import itertools
import tarfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import turboloader

from tools.bench.peers import Epoch
from tools.bench.workloads import BATCH, RAW_SIDE, Job


def write(job: Job) -> None:
    with tarfile.open(f"{job.data}/data.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
        for file, _ in job.labelled_files():
            tar.add(file, file.name)
    if job.work.raw:
        turboloader.preprocess_to_tbl(f"{job.data}/data.tar", f"{job.data}/data.tbl", image_size=RAW_SIDE)


def load(job: Job) -> Epoch:
    labels = np.array([label for _, label in job.labelled_files()])
    loader = turboloader.DataLoader(
        f"{job.data}/data.{'tbl' if job.work.raw else 'tar'}",
        batch_size=BATCH,
        image_size=job.work.side,
        output_format="pytorch",
        shuffle=True,
        train_aug=True,
        pin_memory=not job.work.raw,  # For decoded data the ring needs CUDA.
    )
    epochs = itertools.count()

    def epoch() -> Iterator[Any]:
        loader.set_epoch(next(epochs))
        for images, about in loader:
            yield images, labels[about["indices"]]

    return epoch
