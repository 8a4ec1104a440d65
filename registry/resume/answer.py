"""The answer to "where do we resume?"."""

from dataclasses import dataclass, field

from kb.models.incident import Incident
from registry.models.checkpoint import Checkpoint, Copy, Status
from registry.rules.resume import Outcome


@dataclass(frozen=True)
class Skipped:
    checkpoint: Checkpoint
    # A status, "tainted", "drill_failed", "base_unusable", "weights_only" or "overridden".
    reason: str
    detail: str
    # It is corrupt only by findings that a person may accept.
    only_likely: bool = False


@dataclass(frozen=True)
class Restore:
    """How to read the copy without flooding the storage."""

    bytes_per_second: int | None = None
    delay_seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class AwaitingConfirmation:
    """A rollback that is too long to make unattended, and any incidents that call for it."""

    incidents: list[Incident]
    rollback_hours: float
    gpu_hours: float
    # Where it would lead. None for step 0.
    fallback: Checkpoint | None = None


@dataclass
class Resume:
    outcome: Outcome = Outcome.EMPTY
    checkpoint: Checkpoint | None = None
    copy: Copy | None = None
    # What a differential checkpoint builds on, oldest first, each with the copy to read.
    bases: list[tuple[Checkpoint, Copy]] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    # True if more were skipped than are listed.
    skipped_more: bool = False
    exclude_nodes: list[str] = field(default_factory=list)
    restore: Restore = field(default_factory=Restore)
    # The copy is still pending, so each rank must check the digests as it loads.
    check_on_load: bool = False
    overridden: bool = False
    # A safe checkpoint further on than the resume point, on a branch that was left behind.
    abandoned: Checkpoint | None = None
    warnings: list[str] = field(default_factory=list)
    awaiting_confirmation: AwaitingConfirmation | None = None

    @property
    def doubted(self) -> Skipped | None:
        """The newest checkpoint that was skipped for damage that is only likely."""
        return next((each for each in self.skipped if each.only_likely), None)

    def use(self, sources: list[tuple[Checkpoint, Copy]]) -> None:
        """Resume from the last of these, which builds on the others."""
        *self.bases, (self.checkpoint, self.copy) = sources
        self.check_on_load = any(copy.status == Status.PENDING for _, copy in sources)
        self.outcome = Outcome.RESUME
