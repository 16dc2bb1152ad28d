"""Decides whether batches are decoded by the workers or on the GPU. Their bytes are the same either way."""

from shardkit.device import decode
from shardkit.errors import ShardkitError, warn_once
from shardkit.loader.config import Setup

_PATIENCE = 3  # waits for a batch, since the first ones of a stream show only that it is starting


class Route:
    def __init__(self, setup: Setup) -> None:
        config, self._device = setup.config, setup.stage.device
        self._insists = config.decode == "device"
        self._waits_left = 0 if self._insists or config.for_stats else _PATIENCE
        self.on_gpu = False
        self.why_not: str | None = "the workers kept up"  # None where there is no GPU, or no image to decode
        obstacles = {
            'decode="cpu"': config.decode == "cpu",
            f'mode="{config.mode}"': config.mode != "RGB",
            "draft=True": config.draft,
            "sample_transform needs the pixels": config.sample_transform is not None,
            "collate_fn needs the pixels": config.collate_fn is not None,
        }
        self.may_move = decode.has_kernels(self._device) and "image" in setup.spec.reads
        if not self.may_move:
            self.why_not = None
        elif obstacle := next((text for text, applies in obstacles.items() if applies), None):
            self.may_move, self.why_not = False, obstacle

    def moves(self, *, waits: bool) -> bool:
        """Whether to move to the GPU now. `waits` says that the loop is about to wait for a batch."""
        if not self.may_move:
            return False
        self._waits_left -= waits
        if self._waits_left > 0:
            return False
        try:
            decode.kernels_of(self._device)
            self.on_gpu = True
        except ShardkitError as error:
            fault = f"The GPU cannot decode: {str(error).rstrip('.')}."
            if self._insists:
                raise ShardkitError(f'{fault} Leave decode="device" out, to decode on the CPU.') from None
            self.why_not = "the GPU failed its check"
            warn_once(f"{fault} Images are decoded on the CPU, to the same bytes.")
        self.may_move = False
        return self.on_gpu
