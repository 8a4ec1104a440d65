"""Activates a restored or copied installation, without running any work that it had queued."""

from dataclasses import dataclass, field

from django.db import transaction
from django.db.models import Max

from kb.models.fleet import NodeEvent
from kb.models.notification import Delivery
from registry.drills.finishing import cancel_drill
from registry.models.drill import UNFINISHED, Drill
from registry.models.game_day import GameDay, Scenario
from registry.retention.calling_off import call_off_deletions
from registry.runs.deleting import call_off_run_deletions
from trainkeep import hostlist
from trainkeep_site.accounts import audit
from trainkeep_site.core import installation
from trainkeep_site.core.installation import INACTIVE
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.models.installation import Installation


@dataclass(frozen=True)
class Activation:
    was_inactive: bool
    # Their last command was never run, so the scheduler may disagree with their state here.
    nodes_to_check: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.was_inactive:
            return "This installation was active already."
        text = (
            "This installation is active. Notifications, commands and drills that were waiting "
            "are dropped, and every grace period starts again."
        )
        if self.nodes_to_check:
            nodes = hostlist.compress(self.nodes_to_check)
            text += f" Node commands were not run for {nodes}: check their state in the scheduler."
        return text


@transaction.atomic
def activate(*, actor: str) -> Activation:
    """Repeating the call changes nothing."""
    lock_history()
    reason = installation.why_inactive()
    if reason is None:
        return Activation(was_inactive=False)
    _drop_waiting_work(actor)
    Installation.objects.update(
        restored_at=None, database_location=installation.database_location()
    )
    audit.record(actor, "activate", reason=reason)
    return Activation(was_inactive=True, nodes_to_check=_nodes_with_a_dropped_command())


def _drop_waiting_work(actor: str) -> None:
    """Drop queued work: the original installation has probably done it since, or cancelled it."""
    Delivery.objects.filter(state=Delivery.State.PENDING).update(
        state=Delivery.State.FAILED, error=INACTIVE
    )
    NodeEvent.objects.filter(command_succeeded=None).exclude(command="").update(
        command_succeeded=False, command_output=INACTIVE
    )
    Scenario.objects.filter(status=GameDay.Status.RUNNING, injected_at=None).update(
        status=GameDay.Status.PLANNED, command_output=INACTIVE
    )
    for drill in Drill.objects.filter(status__in=UNFINISHED).exclude(kind=Drill.Kind.LOAD):
        cancel_drill(drill, actor=actor)
    call_off_deletions()
    call_off_run_deletions(actor=actor)


def _nodes_with_a_dropped_command() -> list[str]:
    last = NodeEvent.objects.exclude(command="").values("node").annotate(last=Max("id"))
    dropped = NodeEvent.objects.filter(id__in=last.values("last"), command_output=INACTIVE)
    return sorted(dropped.values_list("node__name", flat=True))
