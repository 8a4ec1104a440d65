"""Which worker a drill goes to."""

from collections.abc import Iterable

from kb.models.run import Run
from registry.models.drill import Drill, DrillSchedule, DrillStatus
from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Job, Worker

JOB = "drill"
_QUEUES = {"drills", "gpu"}


def drill_workers(recipe: str = "") -> list[Worker]:
    """The live workers that run drills, and have this recipe if one is named."""
    return [
        worker
        for worker in jobs.live_workers().order_by("name")
        if _QUEUES.intersection(worker.queues) and (not recipe or recipe in worker.recipes)
    ]


def workers_by_recipe() -> dict[str, list[str]]:
    workers = drill_workers()
    names = sorted({recipe for worker in workers for recipe in worker.recipes})
    return {name: [each.name for each in workers if name in each.recipes] for name in names}


def available_recipes() -> list[str]:
    return list(workers_by_recipe())


def default_recipe(run: Run, among: Iterable[str]) -> str:
    """Choose the schedule's recipe, else the last that passed, else one named as the run."""
    scheduled = DrillSchedule.objects.filter(run=run).values_list("recipe", flat=True).first()
    passed = (
        Drill.objects.filter(run=run, status=DrillStatus.PASSED)
        .exclude(recipe="")
        .order_by("-created_at")
    )
    choices = [scheduled] if scheduled else [*passed.values_list("recipe", flat=True)[:1], run.name]
    known = set(among)
    return next((name for name in choices if name in known), "")


def send(drill: Drill, worker: str = "") -> None:
    """Queue a drill's job: for one worker, else for any that can run it, a GPU one first."""
    queue, needs = _route(drill, worker)
    jobs.enqueue(JOB, key=str(drill.id), queue=queue, needs=needs)


def reroute_stranded() -> None:
    """Workers come and go: move each waiting drill to where it can run now."""
    waiting = {job.key: job for job in Job.objects.filter(kind=JOB, state=Job.State.QUEUED)}
    for drill in Drill.objects.filter(id__in=waiting):
        job = waiting[str(drill.id)]
        worker = job.needs.removeprefix("worker:") if job.needs.startswith("worker:") else ""
        queue, needs = _route(drill, worker)
        if (queue, needs) != (job.queue, job.needs):
            Job.objects.filter(pk=job.pk, state=Job.State.QUEUED).update(queue=queue, needs=needs)


def _route(drill: Drill, worker: str) -> tuple[str, str]:
    able = drill_workers(drill.recipe)
    named = [each for each in able if each.name == worker]
    queue = "gpu" if any("gpu" in each.queues for each in named or able) else "drills"
    if named:
        return queue, f"worker:{worker}"
    return queue, f"recipe:{drill.recipe}" if drill.recipe else ""
