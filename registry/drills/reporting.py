"""What a drill tells the knowledge base: incidents, and checks on a node's record."""

from django.utils import timezone

from kb import incidents
from kb.fleet.inventory import ensure_nodes, known_fleet, node_names
from kb.fleet.nodes import record_check
from kb.models.evidence import Evidence
from kb.models.fleet import NodeCheck
from kb.models.incident import Incident
from kb.notifications import notify
from registry.models.drill import Drill, DrillStatus
from trainkeep_site.core.names import SYSTEM_ACTOR

_TITLE_LENGTH = 300


def report_failure(drill: Drill) -> Incident:
    """File the failure with its evidence. A repeat joins the incident that is still open."""
    accused = drill.result.get("accused")
    incident = _hardware_incident(drill, accused) if accused else _checkpoint_incident(drill)
    incidents.add_reference(
        incident,
        Evidence.Kind.DRILL,
        drill.id,
        title=str(drill),
        text=drill.summary,
        actor=SYSTEM_ACTOR,
    )
    # An sdc incident announces itself, as any new incident does.
    if incident.source == Incident.Source.DRILL and not drill.run.demo:
        title, page = f"{drill} of {drill.run} failed", f"/drills/{drill.id}/"
        data = {"run": drill.run.name, "drill": str(drill.id)}
        notify("drill_failed", str(drill.id), title=title, text=drill.summary, path=page, data=data)
    return incident


def record_node_checks(drill: Drill) -> None:
    # An injected fault says nothing about the node, either way.
    if drill.injection:
        return
    names = drill.result.get("clean_nodes") or _singled_out(drill.result.get("accused"))
    names = node_names(names)
    for node in ensure_nodes(names, known_fleet(names) or drill.run.fleet):
        record_check(
            node,
            kind=NodeCheck.Kind.DOUBLE_RUN,
            passed=drill.status == DrillStatus.PASSED,
            summary=drill.summary,
            details={"drill": str(drill.id)},
            checked_at=drill.started_at,
            actor=SYSTEM_ACTOR,
        )


def note_lifted(filed: list[Incident], why: str, actor: str) -> None:
    """An incident that a drill filed ends with its last standing failure."""
    for incident in filed:
        incidents.add_note(incident, why, actor=actor)
        if not Drill.objects.filter(incident=incident, standing=True).exists():
            incidents.stamp_recovery(incident, timezone.now(), actor=actor)


def _checkpoint_incident(drill: Drill) -> Incident:
    related = Drill.objects.filter(checkpoint=drill.checkpoint)
    if drill.bisection:
        related |= drill.bisection.drills.all()
    still_open = Incident.objects.filter(
        drills__in=related, status=Incident.Status.OPEN, cause="checkpoint"
    )
    if incident := still_open.first():
        return incident
    return incidents.report_fault(
        key=f"drill:{drill.id}",
        source=Incident.Source.DRILL,
        actor=SYSTEM_ACTOR,
        title=f"{drill} failed: {drill.summary.partition('. ')[0]}"[:_TITLE_LENGTH],
        cause="checkpoint",
        run=drill.run,
        step=drill.checkpoint.step,
        root_cause=drill.summary,
        details={"drill": str(drill.id), "checkpoint": str(drill.checkpoint.id)},
    )[0]


def _hardware_incident(drill: Drill, accused: dict[str, list[str]]) -> Incident:
    nodes = node_names(_singled_out(accused))
    where = nodes[0] if nodes else f"one of {len(accused['nodes'])} nodes"
    title = f"{'Injected' if drill.injection else 'Silent'} data corruption on {where}"
    # It names no run: the drilled run was not on this node unless its attempts say so.
    return incidents.report_fault(
        key=f"drill:{drill.id}",
        source=Incident.Source.DRILL
        if drill.kind == Drill.Kind.LOAD
        else Incident.Source.DOUBLE_RUN,
        actor=SYSTEM_ACTOR,
        title=title[:_TITLE_LENGTH],
        cause="sdc" if nodes else "unknown",
        fleet=known_fleet(nodes) or drill.run.fleet,
        nodes=nodes,
        root_cause=drill.summary,
        details={
            "drill": str(drill.id),
            "accused": accused,
            "difference": drill.result.get("difference"),
            "injection": drill.injection,
        },
        demo=drill.run.demo,
        injected=bool(drill.injection),
    )[0]


def _singled_out(accused: dict[str, list[str]] | None) -> list[str]:
    """Return the node to quarantine, or none if the fault shows on several at once."""
    return accused["nodes"] if accused and len(accused["nodes"]) == 1 else []
