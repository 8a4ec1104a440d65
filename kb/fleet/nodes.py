"""What operators and tests do to nodes: assign a state, record a check, keep jobs off them."""

from collections import defaultdict
from datetime import datetime, timedelta
from typing import Any

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from kb.fleet import clearing, node_state, repairs
from kb.fleet.inventory import ensure_own_nodes
from kb.models.fleet import Fleet, Node, NodeCheck
from kb.models.incident import Incident
from kb.signals import incident_changed, node_passed_check
from trainkeep import hostlist
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.text import clean_text

MOST_RESERVED_AT_ONCE = 500
# How far ahead of the server's clock a person's watch may be.
_FAST_CLOCK = timedelta(minutes=2)


@transaction.atomic
def set_state(node: Node, state: str, *, actor: str, reason: str = "") -> Node:
    """Assign a state. Putting a node in service clears it in every incident that holds it."""
    if state not in Node.State.values:
        raise ValidationError({"state": f"The states are: {', '.join(Node.State.values)}."})
    reason = clean_text(reason, "reason")
    lock_history()
    node.refresh_from_db()
    if state == Node.State.SPARE:
        _require_fit([node])
    is_fit = state not in Node.UNFIT_STATES
    cleared_in = clearing.by_hand(node, actor=actor, reason=reason) if is_fit else []
    Node.objects.filter(id=node.id).update(assigned_state=state)
    node_state.settle_states([node.id], actor=actor, reason=reason)
    for incident in cleared_in:
        clearing.close_if_over(incident, actor=actor)
    if state == Node.State.IN_REPAIR:
        repairs.outage_for_repair(node, actor=actor, reason=reason)
    elif state == Node.State.RETIRED:
        _end_downtime(node)
    node.refresh_from_db()
    return node


@transaction.atomic
def reserve(fleet: Fleet, names: list[str], *, actor: str) -> None:
    """Make spares of all of these nodes, or of none."""
    if len(names) > MOST_RESERVED_AT_ONCE:
        raise ValidationError({"nodes": f"Reserve at most {MOST_RESERVED_AT_ONCE} at once."})
    lock_history()
    found = ensure_own_nodes(names, fleet)
    _require_fit(found)
    for node in found:
        set_state(node, Node.State.SPARE, actor=actor, reason="Reserved.")


def _require_fit(found: list[Node]) -> None:
    unfit = defaultdict(list)
    for node in found:
        if node.state in Node.UNFIT_STATES:
            unfit[node.get_state_display().lower()].append(node.name)
    if unfit:
        said = "; ".join(f"{hostlist.compress(names)}: {state}" for state, names in unfit.items())
        raise Conflict(
            f"A node that is out of service cannot be a spare ({said}). "
            "Put it back in service before reserving it."
        )


def _end_downtime(node: Node) -> None:
    """A retired node waits for no repair. It is not cleared either, so its taint stays."""
    down = node.incident_links.filter(cleared_at=None, down_until=None, holds=True)
    for link in down.select_related("incident"):
        link.down_until = max(timezone.now(), link.incident.occurred_at)
        link.save(update_fields=["down_until"])
        incident_changed.send(Incident, incident=link.incident, created=False)


@transaction.atomic
def record_check(
    node: Node,
    *,
    kind: str,
    passed: bool | None,
    summary: str = "",
    details: dict[str, Any] | None = None,
    checked_at: datetime | None = None,
    actor: str = "",
) -> NodeCheck:
    """Record a test of a node. A pass clears it of earlier faults in its hardware."""
    if kind not in NodeCheck.Kind.values:
        raise ValidationError({"kind": f"The kinds are: {', '.join(NodeCheck.Kind.values)}."})
    now = timezone.now()
    if checked_at and checked_at > now + _FAST_CLOCK:
        raise ValidationError({"checked_at": "This lies in the future. Check its date and zone."})
    lock_history()
    check = node.checks.create(
        kind=kind,
        passed=passed,
        summary=summary,
        details=details or {},
        checked_at=min(checked_at or now, now),
        actor=actor,
    )
    if passed:
        follow_pass(check)
    return check


def follow_pass(check: NodeCheck) -> None:
    """Let the node's state and the taint follow a stored pass. Needs the history lock."""
    clearing.after_pass(check)
    node_passed_check.send(NodeCheck, check=check)


def excluded_nodes(fleet: Fleet | None = None) -> list[str]:
    """The names of the nodes that no job should be placed on."""
    nodes = Node.objects.filter(state__in=Node.UNFIT_STATES)
    if fleet is not None:
        nodes = nodes.filter(fleet=fleet)
    return sorted(nodes.values_list("name", flat=True))
