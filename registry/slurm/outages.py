"""Ties a node's outage to the job that it stopped, where Slurm booked that as the job's failure."""

from datetime import timedelta

from kb.fleet.outages import Outage
from kb.incidents.reports import JOIN_WINDOW
from kb.models.incident import Incident
from registry.attempts import failures
from registry.models.attempt import Attempt
from registry.slurm.jobs import SLACK
from trainkeep.causes import SYMPTOMS

# A health check in the epilog drains a node just after the job has left it.
_EPILOG = timedelta(minutes=2)


def blame_for_stop(outage: Outage) -> Incident | None:
    """Name the node in the incident of the last attempt on it, if that has no cause of its own."""
    start = outage.started_at
    on_node = Attempt.objects.filter(nodes__name=outage.node, started_at__lte=start)
    attempt = on_node.select_related("run").order_by("-started_at").first()
    if attempt is None or attempt.reason not in Attempt.FAILURES or attempt.is_imported:
        return None
    assert attempt.ended_at
    earliest = start - (JOIN_WINDOW if outage.unresponsive else _EPILOG)
    latest = start + (JOIN_WINDOW if outage.unresponsive else SLACK)
    known = failures.stops_of(attempt)
    is_open_question = all(
        (each.cause in SYMPTOMS or each.cause == "host") and not each.nodes.exists()
        for each in known
    )
    if not (known and is_open_question and earliest <= attempt.ended_at <= latest):
        return None
    return failures.file_stop(
        attempt,
        key=f"slurm:{attempt.id}:{outage.node}",
        title=f"{attempt.run.name} lost {outage.node}: {outage.reason[:200] or 'down'}",
        cause=outage.cause,
        nodes=[outage.node],
    )
