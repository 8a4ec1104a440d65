"""The runs of a drill, stored as each ends so that another worker can take the next."""

from typing import Any, TypedDict, Unpack

from django.db.models import Max

from kb.fleet.budgets import FleetBudgets
from registry.models.drill import Drill, DrillRun, RankRecord, pack, unpack
from trainkeep.drill.verdict import Replay

_RESTORE = ("fetch_seconds", "load_seconds", "first_step_seconds")


class RunFacts(TypedDict, total=False):
    device: str
    log: str
    timings: dict[str, float]
    # Only for a run with no replay, which would give these itself.
    nodes: list[str]
    fingerprint: dict[str, Any]


def store_run(
    drill: Drill, replay: Replay | None, *, worker: str, **facts: Unpack[RunFacts]
) -> None:
    """A run that ended without a record has no `replay`."""
    fields: dict[str, Any] = {"worker": worker, **facts}
    number = (drill.runs.aggregate(last=Max("number"))["last"] or 0) + 1
    if replay:
        fields["nodes"] = replay.nodes
        fields["fingerprint"] = replay.joined["fingerprint"]
        fields["injected"] = next(filter(None, (rank["injected"] for rank in replay.ranks)), None)
    run = DrillRun.objects.create(drill=drill, number=number, **fields)
    if replay:
        RankRecord.objects.bulk_create(
            RankRecord(run=run, rank=rank, packed=pack(record), sketches=replay.sketches[rank])
            for rank, record in enumerate(replay.ranks)
        )
    if number == 1:
        drill.worker, drill.device = run.worker, run.device
        drill.timings = _against_budget(drill, run.timings)
        drill.save(update_fields=["worker", "device", "timings"])


def stored_replays(drill: Drill) -> list[Replay]:
    return [
        Replay(
            [unpack(rank.packed) for rank in ranks],
            [bytes(rank.sketches) for rank in ranks],
            run.worker,
            run.device,
        )
        for run in drill.runs.prefetch_related("ranks")
        if (ranks := run.ranks.all())
    ]


def _against_budget(drill: Drill, timings: dict[str, float]) -> dict[str, Any]:
    if "load_seconds" not in timings:
        return timings
    budget = FleetBudgets(drill.run.fleet).for_cause("unknown")["recover"]
    total = round(sum(timings.get(name, 0) for name in _RESTORE), 3)
    return {**timings, "total_seconds": total, "budget_seconds": budget, "over": total > budget}
