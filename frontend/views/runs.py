import uuid
from typing import Any

from django.db.models import F, OuterRef, QuerySet, Subquery
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render

from frontend.drawings.loss_curves import draw_loss
from frontend.drawings.metric_charts import losses
from frontend.drawings.run_history import draw_history
from frontend.drawings.step_times import step_times_chart
from frontend.forms.registry import HistoryWindow, RunFilters
from frontend.metrics import fleet_metrics
from frontend.pages import actor, button, chosen, page
from frontend.paging import paginate
from frontend.periods import choose_period
from kb.models.incident import Incident
from kb.models.run import Run
from registry import policies
from registry.attempts.starts import standing_alarms
from registry.drills.schedules import is_overdue, schedule_of
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint
from registry.models.loss import LossChange
from registry.models.snapshot import RunSnapshot
from registry.models.telemetry import StepTimes
from registry.reliability.ettr import run_ettr
from registry.resume import resume_point
from registry.runs.deleting import is_being_deleted
from registry.telemetry import divergences
from registry.verification.queue import verification_lag


@page()
def run_list(request: HttpRequest) -> HttpResponseBase:
    filters = RunFilters(request.GET)
    lookups = {"q": "name__icontains", "fleet": "fleet__name", "outcome": "resume_state__outcome"}
    wanted = chosen(filters)
    archived = wanted.pop("archived", "all" if "q" in wanted else "")
    runs = Run.objects.filter(**{lookups[name]: value for name, value in wanted.items()})
    if archived != "all":
        runs = runs.filter(archived_at__isnull=not archived)
    listed = paginate(request, _with_latest(runs).select_related("fleet").order_by("-id"))
    return render(request, "frontend/runs/list.html", {"filters": filters, "page": listed})


def _with_latest(runs: QuerySet[Run]) -> QuerySet[Any]:
    attempts = Attempt.objects.filter(run=OuterRef("pk"), implicit=False).order_by("-started_at")
    saved = Checkpoint.objects.filter(run=OuterRef("pk")).order_by(*Checkpoint.NEWEST_FIRST)
    return runs.annotate(
        ettr=F("snapshot__ettr"),
        outcome=F("resume_state__outcome"),
        last_reason=Subquery(attempts.values("reason")[:1]),
        last_step=Subquery(saved.values("step")[:1]),
        last_saved_at=Subquery(saved.values("saved_at")[:1]),
    )


@page()
def run_page(request: HttpRequest, name: str) -> HttpResponseBase:
    run = get_object_or_404(Run.objects.select_related("fleet", "policy"), name=name)
    choice = choose_period(request)
    until = chosen(HistoryWindow(request.GET)).get("until")
    schedule = schedule_of(run)
    context: dict[str, Any] = {
        "run": run,
        "attempt": run.attempts.filter(implicit=False).order_by("-started_at").first(),
        "resume": resume_point(run),
        "history": draw_history(run, until),
        "until": until,
        "loss": draw_loss(run),
        "refresh": None if until else 30,
        "lag": verification_lag(run),
        "open_incidents": run.incidents.filter(status=Incident.Status.OPEN).order_by(
            "-occurred_at"
        )[:5],
        "alarms": standing_alarms(run),
        "events": run.events.order_by("-id")[:10],
        "schedule": schedule,
        "overdue": is_overdue(schedule),
        "aliases": run.aliases.select_related("checkpoint").order_by("name")[:10],
        "being_deleted": run.archived_at and is_being_deleted(run),
        "drills": run.drills.select_related("checkpoint")
        .defer("result")
        .order_by("-created_at")[:4],
        "bisections": run.bisections.defer("candidates").order_by("-created_at")[:2],
        "accepted": run.accepted_findings.order_by("-id")[:50],
    }
    audit = fleet_metrics(run.fleet, "audit").get("audit", {})
    findings = [finding for finding in audit.get("findings", []) if finding["run"] == name]
    context.update(audit=audit, findings=findings)
    timed = StepTimes.objects.filter(attempt__run=run).defer("working")
    if times := timed.order_by("-attempt__started_at").first():
        context.update(times=times, times_chart=step_times_chart(times))
    if snapshot := RunSnapshot.objects.filter(run=run).defer("tally").first():
        period = choice.period
        ettr = run_ettr(run, period.since, period.until) if period else snapshot.metrics
        context.update(ettr=ettr, losses=losses(ettr), interval=snapshot.interval, choice=choice)
    return render(request, "frontend/runs/detail.html", context)


@button()
def clear_override(request: HttpRequest, name: str) -> str:
    run = get_object_or_404(Run, name=name)
    policies.clear_override(run, actor=actor(request))
    answer = resume_point(run)
    if answer.checkpoint is None:
        return "The override is cleared. The run has no resume point now."
    news = f"The override is cleared. The resume point is {answer.checkpoint}."
    if answer.abandoned:
        news += (
            f" A restart has left {answer.abandoned} behind; to go back to it, "
            "choose “Resume from here” on its page."
        )
    return news


@button()
def accept_loss_change(request: HttpRequest, pk: uuid.UUID) -> str:
    divergences.accept(get_object_or_404(LossChange, pk=pk), actor=actor(request))
    return "Accepted. It taints nothing now, and the loss's new level is the baseline."
