"""Tells Accelerate when a pass is at its last batch, so that `accumulate` steps there, as for its own loaders."""

import sys
from typing import Any

from shardkit.finalisers import when_dropped


class EpochEnd:
    """Accelerate reads its two attributes. It has no public way to be told of a loader that it did not build."""

    end_of_dataloader = False
    remainder = -1  # Nothing is padded.

    def __init__(self, epoch_pass: object) -> None:
        kind: Any = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
        self._state = kind() if getattr(kind, "_shared_state", None) else None
        if self._state is not None:
            self._state._add_dataloader(self)
            when_dropped(epoch_pass, self.withdraw)

    def withdraw(self) -> None:
        state, self._state = self._state, None
        if state is not None and state.initialized:
            state._remove_dataloader(self)
