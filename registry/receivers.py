"""What the registry does when the knowledge base, which lies below it, reports a change."""

from typing import Any

from django.db.models.signals import post_save

from kb import signals
from kb.incidents.nearby import attempts_wanted
from kb.models.fleet import Fleet, FleetSize, Node, NodeCheck
from kb.models.incident import Incident
from registry import taint
from registry.attempts import failures, reuse
from registry.game_days.claims import claim_if_caused, follow_history
from registry.reliability import changes
from registry.telemetry import divergences


def connect() -> None:
    signals.incident_changed.connect(_incident_changed)
    signals.history_changed.connect(_history_changed)
    signals.node_passed_check.connect(_node_passed_check)
    attempts_wanted.connect(failures.find_attempts)
    post_save.connect(_fleet_saved, Fleet)
    post_save.connect(_size_saved, FleetSize)
    post_save.connect(_check_saved, NodeCheck)


def _incident_changed(incident: Incident, created: bool, **_: Any) -> None:
    # First, since the steps after it may notify people, who must know that it is an exercise.
    claim_if_caused(incident)
    if created:
        failures.follow_new_incident(incident)
    reuse.follow_incident(incident)
    taint.derive(incident)
    divergences.follow_incident(incident)
    changes.note_incident(incident)


def _history_changed(sender: type, fleet: Fleet, **_: Any) -> None:
    if fleet.pk is None:
        return
    follow_history(fleet)
    # Sizes and spans bear on no taint, and an import derives its own in short steps.
    if sender in (Incident, Node):
        # Not narrowed in the query, or SQLite reads every incident of the fleet.
        underived = taint.standing_incidents().filter(taint_scope=None)
        taint.derive_all(one for one in underived if one.fleet_id == fleet.pk)
    changes.note_bulk_change(fleet.pk)


def _node_passed_check(check: NodeCheck, **_: Any) -> None:
    taint.follow_passed_check(check)


def _fleet_saved(instance: Fleet, **_: Any) -> None:
    changes.request_refresh(instance.pk)


def _size_saved(instance: FleetSize, **_: Any) -> None:
    changes.request_refresh(instance.fleet_id)


def _check_saved(instance: NodeCheck, **_: Any) -> None:
    # A refresh is also when a short pool of spares is noticed.
    if instance.node.assigned_state == Node.State.SPARE:
        changes.request_refresh(instance.node.fleet_id)
