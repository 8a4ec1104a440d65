"""Which of the four increasingly strong checks a checkpoint has passed."""

from dataclasses import dataclass

from frontend.tones import tone_of
from registry.models.checkpoint import Checkpoint, Status
from registry.models.drill import Drill, DrillStatus
from trainkeep.verify.basis import is_only_likely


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
    is_corrupt = checkpoint.status == Status.CORRUPT
    # Such findings are about values, and leave the bytes in no doubt, with or without digests.
    only_likely = is_corrupt and is_only_likely(checkpoint.findings)
    written_wrong = only_likely or (is_corrupt and checkpoint.bad_contents)
    only_bytes = checkpoint.format == "bytes"
    contents = "passed" if verified and not only_bytes else "unproven"
    if written_wrong:
        contents = "suspect" if only_likely else "failed"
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
    return Rung(kind.value.title(), latest.outcome if latest else "unproven", shows, latest)
