"""Incidents for slow nodes and data stalls, with what they cost."""

from datetime import UTC, datetime
from typing import Any

from kb.incidents import (
    find_incident,
    report_fault,
    stamp_recovery,
    update_incident,
)
from kb.models.incident import Incident
from registry.models.attempt import Attempt
from registry.telemetry.episodes import Episode
from registry.telemetry.rounds import wait_percentile
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.names import SYSTEM_ACTOR

P99_WAIT_BUDGET_SECONDS = 0.05


def file_episodes(attempt: Attempt, episodes: list[Episode]) -> None:
    """Open, bring up to date or resolve each episode's incident. Needs a transaction."""
    if not episodes:
        return
    lock_history()
    attempt.refresh_from_db(fields=["ended_at"])
    for episode in episodes:
        where = episode["node"] or episode["ranks"][:1]
        key = f"{episode['cause']}:{attempt.id}:{where}:{episode['step']}"
        details = _details(attempt, episode)
        incident = find_incident(key) or _open(attempt, episode, key, details)
        if incident.status == Incident.Status.OPEN:
            # A running measurement, not an edit: it would flood the timeline.
            Incident.objects.filter(id=incident.id).update(details=incident.details | details)
            if episode["over"]:
                stamp_recovery(
                    incident,
                    _time(episode["last"]),
                    actor=SYSTEM_ACTOR,
                    note="Step times are back to normal.",
                )
    # Batches from a spool can arrive after their attempt has ended.
    follow_attempt(attempt)


def follow_attempt(attempt: Attempt) -> None:
    """A stall ends with its attempt. A slow node stays suspect until the job trains again."""
    dragging = attempt.run.incidents.filter(
        source=Incident.Source.TELEMETRY, status=Incident.Status.OPEN
    )
    for incident in dragging:
        own = (
            Attempt.objects.filter(id=incident.attempt_id).first() if incident.attempt_id else None
        )
        if own is None or own.ended_at is None:
            continue
        later = own.run.attempts.filter(started_at__gt=own.started_at).exclude(training_at=None)
        if incident.cause != "fail_slow":
            stamp_recovery(incident, own.ended_at, actor=SYSTEM_ACTOR, note="The attempt ended.")
        elif (restart := later.order_by("started_at").first()) and restart.training_at:
            if not incident.remedy and (remedy := _remedy(incident, own, restart)):
                incident = update_incident(incident, actor=SYSTEM_ACTOR, remedy=remedy)
            stamp_recovery(
                incident, restart.training_at, actor=SYSTEM_ACTOR, note="The job was started again."
            )


def _remedy(incident: Incident, slow: Attempt, restart: Attempt) -> str:
    if not restart.node_count or not incident.node_links.exists():
        return ""
    if restart.nodes.filter(incidents=incident).exists():
        return Incident.Remedy.RESTART
    return Incident.Remedy.DEGRADE if restart.node_count < slow.node_count else Incident.Remedy.SWAP


def _details(attempt: Attempt, episode: Episode) -> dict[str, Any]:
    share = episode["lost"] / episode["total"] if episode["total"] else 0.0
    gpus = attempt.gpu_count(attempt.run.fleet.gpus_per_node)
    details: dict[str, Any] = {
        "lost_share": round(share, 4),
        "lost_seconds": round(episode["lost"], 3),
        "lost_gpu_hours": round(episode["lost"] * gpus / 3_600, 3),
        "gpus": gpus,
    }
    if episode["cause"] == "fail_slow":
        return details | {"ranks": episode["ranks"]}
    return details | {
        "p99_wait_seconds": round(wait_percentile(episode["waits"], 0.99), 4),
        "p99_budget_seconds": P99_WAIT_BUDGET_SECONDS,
    }


def _open(attempt: Attempt, episode: Episode, key: str, details: dict[str, Any]) -> Incident:
    share, detected_at = details["lost_share"], _time(episode["detected"])
    cost = f"It costs {share * details['gpus']:,.1f} GPU-hours for each hour of training."
    if episode["cause"] == "fail_slow":
        place = episode["node"] or f"Rank {episode['ranks'][0]}"
        title = f"{place} takes {share / max(1 - share, 1e-4):.0%} longer than its peers"
        advice = (
            f"{cost} Swap the node for a spare, reroute work around it, or degrade: go on "
            "without it. A plain restart will not help."
        )
    else:
        title = f"{attempt.run.name} waits for data for {share:.0%} of its step time"
        advice = (
            f"{cost} The P99 wait is {details['p99_wait_seconds'] * 1000:,.0f} ms, against "
            f"{P99_WAIT_BUDGET_SECONDS * 1000:.0f} ms. Add loader workers, prefetch more, or "
            "cache the data nearer to the nodes."
        )
    return report_fault(
        key=key,
        source=Incident.Source.TELEMETRY,
        actor=SYSTEM_ACTOR,
        title=title,
        cause=episode["cause"],
        run=attempt.run,
        attempt_id=attempt.id,
        step=episode["step"],
        nodes=[episode["node"]] if episode["node"] else [],
        occurred_at=min(max(_time(episode["began"]), attempt.started_at), detected_at),
        detected_at=detected_at,
        localized_at=detected_at if episode["node"] else None,
        advice=advice,
        details=details,
    )[0]


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
