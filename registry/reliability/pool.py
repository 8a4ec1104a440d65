"""The pool of hot spares itself: which are ready, and whose turn it is."""

from collections import defaultdict
from datetime import datetime, timedelta
from urllib.parse import quote

from django.db.models import F, OuterRef, Q, QuerySet, Subquery
from django.utils import timezone

from kb.models.fleet import Fleet, Node, NodeCheck
from kb.models.incident import Incident, IncidentNode
from kb.notifications import notify
from registry.models.snapshot import FleetSnapshot
from registry.models.swap import Swap
from registry.reliability import schemas, units
from trainkeep.causes import HARDWARE_CAUSES
from trainkeep_site.core.config import config


def spare_pool(fleet: Fleet, idle_needed: int | None = None) -> schemas.Pool:
    """The pool as it is now, in one query."""
    return _pool(_spares_by_fleet(fleet.nodes.all())[fleet.pk], idle_needed)


def short_pools() -> list[tuple[Fleet, schemas.Pool, int]]:
    """(fleet, pool, idle spares needed) wherever a pool is short of its stored advice."""
    spares = _spares_by_fleet(Node.objects.all())
    keeping = Fleet.objects.filter(Q(pk__in=list(spares)) | Q(pk__in=Swap.objects.values("fleet")))
    advice = FleetSnapshot.objects.filter(fleet__in=keeping, part=FleetSnapshot.Part.SPARES)
    rows = advice.select_related("fleet").defer("data").annotate(needed=F("data__idle_needed"))
    pools = (
        (row.fleet, _pool(spares[row.fleet.pk], row.needed), row.needed)
        for row in rows.order_by("fleet__name")
    )
    return [entry for entry in pools if entry[1]["short"]]


def _spares_by_fleet(among: QuerySet[Node]) -> defaultdict[int, list[schemas.Spare]]:
    now = timezone.now()
    oldest_check = now - timedelta(hours=config().spare_check_hours)
    due_if_before = now - timedelta(days=config().spare_rotation_days)
    # An inconclusive check counts as neither a pass nor a failure.
    decided = NodeCheck.objects.filter(node=OuterRef("pk"), passed__isnull=False)
    latest = decided.order_by("-checked_at", "-id")[:1]
    faults = IncidentNode.objects.filter(
        node=OuterRef("pk"),
        incident__status__in=Incident.STANDING,
        incident__game_day=False,
    ).filter(Q(incident__cause__in=HARDWARE_CAUSES) | Q(incident__source=Incident.Source.REPAIR))
    faults = faults.order_by("-incident__occurred_at")
    rows = (
        among.filter(assigned_state=Node.State.SPARE)
        .annotate(
            checked_at=Subquery(latest.values("checked_at")),
            passed=Subquery(latest.values("passed")),
            faulted_at=Subquery(faults.values("incident__occurred_at")[:1]),
        )
        .order_by("state_since", "name")
        .values_list(
            "fleet_id", "name", "state", "state_since", "checked_at", "passed", "faulted_at"
        )
    )
    spares: defaultdict[int, list[schemas.Spare]] = defaultdict(list)
    for fleet_id, name, state, since, checked_at, passed, faulted_at in rows:
        # A pass from before its last fault says nothing of the node as it is now.
        oldest = max(oldest_check, faulted_at or oldest_check)
        spares[fleet_id].append(
            {
                "node": name,
                "status": _status(state, passed, checked_at, oldest),
                "reserved_at": units.iso(since.timestamp()),
                "checked_at": units.iso(checked_at.timestamp()) if checked_at else None,
                "rotation_due": since <= due_if_before,
            }
        )
    return spares


def _pool(spares: list[schemas.Spare], idle_needed: int | None) -> schemas.Pool:
    ready = [spare["node"] for spare in spares if spare["status"] == "ready"]
    return {
        "ready": len(ready),
        "short": max(0, (idle_needed or 0) - len(ready)),
        "next_to_rotate": ready[0] if ready else None,
        "check_valid_hours": config().spare_check_hours,
        "rotation_days": config().spare_rotation_days,
        "spares": spares,
    }


def _status(state: str, passed: bool | None, checked_at: datetime | None, oldest: datetime) -> str:
    if state != Node.State.SPARE:
        return "held"
    if checked_at is None:
        return "unchecked"
    if not passed:
        return "failed"
    return "ready" if checked_at >= oldest else "stale"


def keeps_spares(fleet: Fleet, pool: schemas.Pool) -> bool:
    """A fleet that has never reserved a spare is not nagged about an empty pool."""
    return bool(pool["spares"]) or fleet.swaps.exists()


def notify_if_short(fleet: Fleet, idle_needed: int | None) -> None:
    """At most once a day."""
    pool = spare_pool(fleet, idle_needed)
    if not pool["short"] or fleet.demo or not keeps_spares(fleet, pool):
        return
    unfit = [f"{s['node']} ({s['status']})" for s in pool["spares"] if s["status"] != "ready"]
    notify(
        "spares_short",
        f"{fleet.pk}:{timezone.now():%Y-%m-%d}",
        title=f"{fleet.name} has {pool['ready']} of the {idle_needed} ready spares that it needs",
        text=f"Not ready: {', '.join(unfit[:20])}." if unfit else "Reserve more nodes.",
        path=f"/fleets/{quote(fleet.name)}/spares/",
        data={"fleet": fleet.name},
    )
