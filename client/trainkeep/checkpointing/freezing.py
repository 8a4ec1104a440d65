"""The layers that a script froze or thawed as it ran, which a resumed script has not done yet."""

import logging
from collections.abc import Mapping

import torch

from trainkeep.drill.state import TrainingState

logger = logging.getLogger("trainkeep")


class Freezing:
    """Only changes since the start are kept, so a script may be edited to start with others."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._live = TrainingState(model)
        self._at_start = self._flags()

    def changes(self) -> dict[str, bool]:
        return {
            name: flag
            for name, flag in self._flags().items()
            if flag != self._at_start.get(name, flag)
        }

    def repeat(self, changes: Mapping[str, bool]) -> None:
        weights = self._live.weights()
        due = [name for name, flag in changes.items() if self._at_start.get(name, flag) != flag]
        for name in due:
            weights[name].requires_grad_(changes[name])
        if due:
            logger.info(
                "The run had frozen or thawed %d parameters, such as %s. That is restored.",
                len(due),
                due[0],
            )

    def _flags(self) -> dict[str, bool]:
        return {name: weight.requires_grad for name, weight in self._live.weights().items()}
