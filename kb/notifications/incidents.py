"""What people are told about incidents: that there is one, and that it is over its budget."""

from datetime import timedelta

from django.utils import timezone

from kb.fleet.budgets import PHASE_ENDS, Phase, phases, running_phase
from kb.models.incident import Incident
from kb.models.notification import Notification
from kb.notifications import notify
from trainkeep import hostlist
from trainkeep.causes import CAUSES, TAINTING_CAUSES
from trainkeep.reliability import spoken_duration

# An overrun that was written down long after the fact is not worth waking anyone for.
_FRESH = timedelta(hours=1)
_WATCHED = timedelta(days=2)


def tell_of_change(incident: Incident, created: bool) -> None:
    if incident.demo or incident.source == Incident.Source.IMPORT:
        return
    if incident.status not in Incident.STANDING:
        return
    taints = incident.cause in TAINTING_CAUSES
    # A failed drill sends its own notification. A fault that turns out to taint is notified again.
    if (created and incident.source != Incident.Source.DRILL) or taints:
        key = f"{incident.id}:{incident.cause}" if taints else str(incident.id)
        _notify("incident", key, incident, incident.title)
    if not incident.leaves_job_running:
        for phase in phases(incident):
            if phase.over and getattr(incident, PHASE_ENDS[phase.name]) > timezone.now() - _FRESH:
                _tell_of_overrun(incident, phase, "took")


def tell_of_running_overruns() -> None:
    """Notify about open incidents that are over budget.

    This runs periodically, because a job that stays down changes no record.
    """
    down = Incident.objects.filter(
        status=Incident.Status.OPEN, occurred_at__gte=timezone.now() - _WATCHED, demo=False
    )
    for incident in down.exclude(run=None).exclude(source=Incident.Source.IMPORT):
        phase = running_phase(incident)
        if phase and phase.over:
            _tell_of_overrun(incident, phase, "has taken")


def _tell_of_overrun(incident: Incident, phase: Phase, verb: str) -> None:
    title = (
        f"Over budget: {phase.name} {verb} {spoken_duration(phase.seconds or 0)} "
        f"of {spoken_duration(phase.budget_seconds or 0)}: {incident.title}"
    )
    _notify("budget_overrun", f"{incident.id}:{phase.name}", incident, title, phase=phase.name)


def _notify(event: str, key: str, incident: Incident, title: str, **more: str) -> None:
    if Notification.objects.filter(event=event, key=key).exists():
        return
    nodes = hostlist.compress(list(incident.nodes.values_list("name", flat=True)))
    run = incident.run.name if incident.run else None
    facts = {"Cause": CAUSES[incident.cause], "Run": run, "Nodes": nodes[:500]}
    lines = [f"{name}: {value}" for name, value in facts.items() if value]
    notify(
        event,
        key,
        title=f"Game day: {title}" if incident.game_day else title,
        text="\n".join([*lines, incident.advice]).strip(),
        path=f"/incidents/{incident.id}/",
        data={
            "incident": str(incident.id),
            "kind": incident.kind,
            "cause": incident.cause,
            "fleet": incident.fleet.name,
            "run": run,
            "nodes": nodes,
            **more,
        },
    )
