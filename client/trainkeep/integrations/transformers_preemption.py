"""The Trainer's save on SIGTERM (`enable_jit_checkpoint`), made an ordinary save.

The Trainer's own comes in the middle of a step, at another step on each rank, and without a call
of `on_save`.
"""

import signal
from typing import Any

from trainkeep.distributed.ranks import Ranks


class SaveOnSigterm:
    """Stands in for the Trainer's `JITCheckpointCallback`, until it is closed."""

    def __init__(self, trainer: Any) -> None:
        callbacks = trainer.callback_handler.callbacks if trainer else ()
        self._callback: Any = next((c for c in callbacks if getattr(c, "jit_manager", None)), None)
        self._manager: Any = self._callback and self._callback.jit_manager
        if self._callback:
            self._callback.jit_manager = None
        self.has_come = False

    def is_due(self, ranks: Ranks) -> bool:
        """A collective, for the end of each step: whether any rank has had the signal."""
        if self._manager and ranks.highest(self._manager.is_checkpoint_requested)[0]:
            self.has_come = True
        return self.has_come

    def close(self) -> None:
        if self._callback:
            self._manager.is_checkpoint_requested &= not self.has_come
            self._callback.jit_manager = self._manager

    def release_signal(self) -> None:
        """Training is over, so SIGTERM ends the process again."""
        if self._manager and (handler := self._manager._original_sigterm_handler) is not None:
            signal.signal(signal.SIGTERM, handler)


def trainer_that_handles_sigterm() -> Any:
    """A callback is not told its Trainer, but this one's signal handler knows it."""
    return getattr(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), "trainer", None)
