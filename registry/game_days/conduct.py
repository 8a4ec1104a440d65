"""A game day's course: planned, each scenario injected and then scored, finished."""

import uuid
from collections.abc import Sequence
from datetime import datetime

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from kb.fleet import inventory
from kb.models.fleet import Node
from kb.models.run import Run
from registry.game_days.claims import follow_history, release_run, settle
from registry.game_days.scoring import judge
from registry.models.game_day import GameDay, Scenario
from registry.reliability.changes import request_refresh
from trainkeep_site.core import jobs
from trainkeep_site.core.config import config
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.idempotency import create_once, request_digest
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.names import check_node_name

Status = GameDay.Status


def plan_game_day(
    run: str,
    *,
    actor: str,
    planned_for: datetime | None = None,
    scenarios: Sequence[str] = (),
    title: str = "",
    notes: str = "",
    fleet: str | None = None,
    throwaway: bool = False,
    id: uuid.UUID | None = None,
) -> tuple[GameDay, bool]:
    """Plan one against a run, by default with every scenario.

    A `throwaway` run is a new one, started only to be broken: all of it stays out of the metrics.
    """
    kinds = list(dict.fromkeys(scenarios or Scenario.Kind.values))
    if set(kinds) - set(Scenario.Kind.values):
        raise ValidationError({"scenarios": f"They are: {', '.join(Scenario.Kind.values)}."})
    digest = request_digest({"body": [run, planned_for, kinds, title, notes, fleet, throwaway]})

    def create() -> GameDay:
        lock_history()
        if throwaway and Run.objects.filter(name=run, game_day=False).exists():
            raise Conflict(f"{run} is a real run, and cannot become a throwaway one.")
        if not throwaway and not Run.objects.filter(name=run).exists():
            message = f"No run is named {run}. For a new one that is only to be broken, say so."
            raise ValidationError({"run": message})
        target = inventory.ensure_run(run, inventory.ensure_fleet(fleet) if fleet else None)
        if fleet and target.fleet.name != fleet:
            raise ValidationError({"fleet": f"The run {run} is in the fleet {target.fleet.name}."})
        if throwaway:
            Run.objects.filter(pk=target.pk).update(game_day=True)
        when = planned_for or timezone.now()
        game_day = target.game_days.create(
            id=id or uuid.uuid4(),
            request_digest=digest,
            fleet=target.fleet,
            title=title or f"Game day of {when:%Y-%m-%d}",
            notes=notes,
            planned_for=when,
            created_by=actor,
        )
        Scenario.objects.bulk_create(Scenario(game_day=game_day, kind=kind) for kind in kinds)
        request_refresh(target.fleet.pk)
        return game_day

    return create_once(GameDay, id, digest, create)


def configured_commands() -> list[str]:
    """The scenarios for which the operator has configured an injection."""
    return [kind for kind in Scenario.Kind.values if kind in config().game_day]


@transaction.atomic
def inject(
    scenario: Scenario,
    *,
    node: str,
    actor: str,
    at: datetime | None = None,
    by_command: bool = False,
) -> Scenario:
    """Note that the fault was caused by hand, or have a worker cause it `by_command`."""
    scenario = _locked(scenario)
    game_day = scenario.game_day
    if scenario.status != Status.PLANNED or game_day.status not in GameDay.UNFINISHED:
        raise Conflict(f"“{scenario}” is {scenario.status}, so it cannot be injected.")
    others = Scenario.objects.filter(game_day__run=game_day.run, status=Status.RUNNING)
    if under_way := others.first():
        raise Conflict(f"Score “{under_way}” first: one fault at a time.")
    if at and (by_command or at > timezone.now()):
        raise ValidationError(
            {"at": "Give a time only for a fault that was already caused by hand."}
        )
    check_node_name(node, "node")
    if not Node.objects.filter(name=node).exists():
        raise ValidationError({"node": f"No node is named {node}."})
    if by_command:
        _check_target(scenario, node)
        jobs.enqueue("game_day_inject", key=str(scenario.pk), priority=10)
    scenario.status, scenario.node, scenario.by_command = Status.RUNNING, node, by_command
    # A worker stamps the time as it starts the command.
    scenario.injected_at = None if by_command else at or timezone.now()
    scenario.injected_by, scenario.command_output = actor, ""
    scenario.save()
    GameDay.objects.filter(pk=game_day.pk).update(status=Status.RUNNING)
    follow_history(game_day.fleet)
    return scenario


def _check_target(scenario: Scenario, node: str) -> None:
    run = scenario.game_day.run
    if scenario.kind not in configured_commands():
        raise ValidationError({"by_command": f"trainkeep.toml has no game_day.{scenario.kind}."})
    if run.demo:
        raise ValidationError({"by_command": "No command is run for a demo's nodes."})
    # A slip of the hand must not take down some other job's node.
    if not run.attempts.filter(ended_at=None, nodes__name=node).exists():
        raise ValidationError({"node": f"{run.name} is not running on {node}."})


@transaction.atomic
def score(scenario: Scenario) -> Scenario:
    """End a scenario, once the job is back. Scoring it again changes nothing."""
    scenario = _locked(scenario)
    if scenario.status in GameDay.HELD:
        return scenario
    if scenario.status != Status.RUNNING or scenario.injected_at is None:
        raise Conflict(f"“{scenario}” has not been injected.")
    scenario.scored_at = timezone.now()
    settle(scenario)
    judge(scenario, scenario.injected_at)
    scenario.status = Status.FAILED if scenario.problems else Status.PASSED
    scenario.save()
    return scenario


@transaction.atomic
def finish(game_day: GameDay, *, weights_match: bool | None = None) -> GameDay:
    """Score what is under way and drop what was never injected.

    `weights_match` says whether the job ended as one that was never interrupted, if that is known.
    """
    lock_history()
    game_day = GameDay.objects.get(pk=game_day.pk)
    if game_day.status in GameDay.HELD:
        return game_day
    injected = game_day.scenarios.filter(injected_at__isnull=False)
    if game_day.status == Status.CANCELLED or not injected.exists():
        raise Conflict("It is cancelled, or nothing was injected: there is nothing to score.")
    passed = [score(scenario).status == Status.PASSED for scenario in injected]
    game_day.weights_match = weights_match
    sound = all(passed) and weights_match is not False
    return _close(game_day, Status.PASSED if sound else Status.FAILED)


@transaction.atomic
def cancel(game_day: GameDay) -> GameDay:
    """The incidents of scenarios that were not scored count as real again."""
    lock_history()
    game_day = GameDay.objects.get(pk=game_day.pk)
    if game_day.status in GameDay.HELD:
        raise Conflict("The game day has already been held.")
    return game_day if game_day.status == Status.CANCELLED else _close(game_day, Status.CANCELLED)


def _close(game_day: GameDay, status: str) -> GameDay:
    game_day.scenarios.filter(status__in=GameDay.UNFINISHED).update(status=Status.CANCELLED)
    game_day.status, game_day.finished_at = status, timezone.now()
    game_day.save()
    for scenario in game_day.scenarios.filter(status=Status.CANCELLED):
        settle(scenario)
    if status == Status.CANCELLED:
        release_run(game_day)
    request_refresh(game_day.fleet_id)
    return game_day


def _locked(scenario: Scenario) -> Scenario:
    lock_history()
    return Scenario.objects.select_related("game_day__run").get(pk=scenario.pk)
