"""Asking for a drill."""

import uuid
from typing import Any

from django.core.exceptions import ValidationError

from kb.models.run import Run
from registry.checkpoints import pins
from registry.drills import routing
from registry.models.checkpoint import Checkpoint, Copy, Status, Tier
from registry.models.drill import Bisection, Drill
from trainkeep_site.core import installation
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.idempotency import create_once, request_digest
from trainkeep_site.core.locks import lock_history


def start_drill(
    checkpoint: Checkpoint,
    *,
    kind: str,
    recipe: str = "",
    inject: dict[str, Any] | None = None,
    actor: str,
    id: uuid.UUID | None = None,
) -> tuple[Drill, bool]:
    """Queue a drill that somebody asked for. Returns it, and whether it is new.

    `inject` flips a bit in a double-run: the fields of `trainkeep.drill.Injection`, and either
    `worker` (and `device`), for a fault in every run there, or `run`, for a fault in one run.
    """
    if kind not in Drill.Kind.values:
        raise ValidationError({"kind": f"The kinds are: {', '.join(Drill.Kind.values)}."})
    if inject is not None and kind != Drill.Kind.DOUBLE_RUN:
        raise ValidationError({"inject": "A fault can be injected only into a double-run."})
    digest = request_digest({"of": checkpoint.id, "kind": kind, "recipe": recipe, "inject": inject})

    def create() -> Drill:
        if kind != Drill.Kind.LOAD:
            installation.require_active()
        needs_recipe = bool(recipe) or kind != Drill.Kind.LOAD
        chosen = choose_recipe(checkpoint.run, recipe) if needs_recipe else ""
        worker = (inject or {}).get("worker")
        if worker and worker not in {each.name for each in routing.drill_workers(chosen)}:
            raise ValidationError({"inject": f"No live worker named {worker} has the recipe."})
        return queue_drill(
            checkpoint,
            id=id,
            request_digest=digest,
            kind=kind,
            recipe="" if kind == Drill.Kind.LOAD else chosen,
            injection=inject,
            created_by=actor,
        )

    return create_once(Drill, id, digest, create)


def choose_recipe(run: Run, named: str) -> str:
    """The named recipe, or the run's own; either way one that a live worker has."""
    available = routing.available_recipes()
    chosen = named or routing.default_recipe(run, available)
    if chosen not in available:
        problem = f"No live worker has the recipe {named!r}." if named else "Name a recipe."
        choices = ", ".join(available) or "none; add one to a worker's trainkeep.toml"
        raise ValidationError({"recipe": f"{problem} The recipes are: {choices}."})
    return chosen


def queue_drill(
    checkpoint: Checkpoint,
    *,
    kind: str,
    created_by: str,
    recipe: str = "",
    trigger: str = Drill.Trigger.MANUAL,
    seed: int | None = None,
    copy: Copy | None = None,
    injection: dict[str, Any] | None = None,
    bisection: Bisection | None = None,
    id: uuid.UUID | None = None,
    request_digest: str = "",
) -> Drill:
    """Store a drill and its job, and keep retention off what it reads. Needs a transaction."""
    lock_history()
    copy = copy or soundest_copy(checkpoint)
    if copy is None:
        raise Conflict(
            f"No copy of {checkpoint} is left that a worker could read: "
            "each is deleted, missing or on a node's own disk."
        )
    drill = Drill.objects.create(
        id=id or uuid.uuid4(),
        request_digest=request_digest,
        run=checkpoint.run,
        checkpoint=checkpoint,
        copy=copy,
        kind=kind,
        recipe=recipe,
        trigger=trigger,
        seed=seed,
        injection=injection,
        bisection=bisection,
        created_by=created_by,
    )
    pins.hold(checkpoint, key=hold_key(drill), reason=f"{drill} is under way")
    routing.send(drill, (drill.injection or {}).get("worker", ""))
    return drill


def soundest_copy(checkpoint: Checkpoint) -> Copy | None:
    """The soundest copy, and of those the one that would outlive a fault."""
    copies = Copy.objects.filter(checkpoint=checkpoint, hosts={}).exclude(
        status__in=(Status.DELETED, Status.MISSING)
    )
    return min(
        copies,
        key=lambda copy: (Status.values.index(copy.status), -Tier.values.index(copy.tier)),
        default=None,
    )


def hold_key(drill: Drill) -> str:
    return f"drill:{drill.id}"
