"""What needs a person now, most urgent first."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery, Value
from django.db.models.functions import Coalesce
from django.urls import reverse
from django.utils import timezone

from frontend import formats
from kb import incidents
from kb.fleet.budgets import running_phase
from kb.models.incident import Incident
from kb.notifications.failures import with_last_try
from registry.drills.schedules import lacking_their_recipe, overdue_schedules
from registry.models.alias import Alias
from registry.models.attempt import Attempt
from registry.models.checkpoint import UNDECIDED, Checkpoint, Status
from registry.models.drill import Drill
from registry.models.resume import ResumeState
from registry.models.taint import TaintScope
from registry.reliability.pool import short_pools
from registry.rules.resume import Outcome
from registry.verification.queue import verification_lag
from trainkeep.causes import CAUSES
from trainkeep_site.core import jobs

_EACH_KIND = 6
_WORRYING_WAIT = timedelta(minutes=10)


@dataclass(frozen=True)
class Item:
    tone: str
    label: str
    text: str
    url: str
    detail: str = ""
    since: datetime | None = None
    demo: bool = False


def needs_attention() -> list[Item]:
    return [
        *_workers(),
        *_channels(),
        *_unsafe_runs(),
        *_damaged(),
        *_aliases(),
        *_waiting_taint(),
        *_incidents(),
        *_drills(),
        *_pools(),
    ]


def _workers() -> Iterator[Item]:
    url = reverse("workers")
    workers = list(jobs.live_workers().order_by("name"))
    for worker in [each for each in workers if each.config_problems][:_EACH_KIND]:
        text, detail = f"trainkeep.toml on {worker.name}", worker.config_problems[0]
        yield Item("warn", "Wrong setting", text, url, detail)
    if not workers:
        detail = "Nothing is verified, drilled or notified until one starts."
        yield Item("bad", "No worker", "No worker is running", url, detail)
    if (lag := verification_lag()).seconds > _WORRYING_WAIT.total_seconds():
        text = f"Verification trails saving by {formats.duration(lag.seconds)}"
        yield Item("warn", "Backlog", text, url, f"Checkpoints waiting: {lag.pending:,}.")


def _channels() -> Iterator[Item]:
    """Without the receiver's answer, which only admins may read."""
    for channel in [one for one in with_last_try() if one.error][:_EACH_KIND]:
        text = f"The last message to {channel.name} did not arrive"
        detail = "An admin can see why, and send a test."
        yield Item("bad", "Not notified", text, reverse("channels"), detail, channel.at)


def _unsafe_runs() -> Iterator[Item]:
    stuck = Q(outcome=Outcome.UNDECIDED, changed_at__lt=timezone.now() - _WORRYING_WAIT)
    latest = Attempt.objects.filter(run=OuterRef("run")).order_by("-started_at")
    states = (
        ResumeState.objects.filter(Q(outcome=Outcome.UNSAFE) | stuck, run__archived_at=None)
        .alias(reason=Coalesce(Subquery(latest.values("reason")[:1]), Value("")))
        .exclude(reason=Attempt.Reason.COMPLETED)
    )
    shown, more = _first(states.select_related("run").order_by("-changed_at"))
    for state in shown:
        run, detail = state.run, "A restart would have nothing to resume from."
        url = reverse("run", args=[run.name])
        yield Item("bad", "No safe checkpoint", run.name, url, detail, state.changed_at, run.demo)
    if more:
        yield Item("quiet", "More", "Other such runs", f"{reverse('runs')}?outcome=unsafe")


def _damaged() -> Iterator[Item]:
    """Until a later save is verified, a restart loses the training that the damaged one held."""
    bad = (Status.CORRUPT, Status.MISSING)
    later = Checkpoint.objects.filter(run=OuterRef("run"), saved_at__gt=OuterRef("saved_at"))
    # The status is tested by exclusion because SQLite would otherwise search all runs by it.
    decided = later.exclude(status__in=(*UNDECIDED, Status.DELETED))
    newest = Checkpoint.objects.filter(~Exists(decided), status__in=bad, released=False)
    rows = newest.filter(run__archived_at=None).select_related("run").order_by("-saved_at")
    shown, more = _first(rows.defer("findings", "metadata"))
    for each in shown:
        text, url = f"{each.run}, {each}", reverse("checkpoint", args=[each.pk])
        detail = "It is the run's newest checkpoint, so a restart would go back further."
        yield Item("bad", each.status.title(), text, url, detail, each.checked_at, each.run.demo)
    if more:
        yield Item("quiet", "More", "Other damage", f"{reverse('checkpoints')}?status=corrupt")


def _aliases() -> Iterator[Item]:
    # `final` fails for every finished run whose files were cleared away, which needs nobody.
    failing = Alias.objects.filter(kind=Alias.Kind.MANUAL, run__archived_at=None).exclude(
        problem=""
    )
    for alias in failing.select_related("run").order_by("-id")[:50]:
        url = reverse("run-aliases", args=[alias.run.name])
        yield Item("bad", "Unsafe alias", str(alias), url, alias.problem, demo=alias.run.demo)


def _waiting_taint() -> Iterator[Item]:
    waiting = TaintScope.objects.filter(approval=TaintScope.Approval.WAITING)
    for scope in waiting.select_related("incident")[:50]:
        detail = f"Confirming it would cost {formats.number(scope.gpu_hours)} GPU-hours."
        yield _about(scope.incident, "warn", "Taint to confirm", detail)


def _incidents() -> Iterator[Item]:
    shown, more = _first(
        incidents.list_incidents(status=Incident.Status.OPEN).select_related("run")
    )
    for incident in shown:
        facts = [CAUSES[incident.cause], *([incident.run.name] if incident.run else [])]
        if (phase := running_phase(incident)) and phase.over:
            facts.append(f"over its budget to {phase.name}")
        yield _about(incident, "bad", "Open incident", " · ".join(facts))
    if more:
        yield Item("quiet", "More", "Other open incidents", f"{reverse('incidents')}?status=open")


def _drills() -> Iterator[Item]:
    failed = Drill.objects.filter(
        status="failed", standing=True, run__archived_at=None
    ).select_related("run", "checkpoint")
    shown, more = _first(failed.exclude(checkpoint__status="deleted").order_by("-created_at"))
    for drill in shown:
        text, url = f"{drill.run}, {drill.checkpoint}", reverse("drill", args=[drill.pk])
        yield Item(
            "bad", "Drill failed", text, url, drill.summary, drill.finished_at, drill.run.demo
        )
    if more:
        yield Item("quiet", "More", "Other failed drills", f"{reverse('drills')}?status=failed")
    shown, more = _first(overdue_schedules())
    for late in shown:
        url = reverse("run", args=[late.run.name])
        yield Item("warn", "Drill overdue", late.run.name, url, "", late.overdue_at, late.run.demo)
    if more:
        yield Item("quiet", "More", "Other overdue drills", reverse("drill-schedules"))
    for each in lacking_their_recipe()[:_EACH_KIND]:
        detail = f"No worker had its recipe, {each.recipe}."
        yield Item("warn", "Drill skipped", each.run.name, reverse("drill-schedules"), detail)


def _pools() -> Iterator[Item]:
    for fleet, pool, needed in short_pools():
        url, detail = (
            reverse("fleet-spares", args=[fleet.name]),
            f"{pool['ready']} of {needed} ready.",
        )
        yield Item("warn", "Short of spares", fleet.name, url, detail, demo=fleet.demo)


def _about(incident: Incident, tone: str, label: str, detail: str) -> Item:
    url = reverse("incident", args=[incident.pk])
    return Item(tone, label, incident.title, url, detail, incident.occurred_at, incident.demo)


def _first(rows: QuerySet[Any]) -> tuple[list[Any], bool]:
    found = list(rows[: _EACH_KIND + 1])
    return found[:_EACH_KIND], len(found) > _EACH_KIND
