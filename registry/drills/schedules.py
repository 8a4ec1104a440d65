"""Drills that start by themselves: a random sample of each run's checkpoints, every month."""

import random
import secrets
from datetime import datetime, timedelta
from typing import Any, TypedDict, Unpack

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from kb.models.run import Run
from registry.drills import routing
from registry.drills.starting import choose_recipe, queue_drill
from registry.models.checkpoint import Checkpoint, Copy, Status, Tier
from registry.models.drill import UNFINISHED, Drill, DrillSchedule
from registry.models.policy import RunEvent
from trainkeep.drill.mode import MINIMUM_STEPS
from trainkeep_site.core import installation
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.models.job import Worker
from trainkeep_site.core.names import SYSTEM_ACTOR

LIMITS = {"every_days": (0, 3650), "double_run_every_days": (0, 3650), "sample": (1, 20)}
# Many runs end within a month, and a lost optimizer is best found before the first fault.
FIRST_DRILL_AFTER = timedelta(days=1)
GRACE = timedelta(days=2)
Kind = Drill.Kind


class ScheduleSettings(TypedDict, total=False):
    recipe: str
    every_days: int
    double_run_every_days: int
    sample: int


def schedule_of(run: Run) -> DrillSchedule:
    """A run's schedule; the default, unsaved, if it has none yet."""
    return DrillSchedule.objects.filter(run=run).first() or _default(run)


@transaction.atomic
def update_schedule(run: Run, *, actor: str, **given: Unpack[ScheduleSettings]) -> DrillSchedule:
    """Change some settings, on the record.

    Turning drills off turns double-runs off too, unless they are given an interval with it.
    """
    settings: dict[str, Any] = dict(given)
    if settings.get("every_days") == 0:
        settings.setdefault("double_run_every_days", 0)
    for name, (low, high) in LIMITS.items():
        if not low <= settings.get(name, low) <= high:
            raise ValidationError({name: f"Must lie between {low} and {high}."})
    lock_history()
    schedule = schedule_of(run)
    old = {name: getattr(schedule, name) for name in ("recipe", *LIMITS)}
    changes = {name: settings[name] for name in old if settings.get(name, old[name]) != old[name]}
    if changes.get("recipe"):
        choose_recipe(run, changes["recipe"])
    for name, value in changes.items():
        setattr(schedule, name, value)
    if "every_days" in changes:
        due = schedule.next_drill_at = _moved(schedule.next_drill_at, old, changes, "every_days")
        schedule.overdue_at = due and _overdue_at(schedule, due)
    if "double_run_every_days" in changes:
        due = _moved(schedule.next_double_run_at, old, changes, "double_run_every_days")
        schedule.next_double_run_at = due
    _follow_skips(schedule, has_new_recipe=bool(changes.get("recipe")))
    schedule.save()
    if changes:
        text = "; ".join(f"{name}: {old[name] or 'none'} → {new}" for name, new in changes.items())
        RunEvent.objects.create(run=run, actor=actor, kind="drill_schedule", text=text)
    return schedule


def overdue_schedules() -> QuerySet[DrillSchedule]:
    """Runs with a checkpoint to drill, whose last drill with a verdict is too long ago."""
    late = DrillSchedule.objects.filter(overdue_at__lt=timezone.now())
    return _drillable(late).select_related("run").order_by("overdue_at")


def is_overdue(schedule: DrillSchedule) -> bool:
    if schedule.overdue_at is None or schedule.overdue_at >= timezone.now():
        return False
    return overdue_schedules().filter(run=schedule.run_id).exists()


def lacking_their_recipe() -> QuerySet[DrillSchedule]:
    """Runs whose schedule names a recipe that no worker had when it was due."""
    skipped = DrillSchedule.objects.exclude(resume_skipped_at=None, double_run_skipped_at=None)
    named = skipped.exclude(recipe="").filter(run__archived_at=None)
    return named.select_related("run").order_by("run_id")


def note_drilled(run: Run) -> None:
    schedule = schedule_of(run)
    now = schedule.last_drilled_at = timezone.now()
    if schedule.every_days:
        schedule.overdue_at = now + timedelta(days=schedule.every_days) + GRACE
    schedule.save()


def start_due_drills() -> None:
    """However many periods were missed, each is made up once, and the next counts from now."""
    if not installation.is_active():
        return
    unscheduled = Run.objects.filter(drill_schedule=None, demo=False, game_day=False)
    DrillSchedule.objects.bulk_create(map(_default, unscheduled), ignore_conflicts=True)
    now = timezone.now()
    due = DrillSchedule.objects.filter(Q(next_drill_at__lte=now) | Q(next_double_run_at__lte=now))
    for run_id in _drillable(due).values_list("run", flat=True):
        with transaction.atomic():
            lock_history()
            for schedule in due.filter(run=run_id):
                _start(schedule, now)


def draw(run: Run, *, seed: int, count: int, prefer_witness: bool) -> list[Copy]:
    """`count` sound copies from each tier, evenly over the run's history."""
    chooser = random.Random(seed)  # noqa: S311
    drawn = []
    for tier in Tier.values:
        copies = Copy.objects.filter(
            checkpoint__run=run, tier=tier, status=Status.VERIFIED, hosts={}
        ).order_by("checkpoint__saved_at", "checkpoint__step", "uri")
        witnessed = copies.filter(checkpoint__witness__steps__gte=MINIMUM_STEPS)
        pool = witnessed if prefer_witness and witnessed.exists() else copies
        size = pool.count()
        drawn += [pool[index] for index in chooser.sample(range(size), min(count, size))]
    return drawn


def _start(schedule: DrillSchedule, now: datetime) -> None:
    # Of every worker, live or not: after an outage this may run before they are all back.
    known = {name for names in Worker.objects.values_list("recipes", flat=True) for name in names}
    recipe = routing.default_recipe(schedule.run, known)
    if schedule.next_drill_at and schedule.next_drill_at <= now:
        _queue_sample(schedule, Kind.LOAD, "")
        if recipe:
            _queue_sample(schedule, Kind.RESUME, recipe)
        schedule.resume_skipped_at = None if recipe else _note_skip(schedule, Kind.RESUME)
        schedule.next_drill_at = now + timedelta(days=schedule.every_days)
    if schedule.next_double_run_at and schedule.next_double_run_at <= now:
        if recipe:
            _queue_sample(schedule, Kind.DOUBLE_RUN, recipe)
        schedule.double_run_skipped_at = None if recipe else _note_skip(schedule, Kind.DOUBLE_RUN)
        schedule.next_double_run_at = now + timedelta(days=schedule.double_run_every_days)
    schedule.save()


def _note_skip(schedule: DrillSchedule, kind: Drill.Kind) -> datetime:
    lacking = f"the recipe {schedule.recipe}" if schedule.recipe else "a recipe for this run"
    text = f"Skipped the {kind.label.lower()} that was due: no worker has {lacking}."
    return RunEvent.objects.create(
        run=schedule.run, actor=SYSTEM_ACTOR, kind="drill_skipped", text=text
    ).at


def _follow_skips(schedule: DrillSchedule, *, has_new_recipe: bool) -> None:
    """What was skipped for want of a recipe is made up once there is one."""
    if not schedule.every_days:
        schedule.resume_skipped_at = None
    elif schedule.resume_skipped_at and has_new_recipe:
        schedule.next_drill_at = timezone.now()
    if not schedule.double_run_every_days:
        schedule.double_run_skipped_at = None
    elif schedule.double_run_skipped_at and has_new_recipe:
        schedule.next_double_run_at = timezone.now()


def _overdue_at(schedule: DrillSchedule, due: datetime) -> datetime:
    """Under a new interval. Only a drill with a verdict can put it off."""
    known = schedule.overdue_at
    if known is None and schedule.last_drilled_at:
        known = schedule.last_drilled_at + timedelta(days=schedule.every_days) + GRACE
    return min(due + GRACE, known or due + GRACE)


def _queue_sample(schedule: DrillSchedule, kind: str, recipe: str) -> None:
    run, trigger = schedule.run, Drill.Trigger.SCHEDULE
    if Drill.objects.filter(run=run, kind=kind, trigger=trigger, status__in=UNFINISHED).exists():
        return
    seed = secrets.randbits(48)
    copies = draw(run, seed=seed, count=schedule.sample, prefer_witness=bool(recipe))
    # A double-run tests hardware, for which one tier does as well as another.
    for copy in copies[-schedule.sample :] if kind == Kind.DOUBLE_RUN else copies:
        queue_drill(
            copy.checkpoint,
            copy=copy,
            kind=kind,
            recipe=recipe,
            trigger=trigger,
            seed=seed,
            created_by="schedule",
        )


def _default(run: Run) -> DrillSchedule:
    if run.demo or run.game_day:
        return DrillSchedule(run=run, every_days=0, double_run_every_days=0)
    first = run.created_at + FIRST_DRILL_AFTER
    overdue_at = max(first, timezone.now()) + GRACE
    return DrillSchedule(
        run=run, next_drill_at=first, next_double_run_at=first, overdue_at=overdue_at
    )


def _moved(
    due: datetime | None, old: dict[str, Any], new: dict[str, Any], name: str
) -> datetime | None:
    """When the next drill falls under a new interval."""
    if not new[name]:
        return None
    now = timezone.now()
    if due is None:
        return now
    # A shorter interval brings it forward; a longer one applies from the next drill on.
    return min(due, max(now, due + timedelta(days=new[name] - old[name])))


def _drillable(schedules: QuerySet[DrillSchedule]) -> QuerySet[DrillSchedule]:
    sound = Checkpoint.objects.filter(run=OuterRef("run"), status=Status.VERIFIED)
    return schedules.filter(Exists(sound), run__archived_at=None)
