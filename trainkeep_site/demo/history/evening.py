"""The scripted part: what an engineer who opens the pages now finds, and the drills behind it."""

import random
from datetime import timedelta
from typing import Any

from django.db import transaction

from kb import incidents
from kb.fleet import nodes
from kb.models.fleet import Node, NodeCheck
from kb.models.incident import Incident
from registry.drills.schedules import note_drilled
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint, DrillState, Status
from registry.models.drill import Drill, DrillStatus
from registry.models.game_day import GameDay, Scenario
from registry.models.telemetry import StepTimes
from registry.telemetry.loss_curves import add_losses
from trainkeep.verify import Finding
from trainkeep_site.demo.history import definitions
from trainkeep_site.demo.history.quarter import Quarter


def store(past: Quarter) -> None:
    _reserve_spares(past)
    _hold_game_day(past)
    _drill(past)
    _damage_a_checkpoint(past)
    _time_steps(past, definitions.LARGE)
    _time_steps(past, definitions.SMALL)
    _draw_losses(past, definitions.LARGE)
    _draw_losses(past, definitions.SMALL)
    _lose_a_gpu(past)
    _find_corruption(past)


def _reserve_spares(past: Quarter) -> None:
    for index, node in enumerate(past.fleet.nodes.order_by("-name")[:3]):
        nodes.set_state(node, Node.State.SPARE, actor=definitions.ACTOR, reason="Reserved.")
        Node.objects.filter(pk=node.pk).update(state_since=past.ago(days=2 + 4 * index))
        checked_at = past.ago(hours=2 + 7 * index)
        nodes.record_check(node, kind=NodeCheck.Kind.SELFCHECK, passed=True, checked_at=checked_at)


def _hold_game_day(past: Quarter) -> None:
    held_at = past.ago(days=34)
    game_day = past.fleet.game_days.create(
        run=past.runs[definitions.FINISHED.name],
        title="Synthetic quarterly game day",
        status=GameDay.Status.FAILED,
        planned_for=held_at,
        finished_at=held_at + timedelta(hours=4),
        created_by=definitions.ACTOR,
    )
    scores = zip(Scenario.Kind.values, (41, 610, 212, 95), (395, 420, 350, 540), strict=True)
    for index, (kind, detection, recovery) in enumerate(scores):
        late = detection > 300
        game_day.scenarios.create(
            kind=kind,
            status=GameDay.Status.FAILED if late else GameDay.Status.PASSED,
            node=definitions.FINISHED.nodes[7 * index],
            injected_at=held_at + timedelta(hours=index),
            injected_by=definitions.ACTOR,
            detection_seconds=detection,
            detection_budget_seconds=300,
            recovery_seconds=recovery,
            recovery_budget_seconds=600,
            rollback_correct=True,
            problems=["Only the NCCL timeout noticed the cut link."] if late else [],
            scored_at=held_at + timedelta(hours=index, minutes=30),
        )


def _drill(past: Quarter) -> None:
    large, small = (_kept(past, job) for job in (definitions.LARGE, definitions.SMALL))
    for checkpoint in (large[-9], large[-16], small[-10]):
        _record_drill(checkpoint, Drill.Kind.LOAD, "Every tensor came back unchanged.")
        summary = "Resumed, and the next 3 steps match the run bit for bit."
        _record_drill(checkpoint, Drill.Kind.RESUME, summary, steps=_steps(checkpoint))
    summary = "Two runs of 3 steps agree bit for bit."
    _record_drill(large[-8], Drill.Kind.DOUBLE_RUN, summary, steps=_steps(large[-8]))
    broken, message = small[-6], "The optimizer's moments were zero after loading."
    _record_drill(
        broken,
        Drill.Kind.RESUME,
        "The optimizer state was not restored.",
        steps=_steps(broken, astray_from=2),
        findings=[
            {"part": "optimizer", "step": broken.step + 2, "message": message, "tensor": None}
        ],
    )
    for job in (definitions.LARGE, definitions.SMALL):
        note_drilled(past.runs[job.name])


def _record_drill(checkpoint: Checkpoint, kind: str, summary: str, **result: Any) -> None:
    failed, at = "findings" in result, checkpoint.saved_at + timedelta(hours=1)
    seconds = {"fetch_seconds": 148, "load_seconds": 61, "first_step_seconds": 19}
    checkpoint.drills.create(
        run=checkpoint.run,
        kind=kind,
        recipe="" if kind == Drill.Kind.LOAD else "synthetic",
        trigger=Drill.Trigger.SCHEDULE,
        status=DrillStatus.FAILED if failed else DrillStatus.PASSED,
        standing=failed,
        summary=summary,
        result=result,
        worker="synthetic-worker",
        device="cuda:0",
        timings=seconds | {"total_seconds": sum(seconds.values()), "budget_seconds": 600},
        created_by=definitions.ACTOR,
        created_at=at,
        started_at=at,
        finished_at=at + timedelta(minutes=6),
    )
    checkpoint.drill = DrillState.FAILED if failed else DrillState.PASSED
    checkpoint.save(update_fields=["drill"])


def _steps(checkpoint: Checkpoint, astray_from: int = 4) -> list[dict[str, Any]]:
    rows = []
    for count, loss in enumerate((1.9312744, 1.9287109, 1.9340820), 1):
        step, astray = checkpoint.step + count, count >= astray_from
        batch = checkpoint.id.hex[count : count + 16]
        expected = {"step": step, "loss": loss, "lr": [0.00021], "batch": batch}
        replay = expected | {"loss": loss + astray * count * 0.0137}
        rows.append(
            {"step": step, "expected": expected, "replay": replay, "differs": ["loss"] * astray}
        )
    return rows


def _damage_a_checkpoint(past: Quarter) -> None:
    checkpoint = _kept(past, definitions.SMALL)[-1]
    message = "Its digest is not the one that the trainer wrote. Resume from another checkpoint."
    finding = Finding("error", "digest_mismatch", "__3_0.distcp", None, message)
    damage = {"status": Status.CORRUPT, "findings": [finding.to_dict()]}
    Checkpoint.objects.filter(pk=checkpoint.pk).update(**damage)
    checkpoint.copies.update(**damage)


def _time_steps(past: Quarter, job: definitions.Job) -> None:
    attempt, usual, jitter = past.attempts[job.name][-1], job.step_seconds, past.chance.uniform
    last = past.checkpoints[job.name][-1].step
    ratios = sorted((jitter(0.98, 1.03) for _ in job.nodes[:64]), reverse=True)
    ranks = past.chance.sample(range(8 * len(job.nodes)), len(ratios))
    StepTimes.objects.create(
        attempt=attempt,
        rank_count=8 * len(job.nodes),
        updated_at=past.ago(minutes=30),
        ranks=[
            {
                "rank": rank,
                "node": job.nodes[rank // 8],
                "compute_seconds": usual * ratio,
                "data_wait_seconds": jitter(0.005, 0.03),
                "ratio": ratio,
            }
            for rank, ratio in zip(ranks, ratios, strict=True)
        ],
        series=[
            {
                "step": step,
                "median_seconds": usual * jitter(0.99, 1.01),
                "slowest_seconds": usual * jitter(1.02, 1.09),
                "data_wait_seconds": jitter(0.01, 0.05),
            }
            for step in range(last - 2360, last + 40, 40)
        ],
    )


def _draw_losses(past: Quarter, job: definitions.Job) -> None:
    last, jitter = past.checkpoints[job.name][-1].step, random.Random(job.name).gauss
    steps = range(last, 0, -max(1, last // 300))
    rows = [[step, 1.7 + 9 / step**0.3 + jitter(0, 0.01), jitter(0.4, 0.03)] for step in steps]
    with transaction.atomic():
        add_losses(past.attempts[job.name][-1], rows)


def _lose_a_gpu(past: Quarter) -> None:
    node, at = definitions.NODES[470], past.ago(hours=3)
    stamps = {"earlier": at - timedelta(seconds=20), "at": at}
    log = definitions.BUS_LOG.format(
        node=node, **{k: f"{v:%Y-%m-%d %H:%M:%S}" for k, v in stamps.items()}
    )
    incident, _ = incidents.create_incident(
        actor=definitions.ACTOR,
        title=f"GPU fell off the bus on {node}",
        fleet=past.fleet,
        log=log,
        source=Incident.Source.CRASH,
        occurred_at=at,
        detected_at=at + timedelta(seconds=24),
        localized_at=at + timedelta(minutes=3),
        restarted_at=at + timedelta(minutes=9),
        recovered_at=at + timedelta(minutes=14),
        recovery_action="Sent the node to repair.",
    )
    failed = Node.objects.get(name=node)
    nodes.set_state(failed, Node.State.IN_REPAIR, actor=definitions.ACTOR, reason=incident.title)


def _find_corruption(past: Quarter) -> None:
    attempt, at, node = (
        past.attempts[definitions.LARGE.name][-1],
        past.ago(minutes=12),
        definitions.LEMONS[1],
    )
    Attempt.objects.filter(pk=attempt.pk).update(ended_at=at, reason=Attempt.Reason.FAILED)
    checked_at, suspect = past.ago(hours=5.5), Node.objects.get(name=node)
    nodes.record_check(suspect, kind=NodeCheck.Kind.SELFCHECK, passed=True, checked_at=checked_at)
    incident, _ = incidents.create_incident(
        actor=definitions.ACTOR,
        title=f"One replica's weights differ on {node}",
        cause="sdc",
        source=Incident.Source.GUARD,
        run=attempt.run,
        attempt_id=attempt.id,
        nodes=[node],
        occurred_at=at,
        detected_at=at + timedelta(seconds=48),
        localized_at=at + timedelta(minutes=7),
        root_cause=f"A GPU of {node} gives wrong matrix products and reports no error.",
    )
    said = "Its self-check fails on bf16 products. It last passed five and a half hours ago."
    incidents.add_comment(incident, said, actor=definitions.ACTOR)


def _kept(past: Quarter, job: definitions.Job) -> list[Checkpoint]:
    return [one for one in past.checkpoints[job.name] if one.status == Status.VERIFIED]
