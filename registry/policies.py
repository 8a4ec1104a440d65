"""A run's choices about resume and retention, and an operator's override of the resume point."""

from typing import Any, TypedDict, Unpack

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from kb.models.run import Run
from registry import follow_ups
from registry.checkpoints import locations
from registry.models.checkpoint import Checkpoint, Copy
from registry.models.policy import RunEvent, RunPolicy
from registry.rules.retention import MIN_KEPT
from trainkeep.storage import is_s3
from trainkeep_site.core import jobs
from trainkeep_site.core.locks import lock_history


class PolicySettings(TypedDict, total=False):
    """`registry.models.policy.RunPolicy` says what each means."""

    accept_pending: bool
    allow_quarantined_nodes: bool
    restore_bytes_per_second_per_node: int
    restore_stagger_seconds: float
    keep_last: int
    keep_days: int
    delete_enabled: bool
    grace_seconds: int
    copy_to: str
    copy_every_seconds: int
    copy_bytes_per_second: int
    copy_keep_last: int


SETTINGS = tuple(PolicySettings.__annotations__)


def policy_of(run: Run) -> RunPolicy:
    try:
        return run.policy
    except RunPolicy.DoesNotExist:
        return RunPolicy(run_id=run.pk)


@transaction.atomic
def update_policy(run: Run, *, actor: str, **changes: Unpack[PolicySettings]) -> RunPolicy:
    """Change some settings, on the record."""
    settings: dict[str, Any] = dict(changes)
    if settings.get("keep_last", MIN_KEPT) < MIN_KEPT:
        raise ValidationError({"keep_last": f"At least {MIN_KEPT} checkpoints are always kept."})
    if settings.get("copy_to"):
        settings["copy_to"] = _checked_destination(settings["copy_to"])
    policy = _locked_policy(run)
    changed = [name for name in SETTINGS if settings.get(name) not in (None, getattr(policy, name))]
    if changed:
        text = "; ".join(f"{name}: {getattr(policy, name)} → {settings[name]}" for name in changed)
        RunEvent.objects.create(run=run, actor=actor, kind="policy", text=text)
        for name in changed:
            setattr(policy, name, settings[name])
        policy.save()
        # A new plan starts a new grace period.
        Copy.objects.filter(checkpoint__run=run, delete_after__isnull=False).update(
            delete_after=None
        )
        if policy.delete_enabled:
            jobs.enqueue("retention")
        if policy.copy_to or policy.unfinished_copy:
            jobs.enqueue("copies_due")
    return policy


def _checked_destination(uri: str) -> str:
    try:
        if is_s3(place := locations.check_uri(uri.strip())):
            return place
    except ValidationError as error:
        raise ValidationError({"copy_to": error.messages}) from error
    raise ValidationError({"copy_to": "Give an s3:// prefix within the storage roots."})


@transaction.atomic
def override_resume(run: Run, checkpoint: Checkpoint, *, reason: str, actor: str) -> None:
    """Resume from this checkpoint, until an attempt that starts from now on has saved one."""
    policy = _locked_policy(run)
    checkpoint.refresh_from_db()
    if not reason.strip():
        raise ValidationError({"reason": "Say why, for the record."})
    if not checkpoint.safe:
        raise ValidationError(
            {
                "checkpoint": "Only a verified, untainted checkpoint with no failed drill can be "
                "chosen. If the verdict is wrong, correct the incident, accept the finding or "
                "clear the drill."
            }
        )
    policy.override, policy.override_at = checkpoint, timezone.now()
    policy.override_by, policy.override_reason = actor, reason
    policy.save()
    text = f"Set the resume point to {checkpoint} of {checkpoint.run}: {reason}"
    RunEvent.objects.create(run=run, checkpoint=checkpoint, actor=actor, kind="override", text=text)
    follow_ups.safety_changed(run)


@transaction.atomic
def clear_override(run: Run, *, actor: str) -> None:
    policy = _locked_policy(run)
    if policy.override:
        policy.override = policy.override_at = None
        policy.save()
        text = "Cleared the override. The resume point follows the run's lineage again."
        RunEvent.objects.create(run=run, actor=actor, kind="override_cleared", text=text)
        follow_ups.safety_changed(run)


def standing_override(run: Run, policy: RunPolicy) -> Checkpoint | None:
    """The operator's choice, unless training has gone on since."""
    if policy.override_at is None:
        return None
    moved_on = run.attempts.filter(started_at__gt=policy.override_at, checkpoints__isnull=False)
    unreported = run.checkpoints.filter(saved_at__gt=policy.override_at, attempt__implicit=True)
    return None if moved_on.exists() or unreported.exists() else policy.override


def _locked_policy(run: Run) -> RunPolicy:
    lock_history()
    run.policy = RunPolicy.objects.get_or_create(run=run)[0]
    return run.policy
