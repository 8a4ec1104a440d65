"""What the importers share in making records."""

from collections.abc import Sequence

from kb.importers.base import SAMPLE_ROWS, Outcome, SampleRow
from kb.incidents.history import REPAIR_UNKNOWN, PastIncident
from kb.models.incident import Incident
from trainkeep import hostlist


def without_known_end(incident: Incident, nodes: Sequence[str]) -> PastIncident:
    """A fault that is over, from a source that does not say when its nodes came back."""
    incident.status = Incident.Status.RESOLVED
    if nodes:
        incident.details = {**incident.details, REPAIR_UNKNOWN: True}
    return PastIncident(incident, dict.fromkeys(nodes, incident.occurred_at))


def add_sample(outcome: Outcome, line: int, record: PastIncident, run: str = "") -> None:
    if len(outcome.sample) < SAMPLE_ROWS:
        incident, nodes = record.incident, hostlist.compress(record.nodes)
        began, ended = incident.occurred_at, incident.recovered_at
        outcome.sample.append(
            SampleRow(line, began, incident.title, incident.cause, run, nodes, ended)
        )
