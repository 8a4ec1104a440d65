"""Reads the recorded facts from the database, in the form that `registry.rules` takes."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

from django.db.models import Exists, F, Max, Min, OuterRef, Q

from kb.models.fleet import NodeCheck
from kb.models.incident import Incident
from kb.models.run import Run
from registry.models.attempt import Attempt, AttemptNode
from registry.models.checkpoint import Checkpoint
from registry.rules import facts
from registry.rules.timeline import Timeline
from trainkeep_site.core.batches import batched

# `Timeline.was_found` as a filter. It matches all of those checkpoints, and may match a few more.
FOUND = Q(attempt_inferred=True) | Q(saved_at__lt=F("attempt__started_at"))


def timeline_of(run_ids: Iterable[int], *, nodes: Iterable[int] | None = None) -> Timeline:
    """The whole history of these runs, and of those that hold the same bytes.

    With `nodes`, it also has every run that descends from them, and says which attempts ran on
    these nodes.
    """
    attempts: list[facts.Attempt] = []
    saves: list[facts.Save] = []
    chain_ids = {}
    for batch in batched(sorted(related_runs(run_ids, descendants=nodes is not None))):
        attempts += _attempts(batch, list(nodes or ()))
        for row in Checkpoint.objects.filter(run__in=batch).values_list(
            *("id", "run", "step", "saved_at", "reported_saved_at", "registered_at", "base"),
            *("contents", "attempt", "attempt_inferred", "attempt__implicit"),
            named=True,
        ):
            named = None if row.attempt_inferred or row.attempt__implicit else row.attempt
            stamp = row.reported_saved_at or row.saved_at
            save = facts.Save(
                id=row.id,
                run=row.run,
                step=row.step,
                saved_at=stamp,
                received_at=row.registered_at,
                attempt=named,
                base=row.base,
                contents=row.contents,
            )
            saves.append(save)
            if row.attempt__implicit:
                chain_ids[row.id] = row.attempt
    return Timeline(attempts, saves, chain_ids)


def related_runs(run_ids: Iterable[int], *, descendants: bool) -> set[int]:
    found, new = set(run_ids), set(run_ids)
    while new:
        linked: set[int] = set()
        for batch in batched(new):
            contents = Checkpoint.objects.filter(run__in=batch).exclude(contents="")
            links = [Checkpoint.objects.filter(contents__in=contents.values("contents"))]
            if descendants:
                links.append(Checkpoint.objects.filter(base__run__in=batch))
                forks = Attempt.objects.filter(parent__run__in=batch)
                linked.update(forks.values_list("run", flat=True).distinct())
            for rows in links:
                linked.update(rows.values_list("run", flat=True).distinct())
        new = linked - found
        found |= new
    return found


def fault_of(incident: Incident) -> facts.Fault:
    passed = defaultdict(list)
    checks = NodeCheck.objects.filter(
        node__incident_links__incident=incident,
        passed=True,
        checked_at__lte=min(incident.occurred_at, incident.created_at),
    )
    for node, checked_at in checks.values_list("node", "checked_at"):
        passed[node].append(checked_at)
    limited = incident.limited_to_runs
    return facts.Fault(
        cause=incident.cause,
        occurred_at=incident.occurred_at,
        received_at=incident.created_at,
        run=incident.run_id,
        attempt=None if incident.attempt_inferred else incident.attempt_id,
        nodes={
            node: facts.SuspectNode(cleared_at, passed[node])
            for node, cleared_at in incident.node_links.values_list("node", "cleared_at")
        },
        suspect_since=incident.suspect_since,
        suspect_until=incident.suspect_until,
        detected_at=incident.detected_at,
        restarted_at=incident.restarted_at or incident.recovered_at,
        from_trainer=incident.source in (Incident.Source.GUARD, Incident.Source.CRASH),
        limited_to_runs=None
        if limited is None
        else frozenset(Run.objects.filter(name__in=limited).values_list("id", flat=True)),
    )


def runs_under(fault: facts.Fault) -> set[int]:
    """The runs in which the fault may have a window. It is safe to name too many."""
    own = Attempt.objects.filter(id=fault.attempt) if fault.attempt else Attempt.objects.none()
    runs = {*own.values_list("run", flat=True), *([fault.run] if fault.run else [])}
    for batch in batched(fault.nodes):
        opening = _earliest_opening(fault, batch, runs) - facts.CLOCK_TOLERANCE
        saved_late = Checkpoint.objects.filter(attempt=OuterRef("attempt"), saved_at__gte=opening)
        alive = Q(attempt__ended_at=None) | Q(attempt__ended_at__gte=opening) | Exists(saved_late)
        stays = AttemptNode.objects.filter(alive, node__in=batch)
        runs = runs | set(stays.values_list("attempt__run", flat=True).distinct())
    return runs


def _earliest_opening(fault: facts.Fault, nodes: list[int], own_runs: set[int]) -> datetime:
    """No window of the fault on these nodes opens before this time."""
    if fault.suspect_since:
        return min(fault.suspect_since, fault.moment)
    begun = AttemptNode.objects.filter(node__in=nodes, attempt__started_at__lte=fault.moment)
    running = begun.filter(Q(attempt__ended_at=None) | Q(attempt__ended_at__gte=fault.moment))
    last_starts = begun.values("node").annotate(at=Max("attempt__started_at"))
    checked = (fault.nodes[node].passed_checks for node in nodes)
    times = [
        fault.moment,
        running.aggregate(at=Min("attempt__started_at"))["at"],
        Attempt.objects.filter(run__in=own_runs).aggregate(at=Min("started_at"))["at"],
        *last_starts.values_list("at", flat=True),
        *(max((at for at in each if at <= fault.moment), default=None) for each in checked),
    ]
    return min(filter(None, times))


def _attempts(run_ids: list[int], nodes: list[int]) -> list[facts.Attempt]:
    on_nodes = defaultdict(set)
    for batch in batched(nodes):
        links = AttemptNode.objects.filter(node__in=batch, attempt__run__in=run_ids)
        for attempt, node in links.values_list("attempt", "node"):
            on_nodes[attempt].add(node)
    rows = Attempt.objects.filter(run__in=run_ids, implicit=False).values_list(
        *("id", "run", "started_at", "reported_started_at", "received_at", "clock_offset_seconds"),
        *("ended_at", "reported_ended_at", "reason", "last_seen_at", "node_count"),
        *("parent", "weights_only"),
        named=True,
    )
    return [
        facts.Attempt(
            id=row.id,
            run=row.run,
            started_at=row.reported_started_at or (None if row.received_at else row.started_at),
            received_at=row.received_at,
            clock_checked=row.clock_offset_seconds is not None,
            ended_at=row.reported_ended_at if row.reason == Attempt.Reason.LOST else row.ended_at,
            last_seen_at=row.last_seen_at,
            # An attempt can have thousands of nodes. A placeholder id represents all the
            # unsuspected ones.
            nodes=frozenset(on_nodes[row.id] or ([0] if row.node_count else [])),
            parent=row.parent,
            weights_only=row.weights_only,
        )
        for row in rows
    ]
