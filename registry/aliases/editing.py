"""Setting and removing aliases, on the record."""

from django.core.exceptions import ValidationError
from django.db import transaction

from kb.fleet import inventory
from registry.aliases import tracking
from registry.aliases.resolving import Outcome, Resolution, judge, resolve
from registry.checkpoints import metrics
from registry.models.alias import Alias, Mode
from registry.models.checkpoint import UNDECIDED, Checkpoint, Status
from trainkeep.api.aliases import ALIAS_NAME
from trainkeep_site.core.locks import lock_history

MAX_ALIASES = 1000


@transaction.atomic
def point_at(run: str, name: str, checkpoint: Checkpoint, *, actor: str) -> Resolution:
    """Set an alias by hand. It may name a checkpoint that is still to be verified."""
    alias = _locked(run, name)
    checkpoint.refresh_from_db()
    if checkpoint.run_id != alias.run_id:
        raise ValidationError({"checkpoint": f"This checkpoint does not belong to {run}."})
    found = judge(alias, checkpoint)
    if found.outcome == Outcome.UNSAFE:
        raise ValidationError({"checkpoint": found.reason})
    if not checkpoint.copies.filter(hosts={}, status__in=(Status.VERIFIED, *UNDECIDED)).exists():
        message = (
            f"Step {checkpoint.step} has no sound copy on shared storage, and an alias cannot keep "
            "one on a node. Choose a durable checkpoint."
        )
        raise ValidationError({"checkpoint": message})
    if (alias.kind, alias.checkpoint_id) != (Alias.Kind.MANUAL, checkpoint.id):
        alias.kind, alias.metric, alias.mode, alias.problem = Alias.Kind.MANUAL, "", "", ""
        tracking.move(alias, found, f"Set to {checkpoint}.", actor=actor)
    return found


@transaction.atomic
def follow_metric(run: str, name: str, metric: str, mode: str, *, actor: str) -> Resolution:
    """Make an alias follow the run's lowest or highest value of a metric."""
    metrics.check_name(metric, "metric")
    if mode not in Mode.values:
        raise ValidationError({"mode": "Give min or max."})
    alias = _locked(run, name)
    if (alias.metric, alias.mode) == (metric, mode):
        return resolve(alias)
    alias.kind, alias.metric, alias.mode, alias.problem = Alias.Kind.METRIC, metric, mode, ""
    found = resolve(alias)
    text = f"Set to follow the {Mode(mode).label.lower()} {metric}: {found.target or 'none yet'}."
    tracking.move(alias, found, text, actor=actor)
    return found


@transaction.atomic
def remove_alias(run: str, name: str, *, actor: str) -> None:
    alias = _locked(run, name)
    if alias.pk:
        tracking.move(alias, Resolution(alias, Outcome.EMPTY), "Removed.", actor=actor)
        alias.delete()


def _locked(run_name: str, name: str) -> Alias:
    """The stored alias or a new one. Retention takes the same lock, so it sees the change."""
    if not ALIAS_NAME.fullmatch(name):
        raise ValidationError(
            {
                "alias": f"{name[:80]!r} is not a valid alias. Use up to 100 letters, digits and "
                ". _ -, beginning with a letter or a digit."
            }
        )
    if name in Alias.BUILT_IN:
        raise ValidationError({"alias": f"{name!r} is built in. Choose another name."})
    lock_history()
    run = inventory.ensure_run(run_name)
    if stored := run.aliases.filter(name=name).first():
        return stored
    if run.aliases.count() >= MAX_ALIASES:
        raise ValidationError({"alias": f"A run can have at most {MAX_ALIASES:,} aliases."})
    return Alias(run=run, name=name)
