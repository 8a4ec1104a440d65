"""What an alias gives now. It is derived on every request, so taint holds at once."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TypeVar

from django.db.models import Model, Q, QuerySet

from kb.models.run import Run
from registry.history import lineage
from registry.models.alias import Alias, Mode
from registry.models.attempt import Attempt
from registry.models.checkpoint import UNDECIDED, Checkpoint, Copy, DrillState, Metric, Status, Tier
from registry.resume.usability import Allocation, Unusable

# Whoever asks may be on any machine, so only shared storage is within reach.
_ANYWHERE = Allocation(nodes=(), excluded=(), accept_pending=False)
_MAY_BECOME_SAFE = Q(status__in=(Status.VERIFIED, *UNDECIDED), tainted=False) & ~Q(
    drill=DrillState.FAILED
)
_Row = TypeVar("_Row", bound=Model)


class Outcome(StrEnum):
    RESOLVED = "resolved"
    UNSAFE = "unsafe"
    UNDECIDED = "undecided"  # Not yet verified, or out of reach.
    EMPTY = "empty"  # It names nothing yet.


@dataclass(frozen=True)
class Resolution:
    alias: Alias
    outcome: Outcome
    # Why it gives nothing, or why it passed over the checkpoint that its rule prefers.
    reason: str = ""
    # What it names, safe or not. An alias that moves on names only what it gives.
    target: Checkpoint | None = None
    # The target's bases, oldest first.
    bases: list[Checkpoint] = field(default_factory=list)

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.target if self.outcome == Outcome.RESOLVED else None


def find_alias(run: Run, name: str) -> Alias | None:
    stored = None if "\0" in name else run.aliases.filter(name=name).first()
    return stored or (_built_in(run, name) if name in Alias.BUILT_IN else None)


def aliases_of(run: Run) -> list[Alias]:
    """In order of name, the built-in ones included."""
    found = {name: _built_in(run, name) for name in Alias.BUILT_IN}
    found |= {alias.name: alias for alias in run.aliases.all()}
    return [found[name] for name in sorted(found)]


def _built_in(run: Run, name: str) -> Alias:
    return Alias(run=run, name=name, kind=name)


def resolve(alias: Alias) -> Resolution:
    match alias.kind:
        case Alias.Kind.LATEST:
            return _latest(alias)
        case Alias.Kind.FINAL:
            return _final(alias)
        case Alias.Kind.METRIC:
            return _best(alias)
    if alias.checkpoint is None:
        return Resolution(alias, Outcome.EMPTY, "Its checkpoint is no longer on record.")
    return judge(alias, alias.checkpoint)


def judge(alias: Alias, checkpoint: Checkpoint) -> Resolution:
    """What the alias would give if it named this checkpoint."""
    chain: list[Checkpoint] = []
    link: Checkpoint | None = checkpoint
    while link:
        try:
            _ANYWHERE.usable_copies(link)
        except Unusable as problem:
            outcome = Outcome.UNDECIDED if problem.reason in UNDECIDED else Outcome.UNSAFE
            through = f", which builds on {link}," if chain else ""
            reason = f"Step {checkpoint.step}{through} {_explain(link, problem)}"
            return Resolution(alias, outcome, reason, checkpoint)
        chain.append(link)
        link = link.base
    return Resolution(alias, Outcome.RESOLVED, "", checkpoint, chain[:0:-1])


def sound_copies(checkpoint: Checkpoint) -> list[Copy]:
    """Its verified copies on shared storage. Those in memory come last, since they go first."""
    copies = checkpoint.copies.defer("versions", "findings").order_by("created_at")
    sound = [copy for copy in copies if copy.status == Status.VERIFIED and not copy.hosts]
    return sorted(sound, key=lambda copy: (copy.tier == Tier.MEMORY, copy.tier == Tier.REMOTE))


def _explain(checkpoint: Checkpoint, problem: Unusable) -> str:
    if problem.reason == "tainted":
        incidents = checkpoint.taints.values_list("incident__cause", "incident__title")
        causes = [f"the {cause} incident “{title}”" for cause, title in incidents[:3]]
        return f"is tainted by {' and '.join(causes) or 'an incident'}."
    if problem.reason == "drill_failed":
        return "failed a restore drill."
    if problem.reason in UNDECIDED and checkpoint.status == Status.VERIFIED:
        return "has no verified copy on shared storage yet."
    return f"is {problem.reason}. {problem.detail}"


def _own_lineage(run: Run) -> Iterator[QuerySet[Checkpoint]]:
    """The run's lineage, newest first, without what it was forked from."""
    for segment in lineage.of_run(run):
        if segment.attempt.run_id == run.pk:
            yield segment.checkpoints()


def _newest(run: Run, matching: Q = Q()) -> Checkpoint | None:  # noqa: B008
    return next(filter(None, (rows.filter(matching).first() for rows in _own_lineage(run))), None)


def _latest(alias: Alias) -> Resolution:
    if (newest := _newest(alias.run)) is None:
        return Resolution(alias, Outcome.EMPTY, "The run has no checkpoint yet.")
    hopeful = (
        checkpoint
        for rows in _own_lineage(alias.run)
        for checkpoint in _in_pages(rows.filter(_MAY_BECOME_SAFE))
    )
    return _first_usable(alias, newest, hopeful)


def _final(alias: Alias) -> Resolution:
    """It does not move back: an earlier step is not what the run ended with."""
    attempt = alias.run.attempts.filter(implicit=False).order_by("-started_at").first()
    if attempt is None or attempt.reason != Attempt.Reason.COMPLETED:
        return Resolution(alias, Outcome.EMPTY, "The run has not completed.")
    if (last := _newest(alias.run)) is None:
        return Resolution(alias, Outcome.EMPTY, "The run saved no checkpoint.")
    same_step = (
        judge(alias, checkpoint)
        for rows in _own_lineage(alias.run)
        for checkpoint in rows.filter(step=last.step)
    )
    return min(
        same_step, key=lambda each: (each.checkpoint is None, each.outcome == Outcome.UNSAFE)
    )


def _best(alias: Alias) -> Resolution:
    first = by_value(alias, Metric.objects.all()).first()
    if first is None:
        return Resolution(alias, Outcome.EMPTY, f"No checkpoint has the metric {alias.metric}.")
    return _first_usable(alias, first.checkpoint, contenders(alias))


def by_value(alias: Alias, rows: QuerySet[Metric]) -> QuerySet[Metric]:
    order = "value" if alias.mode == Mode.MIN else "-value"
    return rows.filter(run=alias.run_id, name=alias.metric).order_by(order)


def contenders(alias: Alias) -> Iterator[Checkpoint]:
    """The checkpoints that may win by the alias's metric, best first. The earlier wins a tie."""
    rows = by_value(alias, Metric.objects.filter(ruled_out=False))
    beyond = "value__gt" if alias.mode == Mode.MIN else "value__lt"
    value = rows.values_list("value", flat=True).first()
    while value is not None:
        tied = rows.filter(value=value).order_by("step", "checkpoint_id")
        yield from (row.checkpoint for row in _in_pages(tied.select_related("checkpoint")))
        value = rows.filter(**{beyond: value}).values_list("value", flat=True).first()


def _in_pages(rows: QuerySet[_Row]) -> Iterator[_Row]:
    """Most searches end at the first row, so the pages start small."""
    start, size = 0, 2
    while page := list(rows[start : start + size]):
        yield from page
        if len(page) < size:
            return
        start, size = start + size, size * 4


def _first_usable(alias: Alias, preferred: Checkpoint, ranked: Iterator[Checkpoint]) -> Resolution:
    first = judge(alias, preferred)
    waiting = None
    for checkpoint in ranked:
        found = first if checkpoint == preferred else judge(alias, checkpoint)
        if found.checkpoint:
            return Resolution(alias, found.outcome, first.reason, checkpoint, found.bases)
        if found.outcome == Outcome.UNDECIDED:
            waiting = waiting or found
    if waiting:
        return Resolution(alias, Outcome.UNDECIDED, waiting.reason)
    return Resolution(alias, Outcome.UNSAFE, f"{first.reason} No other checkpoint is safe.".strip())
