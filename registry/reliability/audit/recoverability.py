"""Whether a run could come back from a failure, and at what cost."""

from collections.abc import Iterator

from django.db.models import Q
from django.utils import timezone

from registry.models.checkpoint import Checkpoint, Status
from registry.models.drill import Drill, DrillSchedule, DrillStatus
from registry.models.policy import RunPolicy
from registry.reliability import schemas
from registry.reliability.audit.scope import AUDITED, FRONTIER, HUGE, LARGE, AuditedRun, Scope, link
from registry.rules.retention import MIN_KEPT
from trainkeep.reliability import DAY, spoken_duration
from trainkeep_site.core.text import counted

# Daly's optimum is flat: a change that gains less than this share of the job is not worth making.
_WORTHWHILE = 0.002


def findings(scope: Scope) -> Iterator[schemas.Finding]:
    for audited in scope.runs.values():
        yield from _ettr(scope, audited)
        if audited.under_way:
            for check in (_usable, _data_position, _interval, _restores, _drill, _double_runs):
                yield from check(scope, audited)


def _ettr(scope: Scope, audited: AuditedRun) -> Iterator[schemas.Finding]:
    needed = 0.95 if audited.gpus >= HUGE else 0.9
    ettr = audited.ettr
    if audited.gpus >= LARGE and ettr is not None and ettr < needed:
        # It has no gain of its own: that is the sum of the other findings'.
        yield scope.finding(
            "low_ettr",
            f"ETTR is {ettr:.1%}, and {audited.gpus:,} GPUs need {needed:.0%}",
            remedy="In this order: faster detection, hot spares, denser checkpoints, hardware.",
            effort="detection",
            evidence=[link("runs", audited.run.name)],
            run=audited.run,
        )


def _usable(scope: Scope, audited: AuditedRun) -> Iterator[schemas.Finding]:
    run, metrics = audited.run, audited.metrics
    # A run that has only just begun cannot have three yet.
    if metrics["checkpoints"] < MIN_KEPT and metrics["wall_seconds"] < DAY:
        return
    usable = Checkpoint.SAFE | Q(status=Status.PENDING, tainted=False)
    found = list(run.checkpoints.filter(usable).values_list("id", "step")[:MIN_KEPT])
    if len(found) < MIN_KEPT:
        yield scope.finding(
            "few_checkpoints",
            f"It has {counted(len(found), 'usable checkpoint')}, and needs {MIN_KEPT}",
            remedy=f"Keep at least {MIN_KEPT}, and let the registry's retention do the deleting.",
            effort="setting",
            evidence=[
                link("runs", run.name),
                *(link("checkpoints", name, f"step {step}") for name, step in found),
            ],
            run=run,
        )


def _data_position(scope: Scope, audited: AuditedRun) -> Iterator[schemas.Finding]:
    verified = audited.run.checkpoints.filter(status=Status.VERIFIED)
    newest = verified.order_by(*Checkpoint.NEWEST_FIRST).first()
    if newest and any(each["code"] == "resume_no_data_position" for each in newest.findings):
        yield scope.finding(
            "no_data_position",
            "Its checkpoints do not hold the data position",
            remedy="Save each rank's StatefulDataLoader state, or a resume repeats or skips data.",
            effort="setting",
            evidence=[link("checkpoints", newest.id, str(newest))],
            run=audited.run,
        )


def _interval(scope: Scope, audited: AuditedRun) -> Iterator[schemas.Finding]:
    for tier in audited.interval["tiers"][:1]:
        saved, in_use = tier["gpu_hours_saved_a_day"], tier["in_use_seconds"]
        if saved and in_use is not None and saved >= _WORTHWHILE * audited.gpus * 24:
            days = min(scope.days, audited.metrics["wall_seconds"] / DAY)
            yield scope.finding(
                "checkpoint_interval",
                f"It saves every {spoken_duration(in_use)}, far from Daly's interval",
                remedy=f"Save every {spoken_duration(tier['daly_seconds'] or 0)}.",
                effort="checkpoints",
                evidence=[link("runs", audited.run.name)],
                run=audited.run,
                gain=saved * days,
            )


def _restores(scope: Scope, audited: AuditedRun) -> Iterator[schemas.Finding]:
    unlimited = Q(restore_bytes_per_second_per_node=0) | Q(restore_stagger_seconds=0)
    several_nodes = audited.gpus > scope.fleet.gpus_per_node
    if several_nodes and RunPolicy.objects.filter(unlimited, run=audited.run).exists():
        yield scope.finding(
            "unthrottled_restores",
            "Its restores are not both staggered and rate-limited",
            remedy="Set a restore rate and a stagger in the run's policy.",
            effort="setting",
            evidence=[link("runs", audited.run.name)],
            run=audited.run,
        )


def _drill(scope: Scope, audited: AuditedRun) -> Iterator[schemas.Finding]:
    schedule = DrillSchedule.objects.filter(run=audited.run).first()
    last = schedule.last_drilled_at if schedule else None
    if schedule and schedule.overdue_at:
        overdue = schedule.overdue_at < timezone.now()
    else:
        # Turning the schedule off does not make a drill unnecessary.
        old = (
            audited.metrics["checkpoints"] and audited.metrics["wall_seconds"] > AUDITED.days * DAY
        )
        overdue = bool(old) and (last is None or last < timezone.now() - AUDITED)
    if overdue:
        yield scope.finding(
            "drill_overdue",
            f"Its last drill was on {last:%Y-%m-%d}" if last else "It has never been drilled",
            remedy="Start a resume drill, and check that a worker has the run's recipe.",
            effort="setting",
            evidence=[link("runs", audited.run.name)],
            run=audited.run,
        )


def _double_runs(scope: Scope, audited: AuditedRun) -> Iterator[schemas.Finding]:
    decided = audited.run.drills.filter(
        kind=Drill.Kind.DOUBLE_RUN,
        status__in=(DrillStatus.PASSED, DrillStatus.FAILED),
        finished_at__gte=timezone.now() - AUDITED,
    )
    if audited.gpus >= FRONTIER and not decided.exists():
        yield scope.finding(
            "no_double_runs",
            f"No double-run has looked for silent corruption in {AUDITED.days} days",
            remedy="Give the run's drill schedule a recipe, and turn its double-runs on.",
            effort="detection",
            evidence=[link("runs", audited.run.name)],
            run=audited.run,
        )
