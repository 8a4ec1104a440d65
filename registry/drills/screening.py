"""Self-checks: each device's digests are compared with those of like devices across the fleet."""

import uuid
from typing import Any

from kb import incidents
from kb.fleet.inventory import ensure_fleet, ensure_nodes, known_fleet
from kb.fleet.nodes import follow_pass, record_check
from kb.models.fleet import NodeCheck
from kb.models.incident import Incident
from registry.models.drill import DeviceResult, SelfCheck
from trainkeep.drill.peers import judge_device
from trainkeep_site.core import authority
from trainkeep_site.core.idempotency import create_once, request_digest
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.names import check_node_name

Report = dict[str, Any]
_MOST_PEERS = 200


def record_selfcheck(
    node_name: str,
    devices: list[Report],
    *,
    fleet: str = "",
    actor: str,
    id: uuid.UUID | None = None,
) -> tuple[SelfCheck, bool]:
    """Judge a report and put it on the node's record. A failure files an incident."""
    digest = request_digest({"node": node_name, "devices": devices})

    def create() -> SelfCheck:
        lock_history()
        names = [check_node_name(node_name, "node")]
        (node,) = ensure_nodes(names, known_fleet(names) or ensure_fleet(fleet))
        entry = record_check(
            node,
            kind=NodeCheck.Kind.SELFCHECK,
            passed=None,
            details={"devices": devices},
            actor=actor,
        )
        check = SelfCheck.objects.create(id=id or uuid.uuid4(), request_digest=digest, entry=entry)
        real = [report for report in devices if not report["injected"]]
        for report in real:
            DeviceResult.objects.update_or_create(
                fingerprint=_key(report),
                identity=_identity(node.name, report),
                defaults={
                    "node": node,
                    "digests": report["digests"],
                    "passed": None,
                    "selfcheck": check,
                },
            )
        _judge(check)
        # The first devices of a kind had nobody to be compared with.
        waiting = DeviceResult.objects.filter(fingerprint__in=map(_key, real), passed=None)
        earlier = SelfCheck.objects.filter(results__in=waiting).exclude(id=check.id).distinct()
        for other in earlier.order_by("-entry__checked_at")[:10]:
            _judge(other)
        return check

    return create_once(SelfCheck, id, digest, create)


def have_passed(devices: list[Report]) -> bool | None:
    """None if no device failed, but one had too few peers to be compared with."""
    results = [report["passed"] for report in devices]
    return False if False in results else all(results) or None


def _judge(check: SelfCheck) -> None:
    entry = check.entry
    devices = entry.details["devices"]
    for report in devices:
        if report.get("passed") is not None:
            continue
        identity = _identity(entry.node.name, report)
        like = DeviceResult.objects.filter(fingerprint=_key(report))
        peers = like.exclude(identity=identity).exclude(passed=False).order_by("-id")
        digests = list(peers.values_list("digests", flat=True)[:_MOST_PEERS])
        report["passed"], report["summary"], cause = judge_device(report, digests)
        like.filter(identity=identity, selfcheck=check).update(passed=report["passed"])
        if cause:
            _report_failure(check, report, cause)
    if not any(report["injected"] for report in devices):
        entry.passed = have_passed(devices)
    entry.summary = " ".join(f"{report['device']}: {report['summary']}" for report in devices)
    entry.save(update_fields=["passed", "summary", "details"])
    if entry.passed:
        # It may be an earlier check that had nothing to be compared with until now.
        with authority.reporting_new_fact():
            follow_pass(entry)


def _report_failure(check: SelfCheck, report: Report, cause: str) -> None:
    node = check.entry.node
    incidents.report_fault(
        key=f"selfcheck:{check.id}:{cause}",
        source=Incident.Source.SELFCHECK,
        actor=check.entry.actor,
        title=f"{report['device']} of {node.name} failed its self-check",
        cause=cause,
        fleet=node.fleet,
        nodes=[node.name],
        occurred_at=check.entry.checked_at,
        root_cause=report["summary"],
        details={"selfcheck": str(check.id), "device": report},
        injected=report["injected"],
    )


def _key(report: Report) -> str:
    return request_digest(report["fingerprint"])


def _identity(node_name: str, report: Report) -> str:
    return str(report["uuid"] or f"{node_name}/{report['device']}")
