"""What people are told about checkpoints."""

from urllib.parse import quote

from kb.models.incident import Incident
from kb.models.run import Run
from kb.notifications import notify, rearm
from registry.models.attempt import Attempt
from registry.models.checkpoint import Copy
from registry.models.taint import TaintScope
from registry.rules.resume import Outcome


def tell_of_bad_copy(copy: Copy) -> None:
    checkpoint, run = copy.checkpoint, copy.checkpoint.run
    if run.demo:
        return
    errors = [one["message"] for one in copy.findings if one["severity"] == "error"]
    which = "A copy of the checkpoint" if checkpoint.status != copy.status else "The checkpoint"
    notify(
        "checkpoint_corrupt",
        str(copy.id),
        title=f"{which} of {run.name} at {checkpoint} is {copy.status}",
        text="\n".join(filter(None, [copy.uri, copy.detail, *errors[:5]])),
        path=f"/checkpoints/{checkpoint.id}/",
        data={"run": run.name, "checkpoint": str(checkpoint.id), "status": copy.status},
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
