"""A job that falls silent gets a `hang` incident, within the budget for detecting one."""

from datetime import datetime
from typing import Any

from django.db import transaction
from django.utils import timezone

from kb.fleet.budgets import FleetBudgets
from kb.incidents import dismiss_incident, report_fault, stamp_recovery
from kb.incidents.timeline import is_untouched
from kb.models.fleet import Fleet
from kb.models.incident import Incident
from registry.models.attempt import Attempt
from registry.models.telemetry import Heartbeat, Uptime
from trainkeep_site.core.config import config
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.names import SYSTEM_ACTOR

# The part of the budget set aside for the watch's period, the uptime's tick and a busy worker.
_MARGIN_SECONDS = 20
_STEPS_OF_PATIENCE = 3


def hear(
    attempt: Attempt, *, sent_at: datetime, phase: str, step: int | None, step_seconds: float | None
) -> None:
    """Record a heartbeat. Call this first in its transaction."""
    # Shared, so that heartbeats wait only for a hang that is being filed, not for each other.
    silent = Heartbeat.objects.filter(attempt=attempt).exclude(hang=None)
    was_silent = silent.exists()
    lock_history(shared=not was_silent)
    now = timezone.now()
    news: dict[str, Any] = {"phase": phase, "step": step, "sent_at": sent_at, "received_at": now}
    if step_seconds is not None:
        news["step_seconds"] = step_seconds
    beat, _ = Heartbeat.objects.select_for_update().get_or_create(attempt=attempt, defaults=news)
    if sent_at < beat.sent_at:
        # A stale heartbeat from a spool that is still draining: newer ones may be queued behind it.
        Heartbeat.objects.filter(attempt=attempt).update(received_at=now)
        return
    if was_silent and beat.hang:
        _end_silence(beat, beat.hang, sent_at)
        news["hang"] = None
    Heartbeat.objects.filter(attempt=attempt).update(**news)
    Attempt.objects.filter(id=attempt.id).update(last_seen_at=sent_at)


def follow_attempt(attempt: Attempt) -> None:
    """An attempt that turns out to have ended well was not hung, or is no longer."""
    if attempt.ended_at is None or attempt.reason in Attempt.FAILURES:
        return
    beat = Heartbeat.objects.filter(attempt=attempt).exclude(hang=None).first()
    if beat and beat.hang:
        # A hung job that is cancelled, or runs into its time limit, has still to come back.
        finished = attempt.reason == Attempt.Reason.COMPLETED
        if finished or _in_time(beat, attempt.ended_at):
            _end_silence(beat, beat.hang, attempt.ended_at)


def file_hangs() -> None:
    """File an incident for each running attempt that has been silent for too long."""
    uptime = Uptime.objects.first()
    if uptime is None:
        return
    watched = Heartbeat.objects.filter(attempt__ended_at=None, hang=None).select_related(
        "attempt__run__fleet"
    )
    deadlines: dict[int, dict[str, float]] = {}
    for beat in watched:
        fleet = beat.attempt.run.fleet
        if fleet.id not in deadlines:
            deadlines[fleet.id] = phase_deadlines(fleet)
        silence = (uptime.until - max(beat.received_at, uptime.since)).total_seconds()
        if silence > _deadline(beat, deadlines[fleet.id]):
            with transaction.atomic():
                lock_history()
                if watched.filter(attempt=beat.attempt, received_at=beat.received_at).exists():
                    _file_hang(beat)


def phase_deadlines(fleet: Fleet) -> dict[str, float]:
    """For how many seconds a job with quick steps may be silent in each phase."""
    budget, settings = FleetBudgets(fleet).for_cause("hang")["detect"], config()
    return {
        Heartbeat.Phase.TRAINING: max(budget - _MARGIN_SECONDS, budget / 2),
        Heartbeat.Phase.STARTUP: settings.startup_deadline_seconds,
        Heartbeat.Phase.SAVING: settings.saving_deadline_seconds,
        Heartbeat.Phase.EVALUATING: settings.evaluating_deadline_seconds,
    }


def _deadline(beat: Heartbeat, deadlines: dict[str, float]) -> float:
    training = max(deadlines[Heartbeat.Phase.TRAINING], _STEPS_OF_PATIENCE * beat.step_seconds)
    if beat.phase == Heartbeat.Phase.RUNNING:
        # From outside a save is silent. Once one has been seen, `step_seconds` allows for it.
        has_saved = beat.attempt.checkpoints.filter(saved_at__lt=beat.sent_at).exists()
        return max(training, 0 if has_saved else deadlines[Heartbeat.Phase.SAVING])
    return max(training, deadlines[beat.phase])


def _in_time(beat: Heartbeat, sign_of_life: datetime) -> bool:
    deadline = _deadline(beat, phase_deadlines(beat.attempt.run.fleet))
    return (sign_of_life - beat.sent_at).total_seconds() <= deadline


def _file_hang(beat: Heartbeat) -> None:
    attempt = beat.attempt
    doing = "starting up" if beat.phase == Heartbeat.Phase.STARTUP else beat.phase
    where = "" if beat.step is None else f" at step {beat.step}"
    incident, _ = report_fault(
        key=f"heartbeat:{attempt.id}:{beat.received_at.timestamp()}",
        source=Incident.Source.HEARTBEAT,
        actor=SYSTEM_ACTOR,
        title=f"{attempt.run.name} fell silent while {doing}{where}",
        cause="hang",
        run=attempt.run,
        attempt_id=attempt.id,
        step=beat.step,
        occurred_at=beat.sent_at,
        advice="Dump every rank's stack before you kill the job: one will differ from the others.",
    )
    Heartbeat.objects.filter(attempt=attempt).update(hang=incident)


def _end_silence(beat: Heartbeat, hang: Incident, sign_of_life: datetime) -> None:
    hang = hang.merged_into or hang
    sources = set(hang.reports.values_list("source", flat=True))
    if hang.status != Incident.Status.OPEN or not sources <= {"heartbeat", "alert"}:
        return
    if _in_time(beat, sign_of_life) and is_untouched(hang) and hang.reports.count() == 1:
        reason = "The job was running all along: its reports were delayed."
        dismiss_incident(hang, actor=SYSTEM_ACTOR, reason=reason)
    elif beat.attempt.reason not in Attempt.FAILURES:
        stamp_recovery(hang, sign_of_life, actor=SYSTEM_ACTOR, note="The job moved again.")
