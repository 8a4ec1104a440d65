"""What Lightning does by itself around a requeue: it saves on a signal, and picks a checkpoint."""

import traceback
import warnings
from collections.abc import Callable
from typing import Any

from trainkeep.distributed.ranks import Ranks


class SaveOnSignal:
    """Holds Slurm's warning back until a step has ended on all ranks.

    Lightning would save wherever the signal finds each rank, even half way through an update.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        environment = trainer._accelerator_connector.cluster_environment
        self._is_possible = bool(getattr(environment, "auto_requeue", False))
        self._has_come = False

    def note(self, save_and_requeue: Callable[..., None], number: int, frame: Any) -> None:
        """In place of Lightning's handler. A validation may outlast the job, and is no update."""
        if self._trainer.validating:
            save_and_requeue(number, frame)
        else:
            self._has_come = True

    def answer(self, ranks: Ranks) -> None:
        """A collective, for the end of each step."""
        if self._is_possible and ranks.highest(self._has_come)[0]:
            connector = self._trainer._signal_connector
            number = self._trainer._accelerator_connector.cluster_environment.requeue_signal
            type(connector)._slurm_sigusr_handler_fn(connector, number, None)
            self._has_come = False


def is_users_choice(trainer: Any, path: Any) -> bool:
    """Whether the script asked for this checkpoint.

    If it asks for none, Lightning takes its last `hpc_ckpt_N.ckpt` or its on-exception checkpoint,
    however old or tainted. It has done so before it calls any callback.
    """
    connector = trainer._checkpoint_connector
    if not path or connector._user_managed:
        return bool(path)
    for frame, _ in traceback.walk_stack(None):
        is_fit = frame.f_code.co_name == "fit" and frame.f_locals.get("self") is trainer
        if is_fit and "ckpt_path" in frame.f_locals:
            return frame.f_locals["ckpt_path"] is not None
    # `fit` was called in the process that spawned this one.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return bool(path != connector._parse_ckpt_path(trainer.state.fn, None, True, True))
