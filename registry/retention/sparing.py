"""Which checkpoints a trainer's own rotation must leave alone."""

from registry.models.checkpoint import UNDECIDED, Checkpoint
from registry.retention.planning import Plan
from registry.rules.retention import MOST_UNVERIFIED


def to_spare(plan: Plan, *, last_safe: int) -> list[tuple[Checkpoint, str]]:
    """Return the checkpoints to keep from rotation, with reasons, the most important first.

    This is far fewer than retention keeps.
    """
    kept = {checkpoint.id: (checkpoint, reason) for checkpoint, reason in plan.keep}
    safe = plan.counted[:last_safe]
    reasons = {each.id: "the newest safe checkpoint" for each in safe[:1]}
    reasons |= {key: reason for key, (each, reason) in kept.items() if each.pinned}
    for each in safe[1:]:
        reasons.setdefault(each.id, f"one of the last {len(safe)} safe ones")
    for key in plan.needed & kept.keys():
        reasons.setdefault(key, kept[key][1])

    # Those that were saved before the last safe ones would not count even if they were sound.
    horizon = safe[-1].saved_at if len(safe) == last_safe else None
    waiting = [
        each
        for each, _ in reversed(plan.keep)
        if each.status in UNDECIDED and (horizon is None or each.saved_at >= horizon)
    ]
    for each in [*waiting[: MOST_UNVERIFIED - 1], *waiting[-1:]]:
        reasons.setdefault(each.id, "not yet verified")

    rows = {each.id: each for each in plan.counted} | {key: row for key, (row, _) in kept.items()}
    for key in list(reasons):
        while (base := rows[key].base_id) in rows and base not in reasons:
            reasons[base], key = f"the base of {rows[key]}", base
    return [(rows[key], reason) for key, reason in reasons.items()]
