"""Whether one checkpoint can be resumed from a given allocation, and from which copy."""

from collections.abc import Collection
from dataclasses import dataclass

from registry.models.checkpoint import UNDECIDED, Checkpoint, Copy, DrillState, Status, Tier
from registry.resume.presence import first_present
from trainkeep.verify.basis import is_only_likely

_NEAREST_FIRST = list(Tier)
_MAX_TWINS = 50
_DETAILS = {
    Status.PENDING: "It has not been verified yet.",
    Status.UNREACHABLE: "Its storage could not be read. That does not mean that it is damaged.",
    Status.CORRUPT: "It is damaged.",
    Status.MISSING: "Its files are missing, and no removal was reported.",
    Status.DELETED: "It was rotated away, overwritten or deleted by retention.",
}


class Unusable(Exception):
    def __init__(self, reason: str, detail: str, *, only_likely: bool = False) -> None:
        self.reason = reason
        self.detail = detail
        self.only_likely = only_likely


@dataclass(frozen=True)
class Allocation:
    """Where the job is about to run."""

    nodes: Collection[str] | None
    excluded: Collection[str]
    accept_pending: bool

    def sources(self, checkpoint: Checkpoint) -> list[tuple[Checkpoint, Copy]]:
        """What to read: its bases, oldest first, then itself. Raises Unusable."""
        sources = [self._source_of(checkpoint)]
        base = checkpoint.base
        while base:
            try:
                sources.append(self._source_of(base))
            except Unusable as problem:
                reason = problem.reason if problem.reason in UNDECIDED else "base_unusable"
                raise Unusable(reason, f"It builds on {base}. {problem.detail}") from None
            base = base.base
        return sources[::-1]

    def _source_of(self, checkpoint: Checkpoint) -> tuple[Checkpoint, Copy]:
        """The best copy of its bytes, which may have been registered as a checkpoint of its own."""
        is_unread = checkpoint.status == Status.PENDING
        twins = [] if is_unread else list(filter(self._reaches, _sound_copies_of_twins(checkpoint)))
        try:
            usable = self.usable_copies(checkpoint)
        except Unusable:
            if not twins:
                raise
            usable = []
        copy = first_present([*sorted(usable, key=self._rank), *sorted(twins, key=self._rank)])
        return copy.checkpoint, copy

    def usable_copies(self, checkpoint: Checkpoint) -> list[Copy]:
        """Its own sound copies within reach. Raises Unusable."""
        self._require_safe(checkpoint)
        trusted = [Status.VERIFIED]
        if self.accept_pending and checkpoint.file_count:
            trusted.append(Status.PENDING)
        copies = list(checkpoint.copies.defer("versions", "findings"))
        near = [copy for copy in copies if self._reaches(copy)]
        if usable := [copy for copy in near if copy.status in trusted]:
            return usable
        if any(copy.status == Status.PENDING for copy in near):
            raise Unusable(
                Status.PENDING, "The copy that these nodes can read is not yet verified."
            )
        raise Unusable(Status.UNREACHABLE, "Its sound copies lie on nodes outside this allocation.")

    def _require_safe(self, checkpoint: Checkpoint) -> None:
        status = Status(checkpoint.status)
        if status == Status.CORRUPT:
            raise _corrupt(checkpoint)
        if status in (Status.MISSING, Status.DELETED):
            raise Unusable(status, _DETAILS[status])
        if checkpoint.tainted:
            raise Unusable("tainted", "It may contain the effects of a fault.")
        if checkpoint.drill == DrillState.FAILED:
            raise Unusable("drill_failed", "It failed a restore drill.")
        committed = status == Status.PENDING and self.accept_pending and checkpoint.file_count
        if status != Status.VERIFIED and not committed:
            raise Unusable(status, _DETAILS[status])

    def _reaches(self, copy: Copy) -> bool:
        return all(
            host not in self.excluded and (self.nodes is None or host in self.nodes)
            for host in set(copy.hosts.values())
        )

    def _rank(self, copy: Copy) -> tuple[bool, bool, int, float]:
        # With no allocation named, only shared storage is sure to be within reach.
        return (
            self.nodes is None and bool(copy.hosts),
            copy.status != Status.VERIFIED,
            _NEAREST_FIRST.index(Tier(copy.tier)),
            copy.created_at.timestamp(),
        )


def _sound_copies_of_twins(checkpoint: Checkpoint) -> list[Copy]:
    """The same step and bytes, registered again in the run, as after a move and a scan."""
    is_suspect = checkpoint.tainted or checkpoint.drill == DrillState.FAILED
    if is_suspect or checkpoint.bad_contents or not checkpoint.contents:
        return []
    twins = Checkpoint.objects.filter(
        Checkpoint.SAFE, run=checkpoint.run_id, step=checkpoint.step, contents=checkpoint.contents
    ).exclude(id=checkpoint.id)
    # The status is tested here because SQLite would otherwise search all copies by their status.
    copies = Copy.objects.filter(
        checkpoint__in=list(twins.values_list("id", flat=True)[:_MAX_TWINS])
    )
    return [copy for copy in copies.defer("versions", "findings") if copy.status == Status.VERIFIED]


def _corrupt(checkpoint: Checkpoint) -> Unusable:
    errors = [each for each in checkpoint.findings if each["severity"] == "error"]
    if not errors:
        return Unusable(Status.CORRUPT, _DETAILS[Status.CORRUPT])
    return Unusable(Status.CORRUPT, _describe(errors[0]), only_likely=is_only_likely(errors))


def _describe(finding: dict[str, str]) -> str:
    where = ", ".join(filter(None, (finding["file"], finding["tensor"])))
    return f"{where}: {finding['message']}" if where else finding["message"]
