"""What a copy is checked against: its digests, its last good ancestor, accepted findings."""

from dataclasses import dataclass
from typing import Any

from django.db.models import QuerySet

from registry.history import lineage
from registry.models.checkpoint import GONE, Checkpoint, Copy, DrillState, Manifest
from registry.models.policy import AcceptedFinding
from trainkeep.manifest import FileRecord
from trainkeep.verify import Report

# These say that the bytes are not the writer's, which no operator can make harmless.
MISMATCH_CODES = frozenset({"missing_file", "size_mismatch", "digest_mismatch"})
_ANCESTOR_ATTEMPTS = 20


@dataclass(frozen=True)
class Criteria:
    expected: list[FileRecord] | None
    baseline: dict[str, Any] | None
    same_layout: bool
    accepted: frozenset[str]


def criteria_for(copy: Copy) -> Criteria:
    checkpoint = copy.checkpoint
    ancestor = last_good_ancestor(checkpoint)
    return Criteria(
        expected=expected_files(checkpoint),
        baseline=Manifest.objects.get(checkpoint=ancestor).profile if ancestor else None,
        same_layout=ancestor is None or ancestor.attempt == checkpoint.attempt,
        accepted=accepted_keys(checkpoint.run_id),
    )


def expected_files(checkpoint: Checkpoint) -> list[FileRecord] | None:
    return [FileRecord(**file) for file in checkpoint.manifest.files] or None


def has_mismatch(report: Report) -> bool:
    """Whether the files that were read are not the registered ones."""
    return any(finding.code in MISMATCH_CODES for finding in report.findings)


def had_mismatch(findings: list[dict[str, Any]]) -> bool:
    """The same, from the stored findings of a copy."""
    return any(finding["code"] in MISMATCH_CODES for finding in findings)


def accepted_keys(run_id: int) -> frozenset[str]:
    return frozenset(AcceptedFinding.objects.filter(run=run_id).values_list("key", flat=True))


def has_full_saves(run_id: int) -> bool:
    """Whether the run still has a checkpoint with an optimizer's state."""
    full = Checkpoint.objects.filter(run=run_id, has_optimizer=True)
    return full.exclude(status__in=GONE).exists()


def last_good_ancestor(checkpoint: Checkpoint) -> Checkpoint | None:
    """The nearest ancestor that was found sound. It may have been rotated away since.

    Saves of the weights alone are passed over in a run that has full ones.
    """
    if checkpoint.base_id:
        return None
    has_full = has_full_saves(checkpoint.run_id)
    for _, segment in zip(range(_ANCESTOR_ATTEMPTS), lineage.ancestry(checkpoint), strict=False):
        good = comparable(segment.checkpoints(), checkpoint).filter(
            step__lt=checkpoint.step, bad_contents=False, tainted=False
        )
        if has_full:
            good = good.exclude(has_optimizer=False)
        if ancestor := good.exclude(drill=DrillState.FAILED).first():
            return ancestor
    return None


def comparable(rows: QuerySet[Checkpoint], checkpoint: Checkpoint) -> QuerySet[Checkpoint]:
    """Whole checkpoints of the same tier that have been read. Other tiers have other layouts."""
    return rows.filter(tier=checkpoint.tier, base=None, manifest__profile__isnull=False)
