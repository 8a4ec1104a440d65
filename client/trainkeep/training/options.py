"""The options that `start` and both callbacks share."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from difflib import get_close_matches
from typing import Any

from trainkeep.api.run_context import is_switched_on
from trainkeep.errors import TrainkeepError
from trainkeep.guards.judging import Guards
from trainkeep.times import parse_duration

ADVISED = "advised"
# Until the registry has enough history to advise.
_INTERVAL_WITHOUT_ADVICE = 1800.0


def default_resume_wait(otherwise: float = 60.0) -> float:
    text = os.environ.get("TRAINKEEP_RESUME_WAIT")
    return parse_duration(text) if text else otherwise


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/trainers.md describes each."""

    run: str | None = None
    fleet: str | None = field(default_factory=lambda: os.environ.get("TRAINKEEP_FLEET") or None)
    armed: bool = False
    guards: Guards = field(default_factory=Guards)
    replicas: Sequence[int] | None = None
    save_every: int | str | timedelta | None = None
    resume: bool | str | os.PathLike[str] = field(
        default_factory=lambda: not is_switched_on("TRAINKEEP_NO_RESUME")
    )
    weights_from: str | None = None
    resume_wait: float = field(default_factory=default_resume_wait)
    offline_resume: bool = field(default_factory=lambda: is_switched_on("TRAINKEEP_OFFLINE_RESUME"))
    spool_dir: str | os.PathLike[str] | None = None
    heartbeat_seconds: float = 5.0

    def __post_init__(self) -> None:
        if not self.heartbeat_seconds > 0 or not self.resume_wait >= 0:
            raise TrainkeepError("heartbeat_seconds must be above 0, and resume_wait 0 or more.")
        if self.weights_from and not re.fullmatch(r"[0-9a-fA-F-]{32,36}", str(self.weights_from)):
            raise TrainkeepError(
                "weights_from is a checkpoint's id: see `trainkeep resume --json`."
            )
        lacks_unit = isinstance(self.save_every, str) and self.save_every[-1:].isdigit()
        if lacks_unit or isinstance(self.save_every, float | bool):
            raise TrainkeepError("save_every is a whole number of steps, or a time such as '30m'.")
        interval = self.save_every if isinstance(self.save_every, int) else self.save_seconds(None)
        if interval is not None and interval <= 0:
            raise TrainkeepError("save_every must be above 0, or None.")

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Options":
        known = [each.name for each in fields(cls)]
        for name in given.keys() - known:
            hint = "".join(f" Did you mean {each}?" for each in get_close_matches(name, known, 1))
            raise TypeError(f"There is no option {name!r}.{hint}")
        return cls(**given)

    def save_seconds(self, advised: float | None) -> float | None:
        """The interval, where it is one of time."""
        if self.save_every == ADVISED:
            return advised or _INTERVAL_WITHOUT_ADVICE
        if isinstance(self.save_every, timedelta):
            return self.save_every.total_seconds()
        return parse_duration(self.save_every) if isinstance(self.save_every, str) else None
