"""What an audit looks at, what each scale needs, and how a finding is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from urllib.parse import quote

from kb.models.fleet import Fleet
from kb.models.incident import Incident
from kb.models.run import Run
from registry.reliability import schemas
from registry.reliability.ettr import cost

AUDITED = timedelta(days=30)
EFFORTS = ("setting", "detection", "spares", "checkpoints", "hardware")
LARGE, HUGE, FRONTIER = 1_000, 10_000, 100_000
_NEEDS = (
    (0, "Recoverable: usable checkpoints, with the data position, drilled"),
    (LARGE, "ETTR of 90%, and detection within 5 min"),
    (HUGE, "ETTR of 95%, recovery within 10 min, hot spares and game days"),
    (FRONTIER, "Screening of nodes, and double-runs"),
)
_SHOWN = 10


def needs(gpus: int) -> list[str]:
    return [need for scale, need in _NEEDS if gpus >= scale]


@dataclass(frozen=True)
class AuditedRun:
    run: Run
    metrics: schemas.RunEttr
    interval: schemas.IntervalAdvice
    # These three are of the audited days.
    ettr: float | None
    slowdown_gpu_hours: float
    recent_loss_by_node: dict[str, float]
    # It reports its own checkpoints and has not finished, so they still matter.
    under_way: bool

    @property
    def gpus(self) -> int:
        return self.interval["gpus"] or 0


@dataclass(frozen=True)
class Scope:
    fleet: Fleet
    runs: dict[int, AuditedRun]
    since: datetime
    until: datetime

    @property
    def days(self) -> float:
        return (self.until - self.since) / timedelta(days=1)

    def finding(
        self,
        code: str,
        title: str,
        *,
        remedy: str,
        effort: str,
        evidence: Sequence[schemas.Evidence],
        run: Run | None = None,
        gain: float | None = None,
    ) -> schemas.Finding:
        return {
            "code": code,
            "run": run.name if run else None,
            "title": title,
            "remedy": remedy,
            "effort": effort,
            "gpu_hours_saved": gain or None,
            "cost_saved": cost(self.fleet, gain) if gain else None,
            "evidence": list(evidence[:_SHOWN]),
            "evidence_count": len(evidence),
        }


def link(section: str, key: object, label: str | None = None) -> schemas.Evidence:
    return {"label": label or str(key), "path": f"/{section}/{quote(str(key))}/"}


def incident_links(incidents: Sequence[Incident]) -> list[schemas.Evidence]:
    return [link("incidents", incident.id, incident.title) for incident in incidents]
