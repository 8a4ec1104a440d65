"""What the registry does when the knowledge base, which lies below it, reports a change."""

from typing import Any

from django.db.models.signals import post_save

from kb import signals
from kb.incidents.nearby import attempts_wanted
from kb.models.fleet import Fleet, FleetSize, Node, NodeCheck
from kb.models.incident import Incident
from registry import taint
from registry.attempts import failures
from registry.game_days.claims import claim_if_caused
from registry.reliability import changes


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
    taint.derive(incident)
    changes.note_incident(incident)


def _history_changed(fleet: Fleet, **_: Any) -> None:
    if fleet.pk is not None:
        taint.derive_all(taint.standing_incidents().filter(fleet=fleet, taint_scope=None))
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
