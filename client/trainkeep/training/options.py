"""The options that `start` and both callbacks share."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from difflib import get_close_matches
from typing import Any

from trainkeep.api.aliases import is_reference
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
    exact: bool = True
    data_version: str | int | None = None
    weights_from: str | None = None
    resume_wait: float = field(default_factory=default_resume_wait)
    offline_resume: bool = field(default_factory=lambda: is_switched_on("TRAINKEEP_OFFLINE_RESUME"))
    spool_dir: str | os.PathLike[str] | None = None
    heartbeat_seconds: float = 5.0

    def __post_init__(self) -> None:
        if not self.heartbeat_seconds > 0 or not self.resume_wait >= 0:
            raise TrainkeepError("heartbeat_seconds must be above 0, and resume_wait 0 or more.")
        if not isinstance(self.data_version, str | int | None) or len(str(self.data_version)) > 200:
            raise TrainkeepError("data_version is a whole number, or up to 200 characters.")
        if not isinstance(self.guards, Guards):
            raise TrainkeepError("guards must be a trainkeep.Guards(...).")
        origin = str(self.weights_from or "")
        if origin and not (is_reference(origin) or re.fullmatch(r"[0-9a-fA-F-]{32,36}", origin)):
            raise TrainkeepError(
                "weights_from is RUN@ALIAS, or a checkpoint's id: see `trainkeep resume --json`."
            )
        if self.save_every != ADVISED:
            check_interval("save_every", self.save_every)

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Options":
        known = [each.name for each in fields(cls)]
        for name in given.keys() - known:
            hint = "".join(f" Did you mean {each}?" for each in get_close_matches(name, known, 1))
            raise TypeError(f"There is no option {name!r}.{hint}")
        # As from a command line that lacks the flag. `resume=None` must not start from step 0.
        return cls(**{name: value for name, value in given.items() if value is not None})

    def save_seconds(self, advised: float | None) -> float | None:
        """The interval, where it is one of time."""
        if self.save_every == ADVISED:
            return advised or _INTERVAL_WITHOUT_ADVICE
        return interval_seconds(self.save_every)


def check_interval(name: str, every: int | str | timedelta | None) -> None:
    lacks_unit = isinstance(every, str) and every[-1:].isdigit()
    if lacks_unit or isinstance(every, bool) or not isinstance(every, int | str | timedelta | None):
        raise TrainkeepError(f"{name} is a whole number of steps, or a time such as '30m'.")
    interval = every if isinstance(every, int) else interval_seconds(every)
    if interval is not None and interval <= 0:
        raise TrainkeepError(f"{name} must be above 0, or None.")


def interval_seconds(every: int | str | timedelta | None) -> float | None:
    if isinstance(every, timedelta):
        return every.total_seconds()
    return parse_duration(every) if isinstance(every, str) else None
