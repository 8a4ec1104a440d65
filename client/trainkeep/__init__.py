"""trainkeep's library: what runs beside a trainer, and all logic that needs no server.

    session = trainkeep.start("checkpoints", model, optimizer, scheduler, loader, save_every=500)
    for batch in session.batches(steps=100_000):
        ...
        session.end_step(loss)

Names are imported on first use, so importing this package loads neither torch nor NumPy.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trainkeep._version import __version__

if TYPE_CHECKING:
    from trainkeep.errors import TrainkeepError
    from trainkeep.training.commit import Checkpoint
    from trainkeep.training.data_guard import DataGuard
    from trainkeep.training.dataset_files import check_dataset, record_dataset
    from trainkeep.training.errors import (
        GuardTripped,
        NoSafeCheckpoint,
        ResumeError,
        ResumeUndecided,
        SaveFailed,
        StartRefused,
        StateMismatch,
    )
    from trainkeep.training.guards import Guards
    from trainkeep.training.lightning import LightningCallback
    from trainkeep.training.session import Session, start
    from trainkeep.training.transformers import TransformersCallback

__all__ = [
    "Checkpoint",
    "DataGuard",
    "GuardTripped",
    "Guards",
    "LightningCallback",
    "NoSafeCheckpoint",
    "ResumeError",
    "ResumeUndecided",
    "SaveFailed",
    "Session",
    "StartRefused",
    "StateMismatch",
    "TrainkeepError",
    "TransformersCallback",
    "__version__",
    "check_dataset",
    "record_dataset",
    "start",
]

_HOMES = {
    "Checkpoint": "training.commit",
    "DataGuard": "training.data_guard",
    "GuardTripped": "training.errors",
    "Guards": "training.guards",
    "LightningCallback": "training.lightning",
    "NoSafeCheckpoint": "training.errors",
    "ResumeError": "training.errors",
    "ResumeUndecided": "training.errors",
    "SaveFailed": "training.errors",
    "Session": "training.session",
    "StartRefused": "training.errors",
    "StateMismatch": "training.errors",
    "TrainkeepError": "errors",
    "TransformersCallback": "training.transformers",
    "check_dataset": "training.dataset_files",
    "record_dataset": "training.dataset_files",
    "start": "training.session",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] == __name__:
            raise
        return _unavailable(name, error)


def _unavailable(name: str, error: ModuleNotFoundError) -> type:
    """A name whose framework is absent fails when it is used, not in `import *` or help()."""

    def refuse(*_: Any, **__: Any) -> None:
        raise ModuleNotFoundError(f"trainkeep.{name} needs its framework: {error}") from error

    return type(name, (), {"__init__": refuse})


def __dir__() -> list[str]:
    return __all__
