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
    from trainkeep.api.aliases import AliasError, resolve
    from trainkeep.api.errors import (
        GuardTripped,
        NoSafeCheckpoint,
        ResumeError,
        ResumeUndecided,
        SaveFailed,
        StartRefused,
        StateMismatch,
    )
    from trainkeep.api.pulling import pull
    from trainkeep.checkpointing.commit import Checkpoint
    from trainkeep.checkpointing.global_sampler import GlobalBatchSampler
    from trainkeep.errors import TrainkeepError
    from trainkeep.guards.data_guard import DataGuard
    from trainkeep.guards.dataset_files import check_dataset, record_dataset
    from trainkeep.guards.judging import Guards
    from trainkeep.integrations.lightning import LightningCallback
    from trainkeep.integrations.starting import start
    from trainkeep.integrations.transformers import TransformersCallback
    from trainkeep.training.session import Session

__all__ = [
    "AliasError",
    "Checkpoint",
    "DataGuard",
    "GlobalBatchSampler",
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
    "pull",
    "record_dataset",
    "resolve",
    "start",
]

_HOMES = {
    "AliasError": "api.aliases",
    "Checkpoint": "checkpointing.commit",
    "DataGuard": "guards.data_guard",
    "GlobalBatchSampler": "checkpointing.global_sampler",
    "GuardTripped": "api.errors",
    "Guards": "guards.judging",
    "LightningCallback": "integrations.lightning",
    "NoSafeCheckpoint": "api.errors",
    "ResumeError": "api.errors",
    "ResumeUndecided": "api.errors",
    "SaveFailed": "api.errors",
    "Session": "training.session",
    "StartRefused": "api.errors",
    "StateMismatch": "api.errors",
    "TrainkeepError": "errors",
    "TransformersCallback": "integrations.transformers",
    "check_dataset": "guards.dataset_files",
    "pull": "api.pulling",
    "record_dataset": "guards.dataset_files",
    "resolve": "api.aliases",
    "start": "integrations.starting",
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
    """Return a placeholder for a name whose framework is not installed.

    It raises when it is used, so that `import *` and help() still work.
    """

    def refuse(*_: Any, **__: Any) -> None:
        raise ModuleNotFoundError(f"trainkeep.{name} needs its framework: {error}") from error

    return type(name, (), {"__init__": refuse})


def __dir__() -> list[str]:
    return __all__
