"""Brings the attempts of one allocation in line with it, and files the failures that it shows."""

from collections import defaultdict
from datetime import timedelta
from typing import Any

from django.utils import timezone

from kb.fleet import node_state
from kb.fleet.outages import absorb_outages
from kb.incidents import dismiss_incident
from kb.incidents.logs import read_log
from kb.models.incident import Incident
from registry.attempts import failures
from registry.history import updates
from registry.models.attempt import Attempt, AttemptNode
from registry.models.slurm import Allocation
from registry.reliability import changes
from registry.slurm.endings import Ending, ending_in
from trainkeep import hostlist
from trainkeep.causes import MACHINE_CAUSES, SYMPTOMS
from trainkeep_site.core.names import SYSTEM_ACTOR

# A failure this old is history: it says nothing of its node's state today.
_HISTORY = timedelta(days=1)


def correct(allocation: Allocation, *, log: str = "", skip: Attempt | None = None) -> int:
    """Returns how many attempts changed. Needs the history lock.

    `log` is the end of the job's output. The caller itself announces the attempt to `skip`.
    """
    attempts = list(allocation.attempts.select_related("run").order_by("started_at"))
    nodes = defaultdict(set)
    links = AttemptNode.objects.filter(attempt__allocation=allocation)
    for key, name in links.values_list("attempt", "node__name"):
        nodes[key].add(name)
    # Attempts of one run, or on the same nodes, follow one another. Others run side by side.
    previous: dict[Attempt, Attempt] = {}
    following: dict[Attempt, Attempt] = {}
    last_on: dict[object, Attempt] = {}
    for attempt in attempts:
        for place in [attempt.run_id, *nodes[attempt.id]]:
            if earlier := last_on.get(place):
                following.setdefault(earlier, attempt)
                known = previous.get(attempt, earlier)
                previous[attempt] = max(known, earlier, key=lambda one: one.started_at)
            last_on[place] = attempt

    changed = 0
    for attempt in attempts:
        after = following.get(attempt)
        next_start = after.started_at if after else None
        ending = ending_in(allocation, attempt, nodes[attempt.id], next_start)
        values = _start(allocation, attempt, previous.get(attempt))
        values |= _end(attempt, ending, after)
        if allocation.gpus and allocation.node_count and not _shares_nodes(attempt, after):
            share = (attempt.node_count or allocation.node_count) / allocation.node_count
            values["gpus"] = round(allocation.gpus * share)
        values = {name: new for name, new in values.items() if new != getattr(attempt, name)}
        if values:
            Attempt.objects.filter(id=attempt.id).update(**values)
            attempt.refresh_from_db(fields=list(values))
            changed += 1
        # Before the end is announced, so that the first notification already names the cause.
        if ending.cause:
            _file_failure(attempt, ending, nodes[attempt.id], "" if after else log)
        elif "reason" in values and attempt.reason not in ("", *Attempt.FAILURES):
            _dismiss_side_effects(attempt, allocation)
        if attempt != skip and values.keys() & {"reason", "ended_at"}:
            updates.attempt_recorded(attempt, created=False)
        elif values:
            changes.note_run(attempt.run)
    return changed


def _start(allocation: Allocation, attempt: Attempt, before: Attempt | None) -> dict[str, Any]:
    """An attempt that follows another in its job did not wait in the queue again."""
    if before is None:
        allocated_at = min(allocation.started_at, attempt.started_at)
        queued_at = allocation.queued_at and min(allocation.queued_at, allocated_at)
        return {"queued_at": queued_at, "allocated_at": allocated_at}
    return {"queued_at": None, "allocated_at": attempt.took_over_at(before)}


def _end(attempt: Attempt, ending: Ending, after: Attempt | None) -> dict[str, Any]:
    if ending.at:
        signs = [ending.at, attempt.started_at, attempt.last_seen_at]
        return {"reason": ending.reason, "ended_at": max(filter(None, signs))}
    if after and attempt.has_known_end:
        # It was given the job's end while it seemed to be the job's last attempt.
        return {"reason": Attempt.Reason.LOST, "ended_at": after.started_at}
    return {}


def _shares_nodes(attempt: Attempt, after: Attempt | None) -> bool:
    """Whether another run trained beside it on the same nodes, on some of their GPUs."""
    if after is None or after.run_id == attempt.run_id:
        return False
    return (
        attempt.reported_ended_at or attempt.last_seen_at or after.started_at
    ) > after.started_at


def _file_failure(attempt: Attempt, ending: Ending, own_nodes: set[str], log: str) -> None:
    assert attempt.ended_at
    known = failures.stops_of(attempt)
    is_explained = any(each.cause not in SYMPTOMS for each in known)
    job = f"Slurm job {attempt.array_task or attempt.job_id}"
    fields: dict[str, Any] = {"cause": ending.cause, "nodes": ending.nodes}
    if ending.cause == "host":
        title = f"{job} lost {hostlist.compress(ending.nodes)[:200] or 'a node'}"
    elif is_explained:
        return
    elif log:
        title = f"{job} failed"
        fields |= _diagnosed(log, own_nodes, keeps_text=not attempt.limited_token)
        fields["cause"] = fields["cause"] if ending.cause == "unknown" else ending.cause
    elif ending.cause == "host_oom":
        title = f"{job} ran out of host memory"
    else:
        return
    with node_state.settling_once(actor=SYSTEM_ACTOR, reason=title):
        incident = failures.file_stop(
            attempt,
            key=f"slurm:{attempt.id}:{ending.cause}:{len(ending.nodes)}",
            title=f"{attempt.run.name}: {title}",
            **fields,
        )
        absorb_outages(incident, actor=SYSTEM_ACTOR)
        if attempt.ended_at < timezone.now() - _HISTORY:
            _release(incident)


def _diagnosed(text: str, nodes: set[str], *, keeps_text: bool) -> dict[str, Any]:
    """A run-limited token can claim any job's id, so it is not shown that job's output."""
    log = read_log(text)
    found = log.diagnosis
    fields: dict[str, Any] = {"cause": "unknown" if found.cause == "none" else found.cause}
    if found.cause_is_sure and found.cause in MACHINE_CAUSES and len(nodes) == 1:
        fields["nodes"] = sorted(nodes)
    return fields | ({"log": log} if keeps_text else {})


def _release(incident: Incident) -> None:
    if incident.source == Incident.Source.SCHEDULER:
        links = incident.node_links.filter(cleared_by="", out_since=None)
        if links.update(holds=False, cleared_at=incident.occurred_at, cleared_by=SYSTEM_ACTOR):
            details = {**incident.details, "repair_unknown": True}
            Incident.objects.filter(id=incident.id).update(details=details)


def _dismiss_side_effects(attempt: Attempt, allocation: Allocation) -> None:
    """A rank that sees its peers being stopped reports a crash."""
    for incident in failures.stops_of(attempt):
        is_crash = incident.source == Incident.Source.CRASH and incident.cause in SYMPTOMS
        came_after = allocation.ended_at and incident.occurred_at >= allocation.ended_at
        if (
            is_crash
            and came_after
            and not incident.timeline.filter(kind="edit").exclude(actor=SYSTEM_ACTOR)
        ):
            reason = f"Slurm had already stopped the job: {allocation.state}."
            dismiss_incident(incident, actor=SYSTEM_ACTOR, reason=reason)
