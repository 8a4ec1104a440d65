"""The operator's own commands, such as `scontrol`, that run when a node changes state."""

from django.db.models import prefetch_related_objects

from kb.models.fleet import Fleet, Node, NodeEvent
from trainkeep_site.core import jobs
from trainkeep_site.core.config import config
from trainkeep_site.core.operator_commands import run_configured


def record_events(events: list[NodeEvent]) -> None:
    """Store changes of state, and queue the commands that are configured for them."""
    configured = config().node_commands if events else {}
    if configured:
        demo_fleets = set(Fleet.objects.filter(demo=True).values_list("id", flat=True))
        prefetch_related_objects(events, "node")
        for event in events:
            name = _command_for(event)
            if name in configured and event.node.fleet_id not in demo_fleets and not _staged(event):
                event.command = name
    NodeEvent.objects.bulk_create(events)
    for event in events:
        if event.command:
            # One key for each node, so that its commands run one at a time and in order.
            jobs.enqueue("node_command", key=str(event.node_id), priority=10)


def run_command(event: NodeEvent) -> tuple[bool, str]:
    """Run an event's command. Returns whether it succeeded, and its output."""
    values = {
        "node": event.node.name,
        "state": event.state,
        "reason": event.reason or "trainkeep",
        "actor": event.actor,
    }
    return run_configured("node_commands", event.command, values)


def _command_for(event: NodeEvent) -> str:
    previous, state = event.previous_state, event.state
    if state in Node.DRAINED_STATES:
        return "" if previous in Node.DRAINED_STATES else "quarantine"
    if state == Node.State.SUSPECT:
        return "suspect"
    if state == Node.State.SPARE:
        return "reserve"
    # If no trainkeep command took a suspect node out, a release command could only undo what the
    # scheduler's health check or an admin did.
    return "release" if previous != Node.State.SUSPECT or _taken_out(event.node) else ""


def _taken_out(node: Node) -> bool:
    commands = node.events.exclude(command="").order_by("-id").values_list("command", flat=True)
    return commands.first() not in (None, "release")


def _staged(event: NodeEvent) -> bool:
    """Whether the fault was in the demo or in a job started to be broken, on made-up nodes."""
    incident = event.incident
    return incident is not None and (incident.demo or bool(incident.run and incident.run.game_day))
