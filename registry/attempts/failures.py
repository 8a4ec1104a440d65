"""Keeps incidents in step with attempts: a failure opens one, and the next start closes it."""

import uuid
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet

from kb.fleet.budgets import RECOVERED_BY
from kb.incidents import dismiss_incident, report_fault, stamp_progress
from kb.incidents.merging import fold_into
from kb.incidents.nearby import NearbyAttempt
from kb.incidents.reports import JOINED_SOURCES
from kb.incidents.storing import apply_changes, as_json, lock
from kb.incidents.timeline import is_untouched
from kb.models.incident import Incident, TimelineEntry
from registry.attempts import reuse
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint
from registry.models.taint import TaintScope
from trainkeep_site.core import authority
from trainkeep_site.core.names import SYSTEM_ACTOR

Source = Incident.Source
# A report can be stamped a little after the end of the attempt that it is about.
_SLACK = timedelta(minutes=2)
# These do not mean that the job stopped, so a restart is not their recovery.
_NOT_STOPS = (*Incident.FOUND_BESIDE_THE_JOB, Source.IMPORT)


def find_attempts(
    run_id: int | None, attempt_id: uuid.UUID | None, nodes: list[str], at: datetime, **_: Any
) -> list[NearbyAttempt]:
    reported = Attempt.objects.filter(implicit=False).order_by("-started_at")
    running = reported.filter(Q(ended_at=None) | Q(ended_at__gte=at - _SLACK), started_at__lte=at)
    if attempt_id:
        found = reported.filter(id=attempt_id)
    elif run_id:
        found = running.filter(run_id=run_id)[:1]
    else:
        # A job that had just ended well had left its nodes.
        left = Q(ended_at__lt=at) & ~Q(reason__in=Attempt.FAILURES)
        found = running.filter(nodes__name__in=nodes[:1_000]).exclude(left).distinct()
    return [
        NearbyAttempt(
            attempt.id,
            attempt.run_id,
            attempt.started_at,
            frozenset(attempt.nodes.values_list("name", flat=True)),
        )
        for attempt in found
    ]


def follow_attempt(attempt: Attempt, *, created: bool) -> None:
    if (attempt.ended_at or not created) and (placeholder := _placeholder([attempt.id])):
        _correct_placeholder(placeholder, attempt)
    elif attempt.reason in Attempt.FAILURES:
        _file_failure(attempt)
    stops = attempt.run.incidents.filter(
        status=Incident.Status.OPEN, occurred_at__lte=attempt.started_at
    )
    if attempt.training_at is None and attempt.reason != Attempt.Reason.COMPLETED:
        # In a crash loop every earlier stop is still open, and already has its restart.
        stops = stops.filter(restarted_at=None)
    for incident in stops.exclude(source__in=_NOT_STOPS):
        _stamp_restart(incident)
    _follow_rollback(attempt)
    if created:
        reuse.follow_attempt(attempt)


def _follow_rollback(attempt: Attempt) -> None:
    """An incident that names no run is over once a job that was rolled back for it trains again."""
    if authority.current().runs is not None:
        return
    rolled_back_for = TaintScope.objects.filter(
        incident__run=None,
        incident__status=Incident.Status.OPEN,
        incident__localized_at__lte=attempt.started_at,
        exposures__attempt__run=attempt.run_id,
        exposures__attempt__reason=Attempt.Reason.CANCELLED,
    ).exclude(incident__remedy="")
    times = {"restarted_at": attempt.started_at, "recovered_at": attempt.training_at}
    known: dict[str, Any] = {field: at for field, at in times.items() if at}
    for incident in Incident.objects.filter(id__in=rolled_back_for.values("incident")):
        stamp_progress(incident, actor=SYSTEM_ACTOR, **known)


def follow_new_incident(incident: Incident) -> None:
    if incident.run is None or incident.source in _NOT_STOPS:
        return
    if incident.source in JOINED_SOURCES:
        # A report from the spool can arrive after the job is back.
        _stamp_restart(incident)
    elif incident.kind == Incident.Kind.UNPLANNED:
        _replace_placeholder(incident)


def stops_of(attempt: Attempt) -> list[Incident]:
    """The incidents that say why an attempt ended."""
    ended_at = attempt.ended_at or attempt.started_at
    during = Q(attempt_id=None, occurred_at__range=(attempt.started_at, ended_at + _SLACK))
    known = attempt.run.incidents.filter(
        Q(attempt_id=attempt.id) | during,
        Q(recovered_at=None) | Q(recovered_at__gte=ended_at),
        status__in=Incident.STANDING,
    ).exclude(source__in=_NOT_STOPS)
    return [incident for incident in known if not incident.leaves_job_running]


def file_stop(attempt: Attempt, *, key: str, **fields: Any) -> Incident:
    """File the scheduler's account of a failed attempt. It joins the job's own, if there is one."""
    times = _failure_of(attempt, attempt.ended_at or attempt.started_at)
    incident, _ = report_fault(
        key=key,
        source=Source.SCHEDULER,
        actor=SYSTEM_ACTOR,
        run=attempt.run,
        attempt_id=attempt.id,
        **times | fields,
    )
    _stamp_restart(incident)
    return incident


def close_recovered() -> None:
    """Close the incidents of runs that have saved again, though they reported no first step."""
    restarted = Incident.objects.filter(status=Incident.Status.OPEN, restarted_at__isnull=False)
    saved = Checkpoint.objects.filter(run=OuterRef("run"), saved_at__gte=OuterRef("restarted_at"))
    for incident in restarted.exclude(source__in=_NOT_STOPS).filter(Exists(saved)):
        _stamp_restart(incident)


def _file_failure(attempt: Attempt) -> None:
    if stops_of(attempt):
        return
    ended_at = attempt.ended_at or attempt.started_at
    report_fault(
        key=f"attempt:{attempt.id}",
        source=Source.ATTEMPT,
        actor=SYSTEM_ACTOR,
        run=attempt.run,
        attempt_id=attempt.id,
        **_failure_of(attempt, ended_at),
    )


def _failure_of(attempt: Attempt, ended_at: datetime) -> dict[str, Any]:
    is_silent = attempt.reported_ended_at is None
    how = "failed"
    if attempt.reason == Attempt.Reason.LOST:
        how = (
            "stopped without reporting an exit" if is_silent else "was stopped, for no known reason"
        )
    return {
        "title": f"{attempt.run.name} {how}",
        "occurred_at": min(attempt.last_seen_at or ended_at, ended_at) if is_silent else ended_at,
        "detected_at": ended_at,
    }


def _placeholder(attempt_ids: list[uuid.UUID]) -> Incident | None:
    """Return the automatic incident for an attempt's failure, if nobody has added to it."""
    bare = Incident.objects.filter(
        attempt_id__in=attempt_ids,
        source=Source.ATTEMPT,
        cause="unknown",
        status__in=Incident.STANDING,
    ).first()
    return bare if bare and is_untouched(bare) else None


def _correct_placeholder(placeholder: Incident, attempt: Attempt) -> None:
    """Correct the automatic incident when an attempt that was marked lost reports its end."""
    if attempt.reason not in Attempt.FAILURES:
        truth = f"it ended as {attempt.reason}" if attempt.reason else "it is still running"
        reason = f"The attempt did not fail: {truth}."
        dismiss_incident(placeholder, actor=SYSTEM_ACTOR, reason=reason)
        # So that a real failure of the attempt can still be filed.
        placeholder.reports.all().delete()
        return
    ended_at = min(filter(None, [attempt.ended_at, placeholder.restarted_at]))
    changes = _failure_of(attempt, ended_at)
    apply_changes(placeholder, changes, actor=SYSTEM_ACTOR, kind=TimelineEntry.Kind.REPORT)


def _stamp_restart(incident: Incident) -> None:
    later = Attempt.objects.filter(
        run=incident.run, implicit=False, started_at__gte=incident.occurred_at
    ).order_by("started_at")
    if incident.attempt_id:
        later = later.exclude(id=incident.attempt_id)
    if (restart := later.first()) is None:
        return
    times: dict[str, Any] = {"restarted_at": restart.started_at}
    if trained := later.exclude(training_at=None).first():
        times["recovered_at"] = trained.training_at
    elif proven_at := _first_proof_of_training(later, restart):
        _stamp_untimed_recovery(incident, restart.started_at, proven_at)
        return
    stamp_progress(incident, actor=SYSTEM_ACTOR, **times)


@transaction.atomic
def _stamp_untimed_recovery(incident: Incident, restarted_at: datetime, by: datetime) -> None:
    """The job may have trained for hours by then, so its recover phase gets no length."""
    incident = lock(incident)
    if incident.status == Incident.Status.OPEN:
        incident.details[RECOVERED_BY] = as_json(by)
        incident.save(update_fields=["details"])
        stamp_progress(incident, actor=SYSTEM_ACTOR, restarted_at=restarted_at, recovered_at=by)


def _first_proof_of_training(attempts: QuerySet[Attempt], first: Attempt) -> datetime | None:
    """Where none of them reported its first step, a save or a completion shows that one trained."""
    saves = Checkpoint.objects.filter(
        run=first.run_id, saved_at__gte=first.started_at, attempt__in=attempts.values("id")
    )
    completed = attempts.filter(reason=Attempt.Reason.COMPLETED)
    return (
        saves.order_by("saved_at").values_list("saved_at", flat=True).first()
        or completed.values_list("ended_at", flat=True).first()
    )


def _replace_placeholder(incident: Incident) -> None:
    """Replace a failed attempt's untouched automatic incident with the one that someone logged."""
    attempts = find_attempts(incident.run_id, incident.attempt_id, [], incident.occurred_at)
    placeholder = _placeholder([attempt.id for attempt in attempts])
    recovered_at = incident.recovered_at
    if placeholder and (recovered_at is None or recovered_at >= placeholder.occurred_at):
        fold_into(placeholder, incident, actor=SYSTEM_ACTOR)
        _stamp_restart(incident)
