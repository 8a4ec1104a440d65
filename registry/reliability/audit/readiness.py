"""Whether a fleet is ready for its next failure."""

import math
from collections.abc import Iterator
from urllib.parse import quote

from django.db.models import Exists, OuterRef
from django.utils import timezone

from kb.models.fleet import Node, NodeCheck
from registry.game_days.reminders import game_day_due
from registry.reliability import schemas
from registry.reliability.audit.scope import AUDITED, FRONTIER, HUGE, Scope, link
from registry.reliability.pool import keeps_spares, spare_pool
from trainkeep_site.core.text import counted

_REPEATED = 3


def findings(
    scope: Scope, reliability: schemas.Reliability, spares: schemas.Spares
) -> Iterator[schemas.Finding]:
    gpus = reliability["nodes"] * reliability["gpus_per_node"]
    yield from _spares(scope, spares, required=gpus >= HUGE)
    if reason := game_day_due(scope.fleet, required=gpus >= HUGE):
        yield scope.finding(
            "game_day_overdue",
            reason,
            remedy="Hold a game day: kill a node, cut a link, slow a node and inject corruption.",
            effort="detection",
            evidence=[{"label": "Game days", "path": "/game-days/"}],
        )
    if gpus >= FRONTIER:
        yield from _screening(scope)


def _spares(scope: Scope, spares: schemas.Spares, required: bool) -> Iterator[schemas.Finding]:
    pool = spare_pool(scope.fleet, spares["idle_needed"])
    if unfit := [each for each in pool["spares"] if each["status"] not in ("ready", "held")]:
        yield scope.finding(
            "unchecked_spares",
            f"There is no recent passing self-check for {counted(len(unfit), 'spare')}",
            remedy="Run `trainkeep selfcheck` on each spare every day, and replace any that fails.",
            effort="spares",
            evidence=[link("nodes", s["node"], f"{s['node']}: {s['status']}") for s in unfit],
        )
    if pool["short"] and (required or keeps_spares(scope.fleet, pool)):
        yield scope.finding(
            "spares_short",
            f"It has {counted(pool['ready'], 'ready spare')}, and needs {spares['idle_needed']}",
            remedy=f"Reserve and self-check {counted(pool['short'], 'more node')}.",
            effort="spares",
            evidence=[{"label": "Spares", "path": f"/fleets/{quote(scope.fleet.name)}/spares/"}],
        )


def repeated_faults(reliability: schemas.Reliability) -> dict[str, int]:
    """{node: its faults in the window's last 30 days}, where those are too many to be chance."""
    # In a large or fragile fleet a few faults on one node are mere chance.
    days = min(AUDITED.days, reliability["observed_days"])
    usual = days / (reliability["node_mtbf_days"] or math.inf)
    repeated = {
        each["node"]: each["recent_faults"]
        for each in reliability["offenders"]
        if each["recent_faults"] >= max(_REPEATED, 10 * usual)
    }
    gone = Node.objects.filter(name__in=list(repeated), state=Node.State.RETIRED)
    for name in gone.values_list("name", flat=True):
        del repeated[name]
    return repeated


def offenders(scope: Scope, reliability: schemas.Reliability) -> Iterator[schemas.Finding]:
    if repeated := repeated_faults(reliability):
        losses = (loss for each in scope.runs.values() for loss in each.recent_loss_by_node.items())
        yield scope.finding(
            "repeat_offenders",
            f"Faults keep coming from {counted(len(repeated), 'node')}",
            remedy="Send them back, each with its evidence pack.",
            effort="hardware",
            evidence=[link("nodes", node, f"{node}: {n} faults") for node, n in repeated.items()],
            gain=sum(gpu_hours for node, gpu_hours in losses if node in repeated),
        )


def _screening(scope: Scope) -> Iterator[schemas.Finding]:
    recent = NodeCheck.objects.filter(
        node=OuterRef("pk"), checked_at__gte=timezone.now() - AUDITED, passed__isnull=False
    )
    serving = scope.fleet.nodes.filter(~Exists(recent), state=Node.State.IN_SERVICE)
    if names := list(serving.order_by("name").values_list("name", flat=True)):
        yield scope.finding(
            "no_screening",
            f"{counted(len(names), 'node')} in service went {AUDITED.days} days without screening",
            remedy="Run `trainkeep selfcheck` from the scheduler's prolog or health check.",
            effort="detection",
            evidence=[link("nodes", name) for name in names],
        )
