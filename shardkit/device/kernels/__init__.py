"""Triton kernels. Each module has a `launch`, and a plain torch twin one level up that is its reference."""

import importlib
from typing import Any

import torch

from shardkit.errors import warn_once

_failed: set[str] = set()


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


def attempt(name: str, device: torch.device, *args: Any) -> Any:
    """What the kernel of that name returns, or None where the caller must use torch."""
    if name in _failed or not serves(device):
        return None
    try:
        launch = importlib.import_module(f"{__name__}.{name}").launch
        if device.type != "cuda" or device.index == torch.cuda.current_device():
            return launch(*args)
        with torch.cuda.device(device):  # Triton launches on the current device, wherever its arguments live.
            return launch(*args)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # No Triton, no C compiler, too old a card: each has an error of its own.
        if not _failed:
            reason = f"{type(error).__name__}: {str(error).strip()[-300:]}"
            warn_once(
                f"Triton cannot run here ({reason}), so shardkit uses plain torch, which is slower. "
                "Its kernels need a recent triton package and a C compiler."
            )
        _failed.add(name)
        return None
