"""Answers "where do we resume?" for a run and an allocation."""

from dataclasses import replace

from django.db.models import Exists, OuterRef, Q

from kb.fleet import node_state
from kb.models.fleet import Node
from kb.models.incident import Incident, IncidentNode
from kb.models.run import Run
from registry.history import lineage
from registry.models.attempt import AttemptNode
from registry.models.checkpoint import Checkpoint
from registry.models.policy import RunPolicy
from registry.models.taint import Taint
from registry.notifications import how_to_accept
from registry.policies import policy_of, standing_override
from registry.resume.answer import AwaitingConfirmation, Restore, Resume, Skipped
from registry.resume.candidates import MAX_SKIPPED, UNCONFIRMED, Candidates
from registry.resume.usability import Allocation, Unusable
from registry.rules.resume import Cost, Outcome, decide
from trainkeep_site.core.config import config

_STAGGER_PER_NODE = 0.1


def resume_point(run: Run | None, nodes: list[str] | None = None) -> Resume:
    """Where a run should resume, on these nodes if they are known, and why not later."""
    if run is None:
        return Resume()
    policy = policy_of(run)
    answer = Resume(exclude_nodes=_unfit_nodes(run))
    allocation = Allocation(
        set(nodes) if nodes else None, set(answer.exclude_nodes), policy.accept_pending
    )
    if not _follow_override(run, policy, allocation, answer):
        _follow_lineage(run, allocation, answer)

    _name_tainting_incidents(answer)
    if answer.copy and not answer.copy.hosts:
        answer.restore = _pace(policy, nodes or [])
    if not answer.overridden and not answer.awaiting_confirmation:
        answer.abandoned = _abandoned(run, answer)
    return answer


def _unfit_nodes(run: Run) -> list[str]:
    """The nodes that the run could be given and should not be."""
    used = AttemptNode.objects.filter(node=OuterRef("pk"), attempt__run=run)
    blamed = IncidentNode.objects.filter(node=OuterRef("pk"), incident__run=run)
    unfit = Node.objects.filter(
        Q(fleet=run.fleet_id) | Exists(used) | Exists(blamed),
        state__in=Node.UNFIT_STATES,
    )
    accused = (
        node_state.accusing_links().filter(incident__run=run).values_list("node__name", flat=True)
    )
    return sorted({*unfit.values_list("name", flat=True), *accused})


def _follow_override(run: Run, policy: RunPolicy, allocation: Allocation, answer: Resume) -> bool:
    chosen = standing_override(run, policy)
    if chosen is None:
        return False
    try:
        answer.use(allocation.sources(chosen))
    except Unusable as problem:
        answer.warnings.append(f"The override to {chosen} is ignored. {problem.detail}")
        return False
    answer.overridden = True
    detail = f"{policy.override_by} chose {chosen}: {policy.override_reason}"
    answer.warnings.append(detail)
    for segment in lineage.of_run(run):
        room = MAX_SKIPPED - len(answer.skipped)
        newer = segment.checkpoints().filter(saved_at__gt=chosen.saved_at)[:room]
        answer.skipped += [Skipped(each, "overridden", detail) for each in newer]
        if segment.attempt.started_at <= chosen.saved_at:
            break
    return True


def _follow_lineage(run: Run, allocation: Allocation, answer: Resume) -> None:
    candidates = Candidates(run, allocation)
    decision = decide(candidates, limit_hours=config().taint_confirm_hours)
    answer.outcome = decision.outcome
    answer.skipped, answer.skipped_more = candidates.skipped, candidates.skipped_more
    if decision.checkpoint:
        answer.use(candidates.sources)
    elif decision.awaiting:
        _await_confirmation(run, decision.awaiting, decision.fallback, answer)
    elif decision.outcome == Outcome.EMPTY and run.checkpoints.exists():
        answer.outcome = Outcome.UNSAFE
    if answer.doubted:
        answer.warnings.append(how_to_accept(answer.doubted.checkpoint))


def _await_confirmation(
    run: Run, rollback: Cost, fallback: Checkpoint | None, answer: Resume
) -> None:
    skipped = [each.checkpoint.id for each in answer.skipped]
    reasons = Taint.objects.filter(
        UNCONFIRMED, Q(checkpoint__in=skipped) | Q(checkpoint__run=run)
    ).values("incident")
    incidents = list(Incident.objects.filter(id__in=reasons).order_by("-occurred_at"))
    answer.awaiting_confirmation = AwaitingConfirmation(
        incidents, rollback.hours, rollback.gpu_hours, fallback
    )
    titles = ", ".join(f"“{incident.title}”" for incident in incidents)
    choice = (
        f"confirm the taint of {titles}, or dismiss it"
        if incidents
        else f"accept the findings, or choose {fallback} as the resume point"
    )
    answer.warnings.append(
        f"Resuming from a safe checkpoint would undo {rollback.hours:,.1f} hours of training "
        f"({rollback.gpu_hours:,.1f} GPU-hours). That is too much to do unattended: someone on "
        f"call has to {choice}."
    )


def _name_tainting_incidents(answer: Resume) -> None:
    tainted = [each.checkpoint.id for each in answer.skipped if each.reason == "tainted"]
    rows = Taint.objects.filter(checkpoint__in=tainted).order_by("-incident__occurred_at")
    details = {
        key: f"Tainted by the {cause} incident “{title}”."
        for key, cause, title in rows.values_list(
            "checkpoint_id", "incident__cause", "incident__title"
        )
    }
    answer.skipped = [
        replace(each, detail=details.get(each.checkpoint.id, each.detail))
        for each in answer.skipped
    ]


def _pace(policy: RunPolicy, nodes: list[str]) -> Restore:
    gap = min(_STAGGER_PER_NODE, policy.restore_stagger_seconds / max(len(nodes), 1))
    delays = {node: round(index * gap, 3) for index, node in enumerate(sorted(nodes))}
    return Restore(policy.restore_bytes_per_second_per_node or None, delays)


def _abandoned(run: Run, answer: Resume) -> Checkpoint | None:
    """The furthest safe checkpoint beyond the resume point, if a rollback left one behind."""
    chosen = answer.checkpoint
    rows = run.checkpoints.filter(Checkpoint.SAFE)
    if chosen:
        rows = rows.filter(step__gt=chosen.step)
    skipped = [each.checkpoint.id for each in answer.skipped]
    return rows.exclude(id__in=skipped).order_by("-step", "-saved_at").first()
