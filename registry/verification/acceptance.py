"""Accepting a finding as harmless for a run, and taking that back."""

from django.db import transaction

from registry.checkpoints import pins
from registry.models.checkpoint import Checkpoint, Status
from registry.models.policy import AcceptedFinding
from registry.verification.criteria import MISMATCH_CODES, accepted_keys
from registry.verification.queue import request_verification
from trainkeep.verify.basis import is_accepted, likely_keys
from trainkeep_site.core.errors import Conflict


@transaction.atomic
def accept_findings(
    checkpoint: Checkpoint, key: str | None = None, *, reason: str, actor: str
) -> list[str]:
    """Accept a finding as harmless for the run, or with no key all that are only likely.

    Checkpoints that they marked corrupt are verified again. Returns their keys.
    """
    keys = [_acceptable(checkpoint, key)] if key else likely_keys(checkpoint.findings)
    if not keys:
        raise Conflict("This checkpoint has no finding that makes damage only likely.")
    run = checkpoint.run
    for new in sorted(set(keys) - accepted_keys(run.pk)):
        AcceptedFinding.objects.create(run=run, key=new, reason=reason, actor=actor)
        pins.record(checkpoint, "finding_accepted", f"Accepted {new}: {reason}", actor=actor)
    for condemned in run.checkpoints.filter(status=Status.CORRUPT):
        if any(is_accepted(each, keys) for each in condemned.findings):
            request_verification(condemned)
    return keys


def _acceptable(checkpoint: Checkpoint, key: str) -> str:
    finding = next((each for each in checkpoint.findings if each["key"] == key), None)
    if finding is None:
        raise Conflict(f"This checkpoint has no finding with the key {key!r}.")
    if finding["code"] in MISMATCH_CODES:
        raise Conflict("These bytes are not the ones that were written. That cannot be accepted.")
    return key


@transaction.atomic
def withdraw_acceptance(accepted: AcceptedFinding, *, actor: str) -> None:
    """Make the finding count again, and check again the checkpoints that have it."""
    run, key = accepted.run, accepted.key
    accepted.delete()
    run.events.create(actor=actor, kind="acceptance_withdrawn", text=f"{key} counts again.")
    for passed in run.checkpoints.filter(status=Status.VERIFIED):
        if any(is_accepted(each, [key]) for each in passed.findings):
            request_verification(passed)
