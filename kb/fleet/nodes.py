"""What operators and tests do to nodes: assign a state, record a check, keep jobs off them."""

from datetime import datetime
from typing import Any

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from kb.fleet import node_state
from kb.incidents import clear_nodes
from kb.models.fleet import Fleet, Node, NodeCheck
from kb.models.incident import Incident
from kb.signals import node_passed_check
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.text import clean_text


@transaction.atomic
def set_state(node: Node, state: str, *, actor: str, reason: str = "") -> Node:
    """Assign a state. Putting a node in service clears it in every incident that holds it."""
    if state not in Node.State.values:
        raise ValidationError({"state": f"The states are: {', '.join(Node.State.values)}."})
    reason = clean_text(reason, "reason")
    lock_history()
    holding = node_state.holding_links().filter(node=node)
    if state == Node.State.SPARE and (link := holding.select_related("incident").first()):
        raise Conflict(
            f"{node.name} is held by the incident “{link.incident.title}”. "
            "Put it back in service before reserving it."
        )
    if state not in Node.UNFIT_STATES:
        # An outage that outlasted its incident, because the node was kept out, ends here too.
        outlasting = node.incident_links.filter(
            cleared_at=None, holds=True, incident__status=Incident.Status.RESOLVED
        )
        for incident in Incident.objects.filter(
            Q(id__in=holding.values("incident")) | Q(id__in=outlasting.values("incident"))
        ).order_by("id"):
            clear_nodes(incident, [node.name], actor=actor, reason=reason, settle=False)
    Node.objects.filter(id=node.id).update(assigned_state=state)
    node_state.settle_states([node.id], actor=actor, reason=reason)
    node.refresh_from_db()
    return node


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
    """Record a test of a node. A pass does not put it back in service: a person decides that."""
    if kind not in NodeCheck.Kind.values:
        raise ValidationError({"kind": f"The kinds are: {', '.join(NodeCheck.Kind.values)}."})
    lock_history()
    check = node.checks.create(
        kind=kind,
        passed=passed,
        summary=summary,
        details=details or {},
        checked_at=checked_at or timezone.now(),
        actor=actor,
    )
    if passed:
        node_passed_check.send(NodeCheck, check=check)
    return check


def excluded_nodes(fleet: Fleet | None = None) -> list[str]:
    """The names of the nodes that no job should be placed on."""
    nodes = Node.objects.filter(state__in=Node.UNFIT_STATES)
    if fleet is not None:
        nodes = nodes.filter(fleet=fleet)
    return sorted(nodes.values_list("name", flat=True))
