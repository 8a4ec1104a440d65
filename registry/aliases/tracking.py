"""Notices that an alias has moved or gone bad, keeps its history, and tells people."""

from typing import Any
from urllib.parse import quote

from django.db import transaction

from kb.models.run import Run
from kb.notifications import notify
from registry.aliases.resolving import Outcome, Resolution, aliases_of, judge, resolve
from registry.checkpoints.pins import end_grace
from registry.models.alias import Alias, AliasChange
from registry.models.checkpoint import Checkpoint, Status
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.names import SYSTEM_ACTOR


@transaction.atomic
def refresh_aliases(run_id: int) -> None:
    """Bring the record up to date with what each of a run's aliases gives now."""
    lock_history(shared=True)
    # Locked so that two workers cannot both record one move.
    for run in Run.objects.select_for_update(no_key=True).filter(id=run_id):
        for alias in aliases_of(run):
            found, is_known = resolve(alias), alias.pk is not None
            if found.target != alias.checkpoint:
                _follow_move(alias, found)
            if alias.pk:
                _follow_health(alias, found, is_known=is_known)


def move(alias: Alias, found: Resolution, text: str, *, actor: str) -> AliasChange:
    """Store what the alias names from now on."""
    previous, alias.checkpoint = alias.checkpoint, found.target
    alias.save()
    if found.target:
        end_grace(found.target)
    change = _record(alias, text, actor)
    if previous != found.target:
        _tell("alias_moved", change, found, "moved", previous=previous and str(previous.id))
    return change


def _follow_move(alias: Alias, found: Resolution) -> None:
    previous = alias.checkpoint
    left = judge(alias, previous) if previous else None
    text = f"Moved to {found.target}." if found.target else "Names nothing now."
    change = move(
        alias, found, f"{text} {left.reason}".strip() if left else text, actor=SYSTEM_ACTOR
    )
    went_bad = left is not None and left.outcome == Outcome.UNSAFE and not alias.problem
    if previous and went_bad and not _is_cleared_away(alias, previous):
        news = f"left {previous}, which is no longer safe"
        _tell("alias_unsafe", change, found, news, previous=str(previous.id))


def _is_cleared_away(alias: Alias, checkpoint: Checkpoint | None) -> bool:
    """Rotation and clean-up take what a built-in alias names in the ordinary course of things."""
    is_deleted = checkpoint is not None and checkpoint.status == Status.DELETED
    return is_deleted and alias.name in Alias.BUILT_IN


def _follow_health(alias: Alias, found: Resolution, *, is_known: bool) -> None:
    """For an alias that stays where it is when its checkpoint goes bad."""
    is_bad = found.target is not None and found.outcome == Outcome.UNSAFE
    if is_bad and not alias.problem:
        alias.problem = found.reason
        change = _record(alias, f"Stopped resolving. {found.reason}", SYSTEM_ACTOR)
        # An old run's `final` that is first looked at now has not just gone bad.
        if is_known and not _is_cleared_away(alias, found.target):
            _tell("alias_unsafe", change, found, "names a checkpoint that is not safe")
    elif alias.problem and not is_bad and found.outcome != Outcome.UNDECIDED:
        alias.problem = ""
        if found.checkpoint:
            _record(alias, f"Resolves to {found.checkpoint} again.", SYSTEM_ACTOR)
    else:
        return
    alias.save(update_fields=["problem"])


def _record(alias: Alias, text: str, actor: str) -> AliasChange:
    return AliasChange.objects.create(
        run=alias.run, alias=alias.name, checkpoint=alias.checkpoint, text=text, actor=actor
    )


def _tell(event: str, change: AliasChange, found: Resolution, news: str, **more: Any) -> None:
    run, target = change.run, found.target
    if run.demo:
        return
    notify(
        event,
        f"{change.pk}:{change.at.timestamp()}",
        title=f"{found.alias} {news}",
        text=change.text,
        path=f"/runs/{quote(run.name)}/aliases/",
        data={
            "run": run.name,
            "alias": change.alias,
            "outcome": found.outcome.value,
            "checkpoint": target and str(target.id),
            "step": target and target.step,
            **more,
        },
    )
