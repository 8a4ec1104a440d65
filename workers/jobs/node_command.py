"""Runs the operator's commands for one node's changes of state, oldest first."""

from kb.fleet.node_commands import run_command
from kb.models.fleet import NodeEvent
from kb.notifications import notify
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    waiting = NodeEvent.objects.filter(node_id=int(lease.job.key), command_succeeded=None)
    for event in waiting.exclude(command="").select_related("node").order_by("id"):
        event.command_succeeded, event.command_output = run_command(event)
        with lease.held():
            event.save(update_fields=["command_succeeded", "command_output"])
            if not event.command_succeeded:
                notify(
                    "node_command_failed",
                    str(event.id),
                    title=f"The {event.command} command failed for {event.node.name}",
                    text=event.command_output,
                    path=f"/nodes/{event.node.name}/",
                    data={"fleet": event.node.fleet.name, "node": event.node.name},
                )
