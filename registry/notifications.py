"""What people are told about checkpoints."""

from urllib.parse import quote

from kb.models.incident import Incident
from kb.models.run import Run
from kb.notifications import is_wanted, notify, rearm
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint, Copy, Status
from registry.models.taint import TaintScope
from registry.rules.resume import Outcome
from trainkeep.verify.basis import is_only_likely


def how_to_accept(checkpoint: Checkpoint) -> str:
    return (
        f"The damage to {checkpoint} is likely, but not proven. If it is sound, accept its "
        f"findings on its page, or with `trainkeep accept {checkpoint.id}`."
    )


def tell_of_bad_copy(copy: Copy) -> None:
    checkpoint, run = copy.checkpoint, copy.checkpoint.run
    if run.demo:
        return
    errors = [one["message"] for one in copy.findings if one["severity"] == "error"]
    which = "A copy of the checkpoint" if checkpoint.status != copy.status else "The checkpoint"
    only_likely = copy.status == Status.CORRUPT and is_only_likely(copy.findings)
    state = "likely corrupt" if only_likely else copy.status
    way_out = how_to_accept(checkpoint) if only_likely else ""
    notify(
        "checkpoint_corrupt",
        str(copy.id),
        title=f"{which} of {run.name} at {checkpoint} is {state}",
        text="\n".join(filter(None, [copy.uri, copy.detail, *errors[:5], way_out])),
        path=f"/checkpoints/{checkpoint.id}/",
        data={"run": run.name, "checkpoint": str(checkpoint.id), "status": copy.status},
    )


def tell_of_verified(copy: Copy) -> None:
    """Once for each checkpoint, however many copies it has and however often they are checked."""
    checkpoint = copy.checkpoint
    if not is_wanted("checkpoint_verified") or (run := checkpoint.run).demo:
        return
    notify(
        "checkpoint_verified",
        str(checkpoint.id),
        title=f"The checkpoint of {run.name} at {checkpoint} is verified",
        text=copy.uri,
        path=f"/checkpoints/{checkpoint.id}/",
        data={
            "run": run.name,
            "checkpoint": str(checkpoint.id),
            "step": checkpoint.step,
            "uri": copy.uri,
            "tainted": checkpoint.tainted,
            "metrics": checkpoint.metrics,
        },
    )


def tell_of_unsafe_run(run: Run, outcome: str) -> None:
    if outcome == Outcome.RESUME:
        rearm("no_safe_checkpoint", str(run.pk))
    elif outcome == Outcome.UNSAFE and not run.demo and not _has_finished(run):
        notify(
            "no_safe_checkpoint",
            str(run.pk),
            title=f"{run.name} has no safe checkpoint",
            text="If it stops now, there is nothing to resume it from.",
            path=f"/runs/{quote(run.name)}/",
            data={"run": run.name},
        )


def tell_of_waiting_rollback(run: Run, fallback: Checkpoint, warnings: list[str]) -> None:
    if not run.demo and not _has_finished(run):
        notify(
            "checkpoint_corrupt",
            f"rollback:{run.pk}:{fallback.id}",
            title=f"{run.name} cannot start until someone judges its newest checkpoints",
            text="\n".join(warnings),
            path=f"/runs/{quote(run.name)}/",
            data={"run": run.name, "checkpoint": str(fallback.id)},
        )


def _has_finished(run: Run) -> bool:
    newest = run.attempts.order_by("-started_at").first()
    return newest is not None and newest.reason == Attempt.Reason.COMPLETED


def tell_of_waiting_taint(incident: Incident, scope: TaintScope) -> None:
    if incident.demo:
        return
    notify(
        "taint_waiting",
        str(incident.id),
        title=f"Confirm or dismiss: {incident.title}",
        text=f"It taints {scope.gpu_hours:,.1f} GPU-hours of training, in {', '.join(scope.runs)}. "
        "No job resumes from those checkpoints. A run that would have to roll back too far to get "
        "past them cannot start until someone confirms the taint or dismisses the incident.",
        path=f"/incidents/{incident.id}/",
        data={"incident": str(incident.id), "runs": scope.runs, "gpu_hours": scope.gpu_hours},
    )
