"""Store what an importer has read. The caller holds the transaction."""

from collections.abc import Sequence
from datetime import datetime

from django.db.models import Max

from kb.fleet import fleets
from kb.importers.base import SAMPLE_ROWS, Outcome, SampleRow
from kb.incidents import PastIncident, store_history
from kb.models.fleet import Fleet
from kb.models.incident import Incident
from trainkeep import hostlist


def store_incidents(
    fleet: Fleet, records: Sequence[PastIncident], outcome: Outcome, actor: str
) -> None:
    stored = store_history(fleet, records, actor=actor)
    outcome.incidents.created += stored.created
    outcome.incidents.updated += stored.updated
    outcome.incidents.unchanged += stored.unchanged
    if fleet.name not in outcome.fleets:
        outcome.fleets.append(fleet.name)
    if fleet.history_ends_at and stored.created:
        # The metrics stop where a trace does, and would leave out what came later.
        latest = fleet.incidents.aggregate(at=Max("occurred_at"))["at"]
        extend_history(fleet, latest)


def extend_history(fleet: Fleet, until: datetime) -> None:
    fleet.history_ends_at = max(until, fleet.history_ends_at or until)
    fleet.save(update_fields=["history_ends_at"])


def record_size(fleet: Fleet, since: datetime, nodes: int, outcome: Outcome) -> None:
    """Record the fleet's size from a time on, and add a note if that corrects an earlier size."""
    known = fleet.sizes.filter(since=since).values_list("nodes", flat=True).first()
    if known not in (None, nodes):
        outcome.notes.append(f"The size of {fleet.name} changes from {known:,} to {nodes:,} nodes.")
    if known != nodes:
        fleets.set_size(fleet, nodes, since)


def without_known_end(incident: Incident, nodes: Sequence[str]) -> PastIncident:
    """A fault that is over, from a source that does not say when its nodes came back."""
    incident.status = Incident.Status.RESOLVED
    if nodes:
        incident.details = {**incident.details, "repair_unknown": True}
    return PastIncident(incident, dict.fromkeys(nodes, incident.occurred_at))


def add_sample(outcome: Outcome, line: int, record: PastIncident, run: str = "") -> None:
    if len(outcome.sample) < SAMPLE_ROWS:
        incident, nodes = record.incident, hostlist.compress(record.nodes)
        outcome.sample.append(
            SampleRow(line, incident.occurred_at, incident.title, incident.cause, run, nodes)
        )
