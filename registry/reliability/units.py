"""Between the library's seconds and what people read."""

import math
from datetime import UTC, datetime

from registry.reliability.schemas import Interval
from trainkeep.reliability import Mtbf
from trainkeep_site.core.text import counted

# With fewer failures the 95% interval spans more than a factor of seven.
FEW_FAILURES = 5


def window(since: datetime | None, until: datetime | None) -> tuple[float, float]:
    return (since.timestamp() if since else -math.inf, until.timestamp() if until else math.inf)


def iso(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat().replace("+00:00", "Z")


def read_iso(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def per(value: float | None, unit: float) -> float | None:
    return None if value is None else value / unit


def interval(mtbf: Mtbf, unit: float) -> Interval:
    return [per(mtbf.low, unit), per(mtbf.high, unit)]


def thin_history_notes(mtbf: Mtbf, what: str) -> list[str]:
    if mtbf.low is None or mtbf.failures >= FEW_FAILURES:
        return []
    if not mtbf.failures:
        return [f"No {what} yet, so the MTBF has only a lower bound."]
    return [f"Only {counted(mtbf.failures, what)} so far: rely on the MTBF's confidence interval."]
