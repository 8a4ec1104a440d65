"""Which of the four increasingly strong checks a checkpoint has passed."""

from dataclasses import dataclass

from frontend.tones import tone_of
from registry.models.checkpoint import Checkpoint, Status
from registry.models.drill import Drill, DrillStatus


@dataclass(frozen=True)
class Rung:
    name: str
    state: str
    shows: str
    drill: Drill | None = None

    @property
    def tone(self) -> str:
        return tone_of(self.state)


def ladder(checkpoint: Checkpoint) -> list[Rung]:
    verified = checkpoint.status == Status.VERIFIED
    written_wrong = checkpoint.status == Status.CORRUPT and checkpoint.bad_contents
    only_bytes = checkpoint.format == "bytes"
    contents = (
        "failed" if written_wrong else "passed" if verified and not only_bytes else "unproven"
    )
    return [
        Rung(
            "Bytes",
            "passed" if verified or written_wrong else checkpoint.status,
            "Is every file there, and does it match its digest?",
        ),
        Rung("Contents", contents, "Is every tensor there, with no NaN, Inf or wild value?"),
        _drilled(
            checkpoint, Drill.Kind.LOAD, "Does each tensor come back from a device unchanged?"
        ),
        _drilled(
            checkpoint, Drill.Kind.RESUME, "Does the real script resume and take the same steps?"
        ),
    ]


def _drilled(checkpoint: Checkpoint, kind: Drill.Kind, shows: str) -> Rung:
    decided = checkpoint.drills.filter(
        kind=kind, status__in=[DrillStatus.PASSED, DrillStatus.FAILED]
    )
    latest = decided.defer("result").order_by("-finished_at").first()
    return Rung(kind.value.title(), latest.status if latest else "unproven", shows, latest)
