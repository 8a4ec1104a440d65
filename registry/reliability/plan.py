"""What-if, with defaults from a fleet's history."""

import dataclasses
from typing import Any, cast

from django.core.exceptions import ValidationError

from kb.models.fleet import Fleet
from registry.reliability import schemas
from registry.reliability.interval import trusted_node_mtbf
from trainkeep.reliability import HOUR, PUBLISHED_DEFAULTS, PlanError, plan_job

Defaults = dict[str, tuple[float, str]]


def plan_defaults(
    fleet: Fleet | None = None,
    reliability: schemas.Reliability | None = None,
    ettr: schemas.FleetEttr | None = None,
) -> Defaults:
    """{input of `plan_job`: (value, source)}: the fleet's own, where it has enough history."""
    defaults = dict(PUBLISHED_DEFAULTS)
    if fleet:
        defaults["gpus_per_node"] = (fleet.gpus_per_node, "the fleet's settings")
        defaults["objective"] = (fleet.ettr_objective, "the fleet's settings")
    if reliability and (node_mtbf := trusted_node_mtbf(reliability)):
        defaults["node_mtbf"] = (node_mtbf, f"the fleet's {reliability['failures']:,} failures")
        if (repairs := reliability["repair_hours"])["mean"] is not None:
            source = f"the fleet's {repairs['finished']:,} repairs"
            defaults["repair"] = (repairs["mean"] * HOUR, source)
    if ettr and ettr["mean_recovery_seconds"]:
        source = f"the fleet's {ettr['interruptions']:,} interruptions"
        defaults["recovery"] = (ettr["mean_recovery_seconds"], source)
    if ettr and ettr["mean_blocking_seconds"]:
        defaults["save"] = (ettr["mean_blocking_seconds"], "the fleet's checkpoints")
    if ettr and ettr["attempts"] and (queued := ettr["lost_seconds"]["queue"]):
        defaults["requeue"] = (queued / ettr["attempts"], "the fleet's mean wait in the queue")
    return defaults


def what_if(given: dict[str, Any], defaults: Defaults) -> schemas.Plan:
    """`given` holds inputs of `plan_job`; one that is absent or None takes its default."""
    given = {name: value for name, value in given.items() if value is not None}
    inputs = {**{name: value for name, (value, _) in defaults.items()}, **given}
    try:
        plan = plan_job(**inputs)
    except PlanError as error:
        raise ValidationError({error.field: f"It {error.problem}."}) from error
    sources = {name: source for name, (_, source) in defaults.items() if name not in given}
    return cast(schemas.Plan, {**dataclasses.asdict(plan), "inputs": inputs, "sources": sources})
