from typing import Any

from django.dispatch import receiver

from kb.models.fleet import Fleet, NodeCheck
from kb.models.incident import Incident
from kb.signals import history_changed, incident_changed, node_passed_check
from registry import taint


@receiver(incident_changed)
def derive_taint(incident: Incident, **_: Any) -> None:
    taint.derive(incident)


@receiver(history_changed)
def derive_imported_taint(fleet: Fleet, **_: Any) -> None:
    taint.derive_all(taint.standing_incidents().filter(fleet=fleet, taint_scope=None))


@receiver(node_passed_check)
def move_window_to_check(check: NodeCheck, **_: Any) -> None:
    taint.follow_passed_check(check)
