"""An incident as a Markdown document."""

from collections.abc import Iterator

from django.db.models.functions import Right

from kb.exports import markdown
from kb.fleet.budgets import PHASE_ENDS, phases
from kb.incidents import warnings_for
from kb.models.evidence import Evidence
from kb.models.incident import Incident, TimelineEntry
from trainkeep import hostlist
from trainkeep.causes import CAUSES
from trainkeep_site.core.address import public_link

_NOT_RECORDED = "Not recorded."
_END_LINES, _END_CHARACTERS = 30, 10_000


def postmortem(incident: Incident) -> str:
    return "\n\n".join(_blocks(incident)) + "\n"


def _describe(entry: TimelineEntry) -> str:
    """A timeline entry in a sentence."""
    lead = {"created": "Opened: ", "evidence": "Attached: "}.get(entry.kind, "")
    changes = [
        f"{field}: {_short(old)} → {_short(new)}" for field, (old, new) in entry.changes.items()
    ]
    return " ".join(filter(None, [entry.text and lead + entry.text, "; ".join(changes)]))


def _blocks(incident: Incident) -> Iterator[str]:
    yield f"# {markdown.inline(incident.title)}"
    yield markdown.table(["", ""], [row for row in _facts(incident) if row[1] not in (None, "")])
    for warning in warnings_for(incident):
        yield f"> {warning}"
    yield "## Root cause"
    yield markdown.paragraph(incident.root_cause) or _NOT_RECORDED
    yield "## Recovery"
    if incident.remedy:
        yield f"{incident.get_remedy_display()}."
    if incident.recovery_action or not incident.remedy:
        yield markdown.paragraph(incident.recovery_action) or _NOT_RECORDED
    yield "## Time against budget"
    yield markdown.table(
        ["Phase", "Ended", "Took", "Budget", ""],
        [
            [
                phase.name,
                markdown.moment(getattr(incident, PHASE_ENDS[phase.name])),
                *phase.in_words(),
                "over" if phase.over else "",
            ]
            for phase in phases(incident)
        ],
    )
    yield "## Timeline"
    yield markdown.table(
        ["When", "Who", "What"],
        [[markdown.moment(one.at), one.actor, _describe(one)] for one in incident.timeline.all()],
    )
    ends = incident.evidence.defer("text").annotate(end=Right("text", _END_CHARACTERS))
    for index, evidence in enumerate(ends):
        if index == 0:
            yield "## Evidence"
        yield f"### {markdown.inline(evidence.title)}"
        about = [evidence.kind, evidence.reference, f"added by {evidence.author}"]
        about += [markdown.moment(evidence.added_at), evidence.digest]
        yield markdown.inline(", ".join(str(part) for part in about if part))
        if evidence.kind in (Evidence.Kind.LOG, Evidence.Kind.FILE):
            yield markdown.address(public_link(f"/incidents/evidence/{evidence.id}/download/"))
        elif evidence.url:
            yield markdown.address(evidence.url)
        if evidence.marks:
            yield markdown.code(
                "\n".join(f"{one['line']}: {one['text']}" for one in evidence.marks)
            )
        if evidence.end and not (evidence.marks and incident.signature):
            if evidence.kind == Evidence.Kind.LOG:
                yield "The end of the log:"
            yield markdown.code("\n".join(evidence.end.rstrip().split("\n")[-_END_LINES:]))


def _facts(incident: Incident) -> Iterator[tuple[str, object]]:
    yield "Incident", incident.id
    yield "Status", incident.status
    if assignment := getattr(incident, "assignment", None):
        yield "Owner", assignment.owner
    yield "Kind", incident.kind
    yield "Cause", CAUSES[incident.cause]
    yield "Fleet", incident.fleet
    yield "Run", incident.run
    yield "Step", incident.step
    yield "Nodes", hostlist.compress(list(incident.nodes.values_list("name", flat=True)))
    yield "Occurred", markdown.moment(incident.occurred_at)
    yield "Reported by", incident.get_source_display()
    yield "Suspect since", markdown.moment(incident.suspect_since)
    yield "Suspect until", markdown.moment(incident.suspect_until)
    # The registry adds this attribute to incidents that taint.
    if taint := getattr(incident, "taint_scope", None):
        yield "Suspect checkpoints", f"{taint.checkpoint_count} ({taint.gpu_hours:,.1f} GPU-hours)"


def _short(value: object) -> str:
    text = hostlist.compress(value) if isinstance(value, list) else str(value)
    if value is None or not text:
        return "none"
    return text if len(text) <= 120 else f"{text[:119]}…"
