"""Scores a scenario from the records alone: the incident, and the attempt that followed."""

from datetime import datetime

from kb.models.incident import Incident
from registry.game_days.claims import MUST_NAME, caused_by, restart_after
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint, DrillState, Status
from registry.models.game_day import Scenario
from trainkeep.reliability import spoken_duration

Kind = Scenario.Kind
# A job can ride out a cut link or a slow node, but not these.
_MUST_RESTART = (Kind.KILL_NODE, Kind.INJECT_SDC)


def judge(scenario: Scenario, injected_at: datetime) -> None:
    """Fill in the scenario's measurements and its `problems`."""
    scenario.problems = []
    restart = restart_after(scenario, injected_at)
    scenario.incident = incident = _incident(scenario)
    if incident is None:
        scenario.problems.append("No incident was filed: the fault went unnoticed.")
    else:
        _time(scenario, incident, injected_at, restart)
        _check_diagnosis(scenario, incident)
    if restart is None:
        scenario.rollback_correct = False if scenario.kind in _MUST_RESTART else None
        scenario.rollback_detail = "The job was not restarted."
    else:
        scenario.rollback_correct, scenario.rollback_detail = _rollback(
            scenario, injected_at, restart
        )
        if scenario.kind in MUST_NAME and restart.nodes.filter(name=scenario.node).exists():
            scenario.problems.append(f"The job went back onto {scenario.node}.")
    if scenario.rollback_correct is False:
        scenario.problems.append(scenario.rollback_detail)


def _incident(scenario: Scenario) -> Incident | None:
    caused = caused_by(scenario)
    if cause := MUST_NAME.get(scenario.kind):
        of_cause = caused.filter(cause=cause)
        return (
            of_cause.filter(nodes__name=scenario.node).first() or of_cause.first() or caused.first()
        )
    return caused.exclude(source=Incident.Source.TELEMETRY).first() or caused.first()


def _time(
    scenario: Scenario, incident: Incident, injected_at: datetime, restart: Attempt | None
) -> None:
    detected_at = incident.detected_at or incident.created_at
    back_at = (restart.training_at or restart.started_at) if restart else incident.recovered_at
    scenario.detection_seconds = max(0.0, (detected_at - injected_at).total_seconds())
    scenario.detection_budget_seconds = incident.budgets["detect"]
    scenario.recovery_budget_seconds = incident.budgets["recover"]
    if back_at is None:
        scenario.problems.append("The job has not recovered.")
    else:
        scenario.recovery_seconds = max(0.0, (back_at - detected_at).total_seconds())
    for phase, took, budget in (
        ("Detection", scenario.detection_seconds, incident.budgets["detect"]),
        ("Recovery", scenario.recovery_seconds, incident.budgets["recover"]),
    ):
        if took is not None and took > budget:
            scenario.problems.append(
                f"{phase} took {spoken_duration(took)}; its budget is {spoken_duration(budget)}."
            )


def _check_diagnosis(scenario: Scenario, incident: Incident) -> None:
    cause = MUST_NAME.get(scenario.kind)
    if cause and incident.cause != cause:
        scenario.problems.append(f"The cause was given as {incident.cause}, not {cause}.")
    elif cause and not incident.nodes.filter(name=scenario.node).exists():
        scenario.problems.append(f"The incident does not name {scenario.node}.")


def _rollback(scenario: Scenario, injected_at: datetime, restart: Attempt) -> tuple[bool, str]:
    """Check that the job resumed from the newest checkpoint that the fault left sound."""
    corrupting, parent = scenario.kind == Kind.INJECT_SDC, restart.parent
    before = scenario.game_day.run.attempts.filter(started_at__lte=injected_at)
    broken = before.order_by("-started_at").first()
    # Only what was sound before the fault can be demanded: later ones may have been unverified.
    sound = Checkpoint.objects.filter(Checkpoint.SAFE, attempt=broken, saved_at__lte=injected_at)
    best = sound.order_by(*Checkpoint.NEWEST_FIRST).first()
    if parent is None:
        if best or (broken and broken.parent):
            return False, "It started again from nothing, though it had a checkpoint."
        return True, "It had no checkpoint, and started again from nothing."
    if corrupting and parent.saved_at > injected_at:
        return False, f"It resumed from {parent}, which was saved after the corruption."
    if parent.tainted or parent.status == Status.CORRUPT or parent.drill == DrillState.FAILED:
        return False, f"It resumed from {parent}, which is not safe."
    if best and best.saved_at > parent.saved_at:
        return False, f"It resumed from {parent}, though {best} was safe."
    return True, f"It resumed from {parent}, the newest safe checkpoint."
