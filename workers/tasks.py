"""Every kind of background job. Each entry becomes the Celery task `trainkeep.KIND`.

To add one, write its `run(lease)` in `workers/jobs/` and list it here. Job rows store the kind,
so renaming one takes a migration.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum

from trainkeep_site.core.config import config
from trainkeep_site.core.jobs import Lease
from trainkeep_site.core.models.job import Job
from workers.jobs import (
    abort_uploads,
    compact_records,
    copies_due,
    copy_on,
    delete_files,
    delete_run,
    deliver,
    drill,
    forget_finished,
    forget_telemetry,
    game_day_inject,
    game_day_reminders,
    import_file,
    metrics_due,
    monthly_reports,
    node_command,
    plan_retention,
    refresh_metrics,
    refresh_resume_state,
    relocate,
    retention,
    roll_up_telemetry,
    scan_part,
    schedule_drills,
    scrub,
    verify,
    watch_budgets,
    watch_heartbeats,
)


class Category(StrEnum):
    """Each has its own Celery queue and slots in a worker, so it never waits for another."""

    SHORT = "short"
    LONG = "long"
    DRILL = "drill"


@dataclass(frozen=True)
class Task:
    run: Callable[[Lease], None]
    category: Category = Category.SHORT
    # Called once the job has crashed too often to be tried again.
    give_up: Callable[[Job], None] | None = None
    # The period at which beat enqueues it.
    every: timedelta | None = None


TASKS: dict[str, Task] = {
    "compact_records": Task(compact_records.run, Category.LONG, every=timedelta(minutes=10)),
    "abort_uploads": Task(abort_uploads.run, Category.LONG, every=timedelta(hours=6)),
    "copies_due": Task(copies_due.run, every=timedelta(seconds=15)),
    "copy_on": Task(copy_on.run, Category.LONG),
    "plan_retention": Task(plan_retention.run, Category.LONG, every=timedelta(hours=1)),
    "delete_files": Task(delete_files.run, Category.LONG, give_up=delete_files.give_up),
    "delete_run": Task(delete_run.run, Category.LONG),
    "deliver": Task(deliver.run, give_up=deliver.give_up),
    "drill": Task(drill.run, Category.DRILL, give_up=drill.give_up),
    "refresh_metrics": Task(refresh_metrics.run, Category.LONG),
    "metrics_due": Task(metrics_due.run, every=timedelta(minutes=1)),
    "forget_finished": Task(forget_finished.run, every=timedelta(hours=1)),
    "forget_telemetry": Task(forget_telemetry.run, every=timedelta(hours=1)),
    "game_day_inject": Task(game_day_inject.run),
    "game_day_reminders": Task(game_day_reminders.run, every=timedelta(hours=6)),
    "import": Task(
        import_file.run, Category.LONG, give_up=import_file.give_up, every=timedelta(minutes=1)
    ),
    "monthly_reports": Task(monthly_reports.run, Category.LONG, every=timedelta(hours=1)),
    "node_command": Task(node_command.run),
    "refresh_resume_state": Task(refresh_resume_state.run),
    "relocate": Task(relocate.run, Category.LONG, give_up=relocate.give_up),
    "retention": Task(
        retention.run, Category.LONG, every=timedelta(seconds=config().retention_seconds)
    ),
    "roll_up_telemetry": Task(roll_up_telemetry.run),
    "scan_part": Task(scan_part.run, Category.LONG, give_up=scan_part.give_up),
    "schedule_drills": Task(schedule_drills.run, every=timedelta(minutes=1)),
    "scrub": Task(scrub.run, every=scrub.PERIOD),
    "verify": Task(verify.run, Category.LONG, give_up=verify.give_up),
    "watch_budgets": Task(watch_budgets.run, every=timedelta(seconds=30)),
    "watch_heartbeats": Task(watch_heartbeats.run, every=timedelta(seconds=5)),
}
