"""Causes a game day's fault with the operator's command."""

from django.utils import timezone

from registry.game_days.claims import settle
from registry.models.game_day import GameDay, Scenario
from trainkeep_site.core.jobs import Lease
from trainkeep_site.core.operator_commands import run_configured


def run(lease: Lease) -> None:
    row = Scenario.objects.filter(pk=int(lease.job.key), status=GameDay.Status.RUNNING)
    # Stamped first, so that a worker which dies here is not followed by a second injection.
    with lease.held():
        if not row.filter(injected_at=None).update(injected_at=timezone.now()):
            return
        scenario = row.select_related("game_day__run").get()
    values = {"node": scenario.node, "run": scenario.game_day.run.name}
    succeeded, output = run_configured("game_day", scenario.kind, values)
    with lease.commit():
        Scenario.objects.filter(pk=scenario.pk).update(command_output=output)
        if not succeeded:
            row.update(status=GameDay.Status.PLANNED, injected_at=None)
            scenario.refresh_from_db()
            settle(scenario)
