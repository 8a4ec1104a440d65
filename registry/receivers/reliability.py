"""Keeps the snapshots aware of every write that they depend on."""

from typing import Any

from django.db.models.signals import post_save
from django.dispatch import receiver

from kb.models.fleet import Fleet, FleetSize, Node, NodeCheck
from kb.models.incident import Incident
from kb.models.run import Run
from kb.signals import history_changed, incident_changed
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint
from registry.reliability.changes import note_bulk_change, note_change, request_refresh
from registry.signals import attempt_changed, checkpoint_status_changed, safety_changed


@receiver(incident_changed)
def _incident(incident: Incident, **_: Any) -> None:
    run = incident.run
    fleet_id = incident.fleet_id
    note_change(fleet_id, run.pk if run else None, outages=True)
    request_refresh(fleet_id)
    if run and run.fleet_id != fleet_id:
        _run_changed(run)


@receiver(history_changed)
def _history(fleet: Fleet, **_: Any) -> None:
    if fleet.pk is not None:
        note_bulk_change(fleet.pk)
        request_refresh(fleet.pk)


@receiver(attempt_changed)
def _attempt(attempt: Attempt, **_: Any) -> None:
    _run_changed(attempt.run)


@receiver(safety_changed)
def _run_changed(run: Run, **_: Any) -> None:
    note_change(run.fleet_id, run.pk, outages=False)
    request_refresh(run.fleet_id)


@receiver(checkpoint_status_changed)
def _checkpoint(checkpoint: Checkpoint, **_: Any) -> None:
    # Too frequent to refresh for each: the schedule sees the change within a minute.
    run = checkpoint.run
    note_change(run.fleet_id, run.pk, outages=False)


@receiver(post_save, sender=Fleet)
def _settings(instance: Fleet, raw: bool, **_: Any) -> None:
    if not raw:
        request_refresh(instance.pk)


@receiver(post_save, sender=FleetSize)
def _size(instance: FleetSize, raw: bool, **_: Any) -> None:
    if not raw:
        request_refresh(instance.fleet_id)


@receiver(post_save, sender=NodeCheck)
def _check(instance: NodeCheck, raw: bool, **_: Any) -> None:
    # A refresh is also when a short pool is noticed.
    if not raw and instance.node.assigned_state == Node.State.SPARE:
        request_refresh(instance.node.fleet_id)
