"""Finds the incidents that a scenario caused and marks them, to keep them out of MTBF and ETTR."""

from datetime import timedelta

from django.db.models import Q, QuerySet
from django.db.models.functions import Coalesce
from django.utils import timezone

from kb.incidents import add_note
from kb.models.incident import Incident, IncidentNode
from registry.models.game_day import GameDay, Scenario
from registry.reliability.changes import note_bulk_change
from registry.reliability.outages import is_standing
from trainkeep_site.core.names import SYSTEM_ACTOR

# A scenario that nobody scores must not hide real faults for ever.
LONGEST = timedelta(hours=6)


def caused_by(scenario: Scenario) -> QuerySet[Incident]:
    """What was noticed on its run or its node while it was under way, earliest first."""
    if scenario.injected_at is None:
        return Incident.objects.none()
    on_node = IncidentNode.objects.filter(node__name=scenario.node).values("incident")
    until = min(scenario.injected_at + LONGEST, scenario.scored_at or timezone.now() + LONGEST)
    return (
        Incident.objects.annotate(noticed_at=Coalesce("detected_at", "created_at"))
        .filter(
            Q(run=scenario.game_day.run) | Q(id__in=on_node),
            is_standing(),
            noticed_at__range=(scenario.injected_at, until),
        )
        .order_by("noticed_at")
    )


def claim(scenario: Scenario) -> set[object]:
    """Mark what it caused, and return the ids that were not marked before."""
    new = list(caused_by(scenario).filter(game_day=False))
    for incident in new:
        Incident.objects.filter(id=incident.id).update(game_day=True)
        text = (
            f"Part of the game day “{scenario.game_day}” ({scenario}), so left out of the metrics."
        )
        add_note(incident, text, actor=SYSTEM_ACTOR)
        note_bulk_change(incident.fleet_id)
    return {incident.id for incident in new}


def claim_if_caused(incident: Incident) -> None:
    if incident.game_day:
        return
    under_way = Scenario.objects.filter(status=GameDay.Status.RUNNING, injected_at__isnull=False)
    for scenario in under_way.select_related("game_day__run"):
        # The caller may save this instance again.
        incident.game_day |= incident.id in claim(scenario)
