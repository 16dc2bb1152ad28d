"""Finds which steps look at the pixels before any batch has been made, for `print(loader)`.

It transforms a few samples in a forked child, so the steps' counters, caches and generators stay as they are here, and
one that hangs or crashes does no harm.
"""

import contextlib
import functools
import os
import sys
from collections import defaultdict
from typing import Any

import numpy as np

from shardkit.images.codecs import MODES
from shardkit.images.jpeg import build_index, encode_jpeg
from shardkit.images.render import Renderer
from shardkit.images.source import JpegOriginal, Original
from shardkit.processes import children
from shardkit.transforms import crops
from shardkit.transforms.annotations import Annotations
from shardkit.transforms.prefix import Plan
from shardkit.transforms.run import UserSteps

IMAGES, _SECONDS = 8, 10


def preview_looks(plan: Plan, mode: str, size: tuple[int, int]) -> dict[str, Any] | None:
    """As `Result.looks`, for `IMAGES` made-up images of this size. None if that cannot be found out."""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError, EOFError, children.ForksHangError):
        with children.interrupts_deferred():
            target = functools.partial(_send_looks, plan, mode, size)
            if (child := children.forked(target, [], environment=dict(os.environ), warm_up=None)) is None:
                return None
            stack.callback(child.end)
        return child.connection.recv() if child.connection.poll(_SECONDS) else None
    return None


def _send_looks(plan: Plan, mode: str, size: tuple[int, int], parent: Any) -> None:
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    random, (channels, dtype) = np.random.default_rng(0), MODES[mode]
    pixels = random.integers(64, 192, (*size, channels), np.uint8)
    renderer = Renderer(mode, draft=False, seconds=defaultdict(float))
    jpeg, steps = encode_jpeg(pixels, 75), UserSteps(plan, None, Annotations({}))
    seek = build_index(jpeg)
    with steps.batch():
        for seed in range(IMAGES):
            source = (
                JpegOriginal(jpeg, seek, size, renderer)
                if dtype is np.uint8
                else Original(pixels.astype(dtype))
            )
            draws = random.random(sum(step.draws for step in plan.decoder)).tolist()
            steps.record({"image": source.program(crops.fold(plan.decoder, *size, draws))}, 0, seed)
    parent.send(steps.account.looks)
