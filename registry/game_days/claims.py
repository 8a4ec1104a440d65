"""Which incidents a game day caused. Those, and no others, stay out of MTBF and ETTR."""

import uuid
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Min, Q, QuerySet
from django.db.models.functions import Coalesce

from kb.incidents import add_note
from kb.incidents.storing import apply_changes, lock_surviving
from kb.models.fleet import Fleet
from kb.models.incident import Incident, IncidentNode, TimelineEntry
from registry.models.attempt import Attempt
from registry.models.game_day import Claim, GameDay, Scenario
from registry.reliability.changes import note_bulk_change
from registry.reliability.outages import is_standing
from trainkeep.causes import HARDWARE_CAUSES, SYMPTOMS
from trainkeep_site.core.names import SYSTEM_ACTOR

Kind = Scenario.Kind
# A scenario that nobody scores must not hide real faults for ever.
LONGEST = timedelta(hours=6)
# These faults leave the job running, so noticing them means saying what and where they are.
MUST_NAME: dict[str, str] = {Kind.SLOW_NODE: "fail_slow", Kind.INJECT_SDC: "sdc"}
# What each fault can look like to somebody who has not found its node.
_LOOKS_LIKE: dict[str, frozenset[str]] = {
    Kind.KILL_NODE: (HARDWARE_CAUSES - {"sdc"}) | SYMPTOMS | {"software", "host_oom", "preemption"},
    Kind.CUT_LINK: (HARDWARE_CAUSES - {"sdc"}) | SYMPTOMS | {"software"},
    Kind.SLOW_NODE: SYMPTOMS | {"fail_slow", "dataloader"},
    Kind.INJECT_SDC: SYMPTOMS | {"sdc", "numerics", "software"},
}
# A watcher dates a fault from the last sign of health, which may be before the injection.
_BACKDATED = timedelta(minutes=15)
# By then even a job that only waits for its collectives to time out has noticed.
_LONGEST_TIMEOUT = timedelta(minutes=35)
_TYPED = (Incident.Source.MANUAL, Incident.Source.API, Incident.Source.IMPORT)


@transaction.atomic
def mark(incident: Incident, *, game_day: bool, actor: str) -> Incident:
    """A person says that an incident was part of a game day, or was real. No rule overturns it."""
    incident = lock_surviving(incident)
    apply_changes(incident, {"game_day": game_day}, actor=actor)
    return incident


def caused_by(scenario: Scenario) -> QuerySet[Incident]:
    """Earliest first."""
    caused = Incident.objects.filter(is_standing(), claim__scenario=scenario)
    return caused.order_by(Coalesce("detected_at", "created_at"))


def incidents_around(game_day: GameDay) -> QuerySet[Incident]:
    """Its own incidents, and those that a person might take for its own."""
    found = Incident.objects.none()
    for scenario in game_day.scenarios.all():
        found |= _near(scenario)
    return found.order_by("occurred_at")


def _near(scenario: Scenario) -> QuerySet[Incident]:
    """What happened on its run or its node at about its time, whatever the cause."""
    if scenario.injected_at is None:
        return Incident.objects.none()
    on_node = IncidentNode.objects.filter(node__name=scenario.node).values("incident")
    return Incident.objects.filter(
        Q(run=scenario.game_day.run) | Q(id__in=on_node),
        is_standing(),
        occurred_at__range=(scenario.injected_at - _BACKDATED, scenario.injected_at + LONGEST),
    )


def restart_after(scenario: Scenario, injected_at: datetime) -> Attempt | None:
    """The first later attempt that did not itself die before training."""
    later = scenario.game_day.run.attempts.filter(implicit=False, started_at__gt=injected_at)
    survived = later.exclude(reason__in=Attempt.FAILURES, training_at=None, parent=None)
    return survived.order_by("started_at").first()


def settle(scenario: Scenario) -> None:
    """Make its incidents those that the records now show it to have caused."""
    own = {incident.id: incident for incident in _own(scenario)}
    claims = list(scenario.claims.select_related("incident"))
    for claim in claims:
        incident = claim.incident
        if incident.id not in own and incident.status in Incident.STANDING:
            claim.delete()
            if claim.marked and not _said_by_a_person([incident]):
                text = f"No longer part of the game day “{scenario.game_day}”, so it counts."
                _set_mark(incident, False, text)
    for key in own.keys() - {claim.incident_id for claim in claims}:
        Claim.objects.create(incident_id=key, scenario=scenario, marked=not own[key].game_day)
        part_of = f"Part of the game day “{scenario.game_day}” ({scenario})"
        _set_mark(own[key], True, f"{part_of}, so left out of the metrics.")


def claim_if_caused(incident: Incident) -> None:
    """It may be written up, or corrected, long after the game day."""
    at = incident.occurred_at
    around = Q(injected_at__range=(at - LONGEST, at + _BACKDATED))
    holding = Q(pk__in=Claim.objects.filter(incident=incident).values("scenario"))
    if _settle_all(Scenario.objects.filter(around | holding)):
        # The caller may save this instance again.
        incident.refresh_from_db(fields=["game_day"])


def follow_history(fleet: Fleet) -> None:
    _settle_all(Scenario.objects.filter(game_day__fleet=fleet, injected_at__isnull=False))


def release_run(game_day: GameDay) -> None:
    """A throwaway run that was never broken is an ordinary one, should its name be used."""
    run = game_day.run
    scenarios = Scenario.objects.filter(game_day__run=run)
    wanted = run.game_days.exclude(status=GameDay.Status.CANCELLED)
    if not run.game_day or wanted.exists() or scenarios.exclude(injected_at=None).exists():
        return
    run.game_day = False
    run.save(update_fields=["game_day"])
    marked = list(run.incidents.filter(game_day=True))
    said = _said_by_a_person(marked)
    for incident in marked:
        if incident.id not in said:
            _set_mark(incident, False, f"The game day “{game_day}” was cancelled, so it counts.")
    note_bulk_change(run.fleet_id)


def _settle_all(scenarios: QuerySet[Scenario]) -> bool:
    # Earliest first, so that each lets go of what a later one caused before that one looks.
    found = list(scenarios.select_related("game_day__run").order_by("injected_at"))
    for scenario in found:
        settle(scenario)
    return bool(found)


def _set_mark(incident: Incident, game_day: bool, text: str) -> None:
    if incident.game_day != game_day:
        Incident.objects.filter(id=incident.id).update(game_day=game_day)
        add_note(incident, text, actor=SYSTEM_ACTOR)
        note_bulk_change(incident.fleet_id)


def _said_by_a_person(incidents: list[Incident]) -> set[uuid.UUID]:
    edits = TimelineEntry.objects.filter(incident__in=incidents, changes__has_key="game_day")
    return set(edits.values_list("incident", flat=True))


def _own(scenario: Scenario) -> list[Incident]:
    began = scenario.injected_at
    if began is None or scenario.status == GameDay.Status.CANCELLED:
        return []
    free = _near(scenario).filter(Q(claim=None) | Q(claim__scenario=scenario))
    found = list(free.prefetch_related("nodes"))
    said, restart = _said_by_a_person(found), restart_after(scenario, began)
    back_at = (restart.training_at or restart.started_at) if restart else None
    later = Scenario.objects.filter(game_day__run=scenario.game_day.run, injected_at__gt=began)
    next_at = later.aggregate(at=Min("injected_at"))["at"]
    ended = min(filter(None, [began + LONGEST, scenario.scored_at, next_at]))

    def is_own(incident: Incident) -> bool:
        if incident.id in said:
            return incident.game_day
        noticed = _noticed_at(incident)
        if next_at and noticed and noticed >= next_at > incident.occurred_at > next_at - _BACKDATED:
            return False  # The next scenario's, dated from the last sign of health.
        return _is_in_time(incident, began, ended) and _fits(scenario, incident, began, back_at)

    return list(filter(is_own, found))


def _is_in_time(incident: Incident, began: datetime, ended: datetime) -> bool:
    occurred = incident.occurred_at
    earliest = began - max(_precision(began), _precision(occurred))
    if earliest < occurred <= ended or occurred == began:
        return True
    if occurred > ended:
        return False
    noticed = _noticed_at(incident)
    return noticed is not None and began <= noticed <= ended


def _noticed_at(incident: Incident) -> datetime | None:
    """A watcher files an incident as it notices it. A person may do so at any time."""
    return incident.detected_at or (None if incident.source in _TYPED else incident.created_at)


def _precision(moment: datetime) -> timedelta:
    """People write times to the minute, and logs to the second."""
    return timedelta(seconds=0 if moment.microsecond else 1 if moment.second else 60)


def _fits(
    scenario: Scenario, incident: Incident, began: datetime, back_at: datetime | None
) -> bool:
    """Real faults go on during a game day."""
    if scenario.game_day.run.game_day and incident.run_id == scenario.game_day.run_id:
        return True
    names = {node.name for node in incident.nodes.all()}
    is_named = incident.cause == MUST_NAME.get(scenario.kind)
    if back_at and incident.occurred_at > back_at:
        return is_named and scenario.node in names
    if is_named or scenario.node in names:
        return True
    # A job that loses a peer often blames another node for its symptoms.
    likely = SYMPTOMS if names else _LOOKS_LIKE[scenario.kind]
    return incident.cause in likely and incident.occurred_at - began <= _LONGEST_TIMEOUT
