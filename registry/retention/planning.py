"""A run's retention plan: gathers the facts that `rules.decide` needs, and stores its dates."""

import uuid
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from django.db.models import Q, QuerySet
from django.utils import timezone

from kb.models.run import Run
from registry.aliases.keeping import Aliased, named_by_aliases
from registry.history import lineage
from registry.models.attempt import Attempt
from registry.models.checkpoint import GONE, STORED, UNDECIDED, Checkpoint, Copy, Hold, Status, Tier
from registry.models.policy import RunPolicy
from registry.policies import policy_of, standing_override
from registry.replication.choosing import kept_only_there
from registry.retention.usage import store_summary
from registry.rules import retention as rules
from trainkeep.verify.basis import proves_damage
from trainkeep_site.core import installation
from trainkeep_site.core.batches import batched

_Checkpoints = dict[uuid.UUID, Checkpoint]


@dataclass
class Plan:
    """The lists are newest first."""

    keep: list[tuple[Checkpoint, str]] = field(default_factory=list)
    delete: list[Checkpoint] = field(default_factory=list)
    # Those of `keep` that stay until a person releases them.
    awaiting_release: list[Checkpoint] = field(default_factory=list)
    # The safe ones on the lineage, on which the run can fall back.
    counted: list[Checkpoint] = field(default_factory=list)
    # The ids of the safe ones that something uses, or that a finished attempt ended with, and of
    # those that an alias names.
    needed: set[uuid.UUID] = field(default_factory=set)
    # How far back from its newest safe checkpoint the run can still roll.
    horizon_seconds: float | None = None


def plan(run: Run, *, store_dates: bool = False) -> Plan:
    """Build the run's retention plan.

    A checkpoint "counts" if the run could fall back on it. With `store_dates`, this also records
    which checkpoints have stopped or begun counting, and the bytes that the plan would free.

    Until that is recorded, a checkpoint is taken to have stopped counting just now.
    """
    stored = run.checkpoints.filter(status__in=STORED).defer("findings", "metadata")
    checkpoints = {each.id: each for each in stored.order_by(*Checkpoint.NEWEST_FIRST)}
    policy, aliased = policy_of(run), named_by_aliases(run)
    decision = rules.decide(
        _saves(run, checkpoints, aliased),
        _lineage(run, checkpoints),
        _attempts(run, checkpoints),
        now=timezone.now(),
        limits=rules.Limits(policy.keep_last, policy.keep_days),
        safe_elsewhere=_safe_elsewhere(checkpoints),
    )
    if store_dates:
        _store_dates(checkpoints, decision)

    reasons = kept_only_there(policy) | decision.keep
    if not installation.is_active():
        reasons = dict.fromkeys(decision.delete, "this installation is not activated") | reasons
    rows = checkpoints.values()
    found = Plan(
        keep=[(each, reasons[each.id]) for each in rows if each.id in reasons],
        delete=[each for each in rows if each.id not in reasons],
        awaiting_release=[each for each in rows if each.id in decision.awaiting_release],
        counted=[checkpoints[key] for key in decision.counted if isinstance(key, uuid.UUID)],
        needed={
            each.id for each in rows if each.id in decision.needed or each.id in aliased.chosen
        },
        horizon_seconds=decision.horizon_seconds,
    )
    if store_dates:
        store_summary(run, found.delete)
    return found


def _saves(run: Run, checkpoints: _Checkpoints, aliased: Aliased) -> list[rules.Save]:
    shared = Copy.objects.filter(hosts={}).exclude(tier=Tier.MEMORY)
    copies = _pointing_at(checkpoints, shared.values_list("checkpoint", "status"), "checkpoint")
    durable = {key for key, status in copies if status == Status.VERIFIED}
    unproven, in_use = _unproven(checkpoints), aliased.chosen | _in_use(run, checkpoints)
    gone = run.checkpoints.filter(released=True, status__in=GONE).defer("findings", "metadata")
    return [
        rules.Save(
            id=each.id,
            attempt=each.attempt_id,
            step=each.step,
            saved_at=each.saved_at,
            registered_at=each.registered_at,
            bytes=_bytes(each, is_proven=each.id not in unproven),
            tainted=each.tainted,
            drill_failed=each.drill == "failed",
            has_optimizer=each.has_optimizer,
            durable=each.id in durable,
            # Without digests, one step at one place is the only sign of the same files.
            contents=each.contents or f"{each.step} {each.uri}",
            base=each.base_id,
            in_use=in_use.get(each.id, ""),
            aliased=aliased.built_in.get(each.id, ""),
            released=each.released,
            uncounted_since=each.uncounted_since,
        )
        for each in (*checkpoints.values(), *gone)
    ]


def _bytes(checkpoint: Checkpoint, *, is_proven: bool) -> rules.Bytes:
    if checkpoint.status == Status.CORRUPT:
        return rules.Bytes.DAMAGED if is_proven else rules.Bytes.IMPLAUSIBLE
    if checkpoint.status in UNDECIDED:
        return rules.Bytes.UNCHECKED
    return rules.Bytes.GONE if checkpoint.status in GONE else rules.Bytes.SOUND


def _unproven(checkpoints: _Checkpoints) -> set[uuid.UUID]:
    """The corrupt checkpoints that have a copy whose damage is not proven."""
    corrupt = [key for key, each in checkpoints.items() if each.status == Status.CORRUPT]
    copies = Copy.objects.exclude(status__in=GONE).values_list("checkpoint", "findings")
    found = _pointing_at(corrupt, copies, "checkpoint")
    return {key for key, findings in found if not proves_damage(findings)}


def _lineage(run: Run, checkpoints: _Checkpoints) -> list[uuid.UUID]:
    by_attempt = defaultdict(list)
    for each in checkpoints.values():
        by_attempt[each.attempt_id].append(each)
    return [
        each.id
        for segment in lineage.of_run(run)
        for each in sorted(by_attempt[segment.attempt.id], key=segment.rank, reverse=True)
        if segment.holds(each)
    ]


def _attempts(run: Run, checkpoints: _Checkpoints) -> list[rules.Attempt]:
    head = lineage.head_attempt(run)
    last_registered = {
        each.attempt_id: each.registered_at
        for each in sorted(checkpoints.values(), key=lambda each: each.registered_at)
    }
    attempts = []
    for each in run.attempts.filter(implicit=False).defer("environment"):
        news = (each.started_at, each.last_seen_at, each.ended_at, last_registered.get(each.id))
        last_heard_at = None if each == head else max(filter(None, news))
        attempts.append(rules.Attempt(each.id, each.parent_id, _ending(each), last_heard_at))
    return attempts


def _ending(attempt: Attempt) -> rules.Ending:
    if attempt.reason in ("", Attempt.Reason.LOST):
        return rules.Ending.UNKNOWN
    is_completed = attempt.reason == Attempt.Reason.COMPLETED
    return rules.Ending.COMPLETED if is_completed else rules.Ending.STOPPED


def _safe_elsewhere(checkpoints: _Checkpoints) -> frozenset[Hashable]:
    outside = {each.base_id for each in checkpoints.values() if each.base_id} - checkpoints.keys()
    safe = set()
    for base in _pointing_at(outside, Checkpoint.objects.defer("findings", "metadata"), "id"):
        link = base
        while link and link.safe:
            link = link.base
        if link is None:
            safe.add(base.id)
    return frozenset(safe)


def _in_use(run: Run, checkpoints: _Checkpoints) -> dict[uuid.UUID, str]:
    """No reason names another run, which the reader's token may not cover."""
    forks = Attempt.objects.filter(~Q(run=run), implicit=False).values_list("parent", flat=True)
    reasons = dict.fromkeys(_pointing_at(checkpoints, forks, "parent"), "forked by another run")
    elsewhere = Checkpoint.objects.filter(~Q(run=run), ~Q(status=Status.DELETED))
    bases = _pointing_at(checkpoints, elsewhere.values_list("base", flat=True), "base")
    reasons |= dict.fromkeys(bases, "a base in another run")
    holds = Hold.objects.values_list("checkpoint", "reason")
    reasons |= dict(_pointing_at(checkpoints, holds, "checkpoint"))
    for other in _pointing_at(checkpoints, RunPolicy.objects.select_related("run"), "override"):
        if chosen := standing_override(other.run, other):
            reasons[chosen.id] = "chosen by an operator to resume from"
    return reasons | {key: "pinned" for key, each in checkpoints.items() if each.pinned}


def _store_dates(checkpoints: _Checkpoints, decision: rules.Decision) -> None:
    changed = defaultdict(list)
    for key, checkpoint in checkpoints.items():
        if (since := decision.uncounted_since.get(key)) != checkpoint.uncounted_since:
            changed[since].append(key)
    for since, keys in changed.items():
        for batch in batched(keys):
            Checkpoint.objects.filter(id__in=batch).update(uncounted_since=since)


def _pointing_at(ids: Iterable[uuid.UUID], rows: QuerySet[Any, Any], field: str) -> Iterator[Any]:
    """By id, since a join through the run would walk every checkpoint that it ever deleted."""
    for batch in batched(ids):
        yield from rows.filter(**{f"{field}__in": batch})
