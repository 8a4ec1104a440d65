"""`trainkeep.start`, which opens the kind of session that suits what it is given."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

from trainkeep.distributed import zero
from trainkeep.drill.state import as_list
from trainkeep.errors import TrainkeepError
from trainkeep.integrations.accelerate import AccelerateSession, is_prepared
from trainkeep.training.session import Session

P = ParamSpec("P")


def _for_any_engine(plain: Callable[P, Session]) -> Callable[P, Session]:
    @functools.wraps(plain, assigned=("__doc__",), updated=())
    def start(*args: P.args, **kwargs: P.kwargs) -> Session:
        given = inspect.signature(plain).bind(*args, **kwargs).arguments
        kind = _kind_for(given["model"], as_list(given.get("optimizer")), given.get("load"))
        return kind(*args, **kwargs)

    return start


def _kind_for(model: Any, optimizers: list[Any], load: Any) -> Callable[..., Session]:
    if zero.is_engine(model):
        # Only here, since importing DeepSpeed takes a second.
        from trainkeep.integrations.deepspeed import DeepSpeedSession

        return DeepSpeedSession
    # Without the engine, a save would hold one rank's part of the state and no more.
    if zero.is_partitioned(model) and (optimizers or load is None):
        raise TrainkeepError(
            "DeepSpeed has partitioned this model's state. Pass trainkeep.start() the engine that "
            "deepspeed.initialize() or accelerator.prepare() returned, not the module inside it."
        )
    return AccelerateSession if any(map(is_prepared, optimizers)) else Session


start = _for_any_engine(Session)
