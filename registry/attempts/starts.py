"""Decides whether a job should start at all, and notices when two jobs write to one run.

A refusal is advice to the client: the API records every attempt that is reported to it.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from urllib.parse import quote

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Max
from django.utils import timezone
from django.utils.text import capfirst

from kb.fleet import inventory, node_state
from kb.models.fleet import Node
from kb.models.run import Run
from kb.notifications import notify
from registry.checkpoints import locations
from registry.models.attempt import Attempt
from registry.models.checkpoint import Copy
from registry.models.policy import RunEvent
from registry.policies import policy_of
from registry.rules.facts import CLOCK_TOLERANCE
from trainkeep import hostlist
from trainkeep.storage import normalize_uri
from trainkeep.storage.uris import is_within

START_REFUSED, SAVE_REFUSED, TWO_JOBS = "start_refused", "save_refused", "two_jobs"
# A job that is requeued again and again for the same reason is put on record this rarely.
_REMINDER = timedelta(hours=1)
# How far two clocks can still differ after both were compared with the server's.
_CHECKED_CLOCKS = timedelta(seconds=5)
_COPIES_LOOKED_AT = 1_000


@dataclass(frozen=True)
class Refusal:
    code: str
    message: str


@transaction.atomic
def check_start(
    run_name: str,
    *,
    actor: str,
    nodes: list[str] | None = None,
    fleet: str | None = None,
    directory: str | None = None,
    saves_there: bool = False,
    name_inferred: bool = False,
    array_run: str | None = None,
) -> list[Refusal]:
    """Return why the job should not start. Each reason is recorded and sends a notification."""
    names = inventory.current_names(inventory.node_names(nodes or []))
    run = Run.objects.filter(name=run_name).first()
    if directory:
        directory = locations.check_uri(directory, node_local=True)
    found = [
        _on_quarantined_nodes(run, run_name, names),
        _outside_the_roots(directory) if directory and saves_there else None,
        _under_another_jobs_name(run, directory) if run and directory and name_inferred else None,
        _apart_from_its_array(run, run_name, array_run, directory) if array_run else None,
    ]
    refusals = [each for each in found if each]
    for refusal in refusals:
        home = inventory.ensure_fleet(fleet) if fleet else inventory.known_fleet(names)
        run = run or inventory.ensure_run(run_name, home)
        _raise_alarm(run, START_REFUSED, f"{run} was not started", refusal.message, actor)
    return refusals


def note_refused_save(run_name: str, reason: str, *, actor: str) -> None:
    """Record and notify a refused checkpoint. The trainer only logs it, and few read that log."""
    if run := Run.objects.filter(name=run_name).first():
        title = f"The checkpoints of {run} cannot be registered"
        _raise_alarm(run, SAVE_REFUSED, title, reason, actor)


def note_sign_of_life(attempt: Attempt, at: datetime, *, actor: str) -> None:
    """Detect two jobs on one run: an attempt marked lost at another's start may still run."""
    if attempt.has_known_end or not attempt.ended_at or at <= attempt.ended_at:
        return
    later = attempt.run.attempts.filter(implicit=False, started_at__gt=attempt.started_at)
    other = later.order_by("started_at").first()
    if other is None:
        return
    are_checked = None not in (attempt.clock_offset_seconds, other.clock_offset_seconds)
    if at > other.started_at + (_CHECKED_CLOCKS if are_checked else CLOCK_TOLERANCE):
        text = (
            f"{capfirst(_describe(attempt))} was still running after {_describe(other)} had "
            "started. Only the newer one's checkpoints are offered for a resume. Stop one of "
            "them, or give each job a run of its own."
        )
        _raise_alarm(attempt.run, TWO_JOBS, f"Two jobs write to {attempt.run}", text, actor)


def standing_alarms(run: Run) -> list[RunEvent]:
    """The alarms that no later start or checkpoint has made out of date, for the run's page."""
    started = run.attempts.aggregate(at=Max("received_at"))["at"]
    saved = run.checkpoints.order_by("-saved_at").values_list("registered_at", flat=True).first()
    outdated_at = {START_REFUSED: started, SAVE_REFUSED: saved, TWO_JOBS: started}
    recent = run.events.filter(kind__in=outdated_at).order_by("-id")[:10]
    standing = {
        each.text: each for each in recent if each.at >= (outdated_at[each.kind] or each.at)
    }
    return list(standing.values())[:3]


def quarantined_for(run: Run | None, run_name: str) -> set[str]:
    """The nodes on which this run's starts are refused."""
    if run and policy_of(run).allow_quarantined_nodes:
        return set()
    unfit = set(Node.objects.filter(state=Node.State.QUARANTINED).values_list("name", flat=True))
    # A node stays under suspicion while it is in repair, or while only this run accuses it.
    accused = node_state.holding_links() | node_state.accusing_links().filter(
        incident__run__name=run_name
    )
    unfit.update(accused.filter(incident__cause="sdc").values_list("node__name", flat=True))
    return unfit


def _on_quarantined_nodes(run: Run | None, run_name: str, names: list[str]) -> Refusal | None:
    if not (nodes := sorted(quarantined_for(run, run_name).intersection(names))):
        return None
    return Refusal(
        "quarantined_node",
        f"The job was given {hostlist.compress(nodes)}, which is in quarantine because it may "
        "compute wrong results. Start it on other nodes, or have on-call clear the node or turn "
        "on allow_quarantined_nodes in the run's policy.",
    )


def _outside_the_roots(directory: str) -> Refusal | None:
    try:
        locations.check_uri(directory)
    except ValidationError as error:
        return Refusal(
            "outside_roots",
            f"None of this job's checkpoints could be registered: {' '.join(error.messages)} "
            "Save within one of them, or have an admin add a storage root.",
        )
    return None


def _under_another_jobs_name(run: Run, directory: str) -> Refusal | None:
    known = _places_of(run)
    if not known or any(is_within(uri, directory) for uri in known):
        return None
    return Refusal(
        "name_taken",
        f"The run was named {run} after its job, but that run's checkpoints are in another "
        f"directory ({known[0]}), and none is in {directory}. If this is new work, give it a name "
        f"of its own with TRAINKEEP_RUN or another job name. To go on with the earlier run, set "
        f"TRAINKEEP_RUN={run}.",
    )


def _apart_from_its_array(
    run: Run | None, run_name: str, array_run: str, directory: str | None
) -> Refusal | None:
    """Check for an array task that would get a new run although its array's run has checkpoints.

    Some arrays continue one run task by task, and the next task must not start from step 0.
    """
    shared = Run.objects.filter(name=array_run).first()
    if shared is None or (run and run.checkpoints.exists()):
        return None
    if not any(directory is None or is_within(uri, directory) for uri in _places_of(shared)):
        return None
    return Refusal(
        "array_run_exists",
        f"Each array task gets a run of its own, here {run_name}, but {array_run} already has "
        "checkpoints. To go on with that run, set TRAINKEEP_ARRAY_SHARES_RUN=1. To start new "
        "work, choose another name or another directory.",
    )


def _places_of(run: Run) -> list[str]:
    copies = Copy.objects.filter(checkpoint__run=run).order_by("-checkpoint__saved_at")
    return [normalize_uri(uri) for uri in copies.values_list("uri", flat=True)[:_COPIES_LOOKED_AT]]


def _describe(attempt: Attempt) -> str:
    job = attempt.environment.get("slurm_job_id")
    started = f"{attempt.started_at:%Y-%m-%d %H:%M:%S} UTC"
    return f"the attempt of {started}" + (f" (job {str(job)[:50]})" if job else "")


def _raise_alarm(run: Run, kind: str, title: str, text: str, actor: str) -> None:
    said = run.events.filter(kind=kind, at__gte=timezone.now() - _REMINDER)
    # Each refused save names a path of its own.
    if (said if kind == SAVE_REFUSED else said.filter(text=f"{title}. {text}")).exists():
        return
    event = RunEvent.objects.create(run=run, kind=kind, text=f"{title}. {text}", actor=actor)
    if not run.demo:
        page = f"/runs/{quote(run.name)}/"
        notify(kind, str(event.pk), title=title, text=text, path=page, data={"run": run.name})
